"""Decides when replicas are asked for their adapters: once ready, at intervals, and for an unknown name."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping

from fleet.background_tasks import BackgroundTasks
from fleet.replica import Replica, State
from gateway.model import Model

_TICK_S = 0.5
_EVERY_S = 5.0
_WITHOUT_ADAPTERS_EVERY_S = 120.0
_READS_PER_S = 100  # for all replicas together, which bounds what unknown names can cost
_LONGEST_WAIT_S = 1.0


class AdapterDiscovery:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._read_at: dict[Replica, float] = {}
        self._reads = BackgroundTasks()
        self._next_round: asyncio.Task[None] | None = None  # a reading of all lists, not yet begun
        self._round_allowed_at = math.inf  # `refresh` does nothing until `run` has started

    async def run(self) -> None:
        self._round_allowed_at = 0.0
        try:
            while True:
                self._read_those_due(time.monotonic())
                await asyncio.sleep(_TICK_S)
        finally:
            for read in self._reads:
                read.cancel()

    async def refresh(self) -> None:
        """Returns when the replicas have been asked anew, or after a second."""
        if self._round_allowed_at - time.monotonic() < _LONGEST_WAIT_S:
            self._next_round = self._next_round or self._reads.start(self._read_all())
            await asyncio.wait([self._next_round], timeout=_LONGEST_WAIT_S)

    def _ready(self) -> Iterator[tuple[Model, Replica]]:
        for model in self._models.values():
            if model.pool.endpoint.engine == "vllm":
                yield from ((model, replica) for replica in model.pool.in_state(State.READY))

    def _read_those_due(self, now: float) -> None:
        before, self._read_at, reads_left = self._read_at, {}, _READS_PER_S * _TICK_S
        for model, replica in self._ready():
            read_at = before.get(replica, -math.inf)
            every_s = _EVERY_S if model.adapters.names else _WITHOUT_ADAPTERS_EVERY_S
            if reads_left > 0 and (read_at < replica.since or now - read_at >= every_s):
                reads_left, read_at = reads_left - 1, now
                replica.adapters.failures = {}  # so that a load is tried again
                self._reads.start(model.adapter_client.read_list(replica))
            self._read_at[replica] = read_at

    async def _read_all(self) -> None:
        await asyncio.sleep(max(0.0, self._round_allowed_at - time.monotonic()))
        ready, self._next_round = list(self._ready()), None
        self._round_allowed_at = time.monotonic() + len(ready) / _READS_PER_S
        await asyncio.gather(*(model.adapter_client.read_list(replica) for model, replica in ready))
