"""Reads vLLM's KV events: msgpack batches, in which an event is a map or, in older versions, an array."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

MAX_BATCH_BYTES = 4 * 2**20
_MOST_BLOCKS = Meta(max_length=2**16)
_ARRAY_MARKS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))  # the first byte of a msgpack array

EngineHash = int | Annotated[bytes, Meta(max_length=64)]
"""vLLM's own name for a block and all before it."""


class UnreadableBatch(Exception):
    pass


class BlockStored(Struct, tag=True, gc=False):
    block_hashes: Annotated[list[EngineHash], _MOST_BLOCKS]
    parent_block_hash: EngineHash | None
    token_ids: Annotated[list[int], Meta(max_length=2**20)]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: Annotated[list[Raw], _MOST_BLOCKS] | None = None  # for each block: adapter, media and salt
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(Struct, tag=True, gc=False):
    block_hashes: Annotated[list[EngineHash], _MOST_BLOCKS]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


class _StoredArray(BlockStored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(BlockRemoved, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(AllBlocksCleared, tag="AllBlocksCleared", array_like=True):
    pass


class _EventBatch(Struct, array_like=True, gc=False):
    ts: float
    events: Annotated[list[Raw], Meta(max_length=2**17)]


KvEvent = BlockStored | BlockRemoved | AllBlocksCleared

_decode_batch = msgspec.msgpack.Decoder(_EventBatch).decode
_decode_map = msgspec.msgpack.Decoder(KvEvent).decode
_decode_array = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode


def read_batch(payload: bytes) -> Iterator[KvEvent]:
    """Decodes one event at a time. An unknown kind is unreadable, since it may have removed any block."""
    try:
        for raw in _decode_batch(payload).events:
            yield _decode_array(raw) if memoryview(raw)[0] in _ARRAY_MARKS else _decode_map(raw)
    except (ValueError, RecursionError):
        raise UnreadableBatch from None
