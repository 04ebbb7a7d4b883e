"""Picks the replica that should give a request its first token soonest."""

import math
from collections.abc import Iterable

from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.admission.affinity import Affinity
from gateway.admission.lane import Lane
from gateway.admission.ticket import Ticket
from model_units.cost import CostModel

# Prompts that are still being read hold a newcomer up in full. Other work only shares steps with it.
_RUNNING_WORK_DELAY = 0.1
_HINTED_SHARE = 0.9  # of its prompt, which a session's last replica is taken to have
_SAMPLE = 12  # in a larger fleet, the best of this many is as good as the best of all
_COLD = (State.STARTING, State.RESTARTING, State.ASLEEP)


class Router:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.lanes: dict[Replica, Lane] = {}
        self.ready: set[Lane] = set()
        self.affinity = Affinity()
        self._open: list[Lane] = []
        self._turn = 0
        self.shared = False  # with other gateways, so that a lane has only the slots that it is granted
        for replica in pool.replicas.values():
            self.update(replica)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._open)

    def all_reading_at(self, time: float) -> bool:
        """Whether there are free slots, but only on replicas that will still be reading prompts then."""
        return bool(self._open) and all(lane.prefill_until > time for lane in self._open)

    def grant(self, lane: Lane, slots: int) -> None:
        lane.slots, lane.kv_share = slots, slots / self._pool.slots(lane.replica)
        self.reopen(lane)

    def update(self, replica: Replica) -> None:
        """Follows a replica's arrival, change of state, or departure."""
        lane = self.lanes.get(replica) or self.lanes.setdefault(replica, Lane(replica))
        if not self.shared:
            lane.slots = self._pool.slots(replica)
        gone = self._pool.replicas.get(replica.id) is not replica
        if gone or replica.state in _COLD:
            self.affinity.forget(lane)
        if gone:
            del self.lanes[replica]
        if replica.state is State.READY:
            self.ready.add(lane)
        else:
            self.ready.discard(lane)
        self.reopen(lane)

    def reopen(self, lane: Lane) -> None:
        """Keeps the list of lanes with a free slot true, after a change to this one."""
        is_open = lane.replica.inflight < lane.slots and lane in self.ready
        if is_open != lane.open:
            lane.open = is_open
            if is_open:
                self._open.append(lane)
            else:
                self._open.remove(lane)

    def pick(self, ticket: Ticket, cost: CostModel, now: float) -> Lane | None:
        """The best lane with room, if any. It notes on the ticket what that lane has cached."""
        if not self._open:
            return None
        hashed = cached = self.affinity.cached_tokens(ticket)
        if ticket.session is not None and (home := self.affinity.home(ticket.session)) is not None:
            # Hashes miss a history that was edited. But a hint is the client's word, so it lowers no bill.
            cached = hashed | {home: max(hashed.get(home, 0.0), _HINTED_SHARE * ticket.prompt_tokens)}
        # Starting somewhere else each time breaks ties in turn.
        self._turn = start = (self._turn + 1) % len(self._open)
        if len(self._open) <= _SAMPLE:
            best = self._best(self._open[start:] + self._open[:start], ticket, cached, cost, now)
        else:
            sample = self._open[start : start + _SAMPLE]
            sample += self._open[: _SAMPLE - len(sample)]
            self._turn += _SAMPLE - 1
            sample += [lane for lane in cached if lane.open]
            best = self._best(sample, ticket, cached, cost, now) or self._best(
                self._open, ticket, cached, cost, now
            )
        if best is not None:
            ticket.cached_tokens = hashed.get(best, 0.0)
        return best

    def allows(self, lane: Lane, ticket: Ticket) -> bool:
        replica = lane.replica
        if lane is ticket.lane or ticket.version not in (None, replica.version):
            return False
        return replica is not ticket.avoid or not any(
            other is not lane and other.slots and ticket.version in (None, other.replica.version)
            for other in self.ready
        )

    def _best(
        self, lanes: Iterable[Lane], ticket: Ticket, cached: dict[Lane, float], cost: CostModel, now: float
    ) -> Lane | None:
        best, least = None, math.inf
        whole = ticket.prefill(cost)
        choosy = ticket.version is not None or ticket.avoid is not None
        for lane in lanes:
            own = ticket.prefill(cost, cached[lane]) if lane in cached else whole
            replica = lane.replica
            delay = (own + _RUNNING_WORK_DELAY * (replica.units + replica.units_elsewhere)) / lane.speed(now)
            if lane.prefill_until > now:
                delay += lane.prefill_until - now
            if (
                delay < least
                and lane.fits_beside(replica.inflight, lane.kv_tokens, ticket)
                and (not choosy or self.allows(lane, ticket))
            ):
                best, least = lane, delay
        return best
