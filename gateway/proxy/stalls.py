"""Decides when a request that has not failed should leave its replica anyway."""

from enum import Enum, auto

from fleet.replica import Replica, State
from gateway.continuation.answer import Resumability
from gateway.proxy.attempt import Attempt
from gateway.routing.reservation import ReplicaLoad

_FLOWING_S = 1.0
_BRIEF_SUSPICION_S = 0.75  # one broken connection makes a replica suspect, until a probe clears it
_HEAVY_BYTES = 256 * 1024
_BLOCK_SHOWS_IN_S = 3.0

# Multiples of `continuation.frozen_after`.
_FIRST_TOKEN_PATIENCE = 6
_HIDDEN_TOKEN_PATIENCE = 24
_LAST_RESORT_PATIENCE = 12
_PATIENCE_AFTER_A_STALL = 4


class StallAction(Enum):
    STAY = auto()
    SEEK = auto()  # keep this place until another replica has room
    ABANDON = auto()
    UNFREEZE = auto()  # end the call, though the replica is healthy


def looks_fine(attempt: Attempt, load: ReplicaLoad, frozen_after_s: float) -> bool:
    """A quick test that nearly every request passes. Only the others need a `StallDetector`."""
    return load.replica.state is State.READY and _still_s(attempt, load) <= frozen_after_s


class StallDetector:
    """For one request."""

    def __init__(self, priority: int, adapter: str | None = None) -> None:
        self._priority, self._adapter = priority, adapter
        self._stalled_attempts: set[float] = set()  # each by the time that it was sent
        self._not_preempted_at = 0.0  # when, in its present stall, a preemption was first ruled out

    def advise(
        self,
        attempt: Attempt,
        load: ReplicaLoad,
        resumability: Resumability,
        frozen_after_s: float,
        now: float,
    ) -> StallAction:
        replica = load.replica
        flowing = now - attempt.last_token_at < _FLOWING_S and not attempt.holding
        if replica.evacuate and resumability >= (Resumability.SURE if flowing else Resumability.LIKELY):
            return StallAction.SEEK
        if replica.healthy or replica.state is State.DRAINING or replica.serves_on(load.dp_rank):
            earlier_stalls = len(self._stalled_attempts - {attempt.sent_at})
            patience_s = frozen_after_s * _PATIENCE_AFTER_A_STALL**earlier_stalls
            return self._advise_on_stall(attempt, load, resumability, patience_s)
        if replica.state is State.SUSPECT:
            too_soon = flowing and now - replica.since < _BRIEF_SUSPICION_S
            if too_soon or resumability is Resumability.SLIM or _may_be_blocking(attempt, replica, now):
                return StallAction.STAY
            return StallAction.SEEK
        if replica.state is State.DOWN and flowing:  # it has stopped listening, and finishes what it has
            return StallAction.SEEK if resumability is Resumability.SURE else StallAction.STAY
        return StallAction.ABANDON

    def _advise_on_stall(
        self, attempt: Attempt, load: ReplicaLoad, resumability: Resumability, patience_s: float
    ) -> StallAction:
        """One stream stands still while its replica goes on. When all stand still, that is for liveness.

        vLLM preempts streams when its KV cache is full, and resumes them later. So a stream is given up
        only when preemption is ruled out. Until then it moves if that is safe and another replica has room.
        """
        answer = attempt.answer
        if not answer.request.stream or attempt.holding:
            return StallAction.STAY
        if _still_s(attempt, load) <= _allowed_stall_s(attempt, load, patience_s):
            return StallAction.STAY
        self._stalled_attempts.add(attempt.sent_at)
        stalled_at = attempt.last_token_at or attempt.sent_at
        if self._not_preempted_at < stalled_at and not self._may_be_preempted(attempt, load, stalled_at):
            self._not_preempted_at = load.last_life
        if self._not_preempted_at >= stalled_at:
            # It may have been resumed only now, and must then read its prompt and its answer again.
            tokens = answer.tokens_seen + (attempt.work.prompt_tokens if attempt.work else 0)
            patience_s *= _LAST_RESORT_PATIENCE if resumability is Resumability.SLIM else 1
            if load.last_life - self._not_preempted_at > patience_s + load.longest_prefill_s(tokens):
                return StallAction.UNFREEZE
        return StallAction.SEEK if resumability is Resumability.SURE else StallAction.STAY

    def _may_be_preempted(self, attempt: Attempt, load: ReplicaLoad, stalled_at: float) -> bool:
        """vLLM resumes a preempted request before it starts a later one of the same or a lower class.

        It passes over one whose adapter has no slot, and clients that bypass the gateway may hold those.
        """
        others = [other for other in load.reservations if other.work is not attempt.work]
        overtaken = any(
            other.priority >= self._priority
            and self._adapter in (None, other.adapter)
            and work.first_token_at
            and work.sent_at > stalled_at + _FLOWING_S
            for other in others
            if (work := other.work)
        )
        may_lack_slot = self._adapter is not None and attempt.first_token_at is None
        return bool(others or load.inflight_elsewhere or may_lack_slot) and not overtaken


def _still_s(attempt: Attempt, load: ReplicaLoad) -> float:
    return load.last_life - (attempt.last_token_at or attempt.sent_at)


def _allowed_stall_s(attempt: Attempt, load: ReplicaLoad, patience_s: float) -> float:
    if attempt.answer.may_fall_silent:
        patience_s *= _HIDDEN_TOKEN_PATIENCE
    elif attempt.first_token_at is None:
        patience_s *= _FIRST_TOKEN_PATIENCE
    others_flow = load.last_token_at - attempt.last_token_at > patience_s
    if attempt.first_token_at is None or not others_flow:
        unread_tokens = sum(work.prompt_tokens for work in load.replica.work if work.first_token_at is None)
        patience_s += load.longest_prefill_s(unread_tokens)
    return patience_s


def _may_be_blocking(attempt: Attempt, replica: Replica, now: float) -> bool:
    """A request that has blocked one replica's API loop would block the next."""
    request = attempt.answer.request
    heavy = attempt.first_token_at is None and (request.media > 0 or len(request.body) > _HEAVY_BYTES)
    return heavy and (replica.api_blocked or now - replica.since < _BLOCK_SHOWS_IN_S)
