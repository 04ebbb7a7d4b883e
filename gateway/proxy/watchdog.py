"""Interrupts a request's wait, or its attempt: at its deadline, at a stall, or on admission's word.

Nothing here starts an attempt. It only ends one, or wakes the request's loop, which decides what follows.
"""

import math

from fleet.flags import Flag
from fleet.replica import State
from gateway.continuation.answer import Resumability
from gateway.errors import GatewayError
from gateway.proxy.attempt import Attempt
from gateway.proxy.result import Ending
from gateway.proxy.retry_policy import MAX_CRASHES
from gateway.proxy.stalls import StallAction, StallDetector, looks_fine
from gateway.proxy.state import RequestState
from gateway.routing.reservation import ReplicaLoad
from gateway.tenants import Tenants


def review(state: RequestState, now: float) -> None:
    attempt = state.attempt
    if attempt is not None and attempt.running:
        if state.is_late(now):
            attempt.stop(Ending.TIMED_OUT, "it took too long")
        else:
            attempt.review(now)
        if state.reservation.streaming:
            state.model.admission.on_time.saw_no_token(state.reservation, now)
        if attempt.running and attempt.load is not None:
            _review_on_replica(state, attempt, attempt.load, now)
    elif state.is_late(now):
        _stop_waiting(state, state.timeout_error())
    elif not state.model.admission.router.ready and state.may_go_elsewhere(now):
        _stop_waiting(state, GatewayError(503, "no_replica", "No replica is ready. Retry later."))
    elif state.reservation.adapter is not None and (
        refusal := state.model.adapters.refusal(state.reservation)
    ):
        _stop_waiting(state, refusal)
    state.exchange.keep_open(now)


def reauthorize(state: RequestState, tenants: Tenants) -> None:
    """Refuses a request that is still queued, if its key no longer allows it. One that has run goes on."""
    if state.attempt is None and not state.exchange.deferred:  # a batch belongs to a tenant, not to a key
        try:
            tenants.authenticate(state.exchange.headers).require_model(state.accounting.billed_name)
        except GatewayError as refusal:
            state.revoked = True
            _stop_waiting(state, refusal.with_traceback(None))


def place_changed(state: RequestState) -> None:
    """Admission has placed the request, refused it, or taken its place away."""
    attempt, reservation = state.attempt, state.reservation
    sought, state.seeking = state.seeking, False
    if attempt and attempt.running and attempt.load and attempt.work is not reservation.work:
        if state.exchange.started:
            reservation.version = reservation.version or attempt.load.replica.version
        if sought:
            _leave(state, attempt, attempt.load)
        else:
            state.model.stats.moves[Ending.PAUSED] += 1
            attempt.stop(Ending.PAUSED)
    if state.waiter is not None and not state.waiter.done():
        state.waiter.set_result(None)


def can_pause(state: RequestState) -> bool:
    resumable = not state.relay.answer.complete and _resumability(state) is Resumability.SURE
    return resumable and _has_attempts_to_spare(state)


def _review_on_replica(state: RequestState, attempt: Attempt, load: ReplicaLoad, now: float) -> None:
    if state.history is not None and attempt.first_token_at is not None:
        state.history.answered_by(load, now)
    frozen_after_s = math.inf if state.exchange.paused else state.model.settings.continuation.frozen_after_s
    advice = StallAction.STAY
    if not looks_fine(attempt, load, frozen_after_s):
        stalls = state.stalls = state.stalls or StallDetector(
            state.reservation.priority, state.reservation.adapter
        )
        advice = stalls.advise(attempt, load, _resumability(state), frozen_after_s, now)
    if advice is StallAction.SEEK and not state.seeking:
        _seek(state, attempt, load, now)
    elif advice is StallAction.STAY and state.seeking:
        state.seeking = False
        state.model.admission.withdraw(state.reservation)
    elif advice is StallAction.ABANDON:
        attempt.stop(Ending.TAKEN_OUT, f"it is {load.replica.state}")
    elif advice is StallAction.UNFREEZE:
        attempt.stop(Ending.FROZEN, "the stream stood still")


def _seek(state: RequestState, attempt: Attempt, load: ReplicaLoad, now: float) -> None:
    history = state.failure_history()
    history.record_silence(load, attempt.progress(), now)
    if len(history.crashes) < MAX_CRASHES and _has_attempts_to_spare(state):
        state.seeking = True
        state.prepare_to_leave(load)
        state.model.admission.relocate(state.reservation, now + state.model.settings.continuation.wait_s, now)


def _leave(state: RequestState, attempt: Attempt, load: ReplicaLoad) -> None:
    """The request has been given the other replica that it sought."""
    replica = load.replica
    state.accounting.note_move(replica, Ending.FROZEN if replica.healthy else replica.state)
    faulty = Flag.GPU_FAULT in replica.flags or replica.failed_health_check
    attempt.stop(Ending.EVACUATED if replica.state is State.DRAINING and not faulty else Ending.MOVED)


def _stop_waiting(state: RequestState, refusal: GatewayError) -> None:
    reservation = state.reservation
    if reservation.load is None and reservation.refusal is None and not state.hosted:
        state.model.admission.withdraw(reservation)
        reservation.refusal = refusal
        place_changed(state)


def _resumability(state: RequestState) -> Resumability:
    return state.relay.answer.resumability() if state.exchange.started else Resumability.SURE


def _has_attempts_to_spare(state: RequestState) -> bool:
    """The moves that the gateway chooses must leave enough attempts for failures."""
    return len(state.results) < state.max_attempts // 2
