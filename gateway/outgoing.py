"""What a replica is sent."""

from typing import Any

import httpx

from fleet.endpoint import Endpoint, cached_tls
from fleet.replica import Replica
from gateway.answers.answer import Ask
from gateway.request import LARGE_BYTES, Edits, Request
from gateway.wire import headers
from gateway.wire.exchange import Exchange
from gateway.wire.upstream import Body

_NOT_THE_CLIENTS = ("priority", "kv_transfer_params", "ec_transfer_params")
_ASK_TIMEOUT_S = 10.0


def for_replica(
    exchange: Exchange, request: Request, edits: Edits, rank: int, endpoint: Endpoint, replica: Replica
) -> tuple[bytes, Body]:
    """Its header lines and its body. A client cannot set its own priority, nor reach into the KV cache."""
    lines = b"%sx-request-id: %s\r\n" % (headers.for_replica(exchange.headers), exchange.request_id)
    route, fields = request.route, request.fields
    own: dict[str, object] = {}
    for name in _NOT_THE_CLIENTS:
        if name in fields:
            own[name] = None
    if request.model != endpoint.served_name:
        own["model"] = endpoint.served_name
    # Where no priority is given, vLLM uses 0 and SGLang uses the lowest.
    if (rank or endpoint.engine == "sglang") and route.runs_model and replica.traits.accepts_priority:
        if route.priority_field:
            own["priority"] = endpoint.priority(rank)
        else:
            lines += b"x-vllm-priority: %d\r\n" % rank
    own |= edits
    return lines, request.encode(own) if len(request.body) < LARGE_BYTES else request.pieces(own)


def asker(endpoint: Endpoint, url: str) -> Ask:
    async def ask(path: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            async with httpx.AsyncClient(
                verify=cached_tls(endpoint), trust_env=False, timeout=_ASK_TIMEOUT_S
            ) as client:
                body = body | {"model": endpoint.served_name}
                response = await client.post(url + path, json=body, headers=endpoint.headers())
            reply = response.raise_for_status().json()
        except (httpx.HTTPError, ValueError):
            return {}
        return reply if isinstance(reply, dict) else {}

    return ask
