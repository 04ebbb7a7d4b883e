"""How one attempt ended."""

from enum import IntEnum, StrEnum

from msgspec import Struct

from gateway.errors import GatewayError


class Ending(StrEnum):
    """The values of the failures are the `cause` label of the metric that counts moves."""

    ANSWERED = "answered"  # the client has the whole stream, or the result holds a whole 2xx response
    REJECTED = "rejected"  # a 4xx, which the result holds
    REFUSED = "refused"  # nothing was sent: admission had no room, or the provider has asked for a pause
    TIMED_OUT = "timed_out"

    # Nothing has failed, but the answer needs another call.
    PART_DONE = "part_done"  # the stream ended in good order
    STALE = "stale"  # a kept connection had been closed
    FIELD_REFUSED = "field_refused"  # the provider's 4xx may be due to a field that the gateway added
    WRONG_FORM = "wrong_form"  # it was refused as a chat, or in its own API, and can go in the other
    MISMATCH = "mismatch"  # the way that was tried does not continue what the client has
    DISCARDED = "discarded"  # its output looked corrupt, and no check of the replica cleared it
    NO_ADAPTER = "no_adapter"  # the replica lacks the request's adapter
    NO_KV_CACHE = "no_kv_cache"  # its prompt's KV cache did not come from a prefill replica
    PAUSED = "paused"  # admission gave this batch request's slot to a more urgent one
    EVACUATED = "evacuated"  # admission gave it another replica, since its own is being emptied

    # Failures.
    MOVED = "moved"  # admission gave it another replica, since its own is faulty or its stream stalled
    ERROR = "error"  # a 5xx, a 429 or an error event, from an engine that lives on
    ABORTED = "aborted"
    FROZEN = "frozen"
    UNREACHABLE = "unreachable"
    BROKEN = "broken"
    ENGINE_ERROR = "engine_error"  # the engine has died
    FLOODED = "flooded"  # it sent more than a limit allows
    TAKEN_OUT = "taken_out"  # the replica is being killed, or is gone


FAILURES = frozenset({
    Ending.MOVED, Ending.ERROR, Ending.ABORTED, Ending.FROZEN, Ending.UNREACHABLE, Ending.BROKEN,
    Ending.ENGINE_ERROR, Ending.FLOODED, Ending.TAKEN_OUT,
})  # fmt: skip


class Progress(IntEnum):
    """How far an attempt is known to have come."""

    NONE = 0
    PREFILLED = 1  # the engine was seen working after it should have read the prompt
    STREAMED = 2  # the client got several new tokens


class AttemptResult(Struct, frozen=True, gc=False):
    ending: Ending
    source: str = ""  # the replica's id, or the provider's name
    hosted: bool = False
    status: int = 0
    headers: bytes = b""  # of a whole response, as the client may see them
    body: bytes | None = None  # of a whole response
    detail: str = ""
    progress: Progress = Progress.NONE
    replica_out: bool = False  # the replica is out of rotation, so the request is not presumed at fault
    error: GatewayError | None = None  # for the client, where the cause has an error of its own
