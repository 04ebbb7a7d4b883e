"""Admission for one model: gives each request a slot, a place in the queue or a refusal, and counts demand.

No method awaits, so the books are never seen half changed. Whatever a ticket holds or waits for,
`settle` gives it back, once.
"""

import math

from fleet.demand import ON_TIME_S
from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.admission import refusals
from gateway.admission.lane import Lane
from gateway.admission.outlook import Outlook
from gateway.admission.router import Router
from gateway.admission.target import Target
from gateway.admission.ticket import BATCH, Ticket
from gateway.admission.waiting import Waiting
from gateway.errors import Refusal
from gateway.settings import QueueSettings
from model_units.cost import CostModel


class Admission:
    def __init__(self, pool: Pool, cost: CostModel, settings: QueueSettings | None = None) -> None:
        self.pool = pool
        self.cost = cost
        self.starts_on_demand = False  # whether a request can bring replicas where there are none
        self.running_batch = 0
        self.router = Router(pool)
        self._demand = pool.demand
        self._waiting = Waiting(pool.demand)
        self.queues = self._waiting.queues
        self._outlook = Outlook(self.router)
        self._target: Target | None = None
        self._cold_at = -math.inf
        self._now = 0.0
        self.configure(settings or QueueSettings())
        pool.watchers.append(self._replica_changed)

    def configure(self, settings: QueueSettings) -> None:
        self._settings, ttft_s = settings, settings.target_ttft_s
        if ttft_s is None:
            self._target = None
        elif self._target is None or self._target.ttft_s != ttft_s:
            self._target = Target(ttft_s, self.router)

    def offer(self, ticket: Ticket, now: float, wait: bool = True) -> None:
        """A new request. Afterwards it has a lane, or a refusal, or it waits to be notified of one."""
        ticket.queued_at = now
        demand, target = self._demand, self._target
        held = (demand.queued and self._waiting.any_before(ticket)) or (
            target and wait and self._paced(ticket, now)
        )
        lane = None if held else self.router.pick(ticket, self.cost, now)
        ticket.price(self.cost)
        if not ticket.arrived_units:  # a provider may send back what overflowed to it
            ticket.arrived_units = ticket.units
            demand.arrived += 1
            demand.arrived_units += ticket.units
        if lane is None and wait:
            self._enqueue(ticket, now)
        elif lane is None:
            self._take_from_batch_or_refuse(ticket, now)
        elif target is None or self._in_time(ticket, lane, now):
            self._book(ticket, lane, now)
        else:
            self._refuse(ticket, refusals.off_target(self.pool, self._settings))

    def requeue(self, ticket: Ticket, deadline: float, now: float) -> None:
        """Its replica has failed it. It gives up its place there, and goes first for another."""
        self._waiting.discard(ticket)
        self._unbook(ticket, now)
        self.relocate(ticket, deadline, now)

    def relocate(self, ticket: Ticket, deadline: float, now: float) -> None:
        """It keeps its place, if it has one, until another replica has room for it."""
        ticket.deadline = deadline
        self._waiting.add_moving(ticket)
        self.dispatch(now)

    def stay(self, ticket: Ticket) -> None:
        """Calls off `relocate`."""
        self._waiting.discard(ticket)

    def first_token(self, ticket: Ticket, now: float) -> None:
        """A stream has begun, which shows how far its replica has got."""
        if ticket.lane is not None:
            ticket.lane.prefilled(ticket, now, just_now=True)
        if self._target is not None:
            self._target.saw_first_token(ticket, now)
            if self._demand.queued:
                self.dispatch(now)

    def settle(self, ticket: Ticket, used_units: float | None, now: float) -> None:
        """The request is over. `used_units` is None when it was refused, or never reached a replica."""
        demand = self._demand
        if demand.queued:
            self._waiting.discard(ticket)
        if used_units and ticket.lane is not None and not ticket.streaming:
            ticket.lane.prefilled(ticket, now, False)
        self._unbook(ticket, now)
        if used_units is not None:
            demand.settled_units += used_units
            demand.arrived_units += used_units - ticket.arrived_units
            self._outlook.settled_units += used_units
            if demand.queued:
                self.queues[ticket.rank].charge(ticket, used_units - ticket.arrived_units)
        if demand.queued:
            self.dispatch(now)

    def tick(self, now: float) -> None:
        """Call a few times a second: it ends waits that are past their deadlines."""
        self._count_inflight(0, now)
        self._outlook.tick(now, saturated=self._demand.queued > 0)
        if not self._demand.queued:
            return
        self.dispatch(now)
        for ticket in self._overdue(now):
            self._turn_away(ticket, refusals.timed_out(self.pool, now - ticket.queued_at))
        displaced = self._waiting.displaced()
        versions = {None, *(r.version for r in self.pool.replicas.values())} if displaced else set()
        for ticket in displaced:
            outdated = ticket.version not in versions and bool(self.router.ready)
            if ticket.lane is None and (outdated or now > ticket.deadline):
                self._waiting.discard(ticket)
                ticket.refusal = refusals.stranded(outdated)
                ticket.notify()

    def dispatch(self, now: float) -> None:
        """Gives free room to those who wait, in order."""
        for line in list(self._waiting.moving.values()):
            while line and self._place(ticket := next(iter(line)), now):
                ticket.notify()
        for rank, queue in self.queues.items():
            if rank == BATCH:
                self._resume_batch(now)
            while (head := queue.head()) is not None:
                if self._paced(head, now) or not self._place(head, now):
                    return  # nobody may pass it, or a wide request would never run
                head.notify()

    def _place(self, ticket: Ticket, now: float) -> bool:
        """Takes a waiting ticket out of its line, with a lane or a refusal, if there is room for it."""
        lane = self.router.pick(ticket, self.cost, now) or self._take_from_batch(ticket, now)
        if lane is None:
            return False
        if ticket not in self.queues[ticket.rank]:
            self._waiting.discard(ticket)
            self._unbook(ticket, now)
        elif self._in_time(ticket, lane, now):
            self._waiting.serve(ticket)
            ticket.waited_s = now - ticket.queued_at
            if ticket.waited_s > ON_TIME_S and ticket.rank != BATCH:
                self._demand.late += 1
                self._demand.late_units += ticket.units
        else:
            self._waiting.discard(ticket)
            self._refuse(ticket, refusals.off_target(self.pool, self._settings))
            return True
        ticket.price(self.cost)
        self._book(ticket, lane, now)
        return True

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        if self._would_miss_target(ticket, now):
            self._refuse(ticket, refusals.off_target(self.pool, self._settings))
            return
        if self._waiting.newcomers >= self._settings.size:
            victim = self._waiting.first_to_shed(ticket)
            if victim is None:
                self._take_from_batch_or_refuse(ticket, now)
                return
            self._turn_away(victim, refusals.full(self.pool))
        self._waiting.add_new(ticket)
        self.dispatch(now)

    def _take_from_batch_or_refuse(self, ticket: Ticket, now: float) -> None:
        """A request that cannot wait may still have a slot that batch work holds."""
        if not self._waiting.any_before(ticket) and (lane := self._take_from_batch(ticket, now)):
            ticket.price(self.cost)
            self._book(ticket, lane, now)
        else:
            self._refuse(ticket, refusals.full(self.pool))

    def _take_from_batch(self, ticket: Ticket, now: float) -> Lane | None:
        """Pauses batch requests on one replica until `ticket` fits. The youngest have least to lose."""
        if ticket.rank == BATCH or not self.running_batch:
            return None
        for lane in self.router.ready:
            if self.router.allows(lane, ticket) and (victims := lane.batch_in_the_way(ticket)):
                for victim in victims:
                    self._waiting.discard(victim)
                    self._unbook(victim, now)
                    victim.deadline = math.inf
                    self._waiting.add_paused(victim)
                    victim.notify()
                return self.router.pick(ticket, self.cost, now)
        return None

    def _resume_batch(self, now: float) -> None:
        for ticket in list(self._waiting.paused):
            if not self.router.has_free_slot or self._paced(ticket, now):
                return
            if self._place(ticket, now):
                ticket.notify()

    def _book(self, ticket: Ticket, lane: Lane, now: float) -> None:
        lane.book(ticket, now)
        self._count_inflight(ticket.sequences, now)
        self.running_batch += ticket.rank == BATCH
        self.router.affinity.remember(ticket, lane)
        self.router.reopen(lane)

    def _unbook(self, ticket: Ticket, now: float) -> None:
        if (lane := ticket.lane) is not None:
            lane.unbook(ticket, now)
            self._count_inflight(-ticket.sequences, now)
            self.running_batch -= ticket.rank == BATCH
            self.router.reopen(lane)

    def _count_inflight(self, change: int, now: float) -> None:
        demand = self._demand
        demand.slot_seconds += demand.inflight * (now - self._now)
        demand.inflight += change
        self._now = now

    def _overdue(self, now: float) -> list[Ticket]:
        """While the model starts from nothing, the usual wait has not begun."""
        if self._is_cold():
            self._cold_at = now
        overdue: list[Ticket] = []
        for rank, queue in self.queues.items():
            limit_s = self._settings.timeout_s
            if self._target is not None and rank != BATCH:
                limit_s = min(limit_s, self._target.ttft_s)
            if now - self._cold_at < limit_s:
                limit_s = max(limit_s, self._settings.start_timeout_s)
            overdue += queue.queued_before(now - limit_s)
        return overdue

    def _is_cold(self) -> bool:
        return self.starts_on_demand and all(
            replica.state in (State.ASLEEP, State.DRAINING)
            or (replica.state is State.STARTING and not replica.restarts)
            for replica in self.pool.replicas.values()
        )

    def _target_of(self, ticket: Ticket) -> Target | None:
        """Batch work has none, and nor has a request that had to wait for the model to start."""
        return None if ticket.rank == BATCH or ticket.queued_at <= self._cold_at else self._target

    def _in_time(self, ticket: Ticket, lane: Lane, now: float) -> bool:
        target = self._target_of(ticket)
        return not target or target.admits(ticket, lane, ticket.prefill(self.cost, ticket.cached_tokens), now)

    def _would_miss_target(self, ticket: Ticket, now: float) -> bool:
        target = self._target_of(ticket)
        if target is None or not self.router.ready:
            return False
        wait_s, own_s = (
            self._outlook.seconds_for(self._waiting.units_before(ticket)),
            ticket.prefill(self.cost),
        )
        if self._paced(ticket, now):  # it waits for prompts to be read, not for answers to end
            wait_s = wait_s * own_s / ticket.units + target.backlog_s(ticket)
        return wait_s > 0 and wait_s + own_s > target.aim_s

    def _paced(self, ticket: Ticket, now: float) -> bool:
        return self._target is not None and self._settings.size > 0 and self._target.holds_back(ticket, now)

    def _turn_away(self, ticket: Ticket, refusal: Refusal) -> None:
        self._waiting.discard(ticket)
        self._refuse(ticket, refusal)
        ticket.notify()

    def _refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        refusal.retry_after_s = self._outlook.retry_after_s(self._waiting.units_down_to(ticket.rank))
        ticket.refusal = refusal
        self._demand.refused += 1
        self._demand.refused_units += ticket.units

    def _replica_changed(self, replica: Replica) -> None:
        self.router.update(replica)
        if replica.state is State.READY and self._demand.queued:
            self.dispatch(max(self._now, replica.since))
