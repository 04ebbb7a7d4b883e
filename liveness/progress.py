"""Reads the few numbers that liveness needs from a metrics page, without parsing the rest of it."""

import math
import re
from collections.abc import Iterator

Progress = dict[str, dict[bytes, float]]
"""By `engine` label, the figures whose rise shows that the engine is working."""

_GENERATED = (b"vllm:generation_tokens_total", b"sglang:generation_tokens_total")
_RISING = (
    *_GENERATED,
    b"vllm:prompt_tokens_total",
    b"vllm:kv_cache_usage_perc",
    b"vllm:gpu_cache_usage_perc",
    b"sglang:realtime_tokens_total",
    b"sglang:prompt_tokens_total",
    b"sglang:token_usage",
    b"llamacpp:n_decode_total",
)
_SAMPLE = re.compile(rb"(?:\{([^\n]*)\})?[ \t]+(\S+)")
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_LONGEST_LINE = 4096
_MOST_SAMPLES = 256


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _samples(page: bytes, name: bytes) -> Iterator[tuple[dict[bytes, bytes], float]]:
    """`page` begins with a line end, so that every sample follows one."""
    at = 0
    for _ in range(_MOST_SAMPLES):
        at = page.find(b"\n" + name, at)
        if at < 0:
            return
        at += 1 + len(name)
        sample = _SAMPLE.match(page, at, at + _LONGEST_LINE)
        if sample and (value := _number(sample[2])) is not None:
            yield dict(_LABEL.findall(sample[1] or b"")), value


def read_progress(page: bytes) -> Progress:
    page = b"\n" + page
    progress: Progress = {}
    for name in _RISING:
        for labels, value in _samples(page, name):
            figures = progress.setdefault(labels.get(b"engine", b"0").decode(errors="replace"), {})
            figures[name] = figures.get(name, 0.0) + value
    return progress


def engines_that_rose(before: Progress, after: Progress) -> list[str]:
    """A figure that fell is no progress: it was a restart, or requests that were taken away."""
    return [
        engine
        for engine, figures in after.items()
        if any(value > before.get(engine, {}).get(name, math.inf) for name, value in figures.items())
    ]


def fewest_generated(progress: Progress) -> float:
    """The tokens that the least used engine has generated since its process started."""
    totals = (sum(figures.get(name, 0.0) for name in _GENERATED) for figures in progress.values())
    return min(totals, default=0.0)


def read_kv_tokens(page: bytes) -> int | None:
    """The room in the KV cache, over all of the replica's engines."""
    page = b"\n" + page
    total = 0.0
    for labels, _ in _samples(page, b"vllm:cache_config_info"):
        tokens, blocks, block_size = (
            _number(labels.get(name, b"")) or 0.0
            for name in (b"kv_cache_size_tokens", b"num_gpu_blocks", b"block_size")
        )
        total += tokens or blocks * block_size
    total = total or max((value for _, value in _samples(page, b"sglang:max_total_num_tokens")), default=0)
    return int(total) if 1 <= total < math.inf else None
