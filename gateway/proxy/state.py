"""Everything that is known of one request while one model serves it."""

import asyncio

from gateway.apis.model_name import ModelRenamer
from gateway.apis.request import Request
from gateway.continuation.choices import answer_for
from gateway.errors import GatewayError
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.proxy.accounting import RequestAccounting
from gateway.proxy.attempt import Attempt
from gateway.proxy.canary import CanaryRequest
from gateway.proxy.failure_history import FailureHistory
from gateway.proxy.fallback import FallbackChain
from gateway.proxy.relay import Relay
from gateway.proxy.result import AttemptResult
from gateway.proxy.retry_policy import max_attempts
from gateway.proxy.stalls import StallDetector
from gateway.proxy.translation import RequestTranslation
from gateway.routing.reservation import ReplicaLoad
from gateway.settings import LimitSettings
from gateway.tenants import Tenant


class RequestState:
    def __init__(
        self,
        model: Model,
        exchange: Exchange,
        request: Request,
        tenant: Tenant,
        priority: int,
        limits: LimitSettings,
        renamer: ModelRenamer,
        began_at: float,
        is_fallback: bool = False,
    ) -> None:
        self.model, self.exchange, self.request, self.limits = model, exchange, request, limits
        self.relay = Relay(exchange, answer_for(request, model.continuable), renamer)
        self.translation: RequestTranslation | None = None  # for Messages and Responses
        self.fallbacks: FallbackChain | None = None
        self.accounting = RequestAccounting(model, request, tenant, began_at, is_fallback)
        # Admission writes into this the request's place on a replica, or its refusal.
        self.reservation = self.accounting.estimate(priority, exchange.headers.get(b"x-session-id"))
        self.reservation.deferred = exchange.deferred
        split = model.split
        self.canary = None if split is None else CanaryRequest(model, split, request, self.reservation)
        self.max_attempts = max_attempts(self.reservation.sequences)

        self.results: list[AttemptResult] = []  # of the attempts that gave no answer
        self.attempt: Attempt | None = None  # the latest
        self.hosted = not model.has_replicas  # whether the next attempt goes to the hosted provider
        self.waiter: asyncio.Future[None] | None = None  # while it waits for admission
        self.adapter_path: str | None = None  # of its adapter, on its latest replica
        self.tried_remote_prefill = False
        self.revoked = False  # its key was taken away before it started
        self.seeking = False  # it runs on one replica, and has asked admission for another

        # Made at the first trouble, so that other requests pay nothing for them.
        self.history: FailureHistory | None = None
        self.stalls: StallDetector | None = None

    def for_fallback(self, model: Model) -> "RequestState":
        """The same request, from its start, on another model."""
        tenant, began_at, priority = (
            self.accounting.tenant,
            self.accounting.began_at,
            self.reservation.priority,
        )
        state = RequestState(
            model,
            self.exchange,
            self.request,
            tenant,
            priority,
            self.limits,
            self.relay.renamer,
            began_at,
            True,
        )
        state.fallbacks, state.relay.recorder = self.fallbacks, self.relay.recorder
        state.accounting.rate_charge = self.accounting.rate_charge
        state.relay.fallback_header = b"x-tidegate-fallback: %s\r\n" % model.name.encode()
        if self.translation is not None:
            state.translation = self.translation.for_dialects(model.dialects)
        return state

    def leave_model(self) -> None:
        del self.model.requests[self.reservation]
        self.reservation.detach()
        if self.translation is not None:
            self.translation.release()

    def failure_history(self) -> FailureHistory:
        self.history = self.history or FailureHistory(self.model.outliers, self.reservation)
        return self.history

    def prepare_to_leave(self, load: ReplicaLoad) -> None:
        """Tells routing to avoid this replica, and to keep an answer that has begun on the same weights."""
        reservation = self.reservation
        reservation.avoid = load.replica
        may_yet_begin = self.seeking and self.request.stream  # it runs on this replica while it seeks
        if self.exchange.started or may_yet_begin:
            reservation.version = reservation.version or load.replica.version
            if reservation.adapter is not None and reservation.adapter_path is None:
                reservation.adapter_path = self.adapter_path
        else:
            reservation.version = None
            if not reservation.loads_adapter:
                reservation.adapter_path = None

    def may_go_elsewhere(self, now: float) -> bool:
        """Whether the hosted provider or a fallback model would take it now, so that it need not wait."""
        if self.fallbacks is not None and not (self.model.admission.router.ready or self.exchange.started):
            return self.fallbacks.has_ready_model(self.reservation.priority, now) or self.may_overflow(now)
        return self.may_overflow(now)

    def may_overflow(self, now: float) -> bool:
        """Whether the model's hosted provider would take it now. A provider is tried once."""
        provider = self.model.provider
        if provider is None or self.exchange.started or self.accounting.hosted or self.exchange.deferred:
            return False
        if self.reservation.adapter is not None:
            return False
        return provider.serves(self.request) and self.model.overflows(self.reservation.priority, now)

    def is_late(self, now: float) -> bool:
        return now - self.accounting.began_at > self.limits.request_time_s

    def timeout_error(self) -> GatewayError:
        message = f"The request took over {self.limits.request_time_s:g} s (limits.request_time)."
        return GatewayError(504, "request_timeout", message)
