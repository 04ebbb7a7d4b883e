"""Everyone who waits for a slot: new requests by class, answers between replicas, and paused batch work."""

from collections import OrderedDict

from fleet.demand import Demand
from gateway.admission.fair_queue import FairQueue
from gateway.routing.reservation import BATCH, CLASS_NAMES, Reservation


class WaitQueues:
    """A reservation is in one of its queues at most, and the demand figures count it while it is."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self.queues = {priority: FairQueue() for priority in sorted(CLASS_NAMES)}
        # Answers between replicas go before everyone, by the version that each must stay within.
        self.moving: dict[str | None, OrderedDict[Reservation, None]] = {}
        self.paused: dict[Reservation, None] = {}

    @property
    def newcomers(self) -> int:
        return sum(queue.count for queue in self.queues.values())

    def displaced(self) -> list[Reservation]:
        return [reservation for line in (*self.moving.values(), self.paused) for reservation in line]

    def add_new(self, reservation: Reservation) -> None:
        self.queues[reservation.priority].push(reservation)
        self._count(reservation, 1)

    def add_moving(self, reservation: Reservation) -> None:
        line = self.moving.setdefault(reservation.version, OrderedDict())
        if reservation not in line:
            line[reservation] = None
            self._count(reservation, 1)

    def add_paused(self, reservation: Reservation) -> None:
        self.paused[reservation] = None
        self._count(reservation, 1)

    def serve(self, reservation: Reservation) -> None:
        """Takes it out of its class's queue, at its tenant's expense."""
        self.queues[reservation.priority].serve(reservation)
        self._count(reservation, -1)

    def discard(self, reservation: Reservation) -> None:
        queue = self.queues[reservation.priority]
        moving = next((line for line in self.moving.values() if reservation in line), None)
        if reservation in queue:
            queue.remove(reservation)
        elif moving is not None:
            del moving[reservation]
            self.moving = {version: line for version, line in self.moving.items() if line}
        elif reservation in self.paused:
            del self.paused[reservation]
        else:
            return
        self._count(reservation, -1)

    def any_before(self, reservation: Reservation) -> bool:
        return any(queue.count for priority, queue in self.queues.items() if priority <= reservation.priority)

    def units_before(self, reservation: Reservation) -> float:
        """About how much would be served before a newcomer."""
        return self.units_down_to(reservation.priority - 1) + self.queues[reservation.priority].units_ahead(
            reservation
        )

    def units_down_to(self, lowest_priority: int) -> float:
        return sum(queue.units for priority, queue in self.queues.items() if priority <= lowest_priority)

    def first_to_shed(self, newcomer: Reservation) -> Reservation | None:
        for priority in range(BATCH, newcomer.priority - 1, -1):
            if victim := self.queues[priority].newest_of_longest(
                newcomer if priority == newcomer.priority else None
            ):
                return victim
        return None

    def _count(self, reservation: Reservation, change: int) -> None:
        self._demand.queued += change
        if reservation.priority == BATCH:
            self._demand.queued_batch += change
            if reservation.deferred:
                self._demand.deferred_queued += change
