"""One request, from admission to settling."""

import asyncio
import itertools
import math
import zlib
from collections.abc import Sequence
from time import monotonic

from fleet.replica import Replica
from gateway import tally
from gateway.admission.lane import Lane
from gateway.admission.ticket import Ticket
from gateway.answers import answer_for
from gateway.answers.answer import Prospect
from gateway.attempt import Attempt, Ending
from gateway.bill import Bill
from gateway.errors import Refusal
from gateway.model import Model
from gateway.outgoing import for_replica
from gateway.overflow import ask_provider, may_overflow
from gateway.recovery import Recovery
from gateway.request import Edits, Request
from gateway.settings import LimitSettings
from gateway.side_calls import asker
from gateway.stalls import Advice, advise
from gateway.tenants import Tenant
from gateway.wire.exchange import Exchange

_serials = itertools.count()


class Flight:
    __slots__ = (
        "_attempt", "_limits", "_recovery", "_seeking", "_waiter", "answer", "bill", "exchange",
        "model", "request", "serial", "ticket",
    )  # fmt: skip

    def __init__(
        self,
        model: Model,
        exchange: Exchange,
        request: Request,
        tenant: Tenant,
        rank: int,
        limits: LimitSettings,
    ) -> None:
        self.model, self.exchange, self.request, self._limits = model, exchange, request, limits
        self.serial = next(_serials)
        self.answer = answer_for(request, model.continuable)
        self.bill = Bill(model, request, tenant)
        self.ticket: Ticket = self.bill.ticket(rank)
        if session := exchange.headers.get(b"x-session-id"):
            self.ticket.session = -1 - zlib.crc32(session, zlib.crc32(tenant.name.encode()))
        self._attempt: Attempt | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._recovery: Recovery | None = None
        self._seeking = False

    async def run(self, observers: Sequence[tally.Observer]) -> None:
        model, ticket, outcome = self.model, self.ticket, tally.CLIENT_LEFT
        model.flights[ticket] = self
        ticket.notify, ticket.can_pause = self._notified, self._can_pause
        try:
            self._admit()
            outcome = await self._serve()
        except Refusal as refusal:
            outcome = refusal.code
            self.exchange.refuse(refusal)
        except Exception:
            outcome = "gateway_fault"
            raise
        finally:
            self._land(outcome, observers)

    def _admit(self) -> None:
        model, now = self.model, self.bill.began_at
        if wait_s := model.bans.seconds_left(self.request.body, now):
            message = f"This very request has crashed two replicas, so it is refused for {wait_s:.0f} s more."
            raise Refusal(422, "poison_request", message)
        self.bill.reserve(self.ticket)
        if model.has_replicas:
            model.admission.offer(self.ticket, now, wait=not may_overflow(self, now))

    async def _serve(self) -> str:
        """The one retry loop."""
        model, ticket = self.model, self.ticket
        while True:
            if ticket.refusal is not None and not may_overflow(self, monotonic()):
                raise ticket.refusal
            if ticket.refusal is not None or not model.has_replicas:
                if outcome := await ask_provider(self):
                    return outcome
                ticket.refusal = None
                model.admission.offer(ticket, monotonic())
            elif (lane := ticket.lane) is None:
                self._waiter = self.exchange.loop.create_future()
                await self._waiter
            else:
                attempt = await self._resume(lane) if self.exchange.started else self._begin(lane)
                if attempt and (outcome := self._conclude(attempt, lane, await attempt.done)):
                    return outcome

    def _begin(self, lane: Lane) -> Attempt:
        self.ticket.version = None
        return self._send(lane.replica, self.answer.begin(lane.replica.traits.returns_token_ids))

    async def _resume(self, lane: Lane) -> Attempt | None:
        """None if it lost its place while the way to go on was being found."""
        work = self.ticket.work
        edits = await self.answer.resume(asker(self.model.pool.endpoint, lane.replica.url))
        if edits is None:
            raise self.cannot_continue()
        return self._send(lane.replica, edits) if self.ticket.work is work else None

    def _send(self, replica: Replica, edits: Edits) -> Attempt:
        model, request = self.model, self.request
        headers, body = for_replica(
            self.exchange, request, edits, self.ticket.rank, model.pool.endpoint, replica
        )
        attempt, self._seeking = self.new_attempt(replica.id), False
        fresh = self._recovery is not None and self._recovery.fresh_connection
        attempt.send(model.upstream(replica), request.route.path, headers, body, fresh)
        return attempt

    def new_attempt(self, source: str) -> Attempt:
        self._attempt = Attempt(
            self.exchange, self.answer, self.ticket, source, self._limits, self.model.admission
        )
        return self._attempt

    def _conclude(self, attempt: Attempt, lane: Lane, ending: Ending) -> str | None:
        """The request's outcome, or None if it needs another attempt."""
        now = monotonic()
        if ending is Ending.RESPONDED:
            self.model.note_status(lane.replica, attempt.status, now)
            if self.request.route.generates and attempt.body.find(b'"finish_reason":"abort"') >= 0:
                ending = Ending.ABORTED
            elif not (attempt.replica_erred or self.exchange.started):
                return self.pass_on(attempt)
        elif ending is Ending.TIMED_OUT:
            raise self.timed_out()
        elif self.finish_stream(attempt):
            if ending is Ending.STREAMED and self._recovery is None:
                self.bill.learn_speed(self.ticket, attempt, self.answer)
            return tally.OK
        self._recovery = self._recovery or Recovery(self)
        return None if self._recovery.after(attempt, lane, ending, now) else self.pass_on(attempt)

    def pass_on(self, attempt: Attempt) -> str:
        attempt.pass_on()
        self.bill.note_response(attempt)
        if attempt.status < 400:
            return tally.OK
        return tally.REPLICA_ERROR if attempt.replica_erred else tally.CLIENT_ERROR

    def finish_stream(self, attempt: Attempt) -> bool:
        self.bill.note_stream(attempt)
        if not self.exchange.started:
            return False
        last_events: list[bytes] = []
        if not self.answer.complete:
            self.answer.close(last_events)
        if last_events:
            attempt.write(last_events)
        if self.answer.complete:
            self.exchange.finish()
        return self.answer.complete

    def review(self, now: float) -> None:
        """Called on a timer, and when a replica changes state."""
        attempt = self._attempt
        running = attempt is not None and not attempt.over
        if now - self.bill.began_at > self._limits.request_time_s:
            self._time_out()
        elif attempt is not None and running and attempt.lane is not None:
            self._review_attempt(attempt, attempt.lane, now)
        elif not running and not self.model.admission.router.ready and may_overflow(self, now):
            self._stop_waiting(Refusal(503, "no_replica", "No replica is ready. Retry later."))
        self.exchange.keep_open(now)

    def _review_attempt(self, attempt: Attempt, lane: Lane, now: float) -> None:
        attempt.review_held(now)
        if self.answer.leg_over and self.exchange.started and now - attempt.last_token_at > 1:
            attempt.stop(Ending.STREAMED)
            return
        recovery, settings = self._recovery, self.model.settings.continuation
        patience = math.inf if self.exchange.paused else 4 ** (recovery.freezes if recovery else 0)
        advice = advise(attempt, lane, self._prospect, patience * settings.frozen_after_s, now)
        if advice is Advice.SEEK and not self._seeking:
            self._recovery = recovery = recovery or Recovery(self)
            recovery.witness(lane, now)
            if len(recovery.deaths) < 2:  # otherwise it may be what hangs them
                self._seeking = True
                self.prepare_to_leave(lane)
                self.model.admission.relocate(self.ticket, now + settings.wait_s, now)
        elif advice is Advice.STAY and self._seeking:
            self._seeking = False
            self.model.admission.stay(self.ticket)
        elif advice is Advice.ABANDON:
            attempt.stop(Ending.TAKEN_OUT, f"it is {lane.replica.state}")
        elif advice is Advice.UNFREEZE:
            attempt.stop(Ending.FROZEN, "the stream stood still")

    def prepare_to_leave(self, lane: Lane) -> None:
        self.ticket.avoid = lane.replica
        if self.exchange.started or self._seeking:  # while it seeks, its answer may yet begin
            self.ticket.version = self.ticket.version or lane.replica.version

    def cannot_continue(self) -> Refusal:
        message = (
            "The replica failed in mid-answer, and this answer cannot be continued. Send the request again."
        )
        return Refusal(502, "cannot_continue", message)

    def _prospect(self) -> Prospect:
        return self.answer.prospect() if self.exchange.started else Prospect.SURE

    def _can_pause(self) -> bool:
        return not self.answer.complete and self._prospect() is Prospect.SURE

    def _notified(self) -> None:
        attempt = self._attempt
        if attempt is not None and attempt.lane is not None and attempt.work is not self.ticket.work:
            if self.exchange.started and not attempt.over:
                self.ticket.version = self.ticket.version or attempt.lane.replica.version
            attempt.stop(Ending.MOVED)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _time_out(self) -> None:
        if self._attempt is not None and not self._attempt.over:
            self._attempt.stop(Ending.TIMED_OUT, "it took too long")
        else:
            self._stop_waiting(self.timed_out())

    def _stop_waiting(self, refusal: Refusal) -> None:
        if self.ticket.lane is None and self.ticket.refusal is None:
            self.model.admission.stay(self.ticket)
            self.ticket.refusal = refusal
            self._notified()

    def timed_out(self) -> Refusal:
        limit_s = self._limits.request_time_s
        return Refusal(504, "request_timeout", f"The request took over {limit_s:g} s (limits.request_time).")

    def _land(self, outcome: str, observers: Sequence[tally.Observer]) -> None:
        attempt, ticket, recovery = self._attempt, self.ticket, self._recovery
        if attempt is not None:
            if not attempt.over:
                attempt.stop(Ending.MOVED)
            if outcome == tally.CLIENT_LEFT:
                self.bill.note_stream(attempt)
                outcome = tally.OK if self.answer.complete else outcome  # SDKs hang up on [DONE]
        del self.model.flights[ticket]
        ticket.detach()
        self._recovery = None  # it refers to this, and the cycle would keep the body in memory
        self.bill.settle(ticket, self.answer, outcome, recovery is not None and recovery.failures > 0)
        moves = recovery.moves if recovery else 0
        troubled = moves > 0 or outcome not in (tally.OK, tally.CLIENT_LEFT)
        for observer in observers:
            if observer.wants(troubled):
                observer.observe(self.bill.report(self.exchange, ticket, outcome, moves))
