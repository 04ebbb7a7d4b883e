"""Requests of the gateway's own to one version of a model. They take a slot, and are nobody's usage."""

import asyncio
import time
from typing import Any

import msgspec

from gateway.errors import JSON_TYPE
from gateway.model import Model
from gateway.proxy.outgoing import rank_header
from gateway.routing.reservation import BATCH, STANDARD, ReplicaLoad, Reservation
from gateway.side_calls import CallBroke, ErrorResponse, fetch

_SLOT_WITHIN_S = 30.0
_ANSWER_WITHIN_S = 300.0
_BYTES_A_TOKEN = 4


async def call_version(
    model: Model, version: str, path: str, fields: dict[str, Any], batch: bool
) -> tuple[int, bytes] | None:
    """The status, which is 0 if no response came, and the body. None says that no replica had a slot for it.

    A `batch` call takes only a slot that nobody waits for. Any other goes first in line.
    """
    admission = model.admission
    if batch and model.pool.demand.queued:
        return None
    prompt_tokens = len(msgspec.json.encode(fields)) // _BYTES_A_TOKEN
    reservation = Reservation(
        prompt_tokens, fields["max_tokens"], streaming=False, priority=BATCH if batch else STANDARD
    )
    placed, now = asyncio.Event(), time.monotonic()
    reservation.version, reservation.notify, reservation.can_pause = version, placed.set, lambda: False
    try:
        admission.relocate(reservation, now + _SLOT_WITHIN_S, now)
        if not batch:
            await placed.wait()
        load = reservation.load
        return None if load is None else await _post(model, load, path, fields, reservation.priority)
    finally:
        admission.settle(reservation, None, time.monotonic())


async def _post(
    model: Model, load: ReplicaLoad, path: str, fields: dict[str, Any], priority: int
) -> tuple[int, bytes]:
    replica, endpoint = load.replica, model.pool.endpoint
    ordered = {"priority": endpoint.priority(priority)} if replica.traits.accepts_priority else {}
    body = msgspec.json.encode({"model": endpoint.served_name, **fields, **ordered})
    try:
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            answer = await fetch(model.upstream(replica), path.encode(), body, JSON_TYPE + rank_header(load))
    except ErrorResponse as error:
        return error.status, error.body
    except (CallBroke, TimeoutError):
        return 0, b""
    replica.saw_life(time.monotonic(), load.picked_rank)
    return 200, answer
