"""Takes the place of liveness's network I/O: it sends the real monitor's probes to simulated machines."""

import functools
import math
from collections.abc import Callable, Sequence

from fleet.endpoint import PROBE_PRIORITY
from fleet.known_answer import KnownAnswer
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from liveness.detection.known_answers import PROMPTS
from liveness.detection.silence_tracking import quiet_s
from liveness.health_state import HealthState, ProbeOutcome, hides_ranks
from liveness.monitor import TICK_S, HealthMonitor
from liveness.probes.schedule import ENGINES_SCRAPE_S, GET_TIMEOUT_S, ProbeKind, each_rank, probe_timeout_s
from liveness.restart.restarter import KillOrder
from liveness.settings import LivenessSettings
from loadtests.simulation.machine import SimulatedMachine
from loadtests.simulation.simulator import Simulator
from model_units.batching import Batcher, Job

_ROUND_TRIP_S = 0.002
_SCRAPES_LOST = 0.05
_RIGHT_ANSWERS = tuple(KnownAnswer((prompt,)) for prompt in PROMPTS)
_TOKENS = {
    ProbeKind.PROBE: (12, 1),
    ProbeKind.CHECK: (36, 12),
    ProbeKind.SURVEY: (512, 1),
    ProbeKind.RANK_PROBE: (12, 1),
}


class SimulatedLivenessIO:
    def __init__(
        self,
        sim: Simulator,
        pool: Pool,
        settings: LivenessSettings,
        machines: dict[Replica, SimulatedMachine],
        read_streams: Callable[[Replica], bool],
        kill: Callable[[Replica, KillOrder], None],
    ) -> None:
        self._sim, self._machines, self._read_streams, self._kill = sim, machines, read_streams, kill
        self._pool = pool
        self.monitor = HealthMonitor(
            pool, settings, StateStore(), self, manages=True, to_wall=lambda now: now
        )
        self._review_at = dict.fromkeys(machines, math.inf)
        pool.watchers += [self.monitor.on_replica_change, self.changed]

    def kill(self, replica: Replica, order: KillOrder) -> None:
        self._kill(replica, order)

    def changed(self, replica: Replica) -> None:
        if len(self._machines[replica].ranks) == 1:
            self._plan_review(replica, self._read_streams(replica))
        elif self._review_at[replica] > self._sim.now + TICK_S:  # that review will read all its ranks
            self._plan_review(replica, flowing=False)

    def _plan_review(self, replica: Replica, flowing: bool) -> None:
        """Schedules the next tick at which the replica could need a probe, and skips the ticks before it."""
        machine, now = self._machines[replica], self._sim.now
        due, health = now, self.monitor.health(replica)
        if replica.state is State.READY and health.silence is None:
            if flowing and len(machine.ranks) == 1 and machine.steps_freely:
                self._review_at[replica] = math.inf
                return
            due = health.life_at(replica) + quiet_s(replica, self.monitor.settings)
            if hides_ranks(replica):
                due = min(due, health.scrape.sent_at + ENGINES_SCRAPE_S)
        elif replica.state is State.QUARANTINED:
            return
        tick = (max(now, due) // TICK_S + 1) * TICK_S
        if tick < self._review_at[replica]:
            self._review_at[replica] = tick
            self._sim.at(tick, self._tick, replica, tick)

    def review(self, replica: Replica) -> None:
        flowing = self._read_streams(replica)
        self.monitor.review(replica, self._sim.now)
        self._plan_review(replica, flowing)

    def _tick(self, replica: Replica, tick: float) -> None:
        if tick == self._review_at[replica]:
            self._review_at[replica] = math.inf
            if not self._sim.stalled:
                self.review(replica)

    def send_probe(self, replica: Replica, health: HealthState, kind: ProbeKind, dp_rank: int | None) -> None:
        """It sends what `Prober` would, and records the replies as that does."""
        sim, machine = self._sim, self._machines[replica]

        def end() -> None:
            kind.end(health, dp_rank)
            if kind is not ProbeKind.RANK_PROBE and health is self.monitor.health(replica):
                self.review(replica)

        if kind is ProbeKind.PING:
            self._get(machine, health, False, lambda outcome: health.record_ping(outcome, sim.now), end)
        elif kind is ProbeKind.SCRAPE:
            self._scrape(machine, health, end)
        elif kind is ProbeKind.CHECK:
            self._generate(
                machine,
                health,
                kind,
                each_rank(replica),
                lambda replies: self._checked(replica, health, replies, end),
            )
        elif kind is ProbeKind.PROBE and hides_ranks(replica):
            self._generate(
                machine, health, kind, each_rank(replica), lambda _: self._scrape(machine, health, end)
            )
        else:
            self._generate(machine, health, kind, [dp_rank], lambda _: end())

    def _checked(
        self, replica: Replica, health: HealthState, outcomes: list[ProbeOutcome], end: Callable[[], None]
    ) -> None:
        if set(outcomes) == {ProbeOutcome.ANSWERED}:
            self.monitor.record_answers(replica, health, [_RIGHT_ANSWERS], self._sim.now)
        end()

    def _scrape(self, machine: SimulatedMachine, health: HealthState, then: Callable[[], None]) -> None:
        def record(outcome: ProbeOutcome) -> None:
            if outcome is ProbeOutcome.ANSWERED:
                machine.catch_up()
                progress = {number: _counters(rank.engine) for number, rank in enumerate(machine.ranks)}
                health.record_scrape(machine.replica, progress, self._sim.now)

        lost = self._sim.scrapes_lost or self._sim.random.random() < _SCRAPES_LOST
        self._get(machine, health, lost, record, then)

    def _get(
        self,
        machine: SimulatedMachine,
        health: HealthState,
        lost: bool,
        record: Callable[[ProbeOutcome], None],
        then: Callable[[], None],
    ) -> None:
        outcome = self._failure_to_connect(machine)
        outcome = outcome or (ProbeOutcome.SILENT if lost or machine.blocked else ProbeOutcome.ANSWERED)

        def reply() -> None:
            if health is self.monitor.health(machine.replica):
                record(outcome)
                then()

        self._sim.after(_delay_s(outcome), self._sim.in_gateway, reply)

    def _generate(
        self,
        machine: SimulatedMachine,
        health: HealthState,
        kind: ProbeKind,
        dp_ranks: Sequence[int | None],
        then: Callable[[list[ProbeOutcome]], None],
    ) -> None:
        """Sends one request for each entry of `dp_ranks`, and calls `then` when all have ended."""
        waiting = {Job(*_TOKENS[kind], priority=PROBE_PRIORITY): dp_rank for dp_rank in dp_ranks}
        outcomes: list[ProbeOutcome] = []

        def reply(job: Job, outcome: ProbeOutcome) -> None:
            dp_rank = waiting.pop(job)
            outcomes.append(outcome)
            if health is self.monitor.health(machine.replica):
                self._record(machine, health, kind, outcome, dp_rank)
                if not waiting:
                    then(outcomes)

        def take_answer(job: Job) -> bool:
            if machine.reachable:
                reply(job, ProbeOutcome.ANSWERED)
            return machine.reachable

        def give_up(outcome: ProbeOutcome) -> None:
            for job in list(waiting):
                machine.abort(job)
                reply(job, outcome)

        if failure := self._failure_to_connect(machine):
            self._sim.after(_delay_s(failure), self._sim.in_gateway, give_up, failure)
            return
        if kind is ProbeKind.SURVEY:
            health.slot_tokens = _TOKENS[kind][0]
        for job, dp_rank in waiting.items():
            job.owner = functools.partial(take_answer, job)
            machine.submit(job, dp_rank)
        self._sim.after(probe_timeout_s(health), self._sim.in_gateway, give_up, ProbeOutcome.SILENT)

    def _record(
        self,
        machine: SimulatedMachine,
        health: HealthState,
        kind: ProbeKind,
        outcome: ProbeOutcome,
        dp_rank: int | None,
    ) -> None:
        replica, traits, now = machine.replica, machine.replica.traits, self._sim.now
        if kind is not ProbeKind.RANK_PROBE:
            health.record_probe(replica, outcome, now, dp_rank=dp_rank)
            health.slot_tokens = 0
        if outcome is not ProbeOutcome.ANSWERED:
            return
        if kind is ProbeKind.RANK_PROBE:
            replica.saw_life(now, dp_rank)
        elif kind is ProbeKind.SURVEY:
            traits.prefill_tokens_per_s = _TOKENS[kind][0] / (now - health.slot.sent_at)
            traits.kv_tokens, traits.model_root = machine.hardware.kv_tokens, "model"
            health.survey_at = math.inf
        elif traits.dp_ranks != machine.layout.dp_ranks:
            traits.dp_ranks, traits.takes_dp_rank = machine.layout.dp_ranks, machine.layout.takes_dp_rank
            health.start_watching_ranks(replica)
            self._pool.notify(replica)

    def _failure_to_connect(self, machine: SimulatedMachine) -> ProbeOutcome | None:
        if self._sim.cut_off:
            return ProbeOutcome.UNREACHABLE
        return None if machine.listening else ProbeOutcome.REFUSED


def _delay_s(outcome: ProbeOutcome) -> float:
    return _ROUND_TRIP_S if outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.REFUSED) else GET_TIMEOUT_S


def _counters(engine: Batcher) -> dict[bytes, float]:
    return {b"out": engine.generation_tokens, b"in": engine.prompt_tokens, b"kv": engine.kv_used_tokens}
