"""The gateway's own names for blocks of tokens, since it cannot compute vLLM's.

A key is a hash of a block's tokens and of the key before it. Keys never leave the process.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

SLICE_TOKENS = 16_384
"""About half a millisecond of hashing, after which the event loop gets a turn."""

_SECRET = os.urandom(16)  # so that nobody can search for a salt whose keys are another's
_NO_EXTRAS = msgspec.msgpack.encode(None)


@dataclass(slots=True)
class PromptBlocks:
    keys: dict[int, list[int]]  # by block size
    version: str | None  # of the replica that tokenized it. None if the keys hold for any
    checked: bool = False  # against what its replica stored


def root_key(adapter: str | None) -> int:
    return hash((_SECRET, adapter))


def block_keys(
    key: int, tokens: Sequence[int], block_size: int, adapter: str | None, extras: Iterable[bytes]
) -> list[int]:
    """The keys of the whole blocks that follow `key`.

    `extras` has what else vLLM hashes into each of the first blocks, in msgpack as it publishes them.
    """
    plain = (_NO_EXTRAS, msgspec.msgpack.encode([adapter]))
    special = {at: extra for at, extra in enumerate(extras) if extra not in plain}
    keys = []
    for at, block in enumerate(zip(*[iter(tokens)] * block_size, strict=False)):
        key = hash((key, block, special[at]) if at in special else (key, block))
        keys.append(key)
    return keys


def slice_blocks(block_size: int) -> int:
    return max(1, SLICE_TOKENS // block_size)


async def prompt_keys(tokens: list[int], block_size: int, adapter: str | None, salt: str | None) -> list[int]:
    """Of the blocks that a cache can supply. vLLM always computes a prompt's last token."""
    extras = [msgspec.msgpack.encode([adapter, salt] if adapter else [salt])] if salt else []
    end, step = len(tokens) - 1, slice_blocks(block_size) * block_size
    keys = block_keys(root_key(adapter), tokens[: min(step, end)], block_size, adapter, extras)
    for start in range(step, end, step):
        await asyncio.sleep(0)
        keys += block_keys(keys[-1], tokens[start : min(start + step, end)], block_size, adapter, ())
    return keys
