"""Takes the place of liveness's network I/O: it sends the real monitor's probes to simulated machines."""

import math
from collections.abc import Callable

from fleet.endpoint import PROBE_RANK
from fleet.known_answer import KnownAnswer
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from liveness.detection.known_answers import PROMPTS
from liveness.detection.silence_tracking import quiet_s
from liveness.health_state import HealthState, ProbeOutcome
from liveness.monitor import TICK_S, HealthMonitor
from liveness.probes.schedule import GET_TIMEOUT_S, ProbeKind, probe_timeout_s
from liveness.restart.restarter import KillOrder
from liveness.settings import LivenessSettings
from loadtests.simulation.machine import SimulatedMachine
from loadtests.simulation.simulator import Simulator
from model_units.batching import Job

_ROUND_TRIP_S = 0.002
_SCRAPES_LOST = 0.05
_RIGHT_ANSWERS = tuple(KnownAnswer((prompt,)) for prompt in PROMPTS)
_TOKENS = {ProbeKind.PROBE: (12, 1), ProbeKind.CHECK: (36, 12), ProbeKind.SURVEY: (512, 1)}


class SimulatedLivenessIO:
    def __init__(
        self,
        sim: Simulator,
        pool: Pool,
        settings: LivenessSettings,
        machines: dict[Replica, SimulatedMachine],
        read_streams: Callable[[SimulatedMachine], bool],
        kill: Callable[[Replica, KillOrder], None],
    ) -> None:
        self._sim, self._machines, self._read_streams, self._kill = sim, machines, read_streams, kill
        self.monitor = HealthMonitor(
            pool, settings, StateStore(), self, manages=True, to_wall=lambda now: now
        )
        self._review_at = dict.fromkeys(machines, math.inf)
        pool.watchers += [self.monitor.on_replica_change, self.changed]

    def kill(self, replica: Replica, order: KillOrder) -> None:
        self._kill(replica, order)

    def changed(self, replica: Replica) -> None:
        """Schedules the next tick at which the replica could be silent, and skips the ticks before it."""
        machine, now = self._machines[replica], self._sim.now
        machine.catch_up()
        flowing = self._read_streams(machine)
        due = now
        if replica.state is State.READY and self.monitor.health(replica).silence is None:
            if flowing and not machine.has_prompts:
                self._review_at[replica] = math.inf
                return
            due = max(now, replica.last_life + quiet_s(replica, self.monitor.settings))
        elif replica.state is State.QUARANTINED:
            return
        tick = (due // TICK_S + 1) * TICK_S
        if tick < self._review_at[replica]:
            self._review_at[replica] = tick
            self._sim.at(tick, self._tick, replica, tick)

    def review(self, replica: Replica) -> None:
        machine = self._machines[replica]
        machine.catch_up()
        self._read_streams(machine)
        self.monitor.review(replica, self._sim.now)
        self.changed(replica)

    def _tick(self, replica: Replica, tick: float) -> None:
        if tick == self._review_at[replica]:
            self._review_at[replica] = math.inf
            if not self._sim.stalled:
                self.review(replica)

    def send_probe(self, replica: Replica, health: HealthState, kind: ProbeKind, dp_rank: int | None) -> None:
        sim, machine = self._sim, self._machines[replica]
        if sim.cut_off or not machine.listening:
            outcome = ProbeOutcome.UNREACHABLE if sim.cut_off else ProbeOutcome.REFUSED
            delay_s = GET_TIMEOUT_S if sim.cut_off else _ROUND_TRIP_S
        elif kind in _TOKENS:
            self._generate(machine, health, kind)
            return
        else:
            lost = kind is ProbeKind.SCRAPE and (sim.scrapes_lost or sim.random.random() < _SCRAPES_LOST)
            outcome = ProbeOutcome.SILENT if lost or machine.blocked else ProbeOutcome.ANSWERED
            delay_s = _ROUND_TRIP_S if outcome is ProbeOutcome.ANSWERED else GET_TIMEOUT_S
        sim.after(delay_s, sim.in_gateway, self._end, machine, health, kind, outcome)

    def _generate(self, machine: SimulatedMachine, health: HealthState, kind: ProbeKind) -> None:
        job = Job(*_TOKENS[kind], priority=PROBE_RANK)

        def answered() -> bool:
            if machine.reachable:
                job.owner = None
                self._end(machine, health, kind, ProbeOutcome.ANSWERED)
            return job.owner is None

        def expired() -> None:
            if job.owner:
                machine.abort(job)
                self._end(machine, health, kind, ProbeOutcome.SILENT)

        job.owner = answered
        health.slot_tokens = job.prompt_tokens if kind is ProbeKind.SURVEY else 0
        machine.submit(job)
        self._sim.after(probe_timeout_s(health), self._sim.in_gateway, expired)

    def _end(
        self, machine: SimulatedMachine, health: HealthState, kind: ProbeKind, outcome: ProbeOutcome
    ) -> None:
        replica, now = machine.replica, self._sim.now
        if health is not self.monitor.health(replica):
            return
        kind.end(health)
        answered = outcome is ProbeOutcome.ANSWERED
        if kind is ProbeKind.PING:
            health.record_ping(outcome, now)
        elif kind is not ProbeKind.SCRAPE:
            health.record_probe(replica, outcome, now)
        elif answered:
            machine.catch_up()
            engine = machine.engine
            figures = {b"out": engine.generation_tokens, b"in": engine.prompt_tokens}
            health.record_scrape(replica, {0: {**figures, b"kv": engine.kv_used_tokens}}, now)
        if answered and kind is ProbeKind.CHECK:
            self.monitor.record_answers(replica, health, [_RIGHT_ANSWERS], now)
        elif answered and kind is ProbeKind.SURVEY:
            replica.traits.prefill_tokens_per_s = health.slot_tokens / (now - health.slot.sent_at)
            replica.traits.kv_tokens = machine.hardware.kv_tokens
            health.survey_at, health.slot_tokens = math.inf, 0
        self.review(replica)
