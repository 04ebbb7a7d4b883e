"""Estimates a request's cost when it arrives, and settles on what it really used when it ends."""

import zlib
from collections.abc import Sequence
from time import monotonic
from typing import Final

from fleet.replica import Replica
from gateway import stats
from gateway.apis.request import Request
from gateway.apis.usage import Usage, find_usage
from gateway.continuation.answer import Answer
from gateway.errors import GatewayError
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.proxy.attempt import Attempt
from gateway.proxy.result import FAILURES, AttemptResult
from gateway.quota import Quota
from gateway.rate_limits import RateCharge, RateLimits
from gateway.routing.reservation import BATCH, CLASS_NAMES, Reservation
from gateway.tenants import Tenant, TenantUsage

_SHARE_ONE_SAMPLE_IN: Final = 8  # with the model's estimator, which only gives a new tenant its first guess
_ESTIMATE_ERROR: Final = 1.5  # a prompt seldom has this many times fewer tokens than estimated


class RequestAccounting:
    def __init__(
        self, model: Model, request: Request, tenant: Tenant, began_at: float, is_fallback: bool = False
    ) -> None:
        self._model, self._request, self.tenant = model, request, tenant
        self.began_at = began_at
        self.hosted = False  # the hosted provider has been called
        self.moves = 0
        self._left = ""  # the replica of the last move
        self._adapter = request.model if request.model in model.adapters.names and not is_fallback else None
        self.billed_name = self._adapter or model.name  # rights and usage go by it
        account = tenant.accounts.get(self.billed_name)
        self._account = account or tenant.accounts.setdefault(
            self.billed_name, TenantUsage(model.estimator.inherit())
        )
        self._quota: Quota | None = None  # the one that holds its reservation
        self.rate_charge: RateCharge | None = None
        self._reserved = self._units = 0.0
        self._usage = Usage()
        self._responded = False
        self._source: str | None = None
        self._first_token_at: float | None = None

    def estimate(self, priority: int, session: bytes | None = None) -> Reservation:
        request, estimator, tenant = self._request, self._account.estimator, self.tenant
        route = request.route
        tokens = request.given_tokens or estimator.input_tokens(request.text_bytes, request.media)
        reservation = Reservation(
            tokens if route.runs_model else 0,
            estimator.expected_output(request.max_tokens) if route.generates else 0.0,
            request.prompts * request.choices,
            request.prompts,
            request.stream,
            priority,
            tenant.name,
            tenant.weight,
            request.prefix,
            request.prefix_bytes,
            tokens / (len(request.body) or 1),
        )
        context, prompt = self._model.context_tokens, reservation.prompt_tokens / request.prompts
        if context is not None and prompt + (request.max_tokens or reservation.output_tokens) > context:
            reservation.limit_to(context)
            too_long = prompt / _ESTIMATE_ERROR + (request.max_tokens or 0) > context
            if too_long and "truncate_prompt_tokens" not in request.fields:
                reservation.kv_tokens = 0  # only a replica can be sure, and it needs no room to refuse
        prefill_s = reservation.prefill(self._model.pricing.nominal)
        reservation.first_token_due_s = due_s = self._model.pool.on_time.deadline_s(prefill_s)
        reservation.first_token_due_at = self.began_at + due_s
        reservation.awaits_verdict = priority != BATCH and route.runs_model
        if self._adapter is not None and route.runs_model:  # it has its base model's tokenizer
            self._model.adapters.apply_to(reservation, self._adapter)
        if session:
            reservation.session = -1 - zlib.crc32(session, zlib.crc32(tenant.name.encode()))
        return reservation

    def reserve(self, reservation: Reservation, exchange: Exchange) -> None:
        quota, limits = self.tenant.quota, self.tenant.rate_limits
        if limits is not None and self.rate_charge is None and not reservation.deferred:
            self._check_rate(limits, reservation, exchange)
        if quota is not None:
            units = reservation.price(self._model.admission.cost)
            if (wait_s := quota.reserve(units, self.began_at)) is not None:
                message = (
                    f"The quota of {quota.units_per_minute:g} model units a minute is used up. Retry later."
                )
                raise GatewayError(429, "quota_exceeded", message, wait_s)
            self._quota, self._reserved = quota, units

    def _check_rate(self, limits: RateLimits, reservation: Reservation, exchange: Exchange) -> None:
        tokens, now = (
            reservation.prompt_tokens + reservation.output_tokens * reservation.sequences,
            monotonic(),
        )
        try:
            self.rate_charge = limits.admit(tokens, now)
        finally:
            exchange.extra_headers += limits.headers(now)

    def note_response(self, result: AttemptResult) -> None:
        self._source, self._responded = result.source, True
        if result.status < 400:
            self._usage = find_usage(result.body or b"") or Usage()

    def note_move(self, replica: Replica, cause: str) -> None:
        self.moves += 1
        self._left = replica.id
        self._model.note_move(replica, cause)

    def note_stream(self, attempt: Attempt) -> None:
        self._source = attempt.source
        self._first_token_at = self._first_token_at or attempt.first_token_at

    def learn_speed(self, reservation: Reservation, attempt: Attempt) -> None:
        """From a stream that ran on one replica, undisturbed."""
        if attempt.snapshot is not None and attempt.work is reservation.work and not attempt.was_paused:
            usage = attempt.answer.usage()
            self._model.pricing.saw_stream(reservation, attempt.snapshot, usage, attempt.last_token_at)
            self._count_decode(reservation, usage, attempt.last_token_at - attempt.snapshot.time)

    def _count_decode(self, reservation: Reservation, usage: Usage, decode_s: float) -> None:
        """Not beside a batch, which slows decoding and would fill any replica that was added for that."""
        demand, tokens = self._model.pool.demand, usage.output_tokens - 1
        if reservation.sequences == 1 and tokens > 0 and not demand.deferred_inflight:
            pricing, load = self._model.pricing, reservation.load
            step_s = pricing.profile.timing.step_s(1, reservation.prompt_tokens + tokens / 2)
            demand.decode_tokens += tokens
            demand.decode_s += decode_s
            demand.decode_alone_s += (
                tokens * step_s * pricing.correction.decode / (load.replica.capacity if load else 1.0)
            )

    def _judge_first_token(self, reservation: Reservation, outcome: str, now: float) -> float | None:
        """Counts a request that is not yet on time or late, and gives the time of its first token."""
        admission, at = self._model.admission, self._first_token_at
        if at is None and outcome == stats.OK and self._request.route.runs_model:
            at = reservation.first_token_of_whole(now) or None
            if at is not None:
                if reservation.first_token_at:
                    self._count_decode(reservation, self._usage, now - at)
                admission.found_first_token(reservation, at, at)
        if not reservation.awaits_verdict:
            return at
        if at is not None:
            admission.on_time.saw_first_token(reservation, at)
        elif outcome == stats.CLIENT_LEFT and reservation.first_token_at:
            admission.on_time.saw_first_token(reservation, reservation.first_token_at)
        elif outcome in (stats.OK, stats.CLIENT_LEFT):
            admission.on_time.saw_end(reservation, outcome == stats.OK, self._source is not None, now)
        elif outcome not in stats.CLIENTS_OWN:
            admission.on_time.saw_failure(reservation)
        return at

    def settle(
        self, reservation: Reservation, answer: Answer, outcome: str, results: list[AttemptResult]
    ) -> None:
        """Gives back the slot and the quota's reservation, and charges what was used."""
        model, now = self._model, monotonic()
        met_failure = bool(results) and any(r.ending in FAILURES and not r.hosted for r in results)
        used = self._used(reservation, answer, outcome)
        self._units = charge = (used or 0.0) if outcome in (stats.OK, stats.CLIENT_LEFT) else 0.0
        first_token_at = self._judge_first_token(reservation, outcome, now)
        model.admission.settle(reservation, None if self.hosted and reservation.load is None else used, now)
        if self._quota is not None:
            self._quota.settle(self._reserved, charge, now)
        if self.rate_charge is not None:
            tokens = float((self._usage.input_tokens or 0) + self._usage.output_tokens)
            self.rate_charge.settle((tokens or self.rate_charge.expected_tokens) if charge else 0.0, now)
        totals = model.stats
        totals.requests[reservation.priority, outcome] += 1
        if charge:
            account = self._account
            account.requests += 1
            account.input_tokens += self._usage.input_tokens or 0
            account.output_tokens += self._usage.output_tokens
            account.units += charge
        if first_token_at is not None:
            totals.first_token.add(first_token_at - self.began_at)
        if outcome == stats.OK:
            totals.queue_wait.add(reservation.waited_s)
            totals.duration.add(now - self.began_at)
            totals.rescued += met_failure
        elif met_failure and outcome not in (stats.CLIENT_LEFT, stats.CLIENT_ERROR):
            failed_on = [r.source for r in results if r.ending in FAILURES and not r.hosted][-1]
            model.note_lost(failed_on, outcome, had_moved=failed_on == self._left)

    def hand_over(self, reservation: Reservation) -> None:
        """In place of `settle`, for a request that goes to another model. It is charged nothing here."""
        now = monotonic()
        if reservation.refusal is not None and reservation.refusal.status != 400:
            self._model.admission.on_time.saw_failure(reservation)
        self._model.admission.settle(reservation, None if reservation.load is None else 0.0, now)
        if self._quota is not None:
            self._quota.settle(self._reserved, 0.0, now)
        self._model.stats.fell_back += 1

    def report(
        self,
        exchange: Exchange,
        reservation: Reservation,
        outcome: str,
        observers: Sequence[stats.RequestObserver],
    ) -> None:
        troubled = self.moves > 0 or outcome not in (stats.OK, stats.CLIENT_LEFT, stats.DEFERRED)
        for observer in observers:
            if observer.wants(troubled):
                observer.observe(self._report(exchange, reservation, outcome))

    def _report(self, exchange: Exchange, reservation: Reservation, outcome: str) -> stats.RequestReport:
        parent = exchange.headers.get(b"traceparent")
        return stats.RequestReport(
            request_id=exchange.request_id.decode(),
            traceparent=parent.decode("latin-1") if parent else None,
            route=self._request.route.path.decode(),
            model=self.billed_name,
            tenant=self.tenant.name,
            priority=CLASS_NAMES[reservation.priority],
            outcome=outcome,
            replica=self._source,
            moves=self.moves,
            input_tokens=self._usage.input_tokens or 0,
            output_tokens=self._usage.output_tokens,
            units=self._units,
            queued_s=reservation.waited_s,
            first_token_s=self._first_token_at and self._first_token_at - self.began_at,
            duration_s=monotonic() - self.began_at,
        )

    def _used(self, reservation: Reservation, answer: Answer, outcome: str) -> float | None:
        """Units of replica time. None if it reached no replica, so that its estimate stands as demand."""
        if self._source is None:
            return None
        if outcome == stats.CLIENT_ERROR:
            return 0.0
        if not self._responded:
            self._usage = answer.usage()
        usage, cost = self._usage, self._model.admission.cost
        if usage.input_tokens is None and not usage.output_tokens:
            return reservation.used_units(
                cost, reservation.prompt_tokens, reservation.output_tokens * reservation.sequences
            )
        if outcome == stats.OK and self._request.route.runs_model:
            self.learn_token_counts(usage, reservation.sequences)
        usage.input_tokens = usage.input_tokens or reservation.prompt_tokens
        return reservation.used_units(cost, usage.input_tokens, usage.output_tokens, usage.cached_tokens)

    def learn_token_counts(self, usage: Usage, sequences: int) -> None:
        request, estimator = self._request, self._account.estimator
        input_tokens = usage.input_tokens if request.given_tokens is None else None
        output_tokens = usage.output_tokens / sequences if request.route.generates else None
        if estimator.lessons % _SHARE_ONE_SAMPLE_IN == 0:
            self._model.estimator.learn(request.text_bytes, request.media, input_tokens, output_tokens, None)
        estimator.learn(request.text_bytes, request.media, input_tokens, output_tokens, request.max_tokens)
