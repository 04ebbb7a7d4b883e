"""One ZeroMQ connection on the event loop. It never reconnects, since another process might answer.

It does not use `zmq.asyncio`, which makes a future for each message and cannot be told to wait for several.
"""

import asyncio
import contextlib
import functools
import itertools
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from gateway.kv_events.events import MAX_BATCH_BYTES

if TYPE_CHECKING:
    import zmq

_CONNECT_S = 10.0
_MOST_QUEUED = 64  # messages. Later ones wait at the publisher
_MOST_SOCKETS = 16_384
_serials = itertools.count()


class ConnectionLost(Exception):
    pass


class ZmqConnection:
    def __init__(self, data: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
        import zmq

        self._data, self._monitor = data, monitor
        self._handshake = zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._state, self._readable = int(zmq.EVENTS), int(zmq.POLLIN)
        self._no_wait = int(zmq.DONTWAIT)

    def send(self, *frames: bytes) -> None:
        self._data.send_multipart(frames, self._no_wait)

    def has_message(self) -> bool:
        return self._has_input(self._data)

    async def receive(self) -> list[bytes]:
        while not self.has_message():
            if self._has_input(self._monitor):
                raise ConnectionLost
            await _until_readable(self._data, self._monitor)
        frames = [self._data.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._data.recv(copy=False))
        return [frame.bytes for frame in frames]

    async def shake_hands(self) -> None:
        from zmq.utils.monitor import parse_monitor_message

        while not self._has_input(self._monitor):
            await _until_readable(self._monitor)
        if parse_monitor_message(self._monitor.recv_multipart())["event"] != self._handshake:
            raise ConnectionLost

    def _has_input(self, sock: "zmq.Socket[bytes]") -> bool:
        state = sock.get(self._state)
        return isinstance(state, int) and bool(state & self._readable)


@contextlib.asynccontextmanager
async def connect(host: str, port: int, subscribe: bool) -> AsyncIterator[ZmqConnection]:
    """To a publisher, or else to its replay socket. Any failure, also a later one, is ConnectionLost."""
    context = await asyncio.to_thread(_context)
    import zmq

    try:
        with contextlib.ExitStack() as stack:
            data = stack.enter_context(context.socket(zmq.SUB if subscribe else zmq.DEALER))
            data.reconnect_ivl, data.maxmsgsize, data.rcvhwm = -1, MAX_BATCH_BYTES, _MOST_QUEUED
            data.tcp_keepalive, data.tcp_keepalive_idle = 1, 4
            data.tcp_keepalive_intvl, data.tcp_keepalive_cnt = 2, 3
            if subscribe:
                data.subscribe(b"")
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
            monitor = stack.enter_context(data.get_monitor_socket(events, f"inproc://kv-{next(_serials)}"))
            stack.callback(data.disable_monitor)  # first, or ZeroMQ's thread could block on a closed monitor
            connection = ZmqConnection(data, monitor)
            async with asyncio.timeout(_CONNECT_S):
                address = await _resolve(host)
                data.ipv6 = ":" in address
                data.connect(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}")
                await connection.shake_hands()
            yield connection
    except (zmq.ZMQError, OSError, UnicodeError) as error:
        raise ConnectionLost from error


@functools.cache
def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """The import is slow, and a gateway whose replicas publish nothing never needs it."""
    import zmq.utils.monitor

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
    context.setsockopt(zmq.LINGER, 0)
    return context


async def _resolve(host: str) -> str:
    """ZeroMQ would block all its connections on a look-up. IPv4 goes first, since `tcp://*` binds only it."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


async def _until_readable(*sockets: "zmq.Socket[bytes]") -> None:
    """A socket's descriptor signals only a change, so call this only after finding that it has no input."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    descriptors = [sock.fileno() for sock in sockets]
    for descriptor in descriptors:
        loop.add_reader(descriptor, changed.set)
    try:
        await changed.wait()
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)
