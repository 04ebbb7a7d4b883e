"""Filters: each rules out, for one reason, replicas that a request may not go to."""

from fleet.pool import Pool
from gateway.routing.reservation import BATCH, ReplicaLoad, Reservation


class Filter:
    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        raise NotImplementedError


def all_allow(filters: list[Filter], load: ReplicaLoad, reservation: Reservation) -> bool:
    for each in filters:  # noqa: SIM110 (compiled, a generator would run every filter)
        if not each.allows(load, reservation):
            return False
    return True


class RoomFilter(Filter):
    """It has the slots and the KV cache."""

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        return load.fits_beside(load.inflight, load.kv_tokens, reservation)


class VersionFilter(Filter):
    def __init__(self, pool: Pool, ready: set[ReplicaLoad]) -> None:
        self._pool, self._ready = pool, ready
        self.several = False  # several versions may serve, or some ready replica's may not

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        if self.several:
            return load.replica.version in self.versions_for(reservation)
        return reservation.version is None or reservation.version == load.replica.version

    def versions_for(self, reservation: Reservation) -> list[str]:
        """Best first. The old version takes what the new has no room for.

        Only in a recheck, when the old has one replica left, does the new take what the old has no room for.
        """
        versions = self._pool.versions
        rollout, avoid = versions.running, reservation.avoid
        if reservation.version is not None:
            return [reservation.version]
        if rollout is None:
            return [versions.stable or "", *versions.retired]
        if reservation.on_new or rollout.share >= 1:
            if avoid is not None and avoid.version == rollout.new:
                return [rollout.old, rollout.new, *versions.retired]
            return [rollout.new, rollout.old, *versions.retired]
        if rollout.rechecking:
            return [rollout.old, rollout.new, *versions.retired]
        for load in self._ready:
            if load.replica.version == rollout.old:
                return [rollout.old, *versions.retired]
        return [rollout.new, *versions.retired]


class PairingFilter(Filter):
    """A prefill replica must go with the request's decode replica."""

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        return reservation.accepts is None or reservation.accepts(load.replica)


class MoveFilter(Filter):
    """A request that moves leaves its place, and goes back to that replica only if no other could take it."""

    def __init__(self, ready: set[ReplicaLoad], can_serve: list[Filter]) -> None:
        self._ready, self._can_serve = ready, can_serve

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        if load is reservation.load:
            return False
        if load.replica is reservation.avoid:
            for other in self._ready:
                is_another = other.replica is not load.replica and other.slots
                if is_another and all_allow(self._can_serve, other, reservation):
                    return False
        return True


class HoldBackFilter(Filter):
    """One replica takes no new requests until a blocked one fits there, or smaller ones would starve it.

    If all that the blocked one lacks is an adapter slot, the replica refuses only what would keep that taken.
    """

    def __init__(self) -> None:
        self.blocked: Reservation | None = None  # it waits, and fits on no replica that has a free slot
        self.load: ReplicaLoad | None = None

    def allows(self, load: ReplicaLoad, reservation: Reservation) -> bool:
        """A request that has moved goes before everyone, and one that was paused before its own class."""
        blocked = self.blocked
        if load is not self.load or blocked is None or reservation is blocked:
            return True
        if reservation.avoid is not None and blocked.avoid is None:
            return True
        adapter = reservation.adapter
        takes_no_adapter_slot = adapter is None or (
            adapter != load.draining_adapter and adapter in load.adapters
        )
        if load.draining_adapter is not None and takes_no_adapter_slot:
            return True
        if blocked.avoid is not None and blocked.priority != BATCH:
            return False
        was_paused = reservation.deadline > 0
        return (
            reservation.priority <= blocked.priority
            if was_paused
            else reservation.priority < blocked.priority
        )
