"""The requests of one class, served so that tenants share by weight in units.

This is start-time fair queuing: each tenant has a virtual clock, which its admitted work advances, and the
tenant with the earliest clock goes next.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.routing.reservation import Reservation

_TENANTS_LOOKED_AT = 16
_LOOKED_AT_A_TENANT = 8


@dataclass(slots=True)
class _TenantQueue:
    reservations: OrderedDict[Reservation, None] = field(default_factory=OrderedDict)
    units: float = 0.0
    weight: float = 1.0
    clock: float = 0.0
    in_heap: bool = False


class FairQueue:
    def __init__(self) -> None:
        self.count = 0
        self.units = 0.0
        self._clock = 0.0
        self._lines: dict[str, _TenantQueue] = {}
        self._by_adapter: dict[str | None, OrderedDict[Reservation, None]] = {}
        self._heap: list[tuple[float, int, _TenantQueue]] = []
        self._order = itertools.count()
        self._waiting_weight = 0.0

    def __contains__(self, reservation: Reservation) -> bool:
        line = self._lines.get(reservation.tenant)
        return line is not None and reservation in line.reservations

    def push(self, reservation: Reservation) -> None:
        line = self._lines.get(reservation.tenant) or self._lines.setdefault(
            reservation.tenant, _TenantQueue()
        )
        if not line.reservations:
            line.weight = reservation.weight
            self._waiting_weight += line.weight
        line.reservations[reservation] = None
        self._by_adapter.setdefault(reservation.adapter, OrderedDict())[reservation] = None
        line.units += reservation.units
        self.count += 1
        self.units += reservation.units
        if not line.in_heap:
            line.clock, line.in_heap = max(line.clock, self._clock), True  # idle time earns no credit
            heapq.heappush(self._heap, (line.clock, next(self._order), line))

    def head(self) -> Reservation | None:
        heap = self._heap
        while heap:
            clock, _, line = heap[0]
            if not line.reservations:
                line.in_heap = False
                heapq.heappop(heap)
            elif clock != line.clock:
                heapq.heapreplace(heap, (line.clock, next(self._order), line))
            else:
                return next(iter(line.reservations))
        return None

    def next_up(self) -> list[Reservation]:
        """The first few requests of the first few tenants, in the order that they would be served."""
        lines = (line for _, _, line in self._heap if line.reservations)
        turns: list[tuple[float, Reservation]] = []
        for line in heapq.nsmallest(_TENANTS_LOOKED_AT, lines, key=lambda line: line.clock):
            clock = line.clock
            for reservation in itertools.islice(line.reservations, _LOOKED_AT_A_TENANT):
                turns.append((clock, reservation))
                clock += reservation.units / line.weight
        return [reservation for _, reservation in sorted(turns, key=lambda turn: turn[0])]

    def oldest_for(self, adapter: str | None) -> Reservation | None:
        """None stands for the base model."""
        return next(iter(self._by_adapter.get(adapter, ())), None)

    def serve(self, reservation: Reservation) -> None:
        """Takes it out, at its tenant's expense."""
        self._clock = max(self._clock, self._lines[reservation.tenant].clock)
        self.charge(reservation, reservation.units)
        self.remove(reservation)

    def charge(self, reservation: Reservation, units: float) -> None:
        """Also corrects an estimate, so that a tenant gains nothing by making its requests look small."""
        line = self._lines.get(reservation.tenant)
        if line is not None and self.count:
            line.clock += units / reservation.weight

    def remove(self, reservation: Reservation) -> None:
        line = self._lines[reservation.tenant]
        del line.reservations[reservation]
        del self._by_adapter[reservation.adapter][reservation]
        if not self._by_adapter[reservation.adapter]:
            del self._by_adapter[reservation.adapter]
        self.count -= 1
        line.units = line.units - reservation.units if line.reservations else 0.0
        self.units = self.units - reservation.units if self.count else 0.0
        if not line.reservations:
            self._waiting_weight = self._waiting_weight - line.weight if self.count else 0.0

    def units_ahead(self, reservation: Reservation) -> float:
        """About how much of this queue would be served before a newcomer."""
        line = self._lines.get(reservation.tenant)
        if line is None or not line.reservations:
            return 0.0
        return min(self.units, line.units * self._waiting_weight / line.weight)

    def newest_of_longest(self, newcomer: Reservation | None) -> Reservation | None:
        """The newest request of the tenant with most waiting, unless the newcomer's tenant has as many."""
        longest = max(
            (line for _, _, line in self._heap), key=lambda line: len(line.reservations), default=None
        )
        if longest is None or not longest.reservations:
            return None
        if newcomer is not None:
            own = self._lines.get(newcomer.tenant)
            if (len(own.reservations) if own else 0) + 1 >= len(longest.reservations):
                return None
        return next(reversed(longest.reservations))

    def queued_before(self, time: float) -> Iterator[Reservation]:
        for _, _, line in self._heap:
            yield from itertools.takewhile(
                lambda reservation: reservation.queued_at < time, line.reservations
            )
