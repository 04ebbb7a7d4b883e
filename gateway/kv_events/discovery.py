"""Keeps a subscriber running for each rank of one replica, through its restarts."""

import asyncio
import math
from collections import Counter

from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.kv_events.sources import NoSources, SourcesUnknown, ask_sources
from gateway.kv_events.subscriber import EventSource, RankSubscriber

_ASK_AGAIN_S = 60.0  # a listed replica can restart with other flags, and never be seen to be down
_FIRST_RETRY_S = 0.5
_LONGEST_RETRY_S = 30.0


class ReplicaSubscriptions:
    def __init__(self, pool: Pool, replica: Replica, tasks: asyncio.TaskGroup) -> None:
        self._pool, self._replica, self._tasks = pool, replica, tasks
        self.url = replica.url
        self.ranks: list[RankSubscriber] = []
        self.gaps: Counter[str] = Counter()
        self.problem = "it has not been asked for its KV events yet"  # why there are no ranks
        self._following: dict[RankSubscriber, asyncio.Task[None]] = {}
        self._asking: asyncio.Task[None] | None = None
        self._asked_at, self._answered = -math.inf, False
        self._ready_at = replica.ready_at
        self._retry_s = _FIRST_RETRY_S

    def review(self, now: float) -> None:
        """Asks before each new connection, since a port that was this replica's may now be another's."""
        if self._replica.state is not State.READY or (self._asking and not self._asking.done()):
            return
        if self._ready_at != self._replica.ready_at:
            self._ready_at, self._asked_at = self._replica.ready_at, -math.inf
        failed = not self._answered or any(task.done() for task in self._following.values())
        if (waited_s := now - self._asked_at) >= (self._retry_s if failed else _ASK_AGAIN_S):
            is_new = waited_s >= _ASK_AGAIN_S
            self._retry_s = _FIRST_RETRY_S if is_new else min(2 * self._retry_s, _LONGEST_RETRY_S)
            self._asked_at, self._asking = now, self._tasks.create_task(self._ask())

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()
        self._subscribe([])

    async def _ask(self) -> None:
        self._answered = True
        try:
            self._subscribe(await ask_sources(self._replica, self._pool.endpoint))
        except NoSources as error:
            self.problem = str(error)
            self._subscribe([])
        except SourcesUnknown as error:
            self.problem, self._answered = str(error), False

    def _subscribe(self, sources: list[EventSource]) -> None:
        known = {rank.source: rank for rank in self.ranks}
        self.ranks = [known.get(source) or RankSubscriber(source, self.gaps) for source in sources]
        for rank in self._following.keys() - self.ranks:
            self._following.pop(rank).cancel()
        for rank in self.ranks:
            if rank not in self._following or self._following[rank].done():
                self._following[rank] = self._tasks.create_task(rank.follow())
