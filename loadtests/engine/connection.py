"""The server's side of one HTTP connection. Unlike uvicorn, it can send broken HTTP on purpose."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, cast

import httptools
from msgspec.json import encode

_FAST_FLOOD_BYTES = 80 * 2**20
_FLOOD = b"x" * 65536


@dataclass(frozen=True, slots=True)
class HttpRequest:
    method: str
    path: str
    headers: dict[str, str]  # names in lower case
    raw: bytes
    ranks: set[int] = field(default_factory=set)  # those that were given its work, counted from 0

    @property
    def body(self) -> Any:
        return json.loads(self.raw) if self.raw else None


class HttpSession(asyncio.Protocol):
    def __init__(
        self,
        handle: Callable[[HttpRequest, "HttpSession"], None],
        peers: set["HttpSession"],
        keep_alive_s: float,
    ) -> None:
        self._handle, self._peers, self._keep_alive_s = handle, peers, keep_alive_s
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._parts = b"", dict[str, str](), list[bytes]()
        self._requests: deque[tuple[HttpRequest, bool]] = deque()  # the first is being answered
        self._idle: asyncio.TimerHandle | None = None
        self._flooded_bytes: int | None = None
        self._paused = False
        self.streaming = False
        self.on_lost: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        if self._idle:
            self._idle.cancel()
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        if self._idle:
            self._idle.cancel()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.write(self._head(400, "content-length: 0\r\nconnection: close"))
            self.transport.close()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._headers.get("expect", "").lower() == "100-continue":
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        method, path = self._parser.get_method().decode(), self._url.decode("latin-1").partition("?")[0]
        request = HttpRequest(method, path, self._headers, b"".join(self._parts))
        self._url, self._headers, self._parts = b"", {}, []
        self._requests.append((request, self._parser.should_keep_alive()))
        if len(self._requests) == 1:
            self._loop.call_soon(self._handle, request, self)

    def respond(self, status: int, body: object = b"", content_type: str = "application/json") -> None:
        data = body if isinstance(body, bytes) else encode(body)
        self.write(self._head(status, f"content-length: {len(data)}\r\ncontent-type: {content_type}") + data)
        self._answered()

    def begin_stream(self) -> None:
        self.streaming = True
        fields = "content-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked"
        self.write(self._head(200, fields))

    def send(self, data: bytes) -> None:
        if data:
            self.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, data: bytes) -> None:
        self.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        self._answered()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def flood(self) -> None:
        """It slows after 80 MB, in case the reader buffers it."""
        if not self.streaming:
            self.begin_stream()
        self.send(b'data: {"choices":[{"index":0,"delta":{"content":"')
        self._flooded_bytes = 0
        self._send_flood()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._send_flood()

    def _send_flood(self) -> None:
        if self._flooded_bytes is not None and not self._paused and not self.transport.is_closing():
            self.send(_FLOOD)
            self._flooded_bytes += len(_FLOOD)
            self._loop.call_later(0 if self._flooded_bytes < _FAST_FLOOD_BYTES else 0.5, self._send_flood)

    def _head(self, status: int, fields: str) -> bytes:
        line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
        return f"{line}\r\ndate: {formatdate(usegmt=True)}\r\nserver: uvicorn\r\n{fields}\r\n\r\n".encode()

    def _answered(self) -> None:
        self.on_lost, self.streaming = None, False
        _, keep_alive = self._requests.popleft()
        if not keep_alive:
            self.transport.close()
        elif self._requests:
            self._loop.call_soon(self._handle, self._requests[0][0], self)
        else:
            self._idle = self._loop.call_later(self._keep_alive_s, self.transport.close)
