"""Decides from a replica's health state whether it should serve, be suspect or be restarted."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from fleet.flags import AfterDrain, Flag
from fleet.replica import Replica, State
from liveness.detection.silence import LONGEST_SILENCE_S, Silence
from liveness.health_state import HealthState, ProbeOutcome
from liveness.settings import LivenessSettings

# Tokens that were already on their way when a replica broke arrive within this time.
_IN_TRANSIT_S = 1.0
_UNREACHABLE_AT_START_S = 5.0
# vLLM says 200 only once it has loaded, but its first answer may then wait minutes for a compiler.
_FIRST_ANSWER_S = 360.0
# After the gateway was stalled or cut off: time to read what came meanwhile, and to probe again.
_SETTLE_AFTER_STALL_S = 5.0


class RestartCause(StrEnum):
    HANG = "hang"
    EXIT = "exit"
    WRONG_ANSWERS = "wrong_answers"
    SLOW = "slow"
    STARTUP = "startup"
    OPERATOR = "operator"
    GPU = "gpu"
    NODE = "node"  # its node is about to go away


class HealthAction(Enum):
    SERVE = auto()
    SUSPECT = auto()
    MARK_DOWN = auto()  # for a replica that Tidegate cannot restart
    RESTART = auto()


@dataclass(frozen=True, slots=True)
class Diagnosis:
    action: HealthAction
    reason: str
    cause: RestartCause = RestartCause.HANG


def diagnose(
    replica: Replica,
    health: HealthState,
    settings: LivenessSettings,
    manages: bool,
    stalled_at: float,
    now: float,
) -> Diagnosis | None:
    """None leaves the replica as it is. `stalled_at` is when the gateway's last stall ended."""
    if replica.state in (State.DOWN, State.STARTING) and manages and (health.restart_error or replica.exit):
        return Diagnosis(
            HealthAction.RESTART, health.restart_error or f"its process {replica.exit}", RestartCause.EXIT
        )
    if replica.state is State.DRAINING and replica.after_drain is AfterDrain.RESTART and replica.empty:
        cause = health.drained_for or (RestartCause.GPU if replica.evacuate else RestartCause.OPERATOR)
        cause = RestartCause.NODE if Flag.TERMINATING in replica.flags else cause
        cause = RestartCause.OPERATOR if Flag.OPERATOR_RESTART in replica.flags else cause
        return Diagnosis(HealthAction.RESTART, replica.reason, RestartCause(cause)) if manages else None
    if health.check.fault and (wrong := _diagnose_wrong_answers(replica, health, health.check.fault)):
        return wrong
    if not replica.healthy and (proof := _proof_of_life(replica, health, now)):
        return Diagnosis(HealthAction.SERVE, proof)
    loaded = health.released and health.outcome not in (ProbeOutcome.REFUSED, ProbeOutcome.REJECTED)
    if replica.state is State.STARTING and not loaded:
        return _diagnose_start(replica, health, settings, manages, stalled_at, now)
    if replica.state is State.DOWN or health.silence is None or health.outcome is ProbeOutcome.REJECTED:
        return None
    interrupted_at = max(stalled_at, health.cut_off_at)
    return _diagnose_silence(replica, health, health.silence, settings, manages, interrupted_at, now)


def _diagnose_wrong_answers(replica: Replica, health: HealthState, fault: str) -> Diagnosis | None:
    """A replica is suspect after one failed check, and is restarted after two in a row."""
    if health.check.failures > 1 and replica.state is not State.DOWN:
        return Diagnosis(HealthAction.RESTART, fault, RestartCause.WRONG_ANSWERS)
    return Diagnosis(HealthAction.SUSPECT, fault, RestartCause.WRONG_ANSWERS) if replica.healthy else None


def _proof_of_life(replica: Replica, health: HealthState, now: float) -> str | None:
    """Only evidence that is newer than the replica's present state counts."""
    needs_check = health.must_pass_check or health.check.fault
    if needs_check or replica.state is State.DRAINING or health.outcome is ProbeOutcome.REFUSED:
        return None
    life_at = health.life_at(replica)
    if health.proven_at >= replica.since and life_at >= replica.since:
        return "it answered a probe"
    if life_at > replica.since + _IN_TRANSIT_S and health.outcome is not ProbeOutcome.REJECTED:
        return "its engine is making progress"
    if health.rejected_at > replica.since and (replica.state is State.SUSPECT or health.unprobeable):
        return "it takes requests, though it rejects the probe, so a hang would go unseen"
    return None


def _diagnose_start(
    replica: Replica,
    health: HealthState,
    settings: LivenessSettings,
    manages: bool,
    stalled_at: float,
    now: float,
) -> Diagnosis | None:
    loading_s = now - replica.since
    absent = health.outcome in (ProbeOutcome.REFUSED, ProbeOutcome.UNREACHABLE)
    if not manages and absent and loading_s > _UNREACHABLE_AT_START_S:
        return Diagnosis(
            HealthAction.MARK_DOWN, f"it cannot be reached: {health.detail}", RestartCause.STARTUP
        )
    loaded_s = now - max(health.healthy_since, replica.since, health.life_at(replica), stalled_at)
    if health.warmed_up(now):
        # It may be prefilling prompts from another gateway, so it gets the longest allowance.
        limit_s = max(LONGEST_SILENCE_S, settings.hang_after_s)
    else:
        limit_s = _FIRST_ANSWER_S + settings.hang_after_s
    if loaded_s > limit_s and (health.outcome is ProbeOutcome.SILENT or health.judges_by_counters(replica)):
        return Diagnosis(
            HealthAction.RESTART, f"/health has said 200 for {loaded_s:.0f} s, and it answers no probe"
        )
    if loading_s > settings.start_within_s and health.outcome is not ProbeOutcome.REJECTED:
        reason = f"it did not serve within {settings.start_within_s:g} s of its start"
        return Diagnosis(HealthAction.RESTART, reason, RestartCause.STARTUP)
    return None


def _diagnose_silence(
    replica: Replica,
    health: HealthState,
    silence: Silence,
    settings: LivenessSettings,
    manages: bool,
    interrupted_at: float,
    now: float,
) -> Diagnosis | None:
    serving = replica.healthy or (replica.state is State.DRAINING and not replica.failed_health_check)
    if health.outcome is ProbeOutcome.REFUSED and (serving or not manages):
        action = (
            HealthAction.SUSPECT if manages or replica.state is State.DRAINING else HealthAction.MARK_DOWN
        )
        return Diagnosis(action, "its port refuses connections", RestartCause.EXIT)
    if serving:
        hung = _has_lasted(replica, health, silence, silence.suspect_at(settings), now)
        return Diagnosis(HealthAction.SUSPECT, _describe(replica, health, silence, now)) if hung else None
    settled = now - interrupted_at >= min(_SETTLE_AFTER_STALL_S, settings.hang_after_s)
    unanswered = health.probe_unanswered or health.judges_by_counters(replica)
    if settled and unanswered and _has_lasted(replica, health, silence, silence.kill_at(settings), now):
        return Diagnosis(HealthAction.RESTART, _describe(replica, health, silence, now))
    return None


def _has_lasted(replica: Replica, health: HealthState, silence: Silence, until: float, now: float) -> bool:
    """With no metrics read since `until`, every rank must have been silent for that long."""
    if health.judges_by_counters(replica) and health.progress_at < until:
        until += max(0.0, replica.last_life - silence.since)
    return now >= until


def live_ranks(
    replica: Replica, health: HealthState, settings: LivenessSettings, now: float
) -> tuple[int, ...]:
    """The ranks that can be sent requests, and have worked both lately and since another fell silent."""
    silence = health.silence
    if silence is None or not replica.traits.takes_dp_rank or health.outcome is ProbeOutcome.REFUSED:
        return ()
    if health.check.fault:
        return ()
    since = max(silence.noticed_at, now - settings.max_silence_s - silence.whole_allowance_s)
    return tuple(dp_rank for dp_rank in range(replica.traits.dp_ranks) if replica.life_of(dp_rank) > since)


def _describe(replica: Replica, health: HealthState, silence: Silence, now: float) -> str:
    dp_rank, prefills_s = health.quietest_rank(replica), silence.whole_allowance_s
    return (
        f"no token, progress or answer to a probe{'' if dp_rank is None else f' from rank {dp_rank}'}"
        f" for {now - silence.since:.0f} s"
        f"{f', of which prefills could explain {prefills_s:.0f} s' if prefills_s > 0.5 else ''}"
        f"{'; it was told to load an adapter' if silence.adapter_loads_s else ''}"
        f"{'' if silence.blocked_since is None else '; /health is silent too'}"
    )


def evidence(replica: Replica, health: HealthState, cause: RestartCause, now: float) -> dict[str, object]:
    """For the journal. The event's time less `silent_s` is when the silence began."""
    found: dict[str, object] = {"cause": str(cause), "silent_s": 0.0, "inflight": replica.inflight}
    if silence := health.silence:
        found["silent_s"] = round(now - silence.since, 2)
        found["allowance_s"] = round(silence.whole_allowance_s, 2)
        answered = health.outcome in (None, ProbeOutcome.ANSWERED)
        found["probe"] = "unanswered" if answered else health.detail
        found["health"] = health.ping_outcome.name.lower() if health.ping_outcome else "unknown"
    return found
