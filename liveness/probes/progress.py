"""Reads the few numbers that liveness needs from a metrics page, without parsing the rest of it."""

import math

from model_units.metrics_page import read_by_rank

Progress = dict[int, dict[bytes, float]]
"""By data-parallel rank, the figures whose rise shows that its engine is working."""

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


def read_progress(page: bytes) -> Progress:
    return read_by_rank(page, _RISING)


def engines_that_rose(before: Progress, after: Progress) -> list[int]:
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
