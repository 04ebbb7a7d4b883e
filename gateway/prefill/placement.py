"""Decides whether a prefill replica reads a request's prompt, and which one. No I/O."""

from enum import StrEnum

from fleet.replica import Replica
from gateway.kv_events.keys import PromptBlocks
from gateway.model import Model
from gateway.routing.reservation import ReplicaLoad, Reservation


class PrefillOutcome(StrEnum):
    """Of a prompt that is long enough. After any but the first, the decode replica reads it."""

    TRANSFERRED = "transferred"
    NO_ROOM = "no_room"  # no prefill replica could read it in time
    OTHER_WEIGHTS = "other_weights"
    PREFILL_FAILED = "prefill_failed"
    NO_BLOCKS = "no_blocks"  # the prefill replica's reply named none to fetch
    TRANSFER_FAILED = "transfer_failed"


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
    place = _for_its_prompt(reservation, decode.replica)
    if model.prefill_shares_versions:
        place.version = decode.replica.version
    if reservation.blocks is not None:
        place.blocks = PromptBlocks(reservation.blocks.keys, place.version and reservation.blocks.version)
    prefill.admission.offer(place, now, wait=False)
    if place.load is None or _is_sooner_on_decode(reservation, decode, place.load, now):
        outcome = PrefillOutcome.NO_ROOM
    elif not _have_same_weights(model, prefill, decode.replica, place.load.replica):
        outcome = PrefillOutcome.OTHER_WEIGHTS
    else:
        model.admission.set_remote_prefill(reservation, True, now)
        return place
    prefill.admission.settle(place, None, now)  # it stays in the demand for prefill replicas
    model.stats.remote_prefills[outcome] += 1
    return None


def _for_its_prompt(reservation: Reservation, decode: Replica) -> Reservation:
    place = Reservation(
        reservation.prompt_tokens,
        1,
        streaming=True,  # its reply comes with its first token
        rank=reservation.rank,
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


def _is_sooner_on_decode(
    reservation: Reservation, decode: ReplicaLoad, prefill: ReplicaLoad, now: float
) -> bool:
    """Reading it there holds up the answers there, so that is done only to keep it from being late."""
    is_late = prefill.prefill_until > reservation.first_token_due_at
    own_s = reservation.prefill_units / decode.replica.capacity
    return is_late and max(decode.prefill_until, now + own_s) + own_s < prefill.prefill_until


def _have_same_weights(model: Model, prefill: Model, ours: Replica, theirs: Replica) -> bool:
    """A KV cache from other weights would give a wrong answer, with no error.

    Versions that are hashes of two different commands cannot be compared. Then each role must have one
    version only, so that neither is in the middle of an update.
    """
    if ours.traits.model_root is None or ours.traits.model_root != theirs.traits.model_root:
        return False
    return model.prefill_shares_versions or all(
        replica.version == one.version
        for pool, one in ((model.pool, ours), (prefill.pool, theirs))
        for replica in pool.replicas.values()
    )
