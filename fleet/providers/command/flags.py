"""What an engine's command line says about the replica that it starts."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence

_MAX_NUM_SEQS = ("--max-num-seqs", "--max-running-requests")
_DATA_PARALLEL_SIZE = ("--data-parallel-size", "-dp", "--dp-size", "--dp")
_PARALLEL_SIZES = (
    ("--tensor-parallel-size", "-tp", "--tp-size", "--tp"),
    ("--pipeline-parallel-size", "-pp", "--pp-size"),
    _DATA_PARALLEL_SIZE,
)


def max_num_seqs(command: Sequence[str]) -> int | None:
    """Of one data-parallel rank. Under attention data parallelism, SGLang divides its limit among them."""
    limit, sharing = _count(command, _MAX_NUM_SEQS), _count(command, ("--attn-dp-size",))
    if not sharing and "--enable-dp-attention" in " ".join(command):
        sharing = _count(command, _DATA_PARALLEL_SIZE)
    return limit and max(1, limit // (sharing or 1))


def max_loras(command: Sequence[str]) -> int | None:
    return _count(command, ("--max-loras",))


def gpus_needed(command: Sequence[str]) -> int:
    return math.prod(_count(command, names) or 1 for names in _PARALLEL_SIZES)


def version(command: Sequence[str], env: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps([command, env], sort_keys=True).encode()).hexdigest()[:10]


def _count(command: Sequence[str], names: Sequence[str]) -> int | None:
    """The flag's last value, in any of vLLM's spellings, also inside a script given to `sh -c`."""
    flag = rf"(?:^|\s)(?:{'|'.join(names)})(?:=|\s+)[\"']?(\d{{1,9}})[\"']?(?=[\s;&|]|$)"
    values = re.findall(flag, " ".join(command).replace("_", "-"))
    return (int(values[-1]) or None) if values else None
