"""The part of vLLM's /metrics page that gateways read."""

import json
from collections.abc import Iterator
from operator import itemgetter

from loadtests.engine.core import EngineCore
from loadtests.engine.options import Options

Sample = tuple[str, str, dict[str, object], float]  # name, type, labels, value


def samples(core: EngineCore, asleep: bool) -> Iterator[Sample]:
    engine = core.batcher
    yield "num_requests_running", "gauge", {}, engine.running
    yield "num_requests_waiting", "gauge", {}, core.waiting
    for state, value in ("awake", not asleep), ("weights_offloaded", asleep), ("discard_all", False):
        yield "engine_sleep_state", "gauge", {"sleep_state": state}, value
    yield "kv_cache_usage_perc", "gauge", {}, min(1, engine.kv_used_tokens / engine.kv_tokens)
    yield "prefix_cache_queries_total", "counter", {}, engine.cache_queries
    yield "prefix_cache_hits_total", "counter", {}, engine.cache_hits
    yield "num_preemptions_total", "counter", {}, engine.preemptions
    yield "prompt_tokens_total", "counter", {}, engine.prompt_tokens
    yield "generation_tokens_total", "counter", {}, 0 if core.options.pooling else engine.generation_tokens
    for reason in "stop", "length", "abort":
        yield "request_success_total", "counter", {"finished_reason": reason}, core.finishes[reason]
    for name, (count, total_s) in core.latencies.items():
        yield f"{name}_seconds_bucket", "histogram", {"le": "+Inf"}, count
        yield f"{name}_seconds_count", "histogram", {}, count
        yield f"{name}_seconds_sum", "histogram", {}, total_s
    if core.options.kv_connector:
        yield "nixl_num_failed_transfers_total", "counter", {}, core.failed_transfers
    cache: dict[str, object] = {
        "block_size": engine.block_tokens,
        "enable_prefix_caching": True,
        "kv_cache_size_tokens": engine.kv_tokens,
        "num_gpu_blocks": engine.kv_tokens // engine.block_tokens,
    }
    yield "cache_config_info", "gauge", cache, 1


def page(options: Options, by_engine: list[list[Sample]]) -> bytes:
    families: dict[str, list[str]] = {}
    for engine, engine_samples in enumerate(by_engine, options.first_rank):
        for name, kind, own_labels, value in engine_samples:
            family = name.rpartition("_")[0] if kind == "histogram" else name
            labels = {"engine": engine, **own_labels}
            if name != "cache_config_info":
                labels["model_name"] = options.model
            families.setdefault(family, [_head(family, kind)]).append(_line(name, labels, value))
    return "".join(line for lines in families.values() for line in lines).encode()


def lora_info(options: Options, cores: list[EngineCore]) -> bytes:
    """Each set of adapters that ever ran is a series, and its value is the time at which it last did.

    As in vLLM, it names no rank, and both of its lists name the adapters that are generating.
    """
    if not options.max_loras:
        return b""
    seen = sorted((item for core in cores for item in core.adapters_seen_at.items()), key=itemgetter(1))
    lines = [_head("lora_requests_info", "gauge")]
    for names, at in dict(seen).items():
        labels = {
            "max_lora": options.max_loras,
            "running_lora_adapters": names,
            "waiting_lora_adapters": names,
        }
        lines.append(_line("lora_requests_info", labels, at))
    return "".join(lines).encode()


def _head(family: str, kind: str) -> str:
    return f"# HELP vllm:{family} Simulated.\n# TYPE vllm:{family} {kind}\n"


def _line(name: str, labels: dict[str, object], value: float) -> str:
    pairs = (f"{key}={json.dumps(str(labels[key]), ensure_ascii=False)}" for key in sorted(labels))
    return f"vllm:{name}{{{','.join(pairs)}}} {float(value)}\n"
