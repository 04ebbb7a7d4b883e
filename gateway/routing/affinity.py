"""Which replica has probably cached which beginning of a prompt, in bounded memory."""

import zlib
from bisect import bisect_right
from collections import deque
from typing import Final

from gateway.routing.reservation import ReplicaLoad, Reservation

_BLOCK_BYTES: Final = 512
_GROWTH: Final = 8  # a block is at least this fraction of what is before it, so a long prompt has few
_LONGEST_BYTES: Final = 2**21
_GENERATION_ENTRIES: Final = 100_000
_HOLDERS: Final = 4
_UNKNOWN_KV_TOKENS: Final = 500_000


def _block_ends() -> list[int]:
    ends = [_BLOCK_BYTES]
    while ends[-1] < _LONGEST_BYTES:
        ends.append(ends[-1] + max(_BLOCK_BYTES, ends[-1] // _GROWTH))
    return ends


_ENDS: Final = _block_ends()


def hash_prefixes(prompt: memoryview, seed: int = 0, before: int = 0) -> tuple[list[int], list[int]]:
    """A hash of each whole block and all before it, and the byte at which each block ends.

    `seed` is the hash of the bytes `before` the prompt, such as tools. If they are many, they are a block.
    """
    ends = _ENDS[: bisect_right(_ENDS, len(prompt))]
    hashes, start = [seed] if before >= _BLOCK_BYTES else [], 0
    for end in ends:
        seed = zlib.crc32(prompt[start:end], seed)
        hashes.append(seed)
        start = end
    return hashes, [before + end for end in (0, *ends)] if before >= _BLOCK_BYTES else ends


class PrefixCache:
    """Models one replica's prefix cache, which forgets a block once enough others have passed."""

    __slots__ = ("load", "reported_tokens", "written_tokens")

    def __init__(self, load: ReplicaLoad) -> None:
        self.load: ReplicaLoad | None = load
        self.written_tokens = 0.0
        self.reported_tokens = 0.0  # how much of that the replica's KV events have covered, if it has any


# A cache, and how much had been written to it when it last saw the block.
_Holders = tuple[tuple[PrefixCache, float], ...]


class PrefixAffinity:
    """An index in two generations. When the young one is full, the old one is dropped whole."""

    def __init__(self) -> None:
        self._young: dict[int, _Holders] = {}
        self._old: dict[int, _Holders] = {}
        self._caches: dict[ReplicaLoad, PrefixCache] = {}
        self.news: deque[tuple[Reservation, ReplicaLoad]] | None = (
            None  # for other gateways, where there are any
        )

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def cached_tokens(self, reservation: Reservation) -> dict[ReplicaLoad, float]:
        found: dict[ReplicaLoad, float] = {}
        for at, key in enumerate(reservation.prefix):
            if not self._add_holders(key, found, reservation.prefix_bytes[at] * reservation.tokens_a_byte):
                break
        return found

    def unreported_tokens(self, reservation: Reservation) -> dict[ReplicaLoad, float]:
        """Counts only the prompts that were placed too recently for KV events to have covered them."""
        found: dict[ReplicaLoad, float] = {}
        for at, key in enumerate(reservation.prefix):
            for cache, written_then in self._young.get(key) or self._old.get(key, ()):
                if cache.load is not None and written_then > cache.reported_tokens:
                    found[cache.load] = reservation.prefix_bytes[at] * reservation.tokens_a_byte
        return found

    def cache_of(self, load: ReplicaLoad) -> PrefixCache:
        return self._caches.get(load) or self._caches.setdefault(load, PrefixCache(load))

    def home(self, session: int) -> ReplicaLoad | None:
        found: dict[ReplicaLoad, float] = {}
        self._add_holders(session, found, 0.0)
        return next(iter(found), None)

    def remember(self, reservation: Reservation, load: ReplicaLoad) -> None:
        if self.news is not None:
            self.news.append((reservation, load))
        cache = self.cache_of(load)
        cache.written_tokens += reservation.kv_tokens - reservation.cached_tokens
        if len(self._young) >= _GENERATION_ENTRIES:
            self._old, self._young = self._young, {}
        young, only = self._young, ((cache, cache.written_tokens),)
        for key in reservation.prefix:
            seen = young.get(key) or self._old.get(key)
            if seen is None or (len(seen) == 1 and seen[0][0] is cache):
                young[key] = only
            else:
                young[key] = (*only, *[other for other in seen if other[0] is not cache][: _HOLDERS - 1])
        if reservation.session is not None:
            young[reservation.session] = only

    def forget(self, load: ReplicaLoad) -> None:
        """Its process has gone, and the cache with it."""
        if cache := self._caches.pop(load, None):
            cache.load = None

    def _add_holders(self, key: int, found: dict[ReplicaLoad, float], tokens: float) -> bool:
        """Notes `tokens` for each replica that should still have the block. Says whether any should."""
        held = False
        for cache, written_then in self._young.get(key) or self._old.get(key, ()):
            if load := cache.load:
                room = load.replica.traits.kv_tokens or _UNKNOWN_KV_TOKENS
                if cache.written_tokens - written_then < room:
                    found[load], held = tokens, True
        return held
