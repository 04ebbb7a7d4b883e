"""Learns what each replica's prefix cache holds from vLLM's KV events, for routing."""
