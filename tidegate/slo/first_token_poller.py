"""Reads the metrics of replicas that hold answers which do not stream, to time their first tokens."""

import asyncio
import functools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from fleet.background_tasks import BackgroundTasks
from fleet.endpoint import Endpoint, cached_tls
from fleet.replica import Replica
from gateway.admission.first_token_estimator import LONGEST_GAP_S, READ_EVERY_S, FirstTokenEstimator
from gateway.model import Model
from liveness.health_state import ProbeOutcome
from liveness.probes.client import send_request
from model_units.metrics_page import read_engine_counts

_MOST_AT_ONCE = 32  # in each round, which bounds the CPU that the readings take
_RETRY_S = 30.0  # for a replica whose page lacks the counts


@dataclass(slots=True, eq=False)
class _PolledReplica:
    estimators: dict[int, FirstTokenEstimator]  # by rank
    url: str
    endpoint: Endpoint
    next_at: float = 0.0


class FirstTokenPoller:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._replicas: dict[Replica, _PolledReplica] = {}
        self._readings = BackgroundTasks()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(READ_EVERY_S)
                for replica in self._due(time.monotonic())[:_MOST_AT_ONCE]:
                    replica.next_at = math.inf
                    self._readings.start(self._read(replica))
        finally:
            for reading in self._readings:
                reading.cancel()

    def _due(self, now: float) -> list[_PolledReplica]:
        """In a steady order, so that past the bound some replicas are timed well, and not all badly."""
        self._replicas = {
            replica: self._polled(model, replica)
            for model in self._models.values()
            if model.pool.demand.inflight
            for replica in model.admission.router.loads
            # Where a replica chooses the rank itself, no rank's counts can be matched to requests.
            if replica.inflight and (replica.traits.dp_ranks == 1 or replica.traits.takes_dp_rank)
        }
        return [
            polled
            for polled in self._replicas.values()
            if polled.next_at <= now and any(each.is_needed(now) for each in polled.estimators.values())
        ]

    def _polled(self, model: Model, replica: Replica) -> _PolledReplica:
        polled, loads = self._replicas.get(replica), model.admission.router.loads[replica]
        if polled is not None and len(polled.estimators) == len(loads):
            return polled
        estimators = {load.dp_rank: FirstTokenEstimator(model.admission, load) for load in loads}
        return _PolledReplica(estimators, replica.url, model.pool.endpoint)

    async def _read(self, replica: _PolledReplica) -> None:
        endpoint, asked_at = replica.endpoint, time.monotonic()
        tls = functools.partial(cached_tls, endpoint)
        url = replica.url.rstrip("/") + "/metrics"
        reply = await send_request(url, endpoint.headers(), None, tls, LONGEST_GAP_S)
        counts = read_engine_counts(reply.body) if reply.outcome is ProbeOutcome.ANSWERED else {}
        lacks_counts = not counts and reply.outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.REJECTED)
        replica.next_at = asked_at + _RETRY_S if lacks_counts else 0.0
        for dp_rank in counts.keys() & replica.estimators.keys():
            replica.estimators[dp_rank].read(counts[dp_rank], asked_at, time.monotonic())
