"""Picks, among the replicas that the filters allow, the one that the scorers expect to answer soonest.

Each data-parallel rank of a replica is a candidate of its own.
"""

import math
from typing import Final

from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.kv_events.reported_cache import ReportedCaches
from gateway.routing.adapters import AdapterFilter, AdapterScorer, AdapterSlotFilter, adapter_to_drain
from gateway.routing.affinity import PrefixAffinity
from gateway.routing.filters import (
    Filter,
    HoldBackFilter,
    MoveFilter,
    PairingFilter,
    RoomFilter,
    VersionFilter,
    all_allow,
)
from gateway.routing.reservation import BATCH, ReplicaLoad, Reservation
from gateway.routing.scorers import BacklogScorer, PrefillScorer, Scorer, ScoringContext, StabilityScorer
from model_units.cost import CostModel

_HINTED_SHARE: Final = 0.9  # of its prompt, which a session's last replica is taken to have
_SAMPLE: Final = 12  # in a larger fleet, the best of this many is as good as the best of all
_COLD: Final = (State.STARTING, State.RESTARTING, State.ASLEEP)


def _urgency(reservation: Reservation) -> tuple[bool, bool, int]:
    """The least goes first. Batch work is last, and otherwise an answer that has begun is first."""
    return reservation.priority == BATCH, reservation.avoid is None, reservation.priority


class Router:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.loads: dict[Replica, list[ReplicaLoad]] = {}  # by rank
        self.ready: set[ReplicaLoad] = set()
        self.affinity = PrefixAffinity()
        self.reported = ReportedCaches(self.affinity)
        self.shared = False  # with other gateways, so that this one has only the slots that it is granted
        self._open: list[ReplicaLoad] = []
        self._barred: set[ReplicaLoad] = set()  # ready, but of a version that may take no new request
        self._turn = 0

        self._versions, self._hold_back = VersionFilter(pool, self.ready), HoldBackFilter()
        can_serve: list[Filter] = [self._versions, AdapterFilter()]
        if pool.role == "prefill":
            can_serve.append(PairingFilter())
        # These do not depend on what a replica is running.
        self._eligibility: list[Filter] = [*can_serve, MoveFilter(self.ready, can_serve)]
        self._filters: list[Filter] = [
            RoomFilter(),
            *self._eligibility,
            AdapterSlotFilter(pool),
            self._hold_back,
        ]
        self._scorers: list[Scorer] = [
            PrefillScorer(),
            BacklogScorer(),
            AdapterScorer(pool),
            StabilityScorer(),
        ]

        for replica in pool.replicas.values():
            self.update(replica)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._open)

    @property
    def blocked(self) -> Reservation | None:
        """The request for which a replica is held back."""
        return self._hold_back.blocked

    def all_loads(self) -> list[ReplicaLoad]:
        return [load for loads in self.loads.values() for load in loads]

    def all_reading_at(self, time: float) -> bool:
        """Whether there are free slots, but only on replicas that will still be reading prompts then."""
        return bool(self._open) and all(load.prefill_until > time for load in self._open)

    def grant(self, load: ReplicaLoad, slots: int) -> None:
        load.slots, load.kv_share = slots, slots / self._pool.slots(load.replica)
        self.reopen(load)

    def update(self, replica: Replica) -> None:
        """Follows a replica's arrival or departure, or a change in its state or its number of ranks."""
        versions, loads = self._pool.versions, self.loads.setdefault(replica, [])
        ranks = replica.traits.dp_ranks if self._pool.replicas.get(replica.id) is replica else 0
        loads += [ReplicaLoad(replica, dp_rank) for dp_rank in range(len(loads), ranks)]
        for load in loads:
            exists = load.dp_rank < ranks
            if not self.shared:
                load.slots = self._pool.slots(replica)
            if not exists or replica.state in _COLD:
                self.affinity.forget(load)
            self.ready.discard(load)
            self._barred.discard(load)
            if exists and replica.serves_on(load.dp_rank):
                (self.ready if versions.may_serve(replica.version) else self._barred).add(load)
            if load is self._hold_back.load and load not in self.ready:
                self.stop_holding_back()
            self.reopen(load)
        del loads[ranks:]
        if not loads:
            del self.loads[replica]
        self._versions.several = bool(self._barred or versions.retired) or versions.running is not None

    def reopen(self, load: ReplicaLoad) -> None:
        """Keeps the list of replicas with a free slot true, after a change to this one."""
        is_open = load.inflight < load.slots and load in self.ready
        if is_open != load.open:
            load.open = is_open
            if is_open:
                self._open.append(load)
            else:
                self._open.remove(load)

    def cached_tokens(self, reservation: Reservation) -> dict[ReplicaLoad, float]:
        """How much of its prompt each replica has: by its KV events where they tell, or else by estimate."""
        estimate = self.affinity.cached_tokens(reservation)
        blocks = reservation.blocks
        return estimate if blocks is None else self.reported.cached_tokens(reservation, blocks, estimate)

    def pick(self, reservation: Reservation, cost: CostModel, now: float) -> ReplicaLoad | None:
        """The best replica with room, if any. It notes on the reservation what that replica has cached."""
        if not self._open and not self._barred:
            return None
        hashed = cached = self.cached_tokens(reservation)
        if reservation.session is not None and (home := self.affinity.home(reservation.session)) is not None:
            # Hashes miss a history that was edited. A hint comes from the client, so it lowers no bill.
            cached = hashed | {home: max(hashed.get(home, 0.0), _HINTED_SHARE * reservation.prompt_tokens)}
        request = ScoringContext(reservation, cached, cost, now)
        # Starting somewhere else each time breaks ties in turn.
        self._turn = start = (self._turn + 1) % (len(self._open) or 1)
        preferred, reservation.preferred = reservation.preferred, None
        if self._versions.several:
            best = self._best_by_version(self._open[start:] + self._open[:start], request)
        elif preferred is not None and preferred.open and all_allow(self._filters, preferred, reservation):
            best = preferred
        elif len(self._open) <= _SAMPLE:
            best = self._best(self._open[start:] + self._open[:start], request)
        else:
            sample = self._open[start : start + _SAMPLE]
            sample += self._open[: _SAMPLE - len(sample)]
            self._turn += _SAMPLE - 1
            sample += [load for load in cached if load.open]
            best = self._best(sample, request) or self._best(self._open, request)
        if best is not None:
            reservation.cached_tokens = hashed.get(best, 0.0)
        return best

    def batch_in_the_way(self, load: ReplicaLoad, reservation: Reservation) -> list[Reservation]:
        """The batch requests whose pausing would let it run there, or none if that cannot."""
        if not (
            all_allow(self._eligibility, load, reservation) and self._hold_back.allows(load, reservation)
        ):
            return []
        if adapter_to_drain(self._pool, load, reservation) is None:
            return load.batch_in_the_way(reservation, [])
        for adapter in load.adapters.keys() - load.adapters_elsewhere:
            users = [other for other in load.reservations if other.adapter == adapter]
            if all(other.priority == BATCH and other.can_pause() for other in users):
                return load.batch_in_the_way(reservation, users)
        return []

    def hold_back_for(self, reservation: Reservation) -> None:
        """Only one replica is held back at a time, for the first of the most urgent requests."""
        held = self._hold_back
        if held.load and held.blocked and not self._may_hold_back(held.load, held.blocked):
            self.stop_holding_back()
        if held.blocked is None or _urgency(reservation) < _urgency(held.blocked):
            loads = [load for load in self.ready if self._may_hold_back(load, reservation)]
            if loads:
                self.stop_holding_back()
                held.load = min(loads, key=lambda load: self._work_in_the_way(load, reservation))
                held.blocked = reservation
        if held.load is not None and held.blocked is not None:
            held.load.draining_adapter = self._adapter_in_the_way(held.load, held.blocked)

    def stop_holding_back(self) -> None:
        if self._hold_back.load is not None:
            self._hold_back.load.draining_adapter = None
        self._hold_back.blocked = self._hold_back.load = None

    def has_slot_for_others(self) -> bool:
        """Whether a replica that is not wholly held back has a free slot."""
        load = self._hold_back.load
        return len(self._open) > (load is not None and load.open and load.draining_adapter is None)

    def _may_hold_back(self, load: ReplicaLoad, blocked: Reservation) -> bool:
        """A request that has run before is first in line for any room, and may lack only an adapter slot."""
        if not (load.slots and all_allow(self._eligibility, load, blocked)):
            return False
        return not blocked.deadline or self._adapter_in_the_way(load, blocked) is not None

    def _adapter_in_the_way(self, load: ReplicaLoad, blocked: Reservation) -> str | None:
        """None unless an adapter slot is all that it lacks there."""
        has_room = load.fits_beside(load.inflight, load.kv_tokens, blocked)
        return adapter_to_drain(self._pool, load, blocked) if has_room else None

    def _work_in_the_way(self, load: ReplicaLoad, blocked: Reservation) -> tuple[float, str, int]:
        adapter, units = self._adapter_in_the_way(load, blocked), load.units
        if adapter is not None:
            units = sum([other.units for other in load.reservations if other.adapter == adapter], 0.0)
        return units, load.replica.id, load.dp_rank

    def _best_by_version(self, loads: list[ReplicaLoad], request: ScoringContext) -> ReplicaLoad | None:
        """A barred replica still finishes the answers that its version has begun, and takes its checks."""
        if request.reservation.version is not None:
            loads += [load for load in self._barred if load.inflight < load.slots]
        for version in self._versions.versions_for(request.reservation):
            if best := self._best([load for load in loads if load.replica.version == version], request):
                return best
        return None

    def _best(self, loads: list[ReplicaLoad], request: ScoringContext) -> ReplicaLoad | None:
        best, least_s = None, math.inf
        for load in loads:
            delay_s = 0.0
            for scorer in self._scorers:
                delay_s += scorer.delay_s(load, request)
            if delay_s < least_s and all_allow(self._filters, load, request.reservation):
                best, least_s = load, delay_s
        return best
