"""Reads single samples from an engine's metrics page, without parsing the rest of it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_SAMPLE = re.compile(rb"(?:\{([^\n]*)\})?[ \t]+(\S+)")
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_LONGEST_LINE = 4096
_MOST_SAMPLES = 2048
MOST_DP_RANKS = 256
NIXL_METRIC = b"vllm:nixl_num_failed_transfers"  # only a replica with NixlConnector has it


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def samples_of(page: bytes, name: bytes) -> Iterator[tuple[dict[bytes, bytes], float]]:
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


def read_kv_tokens(page: bytes) -> int | None:
    """The room in one rank's KV cache. vLLM labels each rank with the sum of all ranks' blocks."""
    page = b"\n" + page
    caches = [labels for labels, _ in samples_of(page, b"vllm:cache_config_info")]
    if caches:
        tokens, blocks, block_size = (
            _number(caches[0].get(name, b"")) or 0.0
            for name in (b"kv_cache_size_tokens", b"num_gpu_blocks", b"block_size")
        )
        room = tokens or blocks * block_size / len(caches)
    else:
        room = max((value for _, value in samples_of(page, b"sglang:max_total_num_tokens")), default=0)
    return int(room) if 1 <= room < math.inf else None


def read_max_loras(page: bytes) -> int | None:
    """The adapters that one step can use. vLLM tells once it has run a request."""
    for labels, _ in samples_of(b"\n" + page, b"vllm:lora_requests_info"):
        return int(_number(labels.get(b"max_lora", b"")) or 0) or None
    return None


def read_by_rank(page: bytes, names: Iterable[bytes]) -> dict[int, dict[bytes, float]]:
    """Each metric's sum, by the number with which a request names a data-parallel rank.

    SGLang's label is that number. vLLM's `engine` label counts over all nodes, and requests count from
    the server's first engine. A sample with no rank says nothing of any one rank, if there are several.
    """
    page, by_label = b"\n" + page, dict[int, dict[bytes, float]]()
    is_local = False
    for name in names:
        for labels, value in samples_of(page, name):
            is_local |= b"dp_rank" in labels
            label = labels.get(b"dp_rank") or labels.get(b"engine", b"")
            figures = by_label.setdefault(int(label) if label.isdigit() and len(label) < 9 else -1, {})
            figures[name] = figures.get(name, 0.0) + value
    unlabelled = by_label.pop(-1, {})
    ranks = by_label if is_local else {place: by_label[label] for place, label in enumerate(sorted(by_label))}
    if unlabelled and not is_local and len(ranks) < 2:
        return {0: unlabelled | ranks.get(0, {})}
    return {rank: figures for rank, figures in ranks.items() if rank < MOST_DP_RANKS}


@dataclass(frozen=True, slots=True)
class EngineCounts:
    """Sequences, on one rank."""

    running: int
    waiting: int
    first_tokens: int  # a total since it started
    first_token_s: float  # the sum of the times that those took


_COUNTS = (
    b"vllm:num_requests_running",
    b"vllm:num_requests_waiting",
    b"vllm:time_to_first_token_seconds_count",
    b"vllm:time_to_first_token_seconds_sum",
)


def read_engine_counts(page: bytes) -> dict[int, EngineCounts]:
    """By rank. It is empty unless the page is vLLM's."""
    counts = {}
    for rank, figures in read_by_rank(page, _COUNTS).items():
        running, waiting, first_tokens, first_token_s = totals = [
            figures.get(name, math.inf) for name in _COUNTS
        ]
        if math.inf not in totals:
            counts[rank] = EngineCounts(int(running), int(waiting), int(first_tokens), first_token_s)
    return counts
