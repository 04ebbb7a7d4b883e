"""One rank's part in one group's all-reduce sweep."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpu_health.cuda_names import gpu_name

_SMALLEST_BYTES = 1 << 10
_STEP = 16
_ITERATIONS = 8
_PERIOD = 251  # a prime, so that a block that lands in the wrong place has the wrong values

AllReduce = Callable[[Any], object]


def describe_device(local_rank: int) -> dict[str, Any]:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return {"gpu": None, "count": 0}
    count = torch.cuda.device_count()
    index = local_rank % count
    return {"gpu": gpu_name(index, torch.cuda.get_device_properties(index), os.environ), "count": count}


def sweep(
    store: Any,
    rank: int,
    size: int,
    cuda_index: int | None,
    size_bytes: int,
    deadline_s: float,
    all_reduce: AllReduce,
) -> dict[str, Any]:
    """The bus bandwidth at the largest size, and whether any value at any size was wrong."""
    device = torch.device("cpu") if cuda_index is None else torch.device("cuda", cuda_index)
    if cuda_index is not None:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    backend = "gloo" if cuda_index is None else "nccl"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=deadline_s)
    )
    sizes = [size_bytes]
    while sizes[0] // _STEP >= _SMALLEST_BYTES:
        sizes.insert(0, sizes[0] // _STEP)
    results = [_at_size(device, rank, size, each, all_reduce) for each in sizes]
    dist.all_reduce(torch.zeros(1, device=device))  # nobody leaves while another still reads from it
    _wait(device)
    dist.destroy_process_group()
    bus_gb_per_s = size_bytes / results[-1][0] * 2 * (size - 1) / size / 1e9
    return {"bus_gb_per_s": bus_gb_per_s, "wrong": any(wrong for _, wrong in results)}


def _at_size(device: Any, rank: int, size: int, size_bytes: int, all_reduce: AllReduce) -> tuple[float, bool]:
    """Small whole numbers add up exactly in any order, so each sum has one right answer."""
    count = size_bytes // 4
    pattern = torch.arange(_PERIOD, dtype=torch.float32, device=device).repeat(count // _PERIOD + 1)[:count]
    due = pattern * size + sum(other % _PERIOD for other in range(size))
    tensor, gate = torch.empty_like(pattern), torch.zeros(1, device=device)
    timings, wrong = [], False
    for _ in range(_ITERATIONS):
        torch.add(pattern, rank % _PERIOD, out=tensor)
        dist.all_reduce(gate)  # all start together
        _wait(device)
        began = time.perf_counter()
        all_reduce(tensor)
        _wait(device)
        timings.append(time.perf_counter() - began)
        wrong = wrong or not torch.equal(tensor, due)
    return min(timings), wrong


def _wait(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
