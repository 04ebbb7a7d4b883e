"""Admission for one model: gives each request a slot, a place in the queue or a refusal, and counts demand.

No method awaits, so its counts are never seen half changed. Whatever a reservation holds or waits for,
`settle` gives it back, once.
"""

import math

from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.admission import refusals
from gateway.admission.fair_queue import FairQueue
from gateway.admission.latency_target import LatencyTarget
from gateway.admission.on_time_counter import OnTimeCounter
from gateway.admission.wait_estimator import QueueWaitEstimator
from gateway.admission.wait_queues import WaitQueues
from gateway.errors import GatewayError
from gateway.routing.reservation import BATCH, ReplicaLoad, Reservation
from gateway.routing.router import Router
from gateway.settings import QueueSettings
from model_units.cost import CostModel

_MOST_MISSES = 16  # of moved requests that find no room, before the rest are left for the next time


class AdmissionController:
    def __init__(self, pool: Pool, cost: CostModel, settings: QueueSettings | None = None) -> None:
        self.pool = pool
        self.cost = cost
        self.starts_on_demand = False  # whether a request can bring replicas where there are none
        self.running_batch = 0
        self.router = Router(pool)
        self.on_time = OnTimeCounter(pool.demand)
        self._demand = pool.demand
        self._waiting = WaitQueues(pool.demand)
        self.queues = self._waiting.queues
        self._wait_estimator = QueueWaitEstimator(self.router)
        self._target: LatencyTarget | None = None
        self._cold_at = -math.inf
        self._now = 0.0
        self.configure(settings or QueueSettings())
        pool.watchers.append(self._replica_changed)

    def configure(self, settings: QueueSettings) -> None:
        self._settings, ttft_s = settings, settings.target_ttft_s
        if ttft_s is None:
            self._target = None
        elif self._target is None or self._target.ttft_s != ttft_s:
            self._target = LatencyTarget(ttft_s, self.router)

    @property
    def has_target(self) -> bool:
        return self._target is not None

    @property
    def aim_s(self) -> float:
        """The time to the first token that it admits requests for."""
        return math.inf if self._target is None else self._target.aim_s

    def offer(self, reservation: Reservation, now: float, wait: bool = True) -> None:
        """A new request. Afterwards it has a replica, or a refusal, or it waits to be notified of one."""
        reservation.queued_at = now
        demand, target = self._demand, self._target
        if demand.queued and self.router.has_free_slot:
            self.dispatch(now)  # whoever still waits after this does not fit, and may be passed
        paced = target is not None and wait and self._paced(reservation, now)
        load = None if paced else self.router.pick(reservation, self.cost, now)
        reservation.price(self.cost)
        if not reservation.arrived_units:  # or else it is back from the hosted provider, and was counted
            reservation.arrived_units = reservation.units
            if not reservation.deferred:
                demand.arrived += 1
                demand.arrived_units += reservation.units
            if reservation.priority != BATCH:
                demand.prefill_units += reservation.prefill_units
                demand.prefill_units_squared += reservation.prefill_units * reservation.prefill_units
        if load is None and wait:
            self._enqueue(reservation, now)
        elif load is None:
            self._take_from_batch_or_refuse(reservation, now)
        elif target is None or self._in_time(reservation, load, now):
            self._assign(reservation, load, now)
            if demand.queued:
                self.queues[reservation.priority].charge(reservation, reservation.units)
        else:
            self._refuse(reservation, refusals.off_target(self.pool, self._settings))

    def requeue(self, reservation: Reservation, deadline: float, now: float) -> None:
        """Its replica has failed it. It gives up its place there, and goes first for another."""
        self._waiting.discard(reservation)
        self._release(reservation, now)
        reservation.first_token_at = 0.0
        self.relocate(reservation, deadline, now)

    def relocate(self, reservation: Reservation, deadline: float, now: float) -> None:
        """It keeps its place, if it has one, until another replica has room for it."""
        reservation.deadline = deadline
        self._waiting.add_moving(reservation)
        self.dispatch(now)

    def withdraw(self, reservation: Reservation) -> None:
        """It stops waiting, and keeps the place that it has, if any."""
        self._waiting.discard(reservation)
        if self.router.blocked is reservation:
            self.router.stop_holding_back()

    def set_remote_prefill(self, reservation: Reservation, is_remote: bool, now: float) -> None:
        """A prefill replica takes over reading its prompt, or hands that back. The demand moves with it."""
        if is_remote == (reservation.remote_units > 0):
            return
        units = -reservation.prefill_units if is_remote else reservation.remote_units
        reservation.remote_units, reservation.was_first_in_line = max(0.0, -units), False
        reservation.arrived_units += units
        if not reservation.deferred:
            self._demand.arrived_units += units
        if reservation.priority != BATCH:
            self._demand.prefill_units += units
            self._demand.prefill_units_squared += units * abs(units)
        if reservation.load is not None:
            reservation.prefill_units = max(0.0, units)
            reservation.load.add_prefill(reservation, units, now)

    def first_token(self, reservation: Reservation, now: float) -> None:
        """A stream has begun, which shows how far its replica has got."""
        reservation.first_token_at = now
        if reservation.load is not None:
            reservation.load.prefilled(reservation, now, just_now=True)
            reservation.load.first_token_at = now
        if self._target is not None:
            self._target.saw_first_token(reservation, now)
            if self._demand.queued:
                self.dispatch(now)

    def found_first_token(self, reservation: Reservation, at: float, latest_at: float) -> None:
        """An answer that does not stream began at about `at`, and no later than `latest_at`."""
        reservation.first_token_at = at
        if self._target is not None:
            self._target.saw_first_token(reservation, latest_at)

    def found_tokenless(self, load: ReplicaLoad, tokenless: list[Reservation], at: float, now: float) -> None:
        """By the replica's metrics, these had no first token at that time. Their prompts are its backlog."""
        unread_s = 0.0
        for reservation in tokenless:
            reservation.tokenless_at = at
            unread_s += reservation.prefill_units
            if not (reservation.streaming or load.reports_timing):
                self.on_time.saw_no_token(reservation, at)
        for reservation in load.reservations:
            if reservation.sent_at > at:
                unread_s += reservation.prefill_units
        if load.inflight:  # other gateways are taken to have as much unread for each of their sequences
            unread_s *= 1 + load.inflight_elsewhere / load.inflight
            load.prefill_until = at + unread_s / load.replica.capacity
        if self._demand.queued:
            self.dispatch(now)

    def settle(self, reservation: Reservation, used_units: float | None, now: float) -> None:
        """The request is over. `used_units` is None when it was refused, or never reached a replica."""
        demand = self._demand
        if demand.queued:
            self.withdraw(reservation)
        if used_units and reservation.load is not None and not reservation.streaming:
            reservation.load.prefilled(reservation, now, False)
        self._release(reservation, now)
        if used_units is not None:
            if reservation.remote_units:
                used_units = max(0.0, used_units - reservation.remote_units)
            if not reservation.deferred:
                demand.settled_units += used_units
                demand.arrived_units += used_units - reservation.arrived_units
            self._wait_estimator.settled_units += used_units
            if demand.queued:
                self.queues[reservation.priority].charge(reservation, used_units - reservation.arrived_units)
        if demand.queued:
            self.dispatch(now)

    def tick(self, now: float) -> None:
        """Call a few times a second: it ends waits that are past their deadlines."""
        self._count_inflight(0, False, now)
        self._measure_pressure(now)
        self._wait_estimator.tick(now, saturated=self._demand.queued > 0)
        if not self._demand.queued:
            return
        self.dispatch(now)
        for reservation in self._overdue(now):
            self._refuse_waiting(
                reservation,
                refusals.timed_out(self.pool, now - reservation.queued_at, self._lacked_adapter(reservation)),
            )
        displaced = self._waiting.displaced()
        versions = {None, *(r.version for r in self.pool.replicas.values())} if displaced else set()
        for reservation in displaced:
            outdated = reservation.version not in versions and bool(self.router.ready)
            if reservation.load is None and (outdated or now > reservation.deadline):
                self.withdraw(reservation)
                reservation.refusal = refusals.stranded(outdated)
                reservation.notify()

    def dispatch(self, now: float) -> None:
        """Gives free room to those who wait, in order."""
        for line in list(self._waiting.moving.values()):
            self._place_moving(list(line), now)
        for priority, queue in self.queues.items():
            if priority == BATCH:
                self._resume_batch(now)
            if queue.count and not self._place_queued(queue, now):
                return

    def _place_moving(self, reservations: list[Reservation], now: float) -> None:
        misses = 0
        lacking_slots: set[str | None] = set()  # adapters
        for reservation in reservations:
            if reservation.adapter in lacking_slots or self._place(reservation, now):
                continue
            if not self.router.has_free_slot:
                return
            if reservation.adapter is not None:
                lacking_slots.add(reservation.adapter)
                self.router.hold_back_for(reservation)
            elif (misses := misses + 1) >= _MOST_MISSES:
                return

    def _place_queued(self, queue: FairQueue, now: float) -> bool:
        """Says whether there may be room left for a lower class."""
        router = self.router
        if (blocked := router.blocked) is not None and blocked in queue and not self._paced(blocked, now):
            self._place_with_its_adapter(blocked, queue, now)
        while (head := queue.head()) is not None:
            if self._paced(head, now):
                return False
            if not self._place_with_its_adapter(head, queue, now):
                if not router.has_free_slot:
                    return False
                router.hold_back_for(head)
                if not (router.has_slot_for_others() and self._place_one_behind(head, queue, now)):
                    break
        return True

    def _place_one_behind(self, head: Reservation, queue: FairQueue, now: float) -> bool:
        """The head does not fit anywhere, so a smaller request may pass it."""
        too_large = [head]
        behind = queue.next_up()
        if head.adapter is not None:  # any number may wait for an adapter slot, and these need none
            running = {adapter for load in self.router.ready if load.open for adapter in load.adapters}
            behind += [oldest for each in (None, *sorted(running)) if (oldest := queue.oldest_for(each))]
        for reservation in behind:
            if not any(reservation.is_no_smaller_than(other) for other in too_large):
                if self._place_with_its_adapter(reservation, queue, now):
                    return True
                too_large.append(reservation)
        return False

    def _place_with_its_adapter(self, reservation: Reservation, queue: FairQueue, now: float) -> bool:
        """Others that wait for its adapter go with it, or each would need an adapter slot in its own turn."""
        if not self._place(reservation, now):
            return False
        while (
            reservation.adapter is not None and (other := queue.oldest_for(reservation.adapter)) is not None
        ):
            if self._paced(other, now) or not self._place(other, now):
                break
        return True

    def _place(self, reservation: Reservation, now: float) -> bool:
        """Takes a waiting reservation out of its queue, and notifies it, if there is room for it."""
        load = self.router.pick(reservation, self.cost, now) or self._take_from_batch(reservation, now)
        if load is None:
            return False
        is_new = reservation in self.queues[reservation.priority]
        if not is_new:
            self.withdraw(reservation)
            self._release(reservation, now)
        elif self._in_time(reservation, load, now):
            self._waiting.serve(reservation)
            self.withdraw(reservation)
            reservation.waited_s = now - reservation.queued_at
        else:
            self._refuse_waiting(reservation, refusals.off_target(self.pool, self._settings))
            return True
        reservation.price(self.cost)
        self._assign(reservation, load, now)
        if is_new:
            self.on_time.saw_no_token(reservation, now)
        reservation.notify()
        return True

    def _enqueue(self, reservation: Reservation, now: float) -> None:
        if self._would_miss_target(reservation, now):
            self._refuse(reservation, refusals.off_target(self.pool, self._settings))
            return
        if self._waiting.newcomers >= self._settings.size:
            victim = self._waiting.first_to_shed(reservation)
            if victim is None:
                self._take_from_batch_or_refuse(reservation, now)
                return
            self._refuse_waiting(victim, refusals.full(self.pool))
        self._waiting.add_new(reservation)
        self.dispatch(now)

    def _take_from_batch_or_refuse(self, reservation: Reservation, now: float) -> None:
        """A request that cannot wait may still have a slot that batch work holds."""
        if not self._waiting.any_before(reservation) and (load := self._take_from_batch(reservation, now)):
            reservation.price(self.cost)
            self._assign(reservation, load, now)
        else:
            self._refuse(reservation, refusals.full(self.pool))

    def _take_from_batch(self, reservation: Reservation, now: float) -> ReplicaLoad | None:
        """Pauses batch requests on one replica until `reservation` fits. The youngest have least to lose."""
        if reservation.priority == BATCH or not self.running_batch:
            return None
        for load in self.router.ready:
            if victims := self.router.batch_in_the_way(load, reservation):
                for victim in victims:
                    self.withdraw(victim)
                    self._release(victim, now)
                    victim.deadline = math.inf
                    self._waiting.add_paused(victim)
                    victim.notify()
                return self.router.pick(reservation, self.cost, now)
        return None

    def _resume_batch(self, now: float) -> None:
        for reservation in list(self._waiting.paused):
            if not self.router.has_free_slot or self._paced(reservation, now):
                return
            if not self._place(reservation, now) and reservation.adapter is not None:
                self.router.hold_back_for(reservation)

    def _assign(self, reservation: Reservation, load: ReplicaLoad, now: float) -> None:
        load.reserve(reservation, now)
        self._count_inflight(reservation.sequences, reservation.deferred, now)
        self.running_batch += reservation.priority == BATCH
        self.router.affinity.remember(reservation, load)
        self.router.reopen(load)

    def _release(self, reservation: Reservation, now: float) -> None:
        if (load := reservation.load) is not None:
            load.release(reservation, now)
            self._count_inflight(-reservation.sequences, reservation.deferred, now)
            self.running_batch -= reservation.priority == BATCH
            self.router.reopen(load)

    def _count_inflight(self, change: int, deferred: bool, now: float) -> None:
        demand = self._demand
        demand.slot_seconds += (demand.inflight - demand.deferred_inflight) * (now - self._now)
        demand.inflight += change
        if deferred:
            demand.deferred_inflight += change
        self._now = now

    def _measure_pressure(self, now: float) -> None:
        """Of this gateway's own requests, so that the gateways' figures add up."""
        backlog_s = kv_replicas = 0.0
        if self._demand.inflight:
            for load in self.router.ready:
                if load.inflight:
                    traits, share = (
                        load.replica.traits,
                        load.inflight / (load.inflight + load.inflight_elsewhere),
                    )
                    backlog_s += max(0.0, load.prefill_until - now) * share
                    if room := traits.kv_tokens:
                        kv_replicas += load.kv_tokens / (room * traits.dp_ranks)
        self._demand.prefill_backlog_s, self._demand.kv_replicas = backlog_s, kv_replicas

    def _overdue(self, now: float) -> list[Reservation]:
        """While the model starts from nothing, the usual wait has not begun."""
        if self._is_cold():
            self._cold_at = now
        overdue: list[Reservation] = []
        for priority, queue in self.queues.items():
            limit_s = self._settings.timeout_s
            if self._target is not None and priority != BATCH:
                limit_s = min(limit_s, self._target.ttft_s)
            if now - self._cold_at < limit_s:
                limit_s = max(limit_s, self._settings.start_timeout_s)
            overdue += queue.queued_before(now - limit_s)
        return overdue

    def _lacked_adapter(self, reservation: Reservation) -> str | None:
        return reservation.adapter if self.router.has_free_slot else None

    def _is_cold(self) -> bool:
        return self.starts_on_demand and all(
            replica.state in (State.ASLEEP, State.DRAINING)
            or (replica.state is State.STARTING and not replica.restarts)
            for replica in self.pool.replicas.values()
        )

    def _target_of(self, reservation: Reservation) -> LatencyTarget | None:
        """Batch work has none, and nor has a request that had to wait for the model to start."""
        return (
            None if reservation.priority == BATCH or reservation.queued_at <= self._cold_at else self._target
        )

    def _in_time(self, reservation: Reservation, load: ReplicaLoad, now: float) -> bool:
        target = self._target_of(reservation)
        return not target or target.admits(
            reservation, load, reservation.prefill(self.cost, reservation.cached_tokens), now
        )

    def _would_miss_target(self, reservation: Reservation, now: float) -> bool:
        target = self._target_of(reservation)
        if target is None or not self.router.ready:
            return False
        wait_s, own_s = (
            self._wait_estimator.seconds_for(self._waiting.units_before(reservation)),
            reservation.prefill(self.cost),
        )
        if self._paced(reservation, now):  # it waits for prompts to be read, not for answers to end
            wait_s = wait_s * own_s / reservation.units + target.backlog_s(reservation)
        return wait_s > 0 and wait_s + own_s > target.aim_s

    def _paced(self, reservation: Reservation, now: float) -> bool:
        return (
            self._target is not None and self._settings.size > 0 and self._target.holds_back(reservation, now)
        )

    def _refuse_waiting(self, reservation: Reservation, refusal: GatewayError) -> None:
        self.withdraw(reservation)
        self._refuse(reservation, refusal)
        reservation.notify()

    def _refuse(self, reservation: Reservation, refusal: GatewayError) -> None:
        refusal.retry_after_s = self._wait_estimator.retry_after_s(
            self._waiting.units_down_to(reservation.priority)
        )
        reservation.refusal = refusal
        if not reservation.deferred:
            self._demand.refused += 1
            self._demand.refused_units += reservation.units

    def _replica_changed(self, replica: Replica) -> None:
        self.router.update(replica)
        if self._demand.queued and replica.state in (State.READY, State.SUSPECT):
            self.dispatch(max(self._now, replica.since))
