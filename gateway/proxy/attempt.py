"""One call to a replica or a provider. Its events are relayed from inside the socket's callback."""

import asyncio
from time import monotonic
from typing import Final
from urllib.parse import quote

from gateway.admission.controller import AdmissionController
from gateway.apis.response_errors import engine_died, was_aborted
from gateway.apis.timing import find_decode_s
from gateway.continuation.answer import Cut, CutCause, Resumability
from gateway.continuation.chunk_template import ChunkTemplate
from gateway.continuation.resumption import Resumption
from gateway.http.headers import for_client, from_provider
from gateway.http.sse import EventTooLarge, SseFramer
from gateway.http.upstream import Body, Break, Connection, Upstream
from gateway.pricing import LoadSnapshot
from gateway.proxy.degenerate import HeldOutput, HeldOutputAction, cycles, holds_odd_run, may_hold_odd_token
from gateway.proxy.relay import Relay
from gateway.proxy.result import AttemptResult, Ending, Progress
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.settings import LimitSettings

_FIRST_CHECK_TOKENS: Final = 8
_CHECK_EVERY_TOKENS: Final = 64
_PROGRESS_EVENTS: Final = 8
_PREFILL_SLACK_S: Final = 0.5
_SAME_STEP_S: Final = 0.005  # one engine step gives a token to each stream, and is one sign of life
_LINGER_S: Final = 1.0  # how long a replica may keep its response open after its last event

_BREAKS: Final = {Break.STALE: Ending.STALE, Break.UNREACHABLE: Ending.UNREACHABLE, Break.CUT: Ending.BROKEN}
_FAULTS: Final = {
    CutCause.ENGINE: Ending.ERROR,
    CutCause.ABORTED: Ending.ABORTED,
    CutCause.GARBLED: Ending.BROKEN,
    CutCause.MISMATCH: Ending.MISMATCH,
}


class Attempt:
    """Call `send` or `resume`, await `done`, and then take the `result`."""

    def __init__(
        self,
        relay: Relay,
        reservation: Reservation,
        source: str,
        limits: LimitSettings,
        admission: AdmissionController,
    ) -> None:
        self._relay, self._exchange, self.answer = relay, relay.exchange, relay.answer
        self._reservation, self._limits, self._admission = reservation, limits, admission
        self.source = source
        self.load, self.work = reservation.load, reservation.work  # None for a provider
        load, route = self.load, self.answer.request.route
        self._dp_rank = load.picked_rank if load is not None and route.reads_rank_header else None
        self.done: asyncio.Future[None] = relay.exchange.loop.create_future()
        self.sent_at = monotonic()
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.snapshot: LoadSnapshot | None = None
        self.was_paused = False  # the client read too slowly, so the times say nothing of the replica
        self.headers: list[tuple[bytes, bytes]] = []
        self._status = 0
        self._ending: Ending | None = None
        self._detail = ""
        self._connection: Connection | Resumption | None = None
        self._framer: SseFramer | None = None  # for a stream
        self._parts: list[bytes] = []  # for a whole response
        self._body: bytes | None = None
        self._bytes_left = limits.response_bytes
        self._template: ChunkTemplate | None = None  # the answer's, while the next read must begin an event
        self._held: HeldOutput | None = None
        self._opening: list[bytes] | None = None  # events that wait for the first token
        self._events_before = relay.events_sent
        self._next_check = self.answer.tokens_seen + _FIRST_CHECK_TOKENS

    @property
    def running(self) -> bool:
        return self._ending is None

    @property
    def ending(self) -> Ending | None:
        return self._ending

    @property
    def holding(self) -> bool:
        """Output that looks corrupt is being kept from the client."""
        return self._held is not None and self._held.doubtful

    def send(self, upstream: Upstream, path: bytes, headers: bytes, body: Body, fresh: bool) -> None:
        self._connection = upstream.post(path, headers, body, self, fresh)
        self._exchange.on_flow = self._follow_client

    def hold_opening(self) -> None:
        """The client gets nothing before the first token, so that the answer can still start afresh."""
        self._opening = []

    def resume(self, resumption: Resumption) -> None:
        self._connection = resumption
        self._exchange.on_flow = self._follow_client
        resumption.start(self)

    def stop(self, ending: Ending, detail: str = "") -> None:
        if self._ending is not None:
            return
        if self._connection is not None:
            self._connection.abandon()
        self._connection = self._exchange.on_flow = None
        self._ending, self._detail = ending, detail
        self._parts.clear()
        if not self.done.done():  # a request that is cancelled cancels it
            self.done.set_result(None)

    def result(self) -> AttemptResult:
        """A stream whose answer is whole ends here, however the call ended."""
        ending, body, self._body = self._ending, self._body, None
        assert ending is not None
        if self._relay.finish():
            ending = Ending.ANSWERED
        return AttemptResult(
            ending,
            self.source,
            self.load is None,
            self._status,
            b"" if body is None else self._client_headers(),
            body,
            self._detail,
            Progress.NONE if ending is Ending.ANSWERED else self.progress(),
        )

    def progress(self) -> Progress:
        if self._relay.events_sent - self._events_before >= _PROGRESS_EVENTS:
            return Progress.STREAMED
        if self.load is None:
            return Progress.NONE
        read_by = (
            self.sent_at + _PREFILL_SLACK_S + self.load.longest_prefill_s(self._reservation.prompt_tokens)
        )
        return Progress.PREFILLED if self.load.last_life > read_by else Progress.NONE

    def review(self, now: float) -> None:
        """Called on a timer, while it runs."""
        if self._held is not None and self.load is not None:
            self._review_held(self._held, self.load, now)
        if self.answer.leg_over and self._exchange.started and now - self.last_token_at > _LINGER_S:
            self.stop(Ending.PART_DONE)

    # From the connection.

    def on_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._status, self.headers = status, headers
        for name, value in headers:
            if name == b"content-type":
                if status == 200 and value.startswith(b"text/event-stream"):
                    self._framer = SseFramer(self._limits.event_bytes)
                break

    def on_data(self, data: bytes) -> None:
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            self.stop(Ending.FLOODED, f"it sent over {self._limits.response_bytes:,} bytes (limits.response)")
        elif self._template is not None and (event := self._template.take(data)):
            self._relay.write_token(event)
            self.answer.tokens_seen += 1
            self._saw_token(monotonic())
        elif self._framer is None:
            self._parts.append(data)
        else:
            self._frame(self._framer, data)

    def on_end(self) -> None:
        self._connection = None
        if self._framer is None:
            self._take_body(b"".join(self._parts))
        elif self._framer.in_event:
            self._forward(self._sift(self._framer.flush()))
        if not self.holding:
            self._conclude()

    def on_break(self, how: Break, detail: str) -> None:
        self._connection = None
        self.stop(_BREAKS[how], detail)

    def on_cut(self, cut: Cut) -> None:
        died = cut.fault is CutCause.ENGINE and engine_died(cut.error)
        self.stop(Ending.ENGINE_ERROR if died else _FAULTS[cut.fault], str(cut))

    def _take_body(self, body: bytes) -> None:
        self._body, route = body, self.answer.request.route
        self._parts.clear()
        if self._status == 200 and self.load is not None and route.runs_model:
            now = monotonic()
            self.load.replica.saw_life(now, self._dp_rank)
            self._time_first_token(self.load, find_decode_s(body) if route.generates else 0.0, now)
            if route.generates and holds_odd_run(body):
                self._held = HeldOutput.of_whole_response(now)
                self.load.replica.saw_odd_output(now)

    def _time_first_token(self, load: ReplicaLoad, decode_s: float | None, now: float) -> None:
        reservation = self._reservation
        if reservation.sequences == 1:  # vLLM gives no timing for several
            load.reports_timing = decode_s is not None
        if decode_s is not None and decode_s <= now - self.sent_at:
            reservation.first_token_at = now - decode_s

    def _conclude(self) -> None:
        """The replica has sent everything, and nothing of it is in doubt."""
        if self._body is not None:
            self._conclude_response(self._body)
            return
        if self._held is not None:
            self._forward(self._held.release())
        if not self._exchange.started:
            self.stop(Ending.ERROR, "it sent an empty stream")
            return
        if not self.answer.leg_over:
            self.answer.end_of_stream()
        self.stop(Ending.PART_DONE if self.answer.leg_over else Ending.ABORTED, "its stream ended early")

    def _conclude_response(self, body: bytes) -> None:
        status = self._status
        if status >= 500 and engine_died(body):
            self.stop(Ending.ENGINE_ERROR, f"it answered with status {status}")
        elif status >= 500 or status == 429:
            self.stop(Ending.ERROR)
        elif status >= 400:
            self.stop(Ending.REJECTED)
        elif self.answer.request.route.generates and was_aborted(self.answer.request.route.api, body):
            self.stop(Ending.ABORTED, "it aborted the answer")
        else:
            self.stop(Ending.ANSWERED)

    def _frame(self, framer: SseFramer, data: bytes) -> None:
        try:
            events = framer.feed(data)
        except EventTooLarge:
            limit = self._limits.event_bytes
            self.stop(Ending.FLOODED, f"it sent an event of over {limit:,} bytes (limits.event)")
            return
        if self._held is not None or may_hold_odd_token(data):
            events = self._sift(events)
        self._forward(events)
        waits = framer.in_event or self._opening is not None or (self._held is not None and self._held.events)
        self._template = None if waits or self.answer.leg_over else self.answer.template

    def _sift(self, events: list[bytes]) -> list[bytes]:
        if self.load is None or not events:
            return events
        now = monotonic()
        held = self._held = self._held or HeldOutput()
        passed = held.sift(events, self.load.replica, now)
        if held.events:
            self._saw_token(now)
        return passed

    def _review_held(self, held: HeldOutput, load: ReplicaLoad, now: float) -> None:
        answer = self.answer
        cannot_resume = (
            self._exchange.started and held.doubtful and answer.resumability() is Resumability.SLIM
        )
        read_as_made = self._framer is not None and not self.was_paused
        release = held.review(
            load.replica, self.sent_at, read_as_made, not (answer.was_doubted or cannot_resume), now
        )
        if release is HeldOutputAction.SEND:
            self._forward(held.release())
            if self._connection is None:
                self._conclude()
        elif release is not HeldOutputAction.WAIT:
            answer.was_doubted |= release is HeldOutputAction.GENERATE_AGAIN
            self.stop(Ending.DISCARDED, "its output looked corrupt")

    def _forward(self, events: list[bytes]) -> None:
        answer = self.answer
        if self._ending is not None:
            return
        out: list[bytes] = []
        seen = answer.tokens_seen
        failure: Cut | None = None
        for event in events:
            if answer.leg_over:
                break
            try:
                answer.take(event, out)
            except Cut as cut:
                failure = cut.with_traceback(None)  # which would refer to this frame
                break
        if self._opening is not None:
            self._opening += out
            out = []
            if failure is None and (answer.tokens_seen != seen or answer.complete):
                out, self._opening = self._opening, None
        if out:
            self._write(out)
        if failure is not None:
            self.on_cut(failure)
        elif answer.tokens_seen != seen:
            self._saw_token(monotonic())

    def _write(self, events: list[bytes]) -> None:
        if self._exchange.started:
            self._relay.write(events)
        else:
            self._relay.start(self._client_headers(), events)
        if self._relay.error is not None:
            self.stop(Ending.ERROR)
        elif self._exchange.paused:
            self._follow_client()

    def _saw_token(self, now: float) -> None:
        self.last_token_at = now
        load = self.load
        if self.first_token_at is None:
            self.first_token_at = now
            self._admission.on_time.saw_first_token(self._reservation, now)
            if load is not None and self.work is not None:
                self.work.first_token_at, self.snapshot = now, LoadSnapshot.of(load, now)
                self._admission.first_token(self._reservation, now)
        if load is not None:
            if now - load.last_token_at > _SAME_STEP_S:
                load.last_token_at = now
                load.replica.saw_life(now, self._dp_rank)
            if self.answer.tokens_seen >= self._next_check:
                self._check_now_and_then(load, now)

    def _check_now_and_then(self, load: ReplicaLoad, now: float) -> None:
        """These would cost too much at every token."""
        self._next_check += _CHECK_EVERY_TOKENS
        if isinstance(self._connection, Connection):
            self._connection.ack_in_pairs()
        if cycles(self.answer.tail()):
            load.replica.saw_odd_output(now)
            self._next_check *= 2

    def _follow_client(self) -> None:
        """Reading from the replica stops while the client does not read, so nothing piles up here."""
        self.was_paused = True
        if self.last_token_at:
            self.last_token_at = monotonic()
        if self._connection is not None:
            self._connection.set_reading(not self._exchange.paused)

    def _client_headers(self) -> bytes:
        lines = from_provider(self.headers) if self.load is None else for_client(self.headers)
        if self._exchange.headers.get(b"x-tidegate-timing") == b"true":
            lines += self._timing_headers()
        if self.load is not None and self._admission.pool.rolls_out:
            lines += b"x-tidegate-version: %s\r\n" % quote(self.load.replica.version, safe="/:@+=,").encode()
        return b"%sx-tidegate-replica: %s\r\n" % (lines, self.source.encode())

    def _timing_headers(self) -> bytes:
        """What a client needs to judge its own request, since it cannot see into an answer that is whole."""
        reservation, now = self._reservation, monotonic()
        lines = f"x-tidegate-first-token-deadline: {reservation.first_token_due_s:.3f}\r\n"
        if self._framer is None and self._status == 200 and (at := reservation.first_token_of_whole(now)):
            lines += f"x-tidegate-decode-time: {now - at:.3f}\r\n"
        return lines.encode()
