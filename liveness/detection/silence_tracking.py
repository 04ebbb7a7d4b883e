"""Tracks when a replica falls silent, and how much of the silence its prefills could explain."""

from fleet.adapters import LOAD_WITHIN_S
from fleet.replica import Replica, State
from liveness.detection.silence import SAME_BURST_S, Silence, allowance_s
from liveness.health_state import NEVER, HealthState, hides_ranks
from liveness.settings import LivenessSettings

# As shares of the silence that makes a replica suspect: 1.5 s, 4 s and 1 s by default.
_QUIET_WHEN_BUSY = 0.3
QUIET_WHEN_IDLE = 0.8
_HEALTH_WITHIN = 0.2
# A request sent this soon after a probe can still reach the engine before it.
_OVERTAKING_S = 0.5
_SAME_CUT_S = 1.5
_STEPS_APART_S = 1.0
_STEPS_WITHOUT_IT = 4
FLOWING_S = 0.2  # with evidence this fresh, no long step has begun


def quiet_s(replica: Replica, settings: LivenessSettings) -> float:
    """How long a ready replica is left alone after evidence of life."""
    streams_tell = replica.work and not hides_ranks(replica)  # or else evidence comes only with each scrape
    return settings.max_silence_s * (_QUIET_WHEN_BUSY if streams_tell else QUIET_WHEN_IDLE)


def follow_silence(
    replica: Replica, health: HealthState, settings: LivenessSettings, watching_since: float, now: float
) -> None:
    """Opens or closes the replica's silence, and fixes the allowance at its start."""
    health.record_life(replica)
    if replica.traits.takes_dp_rank:
        _note_unread(replica, health, now)
    life_at, silence = max(health.life_at(replica), health.rejected_at), health.silence
    if silence is None or not silence.life_at <= life_at <= silence.since:
        silence = _next_silence(replica, health, settings, life_at, watching_since, now)
    health.silence = silence
    if silence is None:
        replica.api_blocked = False
        if replica.work and now - life_at > FLOWING_S:
            # Noted early, because an engine finishes its step even if the client has left by then.
            health.early_allowance = (life_at, _allowance_s(replica, health, life_at, sent_by=now))
        return
    if health.ping.in_flight and now - health.ping.sent_at >= settings.max_silence_s * _HEALTH_WITHIN:
        silence.block(health.ping.sent_at)
    replica.api_blocked = silence.blocked_since is not None
    began_by = silence.noticed_at
    if health.judges_by_counters(replica) and health.progress_at <= began_by:
        began_by = max(began_by, replica.last_life)  # with no page since, that life may be this rank's
    if now - began_by <= 2 * _OVERTAKING_S:
        needed_s = _allowance_s(replica, health, life_at, sent_by=began_by + _OVERTAKING_S)
        silence.allowance_s = max(silence.allowance_s, needed_s)
    if replica.traits.takes_dp_rank:
        _follow_other_ranks(replica, health, silence, now)
    # Not only the newest: a request that waited for a prefill replica is sent after later ones.
    if any(work.sent_at >= silence.counted_until for work in reversed(replica.work)):
        silence.counted_until = now
        needed_s = _allowance_s(replica, health, life_at, sent_by=now)
        silence.late_allowance_s = max(silence.late_allowance_s, needed_s)
    if loads := replica.adapters.loading + replica.adapters.loading_elsewhere:
        silence.adapter_loads_s = max(silence.adapter_loads_s, loads * LOAD_WITHIN_S)


def _follow_other_ranks(replica: Replica, health: HealthState, silence: Silence, now: float) -> None:
    """The ranks of a mixture of experts step together, so any rank's prefill can hold them all up.

    Once the others have taken several steps without the silent one, only its own prompts keep it in rotation.
    """
    if replica.last_life >= max(silence.noticed_at, silence.other_ranks_life_at) + _STEPS_APART_S:
        silence.other_ranks_life_at = replica.last_life
        silence.other_ranks_steps += 1
    if silence.other_ranks_steps >= _STEPS_WITHOUT_IT:
        own = (None, health.quietest_rank(replica))
        prompts = [health.slot_tokens, *(w.prompt_tokens for w in health.unread if w.dp_rank in own)]
        silence.rank_allowance_s = (
            allowance_s(prompts, replica.traits.prefill_tokens_per_s) + health.slot_pause_s
        )


def _note_unread(replica: Replica, health: HealthState, now: float) -> None:
    """A rank finishes its step even if the client has left, so a prompt counts until the rank shows life."""
    unread = {work: at for work, at in health.unread.items() if replica.life_of(work.dp_rank) <= at}
    health.unread = unread | {work: now for work in replica.work if work.first_token_at is None}


def _next_silence(
    replica: Replica,
    health: HealthState,
    settings: LivenessSettings,
    life_at: float,
    watching_since: float,
    now: float,
) -> Silence | None:
    """When one rank's silence ends, the next rank's may be nearly as old, and takes over its excuses."""
    if (
        health.silence
        and life_at > health.silence.since
        and (blocked_s := health.silence.block_ended_by(life_at))
    ):
        health.held_up = life_at, blocked_s
    earlier = health.silence if replica.traits.dp_ranks > 1 else None
    unwatched_s = 0.0
    if earlier and life_at > earlier.since:
        unwatched_s = min(earlier.unwatched_s, max(0.0, max(watching_since, health.cut_off_at) - life_at))
        watching_since = NEVER
    elif watching_since <= health.rescraped_at:  # that stall is excused with the time without metrics
        watching_since = NEVER
    since = max(life_at, watching_since, health.parked_at, replica.started_at)
    in_service = replica.healthy or replica.state is State.DRAINING
    if in_service and now - since < quiet_s(replica, settings):
        return None
    silence = Silence(since, noticed_at=now, unwatched_s=unwatched_s, life_at=life_at)
    if since - health.held_up[0] < SAME_BURST_S:  # the engine may have hung at any time in the block
        silence.held_up_s = health.held_up[1]
    if earlier:
        silence.least_wait_s = earlier.kill_at(settings) - max(since, earlier.since) - unwatched_s
    return silence


def end_silence(health: HealthState, parked_at: float | None = None) -> None:
    health.silence, health.parked_at = None, parked_at or health.parked_at


def excuse_stall(health: HealthState, stalled_s: float) -> None:
    if health.silence:
        health.silence.unwatched_s += stalled_s


def excuse_network_cut(health: HealthState, now: float) -> None:
    """Called at each review while the gateway can reach neither this replica nor any other."""
    if now - health.cut_off_at < _SAME_CUT_S:
        excuse_stall(health, now - health.cut_off_at)
    health.cut_off_at = now


def _allowance_s(replica: Replica, health: HealthState, life_at: float, sent_by: float) -> float:
    prompts = [w.prompt_tokens for w in replica.work if w.first_token_at is None and w.sent_at <= sent_by]
    needed_s = allowance_s([*prompts, health.slot_tokens], replica.traits.prefill_tokens_per_s)
    needed_s += health.slot_pause_s
    owed_since, owed_s = health.early_allowance
    return max(needed_s, owed_s) if owed_since == life_at else needed_s
