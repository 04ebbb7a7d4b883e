"""A pooled HTTP/1.1 client for one replica or provider. Only admission limits its connections."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Final, Protocol, cast
from urllib.parse import urlsplit

import httptools

from gateway.http.headers import end_to_end
from gateway.http.tunnel import ForwardProxy

_CONNECT_TIMEOUT_S = 5.0
_IDLE_S: Final = 4.0  # vLLM closes an idle connection after 5 s
_HEAD_BYTES: Final = 256 * 1024
_COPY_LIMIT_BYTES: Final = 64 * 1024
_SLICE_BYTES: Final = 256 * 1024
_REQUEST_HEAD: Final = b"%s %s%s HTTP/1.1\r\n%s%scontent-length: %d\r\n\r\n"

Body = bytes | list[bytes | memoryview]
"""A large body may be given in pieces, which are then never copied."""


class Break(Enum):
    """How a call failed."""

    UNREACHABLE = auto()  # the request was not sent
    STALE = auto()  # a reused connection had been closed, most likely before the request was read
    CUT = auto()  # the response did not come whole


class Receiver(Protocol):
    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None: ...
    def on_data(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_break(self, how: Break, detail: str) -> None: ...


class Upstream:
    def __init__(
        self, url: str, headers: dict[str, str], tls: Callable[[], ssl.SSLContext], connect_s: float = 0.0
    ) -> None:
        parts = urlsplit(url)
        self.url, self._connect_s = url, connect_s or _CONNECT_TIMEOUT_S
        self._tls = tls() if parts.scheme == "https" else None
        self._address = (parts.hostname or "", parts.port or (443 if self._tls else 80))
        self._base = parts.path.rstrip("/").encode()
        lines = {"host": parts.netloc.rpartition("@")[2]} | headers
        self._query = parts.query.encode()
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in lines.items()).encode()
        self.idle: list[Connection] = []
        self.closed = False
        self.proxy: ForwardProxy | None = None

    def post(
        self,
        target: bytes,
        headers: bytes,
        body: Body,
        receiver: Receiver,
        fresh: bool,
        method: bytes = b"POST",
    ) -> "Connection":
        """`target` is a path under the base URL, and may have a query. `fresh` asks for a new connection."""
        if self._query:
            target = _with_query(target, self._query)
        size = len(body) if isinstance(body, bytes) else sum(map(len, body))
        head = _REQUEST_HEAD % (method, self._base, target, self._headers, headers, size)
        if self.idle and not fresh:
            connection = self.idle.pop()
            connection.send(head, body, receiver)
        else:
            connection = Connection(self)
            connection.receiver = receiver
            connection.connecting = asyncio.create_task(self._connect(connection, head, body))
        return connection

    def close(self) -> None:
        self.closed = True
        self.close_idle(float("inf"))

    def close_idle(self, now: float) -> None:
        stale = [connection for connection in self.idle if now - connection.idle_since > _IDLE_S]
        del self.idle[: len(stale)]  # the oldest come first
        for connection in stale:
            connection.abandon()

    async def _connect(self, connection: "Connection", head: bytes, body: Body) -> None:
        try:
            async with asyncio.timeout(self._connect_s):
                loop = asyncio.get_running_loop()
                host, port = self._address
                if self.proxy is None:
                    await loop.create_connection(lambda: connection, host, port, ssl=self._tls)
                else:
                    sock = await self.proxy.open_tunnel(host, port)
                    await loop.create_connection(
                        lambda: connection, sock=sock, ssl=self._tls, server_hostname=host
                    )
        except OSError as error:
            route = "" if self.proxy is None else f", through the proxy {self.proxy.name} (HTTPS_PROXY)"
            connection.fail(Break.UNREACHABLE, (str(error) or "the connection timed out") + route)
        else:
            connection.connecting = None
            if connection.receiver is not None:
                connection.send(head, body, connection.receiver)


def _with_query(target: bytes, query: bytes) -> bytes:
    """Adds the base URL's `query` to the target's own. Where both have a name, the base URL's value holds."""
    path, _, own = target.partition(b"?")
    names = {pair.partition(b"=")[0] for pair in query.split(b"&")}
    kept = [pair for pair in own.split(b"&") if pair and pair.partition(b"=")[0] not in names]
    return b"%s?%s" % (path, b"&".join([query, *kept]))


class Connection(asyncio.Protocol):
    __deletable__ = ("_parser",)

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.receiver: Receiver | None = None
        self.connecting: asyncio.Task[None] | None = None
        self.idle_since = 0.0  # 0 during a connection's first use
        self._transport: asyncio.Transport | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._bodiless_bytes = 0
        self._unsent: deque[memoryview] = deque()  # the rest of a large request
        self._reading = self._writing = True
        self._names_hop_headers = False
        self._has_data = self._has_head = self._complete = self._reusable = self._ends_by_closing = False

    def send(self, head: bytes, body: Body, receiver: Receiver) -> None:
        self.receiver = receiver
        self._has_data = self._has_head = self._complete = False
        self._bodiless_bytes = 0
        transport = self._transport
        if transport is None or transport.is_closing():
            asyncio.get_running_loop().call_soon(self._lost)
        elif isinstance(body, bytes) and len(body) < _COPY_LIMIT_BYTES:
            transport.write(head + body)
        else:
            pieces: list[bytes | memoryview] = [head, body] if isinstance(body, bytes) else [head, *body]
            self._unsent.extend([memoryview(piece) for piece in pieces])
            self._send_slices()

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        if self._unsent:  # the transport does not expect a write from within this call
            asyncio.get_running_loop().call_soon(self._send_slices)

    def _send_slices(self) -> None:
        """Writes a slice in each iteration of the loop while there is room. TLS copies all it is given."""
        transport, unsent = self._transport, self._unsent
        if transport is None or transport.is_closing() or not self._writing:
            return
        pieces, room = [], _SLICE_BYTES
        while unsent and room:
            piece = unsent.popleft()
            if len(piece) > room:
                unsent.appendleft(piece[room:])
                piece = piece[:room]
            pieces.append(piece)
            room -= len(piece)
        transport.writelines(pieces)
        if unsent:
            asyncio.get_running_loop().call_soon(self._send_slices)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and self._transport is not None and not self._transport.is_closing():
            self._reading = reading
            self._transport.resume_reading() if reading else self._transport.pause_reading()

    def ack_in_pairs(self) -> None:
        """Linux acknowledges each event of a stream, at an eighth of the cost of relaying it.

        This has it acknowledge every second one, until the stream next pauses for 40 ms.
        """
        if hasattr(socket, "TCP_QUICKACK") and self._transport and not self._transport.is_closing():
            self._transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def abandon(self) -> None:
        """Closing the connection is what tells vLLM to stop working on the request."""
        self.receiver = None
        self._unsent.clear()
        if self.connecting is not None:
            self.connecting.cancel()
            self.connecting = None
        if self._transport is not None:
            self._transport.abort()

    def fail(self, how: Break, detail: str) -> None:
        receiver, self.connecting = self.receiver, None
        self.abandon()
        if receiver is not None:
            receiver.on_break(how, detail)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._unsent.clear()
        del self._parser  # it refers to this object, and the cycle would outlive the connection
        if self.receiver is None:
            if self in self._upstream.idle:
                self._upstream.idle.remove(self)
        elif self._has_head and self._ends_by_closing and exc is None:
            receiver, self.receiver = self.receiver, None
            receiver.on_end()
        else:
            self._lost()

    def data_received(self, data: bytes) -> None:
        if self.receiver is None:
            self.abandon()
            return
        self._has_data = True
        problem = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            problem = f"it sent broken HTTP ({error})"
        chunks = self._chunks
        if chunks:
            body = b"".join(chunks)
            chunks.clear()
            self._bodiless_bytes = 0
            if not self._has_head:
                problem = "it sent broken HTTP (a body with no final status)"
            elif self.receiver is not None:
                self.receiver.on_data(body)
        else:
            self._bodiless_bytes += len(data)
            if self._bodiless_bytes > _HEAD_BYTES:
                problem = "it sent endless headers"
        if self._complete:
            self._finish(reuse=self._reusable and problem is None)
        elif problem is not None:
            self.fail(Break.CUT, problem)

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response to one request")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_head:  # otherwise it is a trailer
            name = name.lower()
            self._headers.append((name, value))
            if name == b"connection":
                self._names_hop_headers = True

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 and self.receiver is not None:
            self._has_head = True
            self._reusable = self._parser.should_keep_alive()
            self._ends_by_closing = not self._reusable and not any(
                name in (b"content-length", b"transfer-encoding") for name, _ in self._headers
            )
            self.receiver.on_head(
                status, end_to_end(self._headers) if self._names_hop_headers else self._headers
            )

    def on_message_complete(self) -> None:
        self._complete = self._has_head

    def _finish(self, reuse: bool) -> None:
        receiver, self.receiver = self.receiver, None
        if receiver is None:
            return
        reuse = reuse and not self._upstream.closed
        # A replica may answer before it has read the whole request, as with a 413.
        if (
            reuse
            and self._transport is not None
            and not (self._unsent or self._transport.get_write_buffer_size())
        ):
            self.idle_since = time.monotonic()
            self.set_reading(True)
            self._upstream.idle.append(self)
        else:
            self.abandon()
        receiver.on_end()

    def _lost(self) -> None:
        self.fail(
            Break.STALE if self.idle_since and not self._has_data else Break.CUT, "its connection closed"
        )
