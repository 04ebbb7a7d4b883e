"""The blocks of earlier prompts that are still in a simulated engine's KV cache."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class PoolInsertion:
    """`blocks[first:]` are new to the pool."""

    blocks: Sequence[int]
    first: int
    owner: Any


@dataclass(frozen=True, slots=True)
class PoolEviction:
    block: int


class BlockPool:
    """A block's hash stands for the whole prompt up to its end. Blocks in use cannot be evicted."""

    def __init__(self) -> None:
        self.in_use: dict[int, int] = {}  # block → the sequences that hold it
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # Set it to a list to record what enters and leaves. Whoever reads the list empties it.
        self.changes: list[PoolInsertion | PoolEviction] | None = None

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks are here."""
        for count, block in enumerate(blocks):
            if block not in self.in_use and block not in self._idle:
                return count
        return len(blocks)

    def hold(self, blocks: Sequence[int], owner: Any = None) -> None:
        if self.changes is not None and (first := self.match(blocks)) < len(blocks):
            self.changes.append(PoolInsertion(blocks, first, owner))
        for block in blocks:
            self._idle.pop(block, None)
            self.in_use[block] = self.in_use.get(block, 0) + 1

    def release(self, blocks: Sequence[int], computed: int) -> None:
        """Only the first `computed` are worth keeping. A tail is evicted before its head."""
        for position in reversed(range(len(blocks))):
            block = blocks[position]
            self.in_use[block] -= 1
            if not self.in_use[block]:
                del self.in_use[block]
                if position < computed:
                    self._idle[block] = None
                elif self.changes is not None:
                    self.changes.append(PoolEviction(block))

    def keep_at_most(self, idle_blocks: int) -> None:
        while self._idle and len(self._idle) > idle_blocks:
            block, _ = self._idle.popitem(last=False)
            if self.changes is not None:
                self.changes.append(PoolEviction(block))
