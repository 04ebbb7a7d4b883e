"""Waits for what must happen between a request's getting its place and its being sent there."""

import asyncio
from time import monotonic

from fleet.replica import State
from gateway.proxy.result import AttemptResult, Ending
from gateway.proxy.state import RequestState
from gateway.routing.reservation import ReplicaLoad

_REVIEW_EVERY_S = 0.1
_RECOVERS_WITHIN_S = 5.0


async def wait_in_place(
    state: RequestState, load: ReplicaLoad, task: asyncio.Future[None], silent_s: float = 0.0
) -> AttemptResult | None:
    """None when the task has ended, and the place is still good. Else, why it is not. The task runs on.

    For `silent_s`, the task itself may be why the replica is suspect. The request then also waits for the
    suspicion to end, or it would be moved as soon as it was sent.
    """
    work, replica, excused_until = state.reservation.work, load.replica, monotonic() + silent_s
    while True:
        await asyncio.wait([task], timeout=_REVIEW_EVERY_S)
        if state.reservation.work is not work:
            return AttemptResult(Ending.PAUSED)
        if state.is_late(monotonic()):
            return AttemptResult(Ending.TIMED_OUT)
        is_excused = replica.state is State.SUSPECT and monotonic() < excused_until
        if not (load.finishes_requests or is_excused):
            return AttemptResult(Ending.TAKEN_OUT, replica.id, detail=f"it is {replica.state}")
        if task.done():
            if load.finishes_requests:
                return task.result()
            excused_until = min(excused_until, monotonic() + _RECOVERS_WITHIN_S)
            await asyncio.sleep(_REVIEW_EVERY_S)
