"""What a replica is sent."""

from typing import Final

from fleet.endpoint import Endpoint
from gateway.apis.request import Edits, Request
from gateway.errors import Api
from gateway.http import headers
from gateway.http.exchange import Exchange
from gateway.http.upstream import Body
from gateway.routing.reservation import ReplicaLoad, Reservation

_NOT_THE_CLIENTS: Final = ("priority", "kv_transfer_params", "ec_transfer_params")


def for_replica(
    exchange: Exchange,
    request: Request,
    edits: Edits,
    reservation: Reservation,
    endpoint: Endpoint,
    load: ReplicaLoad,
) -> tuple[bytes, Body]:
    """Its header lines and its body. A client cannot set its own priority, nor reach into the KV cache."""
    lines = b"%sx-request-id: %s\r\n" % (headers.for_replica(exchange), exchange.request_id)
    route, fields, replica, priority = request.route, request.fields, load.replica, reservation.priority
    lines += rank_header(load)
    own: dict[str, object] = {}
    for name in _NOT_THE_CLIENTS:
        if name in fields:
            own[name] = None
    if route.api is Api.RESPONSES:  # the gateway stores it. vLLM would too, for good, and for any tenant
        own["store"] = False
    name_there = reservation.adapter or endpoint.served_name
    if request.model != name_there:
        own["model"] = name_there
    # Where no priority is given, vLLM uses 0 and SGLang uses the lowest.
    if (priority or endpoint.engine == "sglang") and route.runs_model and replica.traits.accepts_priority:
        if route.priority_field:
            own["priority"] = endpoint.priority(priority)
        else:
            lines += b"x-vllm-priority: %d\r\n" % priority
    own |= edits
    for name in replica.traits.refused_fields:
        # A translated request has `stream_options` in its own body. Any other field there is the client's.
        if name in edits or name == "stream_options":
            own[name] = None
    return lines, request.outgoing(own)


def rank_header(load: ReplicaLoad) -> bytes:
    return b"" if load.picked_rank is None else b"x-data-parallel-rank: %d\r\n" % load.dp_rank
