"""Everyone who waits for a slot: new requests by class, answers between replicas, and paused batch work."""

from collections import OrderedDict

from fleet.demand import Demand
from gateway.admission.fair_queue import FairQueue
from gateway.admission.ticket import BATCH, CLASS_NAMES, Ticket


class Waiting:
    """A ticket is in one of its lines at most, and the demand figures count it while it is."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self.queues = {rank: FairQueue() for rank in sorted(CLASS_NAMES)}
        # Answers between replicas go before everyone, by the version that each must stay within.
        self.moving: dict[str | None, OrderedDict[Ticket, None]] = {}
        self.paused: dict[Ticket, None] = {}

    @property
    def newcomers(self) -> int:
        return sum(queue.count for queue in self.queues.values())

    def displaced(self) -> list[Ticket]:
        return [ticket for line in (*self.moving.values(), self.paused) for ticket in line]

    def add_new(self, ticket: Ticket) -> None:
        self.queues[ticket.rank].push(ticket)
        self._count(ticket, 1)

    def add_moving(self, ticket: Ticket) -> None:
        line = self.moving.setdefault(ticket.version, OrderedDict())
        if ticket not in line:
            line[ticket] = None
            self._count(ticket, 1)

    def add_paused(self, ticket: Ticket) -> None:
        self.paused[ticket] = None
        self._count(ticket, 1)

    def serve(self, ticket: Ticket) -> None:
        """Takes the head of its class out, at its tenant's expense."""
        self.queues[ticket.rank].serve(ticket)
        self._count(ticket, -1)

    def discard(self, ticket: Ticket) -> None:
        queue = self.queues[ticket.rank]
        moving = next((line for line in self.moving.values() if ticket in line), None)
        if ticket in queue:
            queue.remove(ticket)
        elif moving is not None:
            del moving[ticket]
            self.moving = {version: line for version, line in self.moving.items() if line}
        elif ticket in self.paused:
            del self.paused[ticket]
        else:
            return
        self._count(ticket, -1)

    def any_before(self, ticket: Ticket) -> bool:
        return any(queue.count for rank, queue in self.queues.items() if rank <= ticket.rank)

    def units_before(self, ticket: Ticket) -> float:
        """About how much would be served before a newcomer."""
        return self.units_down_to(ticket.rank - 1) + self.queues[ticket.rank].units_ahead(ticket)

    def units_down_to(self, lowest_rank: int) -> float:
        return sum(queue.units for rank, queue in self.queues.items() if rank <= lowest_rank)

    def first_to_shed(self, newcomer: Ticket) -> Ticket | None:
        for rank in range(BATCH, newcomer.rank - 1, -1):
            if victim := self.queues[rank].newest_of_longest(newcomer if rank == newcomer.rank else None):
                return victim
        return None

    def _count(self, ticket: Ticket, change: int) -> None:
        self._demand.queued += change
        if ticket.rank == BATCH:
            self._demand.queued_batch += change
