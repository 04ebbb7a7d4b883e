"""The blocks that one data-parallel rank holds in GPU memory, as its events have reported them."""

from collections.abc import Iterator
from itertools import takewhile

from gateway.kv_events.events import BlockRemoved, BlockStored, EngineHash, KvEvent
from gateway.kv_events.keys import block_keys, root_key, slice_blocks

MAX_BLOCKS = 2**18
_MAX_BLOCK_SIZE = 2**16
_GPU = (None, "GPU")
_FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")
_REMOVAL_SLICE = 2048


class BlockIndex:
    """It lists no block that the rank has removed. While it is not `complete`, the rank may hold more."""

    def __init__(self) -> None:
        self.block_size = 0  # until a block has been stored
        self.complete = False
        self.hybrid = False  # some layers have a sliding window or a state, and may have lost a listed block
        self.hides_salts = False  # the events do not say which blocks are salted, so none can be listed
        self.capacity_tokens: int | None = None
        self._group: int | None = None  # the KV cache group that is followed
        self._keys: dict[EngineHash, int] = {}
        self._held: set[int] = set()
        self._spare_copies: dict[EngineHash, int] = {}  # vLLM stores and removes each duplicate on its own
        self._tokens_since_doubt = 0

    def __len__(self) -> int:
        return len(self._keys)

    def held_blocks(self, keys: list[int]) -> int | None:
        """How many of a prompt's first blocks the rank holds. None is unknown.

        Even after a gap, a prompt whose first block is listed is known in full: the rank stored that block
        since the gap, and any that follow it later still.
        """
        if keys and keys[0] in self._held:
            return len(list(takewhile(self._held.__contains__, keys)))
        return 0 if self.complete else None

    def reset(self, complete: bool) -> None:
        """The cache is known to be empty, or else nothing is known of it."""
        self._keys, self._held, self._spare_copies = {}, set(), {}
        self.complete, self._tokens_since_doubt = complete, 0

    def apply(self, event: KvEvent) -> Iterator[int]:
        """Works in slices, and yields the number of blocks in each."""
        if isinstance(event, BlockStored):
            if event.medium in _GPU and self._follows(event):
                yield from self._store(event)
        elif isinstance(event, BlockRemoved):
            if event.medium in _GPU and event.group_idx in (None, self._group):
                for start in range(0, len(event.block_hashes), _REMOVAL_SLICE):
                    yield self._remove(event.block_hashes[start : start + _REMOVAL_SLICE])
        else:
            self.reset(complete=True)

    def _follows(self, event: BlockStored) -> bool:
        """Only whole blocks of the first full-attention group count."""
        if event.kv_cache_spec_kind not in _FULL_ATTENTION:
            self.hybrid = True
            return False
        if not (event.block_hashes and 0 < event.block_size <= _MAX_BLOCK_SIZE):
            return False
        if not self.block_size:
            self._group, self.block_size = event.group_idx, event.block_size
        elif event.group_idx == self._group and event.block_size > self.block_size:
            self.block_size = event.block_size  # the earlier events were of parts of blocks
            self.reset(complete=False)
        return event.group_idx == self._group and event.block_size == self.block_size

    def _store(self, event: BlockStored) -> Iterator[int]:
        hashes, extras, size = event.block_hashes, event.extra_keys, self.block_size
        parent = event.parent_block_hash
        if len(self._keys) + len(hashes) > MAX_BLOCKS:
            self.reset(complete=False)
        self.hides_salts = extras is None
        key = root_key(event.lora_name) if parent is None else self._keys.get(parent)
        if key is None or extras is None or not len(event.token_ids) / size == len(hashes) == len(extras):
            self.complete, self._tokens_since_doubt = False, 0
            return
        if parent is None and all(map(self._keys.__contains__, hashes)):
            return  # a request can have vLLM report the blocks that it reused, and no removal matches that
        step = slice_blocks(size)
        for start in range(0, len(hashes), step):
            end = start + step
            tokens = event.token_ids[start * size : end * size]
            keys = block_keys(key, tokens, size, event.lora_name, map(bytes, extras[start:end]))
            self._add(hashes[start:end], keys)
            key = keys[-1]
            yield len(keys)
        self._tokens_since_doubt += len(event.token_ids)
        if self.capacity_tokens and self._tokens_since_doubt >= self.capacity_tokens:
            self.complete = True  # the cache has been refilled, and no request has built on an unlisted block

    def _add(self, hashes: list[EngineHash], keys: list[int]) -> None:
        for block, key in zip(hashes, keys, strict=True):
            if block in self._keys:
                self._spare_copies[block] = self._spare_copies.get(block, 0) + 1
            else:
                self._keys[block] = key
                self._held.add(key)

    def _remove(self, hashes: list[EngineHash]) -> int:
        for block in hashes:
            if spare := self._spare_copies.pop(block, 0):
                if spare > 1:
                    self._spare_copies[block] = spare - 1
            elif block in self._keys:
                self._held.discard(self._keys.pop(block))
        return len(hashes)
