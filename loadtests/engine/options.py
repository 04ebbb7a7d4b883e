"""What kind of replica to simulate."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from model_units.batching import KV_TRANSFER_TOKENS_PER_S
from model_units.timing import LLAMA_8B_H200, LLAMA_70B_4XH100, Timing

PROFILES = {"8b": LLAMA_8B_H200, "70b": LLAMA_70B_4XH100}

# What older versions lack. They ignore the first three, and refuse a priority and the token routes.
FEATURES = ("return_token_ids", "prompt_token_ids", "continue_final_message", "priority", "scale_out")


@dataclass(frozen=True, slots=True)
class Options:
    model: str = "sim"
    max_num_seqs: int = 256
    max_model_len: int = 131_072
    kv_tokens: int = 1_000_000
    engines: int = 1  # data-parallel ranks, each with its own slots and its own `engine` label
    first_rank: int = 0  # under hybrid balancing, the global rank of the first engine
    pooling: bool = False  # an embedding model, which has no routes that generate
    timing: Timing = LLAMA_8B_H200
    speed: float = 1.0  # 10 is ten times as fast as the timing says
    scheduling_policy: str = "priority"  # under `fcfs` a priority is ignored
    startup_s: float = 0.0
    keep_alive_s: float = 5.0
    enable_per_request_metrics: bool = False
    api_key: str | None = None
    without: Collection[str] = ()  # of FEATURES

    max_loras: int = 0  # the most adapters in a batch. 0 turns LoRA off.
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # name → path, which decides its answers
    runtime_lora: bool = False  # VLLM_ALLOW_RUNTIME_LORA_UPDATING

    kv_connector: bool = False  # NixlConnector, as both prefill and decode
    kv_lease_s: float = 30.0
    kv_load_failure_policy: str = "fail"  # or `recompute`
    kv_transfer_tokens_per_s: float = KV_TRANSFER_TOKENS_PER_S

    kv_events: bool = False
    kv_events_config: Mapping[str, Any] = field(default_factory=dict)  # of vLLM's --kv-events-config
