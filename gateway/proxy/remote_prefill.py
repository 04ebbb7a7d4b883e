"""An attempt whose prompt a prefill replica reads first. If that fails, the decode replica reads it.

Only a token proves that the decode replica has fetched the blocks within their lease. A long answer that
does not stream shows none in time, so its blocks are fetched by a request for one token, sent before it.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from time import monotonic

from gateway.apis.request import Edits, Request
from gateway.prefill.pairing import PrefillOutcome
from gateway.prefill.placement import reserve_prefill
from gateway.prefill.protocol import can_transfer
from gateway.prefill.transfer import REVIEW_EVERY_S, KvTransfer
from gateway.proxy.attempt import Attempt
from gateway.proxy.preparation import wait_in_place
from gateway.proxy.result import AttemptResult, Ending
from gateway.proxy.state import RequestState
from gateway.routing.reservation import ReplicaLoad

_SHORT_ANSWER_TOKENS = 64
# Before the first token, the first three are how a decode replica says that it could not fetch the blocks.
_OF_A_FAILED_TRANSFER = (Ending.ERROR, Ending.ABORTED, Ending.FROZEN, Ending.NO_KV_CACHE)


async def send_after_prefill(
    state: RequestState, load: ReplicaLoad, send: Callable[[Edits], Attempt]
) -> Attempt | AttemptResult:
    """Gives the attempt when it has ended, or the result that stands for it. `send` starts it on `load`."""
    model, reservation, request = state.model, state.reservation, state.relay.answer.request
    can_prove = _shows_a_token_soon(request) or load.replica.traits.caches_prefixes
    may_transfer = not state.tried_remote_prefill and can_prove and can_transfer(request)
    place = reserve_prefill(model, reservation, monotonic()) if may_transfer else None
    if place is None:
        attempt = send({})
        await attempt.done
        return attempt
    state.tried_remote_prefill = True
    transfer = KvTransfer(model, load, place, state.exchange, request)
    try:
        started = await _start_decoding(state, load, transfer, send)
    finally:
        transfer.close()
        if transfer.outcome is not PrefillOutcome.TRANSFERRED:
            model.admission.set_remote_prefill(reservation, False, monotonic())
    if isinstance(started, Attempt):
        await started.done
        if started.ending is Ending.DISCARDED:  # the blocks may be what was corrupt
            transfer.replica.saw_odd_output(monotonic())
    return started


def _shows_a_token_soon(request: Request) -> bool:
    return request.stream or (request.max_tokens or math.inf) <= _SHORT_ANSWER_TOKENS


async def _start_decoding(
    state: RequestState, load: ReplicaLoad, transfer: KvTransfer, send: Callable[[Edits], Attempt]
) -> Attempt | AttemptResult:
    if interrupted := await _wait_for_prefill(state, load, transfer):
        return interrupted
    if transfer.outcome is not None:
        return AttemptResult(Ending.NO_KV_CACHE)
    if _shows_a_token_soon(state.relay.answer.request):
        return await _await_first_token(send({"kv_transfer_params": transfer.params}), transfer)
    if interrupted := await _run_in_place(state, load, transfer.fetch_into_cache(state.reservation)):
        return interrupted
    return send({}) if transfer.outcome is PrefillOutcome.TRANSFERRED else AttemptResult(Ending.NO_KV_CACHE)


async def _await_first_token(attempt: Attempt, transfer: KvTransfer) -> Attempt | AttemptResult:
    attempt.hold_opening()
    try:
        while attempt.running and attempt.first_token_at is None:
            if transfer.is_overdue(monotonic()):
                attempt.stop(Ending.NO_KV_CACHE)
            await asyncio.wait([attempt.done], timeout=REVIEW_EVERY_S)
    finally:
        if attempt.first_token_at is not None or attempt.ending in (Ending.ANSWERED, Ending.DISCARDED):
            transfer.outcome = PrefillOutcome.TRANSFERRED
    if transfer.outcome is None and attempt.ending in _OF_A_FAILED_TRANSFER:
        transfer.outcome = PrefillOutcome.TRANSFER_FAILED
        return AttemptResult(Ending.NO_KV_CACHE)
    return attempt


async def _wait_for_prefill(
    state: RequestState, load: ReplicaLoad, transfer: KvTransfer
) -> AttemptResult | None:
    """Meanwhile the decode replica has not been sent the prompt, so that explains no silence there."""
    reservation, work = state.reservation, state.reservation.work
    assert work is not None
    work.prompt_tokens, reservation.sent_at = 0, math.inf
    try:
        return await _run_in_place(state, load, transfer.prefill())
    finally:
        if reservation.work is work:
            work.prompt_tokens = reservation.prompt_tokens
            work.sent_at = reservation.sent_at = reservation.tokenless_at = monotonic()


async def _run_in_place(
    state: RequestState, load: ReplicaLoad, step: Coroutine[None, None, None]
) -> AttemptResult | None:
    task = asyncio.create_task(step)
    try:
        return await wait_in_place(state, load, task)
    finally:
        task.cancel()
