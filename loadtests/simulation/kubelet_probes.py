"""The usual liveness probes, watching the same replicas. They count their verdicts and kill nothing.

Each is a kubelet probe, set to act about as fast as Tidegate does: every 10 s, with a timeout of
10 s, and a kill at the third failure in a row. It runs on the replica's node, so the gateway's stalls
and cuts do not touch it, and it has the benefit of the slot that the gateway keeps free. It names
no data-parallel rank, so the server chooses one.
"""

from dataclasses import dataclass

from fleet.endpoint import PROBE_PRIORITY
from loadtests.simulation.counts import SimulationCounts
from loadtests.simulation.machine import START_UP_S, SimulatedMachine
from loadtests.simulation.simulator import Simulator
from model_units.batching import Job

PERIOD_S = 10.0
_FAILURES = 3
KUBELET_PROBES: dict[str, int | None] = {
    "health": None,
    "generation": 0,
    "priority_generation": PROBE_PRIORITY,
}
"""The priority of each one's one-token generation, or None for GET /health."""


@dataclass(slots=True)
class _KubeletProbe:
    name: str
    priority: int | None
    waiting: bool = False
    job: Job | None = None
    failures: int = 0
    rests_until: float = 0.0  # a replica that it had killed would be loading

    def answered(self) -> bool:
        self.waiting, self.job = False, None
        return True


class KubeletProbes:
    def __init__(self, sim: Simulator, machine: SimulatedMachine, counts: SimulationCounts) -> None:
        self._sim, self._machine, self._counts = sim, machine, counts
        self._probes = [_KubeletProbe(name, priority) for name, priority in KUBELET_PROBES.items()]
        self._all_passed = True

    def api_unblocked(self) -> None:
        for probe in self._probes:
            if probe.priority is None:
                probe.answered()

    def probe(self) -> None:
        machine = self._machine
        # With a free slot and no prompt ahead of it, a probe is answered within a step.
        troubled = machine.blocked or not machine.steps_freely
        if (self._all_passed and not troubled) or not machine.listening:
            return
        self._all_passed = not troubled
        for probe in self._probes:
            self._score(probe)
            if probe.priority is None:
                probe.waiting = machine.blocked
            elif troubled:
                probe.waiting, probe.job = True, Job(12, 1, probe.priority, owner=probe.answered)
                machine.submit(probe.job, remote=False)
            else:
                probe.failures = 0

    def hang_ended(self) -> None:
        """Tidegate's kill cuts the hang short, so a probe that had begun to fail counts as a catch."""
        for probe in self._probes:
            self._counts.misses[probe.name] += not probe.waiting
        self._probes = [_KubeletProbe(name, priority) for name, priority in KUBELET_PROBES.items()]

    def _score(self, probe: _KubeletProbe) -> None:
        now = self._sim.now
        probe.failures = probe.failures + 1 if probe.waiting and now >= probe.rests_until else 0
        if probe.job:
            self._machine.abort(probe.job)
        probe.answered()
        if probe.failures == _FAILURES and self._machine.hung_at is None:
            self._counts.false_kills[probe.name] += 1
            probe.failures, probe.rests_until = 0, now + START_UP_S
