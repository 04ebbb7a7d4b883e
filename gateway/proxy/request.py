"""One request, from admission to settling. `_run_attempts` is the gateway's only retry loop."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from gateway import stats
from gateway.continuation.answer import Answer
from gateway.continuation.choices import answer_for
from gateway.errors import GatewayError
from gateway.proxy import watchdog
from gateway.proxy.result import FAILURES, AttemptResult, Ending
from gateway.proxy.retry_policy import (
    MAX_CRASHES,
    NextStep,
    RetryContext,
    RetryDecision,
    decide,
    no_retry_left,
)
from gateway.proxy.state import RequestState
from gateway.proxy.targets import call_provider, call_replica, call_with_adapter
from gateway.routing.reservation import ReplicaLoad
from gateway.tenants import Tenants


class ProxyRequest:
    def __init__(self, state: RequestState) -> None:
        self._state = state

    async def run(self, observers: Sequence[stats.RequestObserver]) -> None:
        outcome = stats.CLIENT_LEFT  # a client that leaves cancels this task
        try:
            if self._state.model.kv_events.live:
                await self._admit_after_look_up()
            else:
                self._admit(self._state.accounting.began_at)
            outcome = await self._run_attempts()
        except GatewayError as error:
            outcome = stats.CLIENT_ERROR if error.status == 400 else error.code
            if self._state.exchange.deferred and error.is_temporary:
                outcome = stats.DEFERRED
            self._state.exchange.refuse(error)
        except Exception:
            outcome = "gateway_fault"
            raise
        finally:
            self._settle(outcome, observers)

    async def _run_attempts(self) -> str:
        """Gives the request's outcome, or raises the error that its client should get."""
        for _ in range(self._state.max_attempts):
            state, reservation = self._state, self._state.reservation
            while not (state.hosted or reservation.load or reservation.refusal):
                state.waiter = state.exchange.loop.create_future()
                await state.waiter

            load = reservation.load
            if state.hosted:
                result = await call_provider(state)
            elif load is not None and reservation.adapter is not None:
                result = await call_with_adapter(state, load, reservation.adapter)
            elif load is not None:
                result = await call_replica(state, load)
            else:
                result = AttemptResult(Ending.REFUSED, error=reservation.refusal)
            if result.ending is Ending.ANSWERED:
                return self._finish(result, load)

            decision = self._decide(result, load)
            if decision.error is not None:
                raise decision.error
            if decision.action is NextStep.FINISH:
                return self._finish(result, load)
            if decision.action is NextStep.MOVE and load is not None:
                self._move(result, load)
            elif decision.action is NextStep.FALL_BACK:
                self._fall_back()
            elif decision.action is NextStep.NEXT_MODEL:
                self._next_model(result)
            await asyncio.sleep(decision.backoff_s)
        raise no_retry_left(result)

    @property
    def answer(self) -> Answer:
        return self._state.relay.answer

    def join_group(self, load: ReplicaLoad) -> None:
        """It goes to that replica if it can, with other prompts that one step will read together."""
        reservation = self._state.reservation
        reservation.preferred, reservation.shared_step_units = load, self._state.model.admission.cost.c

    def review(self, now: float) -> None:
        watchdog.review(self._state, now)

    def reauthorize(self, tenants: Tenants) -> None:
        watchdog.reauthorize(self._state, tenants)

    def _place_changed(self) -> None:
        watchdog.place_changed(self._state)

    def _can_pause(self) -> bool:
        return watchdog.can_pause(self._state)

    def _admit(self, now: float) -> None:
        self._register(now)
        self._offer(now)

    async def _admit_after_look_up(self) -> None:
        """The limits are checked first, so that a request which they refuse costs no replica anything."""
        state, translation = self._state, self._state.translation
        self._register(state.accounting.began_at)
        if state.reservation.refusal is None:
            chat = None if translation is None else translation.chat_for
            await state.model.kv_events.look_up(state.request, state.reservation, chat)
        self._offer(monotonic())

    def _register(self, now: float) -> None:
        state = self._state
        model, reservation = state.model, state.reservation
        model.requests[reservation] = self
        reservation.notify, reservation.can_pause = self._place_changed, self._can_pause
        model.poison.check(state.request.body, now)
        reservation.refusal = model.max_tokens_error(state.request)
        if reservation.refusal is None:
            state.accounting.reserve(reservation, state.exchange)

    def _offer(self, now: float) -> None:
        state = self._state
        if state.reservation.refusal is None and not state.hosted:
            state.model.admission.offer(state.reservation, now, wait=not state.may_go_elsewhere(now))

    def _decide(self, result: AttemptResult, load: ReplicaLoad | None) -> RetryDecision:
        """Records an attempt that gave no answer, and asks the retry policy what follows."""
        state, model, now = self._state, self._state.model, monotonic()
        if result.ending is Ending.TIMED_OUT:
            result = replace(result, error=state.timeout_error())
        elif result.ending in FAILURES and load is not None:
            state.failure_history().record(result, load, now)
            result = replace(result, replica_out=not load.replica.healthy)
        if result.body is None and state.attempt is not None:
            state.accounting.note_stream(state.attempt)
        may_leave = not (state.exchange.started or state.is_late(now) or state.revoked)
        fallbacks = state.fallbacks if may_leave else None
        context = RetryContext(
            stream_started=state.exchange.started,
            continuable=self.answer.continuable,
            can_fall_back=may_leave and self._can_fall_back(result, now),
            has_next_model=fallbacks is not None and fallbacks.has_model_for(result),
            has_retry_budget=model.retry_budget.available(model.pool.demand.arrived, now),
            crashes=len(state.history.crashes) if state.history else 0,
        )
        decision = decide([*state.results, result], context)
        state.results.append(replace(result, body=None, error=None))  # those could hold much memory
        if decision.spends_budget:
            model.retry_budget.spend()
        if context.crashes >= MAX_CRASHES and decision.error and state.failure_history().is_sole_suspect:
            model.poison.ban(state.request.body, state.exchange.request_id.decode(), now)
        is_last = decision.action in (NextStep.FINISH, NextStep.FAIL)
        if is_last and fallbacks is not None and (error := fallbacks.error_in_place_of(result)):
            raise error
        return decision

    def _can_fall_back(self, result: AttemptResult, now: float) -> bool:
        state = self._state
        if not result.hosted:
            return (result.error is None or result.error.status != 400) and state.may_overflow(now)
        if result.ending is Ending.REJECTED:  # what only the provider finds wrong, a replica may well take
            return bool(state.model.admission.router.ready)
        return state.model.has_replicas

    def _move(self, result: AttemptResult, load: ReplicaLoad) -> None:
        state, settings, now = self._state, self._state.model.settings, monotonic()
        never_ran = result.ending is Ending.UNREACHABLE and not state.accounting.moves
        if result.ending is not Ending.NO_ADAPTER:
            state.accounting.note_move(load.replica, result.ending)
        state.seeking = False
        state.prepare_to_leave(load)
        if state.reservation.load in (load, None):  # or else it was given another place as it failed
            wait_s = settings.queue.timeout_s if never_ran else settings.continuation.wait_s
            state.model.admission.requeue(state.reservation, now + wait_s, now)

    def _fall_back(self) -> None:
        state = self._state
        state.hosted, state.reservation.refusal = not state.hosted, None
        if not state.hosted:
            state.relay.answer = answer_for(state.request, state.model.continuable)
            now = monotonic()
            state.model.admission.offer(state.reservation, now, wait=not state.may_go_elsewhere(now))

    def _next_model(self, result: AttemptResult) -> None:
        state, now = self._state, monotonic()
        assert state.fallbacks is not None
        self._state = state.for_fallback(state.fallbacks.advance(result, state.reservation.priority, now))
        state.accounting.hand_over(state.reservation)
        state.leave_model()
        self._admit(now)

    def _finish(self, result: AttemptResult, load: ReplicaLoad | None) -> str:
        state = self._state
        if result.body is not None and not state.exchange.started:
            state.relay.respond(result.status, result.headers, result.body)
            state.accounting.note_response(result)
        elif state.attempt is not None:
            state.accounting.note_stream(state.attempt)
            if not state.results:
                state.accounting.learn_speed(state.reservation, state.attempt)
        if result.ending is not Ending.ANSWERED:
            return stats.CLIENT_ERROR if result.ending is Ending.REJECTED else stats.REPLICA_ERROR
        if load is not None:
            state.model.outliers.record_success(load)
            if state.history is not None:
                state.history.answered_by(load, monotonic())
        return stats.OK

    def _settle(self, outcome: str, observers: Sequence[stats.RequestObserver]) -> None:
        """Runs exactly once for each request, however it ends, on the last model that it tried."""
        state, model, attempt = self._state, self._state.model, self._state.attempt
        if attempt is not None and outcome != stats.OK:
            if state.canary is not None and outcome == stats.CLIENT_LEFT:
                state.canary.client_left(attempt)
            attempt.stop(Ending.ABORTED)
            if outcome == stats.CLIENT_LEFT:
                state.accounting.note_stream(attempt)
                outcome = stats.OK if self.answer.complete else outcome  # SDKs hang up on [DONE]
        state.leave_model()
        if state.hosted and state.accounting.hosted and model.has_replicas:
            model.stats.overflowed += 1
        state.accounting.settle(state.reservation, self.answer, outcome, state.results)
        state.accounting.report(state.exchange, state.reservation, outcome, observers)
