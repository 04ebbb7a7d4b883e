"""Scorers: each gives the seconds by which one cause should delay a request on a replica."""

from typing import Final

from fleet.replica import State
from gateway.routing.reservation import ReplicaLoad, Reservation
from model_units.cost import CostModel

# Prompts that are still being read hold a newcomer up in full. Other work only shares steps with it.
_RUNNING_WORK_DELAY: Final = 0.1
_LAST_RESORT_S: Final = 3600.0


class ScoringContext:
    """One request, at the moment when it is routed."""

    def __init__(
        self, reservation: Reservation, cached: dict[ReplicaLoad, float], cost: CostModel, now: float
    ) -> None:
        self.reservation, self.cost, self.now = reservation, cost, now
        self.cached = cached  # tokens of its prompt
        self.uncached_units = reservation.prefill(cost)


class Scorer:
    def delay_s(self, load: ReplicaLoad, request: ScoringContext) -> float:
        raise NotImplementedError


class PrefillScorer(Scorer):
    """Reading the part of its prompt that is not cached there, beside the work that is running."""

    def delay_s(self, load: ReplicaLoad, request: ScoringContext) -> float:
        units = request.uncached_units
        if load in request.cached:
            units = request.reservation.prefill(request.cost, request.cached[load])
        units += _RUNNING_WORK_DELAY * (load.units + load.units_elsewhere)
        return units / load.speed(request.now)


class BacklogScorer(Scorer):
    """The prompts that will be read before it."""

    def delay_s(self, load: ReplicaLoad, request: ScoringContext) -> float:
        return load.prefill_until - request.now if load.prefill_until > request.now else 0.0


class StabilityScorer(Scorer):
    """A replica with a hung rank is soon restarted, and a request that has moved should not have to again."""

    def delay_s(self, load: ReplicaLoad, request: ScoringContext) -> float:
        replica = load.replica
        risks = 0 if replica.state is State.READY else 1
        if request.reservation.avoid is not None:
            risks += replica.failures
        return _LAST_RESORT_S * risks
