"""One request's accounts: an estimate on arrival, and a settlement on what it really used."""

from time import monotonic

from gateway import tally
from gateway.admission.ticket import CLASS_NAMES, Ticket
from gateway.answers.answer import Answer
from gateway.answers.usage import Usage, find_usage
from gateway.attempt import Attempt
from gateway.errors import Refusal
from gateway.model import Model
from gateway.request import Request
from gateway.tenants import Account, Quota, Tenant
from gateway.wire.exchange import Exchange

_LESSONS_FOR_ONE_SHARED = 8  # the model's habits only give a new tenant its start, so a sample will do


class Bill:
    __slots__ = (
        "_account", "_first_token_at", "_model", "_quota", "_request", "_reserved", "_responded", "_source",
        "_tenant", "_units", "_usage", "began_at", "hosted",
    )  # fmt: skip

    def __init__(self, model: Model, request: Request, tenant: Tenant) -> None:
        self._model, self._request, self._tenant = model, request, tenant
        self.began_at = monotonic()
        self.hosted = False
        account = tenant.accounts.get(model.name)
        self._account = account or tenant.accounts.setdefault(model.name, Account(model.habits.inherit()))
        self._quota: Quota | None = None  # the one that holds its reservation
        self._reserved = self._units = 0.0
        self._usage = Usage()
        self._responded = False
        self._source: str | None = None
        self._first_token_at: float | None = None

    def ticket(self, rank: int) -> Ticket:
        request, habits, tenant = self._request, self._account.habits, self._tenant
        route = request.route
        tokens = request.given_tokens or habits.input_tokens(request.text_bytes, request.media)
        return Ticket(
            tokens if route.runs_model else 0,
            habits.expected_output(request.max_tokens) if route.generates else 0.0,
            request.prompts * request.choices,
            request.prompts,
            request.stream,
            rank,
            tenant.name,
            tenant.weight,
            request.prefix,
            request.prefix_bytes,
            tokens / (len(request.body) or 1),
        )

    def reserve(self, ticket: Ticket) -> None:
        quota = self._tenant.quota
        if quota is not None:
            units = ticket.price(self._model.admission.cost)
            if (wait_s := quota.reserve(units, self.began_at)) is not None:
                message = (
                    f"The quota of {quota.units_per_minute:g} model units a minute is used up. Retry later."
                )
                raise Refusal(429, "quota_exceeded", message, wait_s)
            self._quota, self._reserved = quota, units

    def note_response(self, attempt: Attempt) -> None:
        self._source, self._responded = attempt.source, True
        if attempt.status < 400:
            self._usage = find_usage(attempt.body) or Usage()

    def note_stream(self, attempt: Attempt) -> None:
        self._source = attempt.source
        self._first_token_at = self._first_token_at or attempt.first_token_at

    def learn_speed(self, ticket: Ticket, attempt: Attempt, answer: Answer) -> None:
        """From a stream that ran on one replica, undisturbed."""
        if attempt.lap is not None and attempt.work is ticket.work and not attempt.was_paused:
            self._model.pricing.saw_stream(ticket, attempt.lap, answer.usage(), attempt.last_token_at)

    def settle(self, ticket: Ticket, answer: Answer, outcome: str, met_failure: bool) -> None:
        model, now = self._model, monotonic()
        used = self._used(ticket, answer, outcome)
        self._units = charge = (used or 0.0) if outcome in (tally.OK, tally.CLIENT_LEFT) else 0.0
        model.admission.settle(ticket, None if self.hosted and ticket.lane is None else used, now)
        if self._quota is not None:
            self._quota.settle(self._reserved, charge, now)
        totals = model.tally
        totals.requests[ticket.rank, outcome] += 1
        if charge:
            account = self._account
            account.requests += 1
            account.input_tokens += self._usage.input_tokens or 0
            account.output_tokens += self._usage.output_tokens
            account.units += charge
        if self._first_token_at is not None:
            totals.first_token.add(self._first_token_at - self.began_at)
        if outcome == tally.OK:
            totals.queue_wait.add(ticket.waited_s)
            totals.duration.add(now - self.began_at)
            totals.rescued += met_failure
        elif met_failure and outcome not in (tally.CLIENT_LEFT, tally.CLIENT_ERROR):
            totals.lost += 1

    def report(self, exchange: Exchange, ticket: Ticket, outcome: str, moves: int) -> tally.Report:
        parent = exchange.headers.get(b"traceparent")
        return tally.Report(
            request_id=exchange.request_id.decode(),
            traceparent=parent.decode("latin-1") if parent else None,
            route=self._request.route.path.decode(),
            model=self._model.name,
            tenant=self._tenant.name,
            priority=CLASS_NAMES[ticket.rank],
            outcome=outcome,
            replica=self._source,
            moves=moves,
            input_tokens=self._usage.input_tokens or 0,
            output_tokens=self._usage.output_tokens,
            units=self._units,
            queued_s=ticket.waited_s,
            first_token_s=self._first_token_at and self._first_token_at - self.began_at,
            duration_s=monotonic() - self.began_at,
        )

    def _used(self, ticket: Ticket, answer: Answer, outcome: str) -> float | None:
        """Units of replica time. None if it reached no replica, so that its estimate stands as demand."""
        if self._source is None:
            return None
        if outcome == tally.CLIENT_ERROR:
            return 0.0
        if not self._responded:
            self._usage = answer.usage()
        usage, cost = self._usage, self._model.admission.cost
        if usage.input_tokens is None and not usage.output_tokens:
            return ticket.used_units(cost, ticket.prompt_tokens, ticket.output_tokens * ticket.sequences)
        if outcome == tally.OK and self._request.route.runs_model:
            self.learn_habits(usage, ticket.sequences)
        usage.input_tokens = usage.input_tokens or ticket.prompt_tokens
        return ticket.used_units(cost, usage.input_tokens, usage.output_tokens, usage.cached_tokens)

    def learn_habits(self, usage: Usage, sequences: int) -> None:
        request, habits = self._request, self._account.habits
        input_tokens = usage.input_tokens if request.given_tokens is None else None
        output_tokens = usage.output_tokens / sequences if request.route.generates else None
        if habits.lessons % _LESSONS_FOR_ONE_SHARED == 0:
            self._model.habits.learn(request.text_bytes, request.media, input_tokens, output_tokens, None)
        habits.learn(request.text_bytes, request.media, input_tokens, output_tokens, request.max_tokens)
