"""Calls to one replica that a coroutine awaits, such as those that continue an answer there.

They use the replica's pooled connections. They have no time limit: whoever makes one watches and cancels it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from fleet.traits import Traits
from gateway.apis.request import Edits
from gateway.errors import JSON_TYPE
from gateway.http.sse import EventTooLarge, SseFramer, payload
from gateway.http.upstream import Body, Break, Upstream
from gateway.settings import LimitSettings

_MOST_UNREAD_EVENTS = 1024
_LIMITS = LimitSettings()


class CallBroke(Exception):
    def __init__(self, how: Break, detail: str) -> None:
        super().__init__(detail)
        self.how = how


class ErrorResponse(Exception):
    def __init__(self, path: bytes, status: int, body: bytes) -> None:
        super().__init__(f"it answered {path.decode()} with status {status}")
        self.path, self.status, self.body = path, status, body


@dataclass(frozen=True, slots=True)
class SideCalls:
    upstream: Upstream
    traits: Traits
    model: str  # as the replica names it
    query: bytes
    headers: bytes
    edit_request: Callable[[Edits], Body]  # the client's request as this replica should get it
    limits: LimitSettings

    @property
    def url(self) -> str:
        return self.upstream.url

    def request_body(self, edits: Edits) -> bytes:
        body = self.edit_request(edits)
        return body if isinstance(body, bytes) else b"".join(body)

    def stream(self, path: bytes, body: bytes) -> "EventStream":
        return EventStream(self.upstream, path + self.query, self.headers, body, self.limits)

    async def post(self, path: bytes, body: bytes) -> Any:
        with self.stream(path, body) as call:
            await call.next()
            return msgspec.json.decode(call.body)

    async def ask(self, path: bytes, fields: dict[str, Any]) -> Any:
        return await self.post(path, msgspec.json.encode({"model": self.model, **fields}))


async def fetch(
    upstream: Upstream,
    target: bytes,
    body: Body | None = None,
    headers: bytes = JSON_TYPE,
    limits: LimitSettings = _LIMITS,
) -> bytes:
    """The body of a whole 200 response. Raises ErrorResponse or CallBroke."""
    with EventStream(upstream, target, headers, body, limits) as call:
        await call.next()
        return bytes(call.body)


class EventStream:
    """One call. Leaving its `with` block closes the connection, unless the response has ended."""

    def __init__(
        self, upstream: Upstream, target: bytes, headers: bytes, body: Body | None, limits: LimitSettings
    ) -> None:
        """With no body, it is a GET."""
        self.ready: deque[dict[str, Any]] = deque()  # events that have come
        self.body = bytearray()  # of a response that is not a stream
        self._limits, self._path, self._status = limits, target.partition(b"?")[0], 0
        self._framer: SseFramer | None = None
        self._failure: Exception | None = None
        self._ended = False
        self._changed = asyncio.Event()
        self._request = (upstream, target, headers, body)
        self._send(fresh=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._ended:
            self._connection.abandon()

    async def next(self) -> dict[str, Any] | None:
        """The next event, or None when the response has ended."""
        while not (self.ready or self._ended):
            self._connection.set_reading(True)
            self._changed.clear()
            await self._changed.wait()
        if self.ready:
            return self.ready.popleft()
        if self._failure is not None:
            raise self._failure
        return None

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._status = status
        if status == 200 and dict(headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            self._framer = SseFramer(self._limits.event_bytes)

    def on_data(self, data: bytes) -> None:
        if self._framer is None:
            self.body += data
            if len(self.body) > self._limits.response_bytes:
                self._connection.fail(Break.CUT, "its response is too large (limits.response)")
            return
        try:
            found = (payload(event) for event in self._framer.feed(data))
            self.ready.extend(
                msgspec.json.decode(each, type=dict) for each in found if each not in (None, b"[DONE]")
            )
        except (EventTooLarge, ValueError, RecursionError):
            self._connection.fail(Break.CUT, "it sent an event that is too large, or not a JSON object")
            return
        self._changed.set()
        if len(self.ready) > _MOST_UNREAD_EVENTS:
            self._connection.set_reading(False)

    def on_end(self) -> None:
        self._end(None if self._status == 200 else ErrorResponse(self._path, self._status, bytes(self.body)))

    def on_break(self, how: Break, detail: str) -> None:
        if how is Break.STALE:  # which a fresh connection never is
            self._send(fresh=True)
        else:
            self._end(CallBroke(how, detail))

    def _send(self, fresh: bool) -> None:
        upstream, target, headers, body = self._request
        self._connection = upstream.post(
            target, headers, body or b"", self, fresh, b"GET" if body is None else b"POST"
        )

    def _end(self, failure: Exception | None) -> None:
        self._ended, self._failure = True, failure
        self._changed.set()
