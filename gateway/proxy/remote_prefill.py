"""An attempt whose prompt a prefill replica reads first. If that fails, the decode replica reads it."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from gateway.apis.request import Edits
from gateway.prefill.placement import PrefillOutcome, reserve_prefill
from gateway.prefill.protocol import can_transfer
from gateway.prefill.transfer import KvTransfer
from gateway.proxy.attempt import Attempt
from gateway.proxy.preparation import wait_in_place
from gateway.proxy.result import AttemptResult, Ending
from gateway.proxy.state import RequestState
from gateway.routing.reservation import ReplicaLoad, Reservation

_REVIEW_EVERY_S = 0.25
# Before the first token, these are how a decode replica says that it could not fetch the blocks.
_OF_A_FAILED_TRANSFER = (Ending.ERROR, Ending.ABORTED, Ending.FROZEN, Ending.TRANSFER_FAILED)


async def send_after_prefill(
    state: RequestState, load: ReplicaLoad, send: Callable[[Edits], Attempt]
) -> Attempt | AttemptResult:
    """Gives the attempt when it has ended, or the result that stands for it. `send` starts it on `load`."""
    model, reservation, request = state.model, state.reservation, state.relay.answer.request
    may_transfer = not state.tried_remote_prefill and can_transfer(request)
    place = reserve_prefill(model, reservation, monotonic()) if may_transfer else None
    if place is None:
        attempt = send({})
        await attempt.done
        return attempt
    state.tried_remote_prefill = True
    transfer, sent = KvTransfer(model, load, place, state.exchange, request), None
    try:
        if interrupted := await _wait_for_prefill(state, load, transfer):
            return interrupted
        if transfer.outcome is not PrefillOutcome.TRANSFERRED:
            model.stats.remote_prefills[transfer.outcome] += 1
            return AttemptResult(Ending.TRANSFER_FAILED)
        sent = send({"kv_transfer_params": transfer.params})
        await _watch_transfer(sent, reservation, transfer)
        if not _has_fetched(sent) and sent.ending in _OF_A_FAILED_TRANSFER:
            model.stats.remote_prefills[PrefillOutcome.TRANSFER_FAILED] += 1
            return AttemptResult(Ending.TRANSFER_FAILED)
        return sent
    finally:
        fetched = sent is not None and _has_fetched(sent)
        transfer.close(fetched)
        if fetched:
            model.stats.remote_prefills[PrefillOutcome.TRANSFERRED] += 1
        else:
            model.admission.set_remote_prefill(reservation, False, monotonic())


def _has_fetched(attempt: Attempt) -> bool:
    return attempt.first_token_at is not None or attempt.ending in (Ending.ANSWERED, Ending.DISCARDED)


async def _watch_transfer(attempt: Attempt, reservation: Reservation, transfer: KvTransfer) -> None:
    """Returns when the attempt has ended."""
    attempt.hold_opening()
    while attempt.running and not reservation.first_token_at:
        await asyncio.wait([attempt.done], timeout=_REVIEW_EVERY_S)
        if not reservation.first_token_at and transfer.is_doubtful(monotonic()):
            attempt.stop(Ending.TRANSFER_FAILED)
    if attempt.running:
        transfer.settle()
        await attempt.done
    if attempt.ending is Ending.DISCARDED:  # the blocks may be what was corrupt
        transfer.replica.saw_odd_output(monotonic())


async def _wait_for_prefill(
    state: RequestState, load: ReplicaLoad, transfer: KvTransfer
) -> AttemptResult | None:
    """Meanwhile the decode replica has not been sent the prompt, so that explains no silence there."""
    reservation, work = state.reservation, state.reservation.work
    assert work is not None
    work.prompt_tokens, reservation.sent_at = 0, math.inf
    try:
        return await wait_in_place(state, load, transfer.prefilled)
    finally:
        if reservation.work is work:
            work.prompt_tokens = reservation.prompt_tokens
            work.sent_at = reservation.sent_at = reservation.tokenless_at = monotonic()
