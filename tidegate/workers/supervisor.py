"""Starts the workers, replaces any that dies or hangs, and passes signals and configs on.

It keeps each worker's listening socket open, so connections wait for a replacement and are not refused.
"""

import math
import multiprocessing
import secrets
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from fleet.file_limit import raise_file_limit
from tidegate import process
from tidegate.config.file import ConfigError
from tidegate.config.schema import Address, Config
from tidegate.ports import bind, bind_shared
from tidegate.workers.orders import Alive, CannotStart, Replaced, Signalled
from tidegate.workers.seat import WorkerSeat
from tidegate.workers.worker import Post, work

_LOOK_EVERY_S = 0.1
_HUNG_AFTER_S = 30.0
_START_WITHIN_S = 300.0
_LONGEST_BACKOFF_S = 10.0


@dataclass(eq=False)
class _Place:
    post: Post
    child: BaseProcess | None = None
    pipe: Connection | None = None
    start_at: float = math.inf
    silent_s: float = 0.0
    serving: bool = False
    failures: int = 0  # starts in a row that did not come to serve
    last_words: str | None = None

    def send(self, order: object) -> None:
        with suppress(OSError):
            if self.pipe:
                self.pipe.send(order)


def serve(
    workers: int, config: Config, path: Path | None = None, read: Callable[[], Config] | None = None
) -> None:
    """Runs until a signal ends it."""
    if config.gateways:
        raise ConfigError("--workers does not go with `gateways`: on Kubernetes, run one pod for each core")
    raise_file_limit()
    with ExitStack() as stack:
        clients = [stack.enter_context(sock) for sock in bind_shared(config.listen, "listen", workers)]
        admin = stack.enter_context(bind(config.admin_listen, "admin_listen"))
        links = [stack.enter_context(bind(Address("127.0.0.1", 0), "--workers")) for _ in clients]
        secret, addresses = secrets.token_bytes(32), tuple(link.getsockname() for link in links)
        posts = [
            Post(WorkerSeat(number, secret, link, addresses), sock, admin, path, read)
            for number, (sock, link) in enumerate(zip(clients, links, strict=True), 1)
        ]
        _Supervisor(config, posts).run()


class _Supervisor:
    """It has no thread and no event loop, so it is safe to fork, and a replacement needs no imports."""

    def __init__(self, config: Config, posts: list[Post]) -> None:
        self._config = config
        self._places = [_Place(post) for post in posts]
        self._signals: deque[signal.Signals] = deque()
        self._news: list[Replaced] = []
        self._opened = self._stopping = False

    def run(self) -> None:
        for number in (*process.STOPS, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.append(signal.Signals(number)))
        first = self._places[0]
        first.start_at, looked_at = 0.0, time.monotonic()  # alone, so that a bad start is reported once
        while not self._stopping or any(place.child for place in self._places):
            wait([place.pipe for place in self._places if place.pipe], _LOOK_EVERY_S)
            now = time.monotonic()
            # Time for which this process was itself stopped is not a worker's silence.
            elapsed_s, looked_at = min(now - looked_at, 1.0), now
            while self._signals:
                self._pass_on(self._signals.popleft())
            for place in self._places:
                self._tend(place, elapsed_s, now)
            while self._news and first.serving:
                first.send(self._news.pop(0))

    def _pass_on(self, number: signal.Signals) -> None:
        self._stopping |= number != signal.SIGHUP
        for place in self._places:
            place.send(Signalled(number))
            if self._stopping:
                place.post.clients.close()

    def _tend(self, place: _Place, elapsed_s: float, now: float) -> None:
        if (child := place.child) is None:
            if now >= place.start_at and not self._stopping:
                self._start(place)
            return
        place.silent_s += elapsed_s
        exit_code = child.exitcode
        self._listen(place)
        if exit_code is not None:
            self._bury(place, exit_code, now)
        elif place.silent_s > self._patience_s(place):
            place.last_words = f"it said nothing for {place.silent_s:.0f} s"
            child.kill()

    def _patience_s(self, place: _Place) -> float:
        """A worker is silent while it opens, and while it ends its replicas."""
        closing = self._stopping and place.post.seat.leading
        return _HUNG_AFTER_S if place.serving and not closing else _START_WITHIN_S

    def _start(self, place: _Place) -> None:
        place.pipe, theirs = multiprocessing.Pipe()
        place.child = multiprocessing.get_context("fork").Process(target=self._become, args=(place, theirs))
        place.silent_s, place.last_words = 0.0, None
        place.child.start()
        theirs.close()

    def _become(self, place: _Place, supervisor: Connection) -> None:
        """In the child. A copy of another's pipe or socket would keep that open after its owner's end."""
        for other in self._places:
            held: list[Connection | socket.socket | None] = [other.pipe]
            if other is not place:
                held += [other.post.clients, other.post.seat.link]
            for each in filter(None, held):
                each.close()
        work(self._config, place.post, supervisor)

    def _listen(self, place: _Place) -> None:
        while place.pipe and place.pipe.poll():
            try:
                self._hear(place, place.pipe.recv())
            except (EOFError, OSError):
                place.pipe.close()
                place.pipe = None

    def _hear(self, place: _Place, news: object) -> None:
        match news:
            case Alive():
                place.silent_s, place.serving, place.failures = 0.0, True, 0
                if not self._opened:
                    self._opened = True
                    for other in self._places[1:]:
                        other.start_at = 0.0
            case CannotStart(reason):
                place.last_words = reason
            case Config():
                self._config = news
                for other in self._places[1:]:
                    other.send(news)

    def _bury(self, place: _Place, exit_code: int, now: float) -> None:
        how = f"it was killed by signal {-exit_code}" if exit_code < 0 else f"it exited with {exit_code}"
        why = place.last_words or how
        if not self._opened:
            raise ConfigError(place.last_words or f"the first worker could not start: {how}")
        if place.pipe:
            place.pipe.close()
        place.failures += not place.serving
        place.child, place.pipe, place.serving = None, None, False
        place.start_at = now + min(_LONGEST_BACKOFF_S, place.failures**2 / 2)
        if not self._stopping:
            self._news = [*self._news[-20:], Replaced(f"{place.post.seat.name} is replaced: {why}")]
