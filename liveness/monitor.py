"""One pool's liveness. It does no I/O and reads no clock, so a simulation can run it as it is."""

from collections.abc import Callable, Sequence
from typing import Protocol

from fleet.flags import AfterDrain, Flag
from fleet.known_answer import KnownAnswers
from fleet.orders.enforcer import RELEASED
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from liveness.detection import slow_replicas
from liveness.detection.diagnosis import Diagnosis, HealthAction, RestartCause, diagnose, evidence, live_ranks
from liveness.detection.known_answers import ReferenceAnswers, grade
from liveness.detection.silence_tracking import (
    FLOWING_S,
    QUIET_WHEN_IDLE,
    end_silence,
    excuse_network_cut,
    excuse_stall,
    follow_silence,
)
from liveness.health_state import NEVER, AnswerCheck, HealthState, ProbeOutcome
from liveness.probes.schedule import ProbeKind, due_probes
from liveness.restart import budget
from liveness.restart.restarter import KillOrder, Restarter
from liveness.settings import LivenessSettings

TICK_S = 0.25
STALL_S = 1.0
"""A tick that is this late means that the gateway itself was not running."""
UNWATCHED = (State.RESTARTING, State.QUARANTINED, State.ASLEEP)

# Nothing is urgent about a replica that has just shown life, so it is reviewed at one tick in this many.
_ROUTINE_TICKS = 8
_HEARD_LATELY_S = 10.0
_PROBE_NOW_EVERY_S = 0.5
_SETTLED = (State.READY, State.ASLEEP, State.QUARANTINED)


class LivenessIO(Protocol):
    """Both calls return at once. Their results are written into the health state and the pool."""

    def send_probe(
        self, replica: Replica, health: HealthState, kind: ProbeKind, dp_rank: int | None
    ) -> None: ...

    def kill(self, replica: Replica, order: KillOrder) -> None: ...


class HealthMonitor:
    def __init__(
        self,
        pool: Pool,
        settings: LivenessSettings,
        store: StateStore,
        io: LivenessIO,
        manages: bool,
        to_wall: Callable[[float], float],
    ) -> None:
        """`to_wall` turns a `now` into seconds since the epoch, in which budgets are kept."""
        self.settings = settings
        self._pool, self._io, self._manages = pool, io, manages
        self._restarter = Restarter(pool, store, io.kill, to_wall)
        self._references = ReferenceAnswers(store, pool.model)
        self._health: dict[Replica, HealthState] = {}
        self._windows: dict[str, slow_replicas.PaceWindow] = {}
        self._stalled_at = self._compared_at = self._heard_at = self._checked_heard_at = NEVER
        self._mass_hang = False
        self._ticks = 0

    def health(self, replica: Replica) -> HealthState:
        health = self._health.get(replica)
        if health is None or health.started_at != replica.started_at:
            health = self._health[replica] = HealthState(replica.started_at)
            health.must_pass_check = self._must_pass_first(replica)
        return health

    def findings(self, replica: Replica, now: float) -> dict[str, str]:
        """What is wrong with a replica and does not show in its state, by the name of the alert."""
        found, window, health = {}, self._windows.get(replica.id), self._health.get(replica)
        if replica.state is State.READY and window and window.is_slow(now):
            found["slow_replica"] = window.reason
        if replica.state not in UNWATCHED and health and health.outcome is ProbeOutcome.REJECTED:
            found["probe_rejected"] = health.detail
        return found

    def tick(self, now: float) -> None:
        if self._pool.following:  # if this gateway takes over the checks, it starts afresh
            self._health.clear()
            self._windows, self._stalled_at = {}, now
            return
        self._restarter.follow_quarantines(now)
        self._ticks += 1
        quiet_s = self.settings.max_silence_s * QUIET_WHEN_IDLE
        for turn, replica in enumerate(list(self._pool.replicas.values()), self._ticks):
            alive = now - replica.last_life < (FLOWING_S if replica.work else quiet_s)
            if not (alive and turn % _ROUTINE_TICKS and self._is_routine(replica)):
                self.review(replica, now)
        self._watch_for_mass_hang(now)
        if now - self._compared_at >= slow_replicas.ROUND_S:
            self._compared_at = now
            self._compare_pace(now)

    def review(self, replica: Replica, now: float) -> None:
        """Updates a replica's silence, acts on its diagnosis, and sends the probes that are due."""
        pool = self._pool
        if replica.state in UNWATCHED or pool.following or pool.replicas.get(replica.id) is not replica:
            return
        health = self.health(replica)
        if replica.state is State.DRAINING and _is_parked(replica, health):
            end_silence(health, parked_at=now)
            return
        follow_silence(replica, health, self.settings, self._stalled_at, now)
        if health.outcome is not ProbeOutcome.ANSWERED:
            self._check_own_side(replica, health, now)
        if diagnosis := diagnose(replica, health, self.settings, self._manages, self._stalled_at, now):
            self._apply(replica, health, diagnosis, now)
        if Flag.HUNG in replica.flags:
            pool.spare_ranks(replica, live_ranks(replica, health, self.settings, now))
        if replica.state not in UNWATCHED and not replica.exit:
            for kind, dp_rank in due_probes(replica, health, self.settings, now):
                kind.begin(health, now, dp_rank)
                self._io.send_probe(replica, health, kind, dp_rank)

    def probe_now(self, replica: Replica, now: float) -> None:
        """Probes a replica that another gateway suspects."""
        health = self.health(replica)
        if replica.healthy and health.slot.due(_PROBE_NOW_EVERY_S, now):
            ProbeKind.PROBE.begin(health, now)
            self._io.send_probe(replica, health, ProbeKind.PROBE, None)

    def stalled(self, gap_s: float, now: float) -> None:
        """The gateway itself was stalled, so the replicas' silence in that time proves nothing."""
        self._stalled_at = now
        for health in self._health.values():
            excuse_stall(health, gap_s)

    def on_replica_change(self, replica: Replica) -> None:
        """The pool calls it after each change of a replica."""
        self._restarter.on_replica_change(replica)
        if self._pool.replicas.get(replica.id) is not replica or replica.state is State.ASLEEP:
            self._health.pop(replica, None)
        elif replica.healthy and (health := self._health.get(replica)):
            health.drained_for, health.released = None, False
            self._restarter.reset_alerts(health)
        elif replica.state is State.STARTING and (health := self._health.get(replica)):
            health.must_pass_check = self._must_pass_first(replica)  # a pod gets its node after its record

    def record_answers(
        self, replica: Replica, health: HealthState, by_rank: Sequence[KnownAnswers], now: float
    ) -> None:
        """A replica passes only if each of its ranks does."""
        check = health.check
        weights = f"{replica.version} {health.weights}"
        peers = [
            theirs.check.latest
            for peer, theirs in self._health.items()
            if theirs.check.latest
            and peer is not replica
            and (peer.version, theirs.weights) == (replica.version, health.weights)
        ]
        graded = [(each, grade(each, check.passed, peers, self._references.of(weights))) for each in by_rank]
        answers, result = max(graded, key=lambda pair: bool(pair[1].fault))
        if result.new_reference:
            self._references.learn(weights, answers)
        check.record(answers, result.fault, now)
        replica.answers_wrongly = bool(result.fault)
        if not result.fault:
            replica.vouched_at, health.must_pass_check = check.tried_at, False
            replica.traits.known_answers = () if replica.traits.pools else answers

    def restart(self, replica: Replica, reason: str, now: float) -> bool:
        """An operator's restart, which no budget or pause holds back."""
        self._restarter.forget_failures(replica)
        order = KillOrder(reason, RestartCause.OPERATOR)
        return self._restarter.order(replica, self.health(replica), order, now)

    def restart_failed(self, replica: Replica, why: str, now: float) -> None:
        self._restarter.failed(replica, self.health(replica), why, now)

    def release(self, replica: Replica, now: float) -> None:
        """Ends a quarantine, a failed known-answer check, and each drain that a person may end."""
        health, quarantined = self.health(replica), replica.state is State.QUARANTINED
        ended = [flag for flag in replica.drains if flag not in (Flag.SCALE_DOWN, Flag.TERMINATING)]
        failed_check = replica.state is State.DOWN and replica.answers_wrongly
        stopped = quarantined or (replica.exit and replica.phase is not State.RESTARTING)
        self._restarter.forget_failures(replica)
        if stopped and self._manages and self._pool.leading:
            self.restart(replica, RELEASED, now)
        elif quarantined or failed_check:
            self._pool.move(replica, State.STARTING, RELEASED, now)
        end_silence(health)
        health.check, health.must_pass_check, replica.answers_wrongly = AnswerCheck(), False, False
        health.released = replica.phase is State.READY and replica.ready_at is not None
        self._pool.end_drains(replica, ended, RELEASED, now)

    def _must_pass_first(self, replica: Replica) -> bool:
        return self.settings.check_answers_every_s > 0 and self._restarter.answered_wrongly(replica)

    def _is_routine(self, replica: Replica) -> bool:
        health = self._health.get(replica)
        if health is None or health.silence or replica.traits.dp_ranks > 1 or not replica.healthy:
            return False
        return replica.odd_output_at is None or replica.odd_output_at <= health.check.taken_at

    def _apply(self, replica: Replica, health: HealthState, diagnosis: Diagnosis, now: float) -> None:
        pool, found = self._pool, evidence(replica, health, diagnosis.cause, now)
        if diagnosis.action is HealthAction.SERVE:
            end_silence(health)
            replica.api_blocked = False
            pool.move(replica, State.READY, diagnosis.reason, now, out_s=round(now - replica.since, 2))
        elif diagnosis.action is HealthAction.RESTART and self._manages:
            if self._restarter.permits(replica, health, diagnosis, self.settings, now):
                self._restarter.restart(replica, health, diagnosis, self.settings, now)
        elif diagnosis.action is HealthAction.SUSPECT:
            if replica.state is State.DRAINING:
                health.drained_for = health.drained_for or diagnosis.cause
            flag = Flag.WRONG_ANSWERS if diagnosis.cause is RestartCause.WRONG_ANSWERS else Flag.HUNG
            pool.suspect(replica, flag, diagnosis.reason, now, **found)
        elif diagnosis.cause is not RestartCause.HANG or not live_ranks(replica, health, self.settings, now):
            pool.move(replica, State.DOWN, diagnosis.reason, now, **found)

    def _check_own_side(self, replica: Replica, health: HealthState, now: float) -> None:
        """Looks for a cause of a failed probe in the gateway's own config or network."""
        if health.outcome is ProbeOutcome.REJECTED and not health.rejection_reported:
            health.rejection_reported = True
            reason = f"it rejects the probe: {health.detail}"
            self._pool.journal.record("alert", reason, self._pool.model, replica.id, alert="probe_rejected")
            self._pool.explain_start(replica, reason)
        unreachable = health.ping_outcome is ProbeOutcome.UNREACHABLE
        if unreachable and health.silence and self._no_replica_responds(now):
            excuse_network_cut(health, now)

    def _no_replica_responds(self, now: float) -> bool:
        if now - self._checked_heard_at >= TICK_S:
            self._checked_heard_at = now
            self._heard_at = max(max(r.last_life, health.heard_at) for r, health in self._health.items())
        return now - self._heard_at > _HEARD_LATELY_S

    def _watch_for_mass_hang(self, now: float) -> None:
        silences = [self.health(replica).silence for replica in budget.suspects(self._pool)]
        overdue = sum(
            silence is not None and now >= silence.suspect_at(self.settings) for silence in silences
        )
        known, self._mass_hang = self._mass_hang, overdue > 1 and budget.most_look_hung(self._pool)
        if self._mass_hang and not known:
            reason = (
                f"{overdue} of {len(self._pool.replicas)} replicas look hung at once: check the network and"
                " the gateway's own host. Any restarts will be a few at a time"
            )
            self._pool.journal.record("alert", reason, self._pool.model, alert="mass_hang")

    def _compare_pace(self, now: float) -> None:
        pool = self._pool
        ready = pool.in_state(State.READY)
        self._windows = slow_replicas.compare(ready, self._windows, now)
        # Replace one at a time, and only while all others are settled: a slow replica is better than none.
        spare = self._manages and len(ready) > 1 and len(pool.in_state(*_SETTLED)) == len(pool.replicas)
        for replica in ready:
            window, health = self._windows[replica.id], self.health(replica)
            replica.weight = window.weight(now)
            if replica.weight == 1:
                continue
            reason = window.reason
            diagnosis = Diagnosis(HealthAction.RESTART, reason, RestartCause.SLOW)
            self._restarter.journal_once(replica, health, diagnosis, now, alert="slow_replica")
            replace = spare and window.needs_replacing(now)
            if replace and self._restarter.permits(replica, health, diagnosis, self.settings, now):
                spare, health.drained_for = False, RestartCause.SLOW
                pool.drain(replica, Flag.RESTART, AfterDrain.RESTART, reason, now)


def _is_parked(replica: Replica, health: HealthState) -> bool:
    """Whether it is drained and empty. Such a replica may be under repair, so it is not probed."""
    hung = replica.failed_health_check and health.silence is not None
    return replica.after_drain is not AfterDrain.RESTART and replica.empty and not hung
