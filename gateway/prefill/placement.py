"""Decides whether a prefill replica reads a request's prompt, and which one. No I/O."""

from fleet.replica import Replica
from gateway.kv_events.keys import PromptBlocks
from gateway.model import Model
from gateway.prefill.pairing import PrefillOutcome
from gateway.routing.reservation import ReplicaLoad, Reservation


def reserve_prefill(model: Model, reservation: Reservation, now: float) -> Reservation | None:
    """For a request that has its decode replica. The caller must settle the place that this gives."""
    prefill, decode = model.prefill, reservation.load
    uncached = reservation.prompt_tokens - reservation.cached_tokens
    if (
        prefill is None
        or decode is None
        or reservation.sequences > 1
        or uncached < model.kv_transfer.min_tokens
    ):
        return None
    pairing, replica = model.prefill_pairing, decode.replica
    place = _for_its_prompt(reservation, replica)
    place.accepts = lambda other: pairing.objection(replica, other, prefill.pool, now) is None
    if reservation.blocks is not None:
        version = reservation.blocks.version if pairing.shares_versions else None
        place.blocks = PromptBlocks(reservation.blocks.keys, version)
    prefill.admission.offer(place, now, wait=False)
    if place.load is not None and _is_soon_enough(model, reservation, decode, place.load, now):
        model.admission.set_remote_prefill(reservation, True, now)
        return place
    prefill.admission.settle(place, None, now)  # it stays in the demand for prefill replicas
    objections = [
        pairing.objection(replica, load.replica, prefill.pool, now) for load in prefill.admission.router.ready
    ]
    outcome = objections[0] if objections and all(objections) else None
    model.stats.remote_prefills[outcome or PrefillOutcome.NO_ROOM] += 1
    return None


def _for_its_prompt(reservation: Reservation, decode: Replica) -> Reservation:
    place = Reservation(
        reservation.prompt_tokens,
        1,
        streaming=True,  # its reply comes with its first token
        priority=reservation.priority,
        tenant=reservation.tenant,
        weight=reservation.weight,
        prefix=reservation.prefix,
        prefix_bytes=reservation.prefix_bytes,
        tokens_a_byte=reservation.tokens_a_byte,
        session=reservation.session,
    )
    place.deferred, place.can_pause = reservation.deferred, lambda: False
    if reservation.adapter is not None:
        place.adapter, place.loads_adapter = reservation.adapter, reservation.loads_adapter
        place.adapter_path = reservation.adapter_path or decode.adapters.paths.get(reservation.adapter)
    return place


def _is_soon_enough(
    model: Model, reservation: Reservation, decode: ReplicaLoad, prefill: ReplicaLoad, now: float
) -> bool:
    """Reading it on the decode replica holds up the answers there, so it is done only to be on time."""
    if reservation.promised:  # admission has counted on the decode replica to meet `queue.target_ttft`
        return prefill.prefill_until <= reservation.queued_at + model.admission.aim_s
    own_s = reservation.prefill_units / decode.replica.capacity
    on_decode_at = max(decode.prefill_until, now + own_s) + own_s
    return prefill.prefill_until <= max(reservation.first_token_due_at, on_decode_at)
