"""Keeps one rank's index in step with its publisher, and fetches missed batches from its replay socket."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from gateway.kv_events.connection import ConnectionLost, ZmqConnection, connect
from gateway.kv_events.events import UnreadableBatch, read_batch
from gateway.kv_events.index import BlockIndex

REPAIRED, LOST = "repaired", "lost"

_CATCHING_UP = "fetching the KV events that were missed"
_END_OF_REPLAY = 2**64 - 1
_REPLAY_SILENCE_S = 5.0
_REPLAY_QUEUE = 1000  # vLLM's replay socket drops batches when this many are waiting to be sent
_GATHER_S = 0.02  # a rank publishes at most steps, and waking costs more than reading a small batch
_WORK_A_TURN = 1000  # in blocks, before the event loop gets a turn
_BATCH_WORK, _EVENT_WORK = 20, 3


@dataclass(frozen=True, slots=True)
class EventSource:
    host: str
    port: int
    replay_port: int | None


class RankSubscriber:
    def __init__(self, source: EventSource, gaps: Counter[str]) -> None:
        self.source, self._gaps = source, gaps
        self.index = BlockIndex()
        self.problem: str | None = "connecting to its KV events"  # why the index may be out of date
        self._next = 0  # the sequence number
        self._last_digest = 0  # of the batch before that
        self._work = 0

    @property
    def unusable(self) -> str | None:
        """Why routing cannot read the index now, if it cannot."""
        if self.problem is not None:
            return self.problem
        if self.index.hides_salts:
            return "its KV events do not say which blocks have a cache salt: upgrade vLLM"
        return None if self.index.block_size else "it has reported no block of a full-attention layer yet"

    async def follow(self) -> None:
        """Returns when the connection is lost. A later call goes on from there, if it can."""
        try:
            async with connect(self.source.host, self.source.port, subscribe=True) as connection:
                self.problem = _CATCHING_UP
                if self._next and not await self._is_same_publisher():
                    self._start_over()
                if not await self._replay() and self._next:
                    self._lose_track()
                await self._read_live(connection)
        except ConnectionLost:
            pass
        finally:
            self.problem = f"there is no connection to its KV events, on port {self.source.port}"

    async def _read_live(self, connection: ZmqConnection) -> None:
        previous = -1
        while True:
            self.problem = None
            if not connection.has_message():
                await asyncio.sleep(_GATHER_S)
            sequence, payload = _numbered(await connection.receive())
            if sequence <= previous:  # a new publisher, behind a proxy that kept the connection
                self._start_over()
            previous = sequence
            if sequence > self._next:
                self.problem, lost = _CATCHING_UP, self._gaps[LOST]
                await self._replay()
                if sequence > self._next:
                    self._lose_track()
                elif self._gaps[LOST] == lost:
                    self._gaps[REPAIRED] += 1
            if sequence >= self._next:
                await self._apply(sequence, payload)
            else:
                await self._count_work(_BATCH_WORK)

    async def _replay(self) -> bool:
        """Applies all that the publisher still has from the next batch on. Says whether it got to the end."""
        while True:
            start, ended = self._next, False
            with contextlib.suppress(ConnectionLost):
                async with self._ask_replay(start) as connection:
                    ended = await self._read_replay(connection)
            if self._next == start or (ended and self._next - start < _REPLAY_QUEUE):
                return ended

    async def _read_replay(self, connection: ZmqConnection) -> bool:
        sequence, payload = await _replayed(connection)
        if self._next < sequence < _END_OF_REPLAY:  # its buffer no longer goes back that far
            self._lose_track()
            self._next = sequence
        while sequence == self._next < _END_OF_REPLAY:
            await self._apply(sequence, payload)
            sequence, payload = await _replayed(connection)
        return sequence == _END_OF_REPLAY

    async def _is_same_publisher(self) -> bool:
        """A batch holds the time at which it was made, so no other process has one like it."""
        try:
            async with self._ask_replay(self._next - 1) as connection:
                sequence, payload = await _replayed(connection)
        except ConnectionLost:
            return False
        return (sequence, hash(payload)) == (self._next - 1, self._last_digest)

    @contextlib.asynccontextmanager
    async def _ask_replay(self, start: int) -> AsyncIterator[ZmqConnection]:
        """Each request has a connection of its own, so that it never reads the rest of an earlier reply."""
        if self.source.replay_port is None:
            raise ConnectionLost
        async with connect(self.source.host, self.source.replay_port, subscribe=False) as connection:
            connection.send(b"", start.to_bytes(8))
            yield connection

    async def _apply(self, sequence: int, payload: bytes) -> None:
        if sequence == 0:
            self.index.reset(complete=True)
        try:
            for event in read_batch(payload):
                for blocks in self.index.apply(event):
                    await self._count_work(blocks)
                await self._count_work(_EVENT_WORK)
        except UnreadableBatch:
            self._lose_track()
        self._next, self._last_digest = min(sequence + 1, _END_OF_REPLAY), hash(payload)
        await self._count_work(_BATCH_WORK)

    async def _count_work(self, blocks: int) -> None:
        self._work += blocks
        if self._work >= _WORK_A_TURN:
            self._work = 0
            await asyncio.sleep(0)

    def _start_over(self) -> None:
        self.index, self._next = BlockIndex(), 0

    def _lose_track(self) -> None:
        """The batches that were missed may have removed any block."""
        self._gaps[LOST] += 1
        self.index.reset(complete=False)


async def _replayed(connection: ZmqConnection) -> tuple[int, bytes]:
    try:
        async with asyncio.timeout(_REPLAY_SILENCE_S):
            return _numbered(await connection.receive())
    except TimeoutError:
        raise ConnectionLost from None


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    """A message ends with its sequence number and its batch. Versions differ in what comes before."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        raise ConnectionLost
    return int.from_bytes(frames[-2]), frames[-1]
