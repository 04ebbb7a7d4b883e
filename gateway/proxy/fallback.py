"""Chooses another model for a request, when its own has no replica, no room or too short a context."""

from collections.abc import Mapping

from gateway.apis.request import Request
from gateway.apis.response_errors import exceeds_context
from gateway.errors import GatewayError
from gateway.model import Model
from gateway.proxy.result import AttemptResult, Ending
from gateway.settings import fallback_order
from gateway.tenants import Tenant


class FallbackChain:
    """The models that one request has yet to try. Each is tried at most once."""

    def __init__(self, first: Model, models: Mapping[str, Model], request: Request, tenant: Tenant) -> None:
        self._models, self._request, self._tenant = models, request, tenant
        # Token ids mean other text to another model, whether they are the prompt or the answer.
        has_token_ids = request.given_tokens is not None and not request.route.multipart
        applies = request.route.runs_model and not has_token_ids
        self._left = fallback_order(first.name, self._fallback_of) if applies else []
        self._has_fallen_back = False
        self._retryable: GatewayError | None = None

    def has_ready_model(self, priority: int, now: float) -> bool:
        return any(model.is_ready(priority, now) for model in self._candidates())

    def has_model_for(self, result: AttemptResult) -> bool:
        """Whether the attempt's end calls for another model, and one is left."""
        if result.ending is Ending.REJECTED:
            # What only a fallback finds wrong, such as a tool that it cannot call, the next may well take.
            calls_for_one = self._has_fallen_back or exceeds_context(result.body or b"")
        else:
            calls_for_one = result.ending is Ending.REFUSED or (result.hosted and result.error is not None)
        return calls_for_one and bool(self._candidates())

    def advance(self, result: AttemptResult, priority: int, now: float) -> Model:
        """The first model that is ready, or else the first that a request can start."""
        if self._retryable is None and result.error is not None and result.error.status != 400:
            self._retryable = result.error
        candidates = self._candidates()
        model = next((model for model in candidates if model.is_ready(priority, now)), candidates[0])
        self._left.remove(model.name)
        self._has_fallen_back = True
        return model

    def error_in_place_of(self, result: AttemptResult) -> GatewayError | None:
        """While its own model is busy or down, a client should retry, whatever a fallback rejects."""
        rejected = result.ending is Ending.REJECTED or (
            result.error is not None and result.error.status == 400
        )
        return self._retryable if rejected else None

    def _candidates(self) -> list[Model]:
        """A reload may have removed a model, or the tenant's right to it, since the request came."""
        models = (self._models.get(name) for name in self._left if self._tenant.may_use(name))
        return [model for model in models if model and model.can_serve and model.has_route(self._request)]

    def _fallback_of(self, name: str) -> list[str]:
        return self._models[name].settings.fallback if name in self._models else []
