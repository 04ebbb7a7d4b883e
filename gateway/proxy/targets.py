"""Makes one attempt, on a replica or at the hosted provider."""

from functools import partial
from time import monotonic

from msgspec.structs import replace

from gateway.apis.request import Edits
from gateway.continuation.choices import answer_for
from gateway.continuation.resumption import plan_resumption
from gateway.errors import GatewayError
from gateway.hosted import failures
from gateway.hosted.usage_option import INCLUDE_USAGE
from gateway.http.upstream import Body, Upstream
from gateway.proxy.adapters import explain_not_found, require_adapter
from gateway.proxy.attempt import Attempt
from gateway.proxy.hidden_aborts import ask_for_tokens, checked_result
from gateway.proxy.outgoing import for_replica
from gateway.proxy.remote_prefill import send_after_prefill
from gateway.proxy.result import FAILURES, AttemptResult, Ending
from gateway.proxy.retry_policy import cannot_continue
from gateway.proxy.state import RequestState
from gateway.routing.reservation import ReplicaLoad
from gateway.side_calls import SideCalls


async def call_with_adapter(state: RequestState, load: ReplicaLoad, adapter: str) -> AttemptResult:
    result = await require_adapter(state, load, adapter) or await call_replica(state, load)
    return (
        (await explain_not_found(state, load, adapter) or result)
        if result.status == 404 and result.ending is not Ending.WRONG_FORM
        else result
    )


async def call_replica(state: RequestState, load: ReplicaLoad) -> AttemptResult:
    model, reservation, replica, translation = state.model, state.reservation, load.replica, state.translation
    work = reservation.work
    if translation is not None and not state.exchange.started:
        await translation.prepare_for_replica(state.relay, replica, model.pool.endpoint, model.continuable)
        if reservation.work is not work:  # it lost its place meanwhile
            return AttemptResult(Ending.PAUSED)
    answer = state.relay.answer
    answer.has_token_routes = replica.traits.has_token_routes and not model.lacks_token_routes
    if state.exchange.started:
        return await _resume(state, load)
    reservation.version = None
    edits = answer.begin(replica.traits.returns_token_ids)
    check_edits = ask_for_tokens(state, replica)
    if check_edits:
        edits = {**edits, **check_edits}
    if state.canary is not None:
        state.canary.attempt_begins(load)
    if model.prefill is None:
        attempt = _send_to_replica(state, load, edits, {})
        await attempt.done
    else:
        ended = await send_after_prefill(state, load, partial(_send_to_replica, state, load, edits))
        if isinstance(ended, AttemptResult):
            return ended
        attempt = ended
    result = attempt.result() if check_edits is None else await checked_result(state, attempt, replica)
    if state.canary is not None:
        state.canary.attempt_ended(load, attempt, result)
    return result if translation is None else await translation.conclude(result)


def _send_to_replica(state: RequestState, load: ReplicaLoad, edits: Edits, more_edits: Edits) -> Attempt:
    model, request, replica = state.model, state.relay.answer.request, load.replica
    if more_edits:
        edits = {**edits, **more_edits}
    headers, body = for_replica(state.exchange, request, edits, state.reservation, model.pool.endpoint, load)
    return _send(
        state, replica.id, model.upstream(replica), request.route.path + state.exchange.query, headers, body
    )


async def _resume(state: RequestState, load: ReplicaLoad) -> AttemptResult:
    replica = load.replica
    model, answer, endpoint = state.model, state.relay.answer, state.model.pool.endpoint

    def outgoing(edits: Edits) -> tuple[bytes, Body]:
        return for_replica(state.exchange, answer.request, edits, state.reservation, endpoint, load)

    calls = SideCalls(
        model.upstream(replica),
        replica.traits,
        state.reservation.adapter or endpoint.served_name,
        state.exchange.query,
        outgoing({})[0],
        lambda edits: outgoing(edits)[1],
        state.limits,
    )
    resumption = plan_resumption(answer, calls)
    if resumption is None:
        raise cannot_continue()
    state.attempt = attempt = Attempt(
        state.relay, state.reservation, replica.id, state.limits, model.admission
    )
    attempt.resume(resumption)
    await attempt.done
    return attempt.result()


async def call_provider(state: RequestState) -> AttemptResult:
    request, provider, translation = state.request, state.model.provider, state.translation
    if provider is None or not provider.serves(request):
        raise GatewayError(404, "unknown_route", "This model's hosted provider does not have that route.")
    if (pause_s := provider.paused_until - monotonic()) > 0:
        return AttemptResult(Ending.REFUSED, hosted=True, error=failures.rate_limited(pause_s))
    state.accounting.hosted = True
    if translation is None:
        state.relay.answer = answer_for(request, continuable=False)
    else:
        await translation.prepare_for_provider(state.relay, provider.upstream.url)
    answer = state.relay.answer
    request = answer.request
    option, was_refused = provider.usage_option, any(r.ending is Ending.FIELD_REFUSED for r in state.results)
    may_send_option = not was_refused and monotonic() >= option.refused_until
    edits = provider.edits(request, answer.begin(False), may_send_option)
    has_option = edits.get("stream_options") == INCLUDE_USAGE
    target, headers = provider.target(request, state.exchange), provider.headers(request, state.exchange)
    attempt = _send(state, provider.name, provider.upstream, target, headers, request.outgoing(edits))
    await attempt.done
    result, failure = attempt.result(), None
    if result.body is not None:
        failure = failures.failure(result.status, dict(attempt.headers), result.body)
    if failure is None and result.ending in FAILURES:
        failure = failures.failed(result.detail)
    if failure is None:
        if result.ending is Ending.ANSWERED and was_refused:
            option.note_refused(monotonic())
        elif result.ending is Ending.ANSWERED and has_option:
            option.note_accepted()
        elif has_option and option.may_explain(result.status, result.body or b""):
            return replace(result, ending=Ending.FIELD_REFUSED)
        return result if translation is None else await translation.conclude(result)
    provider.note_failure(failure, not state.model.has_replicas, monotonic())
    return replace(result, ending=Ending.ERROR, error=failure)


def _send(
    state: RequestState, source: str, upstream: Upstream, path: bytes, headers: bytes, body: Body
) -> Attempt:
    state.attempt = Attempt(state.relay, state.reservation, source, state.limits, state.model.admission)
    new_connection = bool(state.results) and state.results[-1].ending is Ending.STALE
    state.attempt.send(upstream, path, headers, body, new_connection)
    return state.attempt
