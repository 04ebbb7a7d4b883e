"""Estimates how long queued work will take to start."""

import math

from gateway.routing.router import Router

_MEMORY_S = 10.0
_TRUST_AFTER_S = 2.0
_LEAST_UNITS = 1e-100  # a total that has decayed further could round to nothing
_NO_REPLICA_RETRY_S = 10.0
_LONGEST_RETRY_S = 120.0


class QueueWaitEstimator:
    """A replica should finish one unit a second. This measures what it does finish while others wait."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.settled_units = 0.0  # since the last tick
        self._units = 0.0
        self._replica_seconds = 0.0
        self._capacity = 0.0
        self._ticked_at: float | None = None

    def tick(self, now: float, saturated: bool) -> None:
        if saturated:
            self._capacity = sum(load.replica.capacity * load.kv_share for load in self._router.ready)
        if saturated and self._ticked_at is not None:
            elapsed_s = now - self._ticked_at
            kept = math.exp(-elapsed_s / _MEMORY_S)
            self._units = self._units * kept + self.settled_units
            self._replica_seconds = self._replica_seconds * kept + self._capacity * elapsed_s
        self._ticked_at, self.settled_units = now, 0.0

    def seconds_for(self, units: float) -> float:
        capacity = self._capacity or max(1, len(self._router.ready))
        if self._units > _LEAST_UNITS and self._replica_seconds >= _TRUST_AFTER_S * capacity:
            capacity *= self._units / self._replica_seconds
        return units / capacity

    def retry_after_s(self, units_ahead: float) -> float:
        if not self._router.ready:
            return _NO_REPLICA_RETRY_S
        return min(_LONGEST_RETRY_S, self.seconds_for(units_ahead))
