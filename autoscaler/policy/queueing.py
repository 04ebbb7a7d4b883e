"""The share of work that is late by chance, in a fleet that has room for the mean demand.

Prompts wait for one another's prefill, and requests for a slot or for room in the KV cache. That is rare
where requests are small, and common where one can occupy a replica for seconds.
"""

import math

from autoscaler.policy.demand_meter import DemandReading
from autoscaler.policy.observation import FleetSample

DEFERRABLE = 0.3
"""The share of a full batch's decoding that can pile up before a request finds no room."""
_PRIOR_S = 60.0  # of late work: with this much evidence, what was seen counts as much as the formula
_MEMORY_S = 86400.0
_MOST_CORRECTION = 10.0


def late_by_chance(replicas: float, demand: float, patience_s: float, clump_s: float) -> float:
    """The share that waits over `patience_s`. `clump_s` is a job's mean squared time over its mean time."""
    if clump_s <= 0 or demand <= 0:
        return 0.0
    if replicas <= demand:
        return 1.0
    # Sakasegawa's approximation of the chance that every replica is busy, and then an exponential wait.
    waits = math.pow(demand / replicas, math.sqrt(2 * (replicas + 1)) - 1)
    return waits * math.exp(-2 * (replicas - demand) * patience_s / clump_s)


class QueueingModel:
    """An M/G/n queue, whose answer is corrected by the lateness that clients have really seen."""

    def __init__(self) -> None:
        self._clump_s = self._patience_s = 0.0
        self._expected_s = self._seen_s = 0.0  # late work
        self._overloaded_until = -math.inf

    def learn(
        self, reading: DemandReading, level: float, clump_s: float, seen: FleetSample, now: float
    ) -> None:
        self._clump_s, ready = clump_s, seen.ready
        self._patience_s = reading.allowed_wait_s + DEFERRABLE * seen.slots * reading.decode_s
        if level >= ready:  # this lateness, and that of the backlog which it leaves, is not by chance
            self._overloaded_until = now + reading.elapsed_s + seen.startup_s
        elif now >= self._overloaded_until:
            decay = math.exp(-reading.elapsed_s / _MEMORY_S)
            expected_s = self._by_formula(ready, level) * level * reading.elapsed_s
            self._expected_s = self._expected_s * decay + expected_s
            self._seen_s = self._seen_s * decay + reading.late_s

    def late_share(self, replicas: int, demand: float) -> float:
        if not (share := self._by_formula(replicas, demand)):
            return 0.0
        return min(
            1.0, share * min(_MOST_CORRECTION, (self._seen_s + _PRIOR_S) / (self._expected_s + _PRIOR_S))
        )

    def _by_formula(self, replicas: int, demand: float) -> float:
        return late_by_chance(replicas, demand, self._patience_s, self._clump_s)
