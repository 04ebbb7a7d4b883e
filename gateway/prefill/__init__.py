"""Prefill apart from decode: a prefill replica reads a long prompt for the one that will answer."""
