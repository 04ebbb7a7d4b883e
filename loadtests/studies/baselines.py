"""Balancers that send each request on at once, and leave the queueing to the engines."""

import itertools

from loadtests.studies.engines import SimulatedFleet, StudyRequest


class LeastRequests:
    def __init__(self, engines: SimulatedFleet) -> None:
        self._engines = engines
        self._loads = [0] * len(engines.batchers)
        self._places: dict[StudyRequest, int] = {}

    def arrive(self, call: StudyRequest, now: float) -> None:
        self._places[call] = index = self._choose(call)
        self._loads[index] += 1
        self._engines.send(index, call)

    def first_token(self, call: StudyRequest, now: float) -> None:
        """Only ends count here."""

    def finish(self, call: StudyRequest, now: float) -> None:
        self._loads[self._places.pop(call)] -= 1

    def tick(self, now: float) -> None:
        """It has no deadlines."""

    def _choose(self, call: StudyRequest) -> int:
        return self._loads.index(min(self._loads))


class RoundRobin(LeastRequests):
    def __init__(self, engines: SimulatedFleet) -> None:
        super().__init__(engines)
        self._turns = itertools.cycle(range(len(engines.batchers)))

    def _choose(self, call: StudyRequest) -> int:
        return next(self._turns)
