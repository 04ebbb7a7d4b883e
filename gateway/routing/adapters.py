"""The filters and the scorer for requests that name a LoRA adapter.

vLLM runs at most `--max-loras` adapters at once. A request for one more would wait inside the replica for as
long as the others keep coming, so it waits in the gateway's queue instead.
"""

from typing import Final

from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.routing.filters import Filter
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.routing.scorers import Scorer, ScoringContext

_TO_GPU_S: Final = 0.05
_FROM_DISK_S: Final = 0.5
_LAST_SLOT_S: Final = 2.0  # the assumed cost, to later requests, of filling a replica's last adapter slot


def can_run_adapter(replica: Replica, reservation: Reservation) -> bool:
    adapter = reservation.adapter
    if adapter is None:
        return True
    path = replica.adapters.paths.get(adapter)
    if path is None:
        return reservation.loads_adapter and adapter not in replica.adapters.failures
    if reservation.adapter_path is None:
        return adapter not in replica.adapters.conflicting
    return reservation.adapter_path == path


def max_loras(pool: Pool, load: ReplicaLoad) -> int:
    return load.replica.traits.max_loras or pool.max_loras


def adapter_to_drain(pool: Pool, load: ReplicaLoad, blocked: Reservation) -> str | None:
    """If the blocked request lacks an adapter slot there: the adapter that should free one soonest."""
    if blocked.adapter is None:
        return None
    active = load.active_adapters()
    if blocked.adapter in active or len(active) < max_loras(pool, load):
        return None
    if load.draining_adapter in active:
        return load.draining_adapter
    return min(active, key=lambda name: (load.adapters.get(name, 0), name))


class AdapterFilter(Filter):
    """It has the adapter or can load it, and no other gateway is draining the adapter there.

    A load waits for every rank, so it needs a replica that is wholly ready.
    """

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        if reservation.adapter is None:
            return True
        replica = load.replica
        may_load = replica.state is State.READY or reservation.adapter in replica.adapters.paths
        return (
            may_load
            and can_run_adapter(replica, reservation)
            and reservation.adapter not in load.draining_elsewhere
        )


class AdapterSlotFilter(Filter):
    """It runs the adapter already, or runs fewer than it may."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        adapter = reservation.adapter
        if adapter is None:
            return True
        active = load.active_adapters()
        return adapter in active or len(active) < max_loras(self._pool, load)


class AdapterScorer(Scorer):
    """Bringing the adapter to the GPU, and using up a slot that another adapter may need."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def delay_s(self, load: ReplicaLoad, request: ScoringContext) -> float:
        adapter = request.reservation.adapter
        if adapter is None or adapter in load.adapters or adapter in load.adapters_elsewhere:
            return 0.0
        slots, used = max_loras(self._pool, load), len(load.active_adapters())
        delay_s = _LAST_SLOT_S * (used + 1) / slots
        if adapter not in load.replica.adapters.paths:
            return delay_s + _FROM_DISK_S
        return delay_s if adapter in load.idle_adapters[: max(0, slots - used)] else delay_s + _TO_GPU_S
