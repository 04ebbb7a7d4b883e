"""Asks a replica where its ranks publish their events."""

import asyncio
import re
from urllib.parse import urlsplit

import httpx
import msgspec

from fleet.endpoint import Endpoint
from fleet.replica import Replica
from gateway.apis.dialects import replica_client
from gateway.kv_events.subscriber import EventSource

MAX_RANKS = 256
_MAX_RESPONSE_BYTES = 2**18
_TIMEOUT_S = 10.0
_TCP_PORT = re.compile(r"tcp://.+:([0-9]{1,5})")


class NoSources(Exception):
    """The replica has answered, and has none that can be used."""


class SourcesUnknown(Exception):
    """The replica has not answered, or not properly."""


class _PublisherConfig(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None


async def ask_sources(replica: Replica, endpoint: Endpoint) -> list[EventSource]:
    body = bytearray()
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            replica_client(replica, endpoint) as client,
            client.stream("GET", "/kv_event_sources") as response,
        ):
            if response.status_code != 200:
                error = SourcesUnknown if response.status_code >= 500 else NoSources
                raise error(f"it answered /kv_event_sources with status {response.status_code}")
            async for data in response.aiter_raw():
                body += data
                if len(body) > _MAX_RESPONSE_BYTES:
                    raise NoSources(f"its /kv_event_sources is over {_MAX_RESPONSE_BYTES:,} bytes long")
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError):
        raise SourcesUnknown("it did not answer /kv_event_sources") from None
    return read_sources(bytes(body), urlsplit(replica.url).hostname or "")


def read_sources(body: bytes, host: str) -> list[EventSource]:
    """In the order of the ranks. Only the ports are taken, so a replica cannot point at another host."""
    try:
        by_rank = msgspec.json.decode(body, type=dict[int, _PublisherConfig])
    except (ValueError, RecursionError):
        raise NoSources("its /kv_event_sources is not in vLLM's format") from None
    if not by_rank:
        raise NoSources("it publishes no KV events")
    if len(by_rank) > MAX_RANKS:
        raise NoSources(f"it lists over {MAX_RANKS} ranks")
    sources = []
    for rank in sorted(by_rank):
        if (port := _port(by_rank[rank].endpoint)) is None:
            raise NoSources("it does not publish its KV events on a TCP port")
        sources.append(EventSource(host, port, _port(by_rank[rank].replay_endpoint)))
    return sources


def _port(address: str | None) -> int | None:
    found = _TCP_PORT.fullmatch(address or "")
    return int(found[1]) if found and 0 < int(found[1]) < 2**16 else None
