"""One request that has reached the engine, and its response."""

from collections.abc import Callable

from loadtests.engine.answers import ChoiceState, TokenDelta, WholeChoice, choices_of
from loadtests.engine.connection import HttpSession
from loadtests.engine.options import Options
from loadtests.engine.params import Params
from loadtests.engine.wire.base import Wire


class Generation:
    def __init__(self, params: Params, wire: Wire, connection: HttpSession, options: Options) -> None:
        self.params, self.wire, self.connection = params, wire, connection
        self.choices = list(choices_of(params, options))
        self.unfinished = len(self.choices)
        self.on_drop: list[Callable[[Generation], None]] = []  # one for each rank that has a choice of it
        self._answers = [WholeChoice(choice.prompt) for choice in self.choices]
        self._opened = False

    def opening(self) -> bytes:
        """What a stream begins with, the first time that this is called."""
        opened, self._opened = self._opened, True
        return self.wire.opening() if self.params.stream and not opened else b""

    def deliver(self, choice: ChoiceState, deltas: list[TokenDelta]) -> None:
        wire, events = self.wire, [self.opening()]
        for delta in deltas:
            wire.output_tokens += delta.token is not None
            if self.params.stream:
                events.append(wire.event(choice.index, delta))
            else:
                self._answers[choice.index].deltas.append(delta)
        self.unfinished -= choice.finished
        if self.unfinished:
            self.connection.send(b"".join(events))
        elif self.params.stream:
            self.connection.end_stream(b"".join(events) + wire.closing())
        else:
            self.connection.respond(200, wire.whole(self._answers))

    def drop(self) -> None:
        """Stops its work on every rank. Nothing more is sent."""
        self.connection.on_lost = None
        for stop in self.on_drop:
            stop(self)

    def fail(self, message: str) -> None:
        self.drop()
        if not self.params.stream:
            self.connection.respond(500, self.wire.error(500, message))
        elif failure := self.wire.failure(message):
            self.connection.end_stream(failure)
        else:
            self.connection.transport.close()
