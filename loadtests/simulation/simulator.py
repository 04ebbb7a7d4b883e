"""The virtual clock and its event queue, with the stalls and network cuts of the gateway's host."""

import heapq
import itertools
import random
from collections.abc import Callable
from typing import Any, Literal

Outage = Literal["stalled", "cut_off", "scrapes_lost"]


class Simulator:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.now = 0.0
        self.stalled = False  # the gateway's process is not running
        self.cut_off = False  # it runs, and no packet passes
        self.scrapes_lost = False
        self._blind_s = self._without_metrics_s = self._counted_until = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._late: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def set_outage(self, outage: Outage, is_on: bool) -> None:
        self._count_outages()
        setattr(self, outage, is_on)

    def watched_s(self, needs_metrics: bool) -> float:
        """A clock that stands still while the gateway cannot see the replicas."""
        self._count_outages()
        return self.now - self._blind_s - needs_metrics * self._without_metrics_s

    def at(self, time: float, action: Callable[..., None], *args: object) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, args))

    def after(self, delay_s: float, action: Callable[..., None], *args: object) -> None:
        self.at(self.now + delay_s, action, *args)

    def now_and_then(self, mean_gap_s: float, action: Callable[[], None]) -> None:
        def again() -> None:
            action()
            self.now_and_then(mean_gap_s, action)

        self.after(self.random.expovariate(1 / mean_gap_s), again)

    def in_gateway(self, action: Callable[..., None], *args: object) -> None:
        """Runs it now, or as soon as the gateway runs again."""
        if self.stalled:
            self._late.append((action, args))
        else:
            action(*args)

    def resume(self) -> None:
        self.set_outage("stalled", False)
        late, self._late = self._late, []
        for action, args in late:
            action(*args)

    def run_until(self, end: float) -> None:
        events = self._events
        while events and events[0][0] <= end:
            time, _, action, args = heapq.heappop(events)
            if time > self.now:
                self.now = time
            action(*args)
        self.now = end

    def _count_outages(self) -> None:
        elapsed_s, self._counted_until = self.now - self._counted_until, self.now
        if self.stalled or self.cut_off:
            self._blind_s += elapsed_s
        elif self.scrapes_lost:
            self._without_metrics_s += elapsed_s
