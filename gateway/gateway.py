"""The client port's routes."""

import asyncio
import contextlib
import functools
import time
from collections import ChainMap
from collections.abc import Mapping
from typing import Final
from urllib.parse import unquote

from gateway.adapters.discovery import AdapterDiscovery
from gateway.apis.large_bodies import LargeBodyParser
from gateway.apis.request import LARGE_BYTES, Request, parse
from gateway.apis.routes import INVOCATIONS, ROUTES, Route, invoked_route
from gateway.catalog import ModelCatalog
from gateway.errors import JSON_TYPE, Api, GatewayError
from gateway.http.cors import CorsPolicy
from gateway.http.exchange import Exchange, Handler
from gateway.http.listener import Listener
from gateway.model import Model
from gateway.other_gateways import OtherGateways
from gateway.proxy.fallback import FallbackChain
from gateway.proxy.request import ProxyRequest
from gateway.proxy.state import RequestState
from gateway.proxy.translation import RequestTranslation
from gateway.resources import ResourceRoutes
from gateway.responses.api import ResponsesApi
from gateway.responses.recorder import ResponseRecorder
from gateway.routing.reservation import PRIORITIES, STANDARD
from gateway.settings import LimitSettings, TenantSettings
from gateway.stats import RequestObserver
from gateway.streams.resumable import ResumableStreams, asks_to_be_resumable
from gateway.tenants import Tenant, Tenants

_TICK_S: Final = 0.25
_TICKS_A_REVIEW: Final = 4
_HAND_OVER_S: Final = 5.0
_PRIORITIES: Final = {name.encode(): priority for name, priority in PRIORITIES.items()}
_HEALTH_PATHS: Final = (b"/healthz", b"/readyz", b"/health", b"/ping")


class Gateway:
    def __init__(
        self, limits: LimitSettings, tenants: Mapping[str, TenantSettings], workers: int = 1
    ) -> None:
        self.models: dict[str, Model] = {}
        self.prefill_pools: dict[str, Model] = {}  # which clients cannot name
        self.all_pools = ChainMap(self.models, self.prefill_pools)
        self.catalog = ModelCatalog(self.models)
        self.adapter_discovery = AdapterDiscovery(self.all_pools)
        self.tenants = Tenants(tenants)
        self.listener = Listener(self._route, limits, workers)
        self.observers: list[RequestObserver] = []
        self.cors: CorsPolicy | None = None
        self.others = OtherGateways()
        self.parser = LargeBodyParser()
        self.streams = ResumableStreams(self.listener, self.others)
        self.responses = ResponsesApi(self.listener, self.others, self.streams, self.parser, self._proxy)
        self.resources = ResourceRoutes(self.tenants)
        for method in ("GET", "HEAD"):
            self.resources.add(method, "/v1/models", self._describe)
            self.resources.add(method, "/v1/models/(.+)", self._describe)
        self.resources.add("GET", "/v1/streams/(.+)", self.streams.resume)
        self.responses.add_routes(self.resources)
        self._retired: list[Model] = []

    async def run(self) -> None:
        """Keeps every deadline, until cancelled. One timer for all costs far less than one for each."""
        ticks = 0
        while True:
            await asyncio.sleep(_TICK_S)
            now, ticks = time.monotonic(), ticks + 1
            self._retired = [model for model in self._retired if model.requests]
            for model in (*self.all_pools.values(), *self._retired):
                model.tick(now)
            if ticks % _TICKS_A_REVIEW == 0:
                self.listener.review(now)
                self.streams.held.review(now)
                self.responses.store.expire()

    async def drain(self, timeout_s: float) -> None:
        """Gives answers this long to end, with a client or not. Another gateway then gets what is stored."""
        await asyncio.gather(self.listener.drain(timeout_s), self.streams.held.drain(timeout_s))
        await self.streams.held.drain(0)
        handing_over = asyncio.gather(self.responses.store.hand_over(), self.streams.hand_over())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(handing_over, _HAND_OVER_S)

    async def close(self) -> None:
        await self.streams.held.drain(0)
        await self.responses.store.close()
        await self.parser.close()

    def retire(self, name: str) -> None:
        """The model takes no more requests. Those that it has keep their deadlines."""
        self._retired.append((self.models if name in self.models else self.prefill_pools).pop(name))

    def configure_tenants(self, settings: Mapping[str, TenantSettings]) -> None:
        """A request that has yet to start is refused if its key no longer allows it."""
        self.tenants.configure(settings)
        for model in (*self.models.values(), *self._retired):
            for request in list(model.requests.values()):
                request.reauthorize(self.tenants)

    def is_unknown(self, name: str | None) -> bool:
        """It may be an adapter that was loaded a moment ago, which `adapter_discovery.refresh` would find."""
        return bool(name) and self.catalog.owner_of(name or "") is None

    def proxy_request(
        self,
        exchange: Exchange,
        request: Request,
        tenant: Tenant,
        model: Model,
        recorder: ResponseRecorder | None = None,
    ) -> ProxyRequest:
        renamer, priority = model.names[request.model or model.name], _priority(exchange, tenant)
        state = RequestState(
            model, exchange, request, tenant, priority, self.listener.limits, renamer, time.monotonic()
        )
        if request.route.translated:
            state.translation = RequestTranslation(request, model.dialects, self.parser, self.listener)
            state.relay.recorder = recorder
        # A line of a batch never falls back, since the output file would not say which model answered.
        if model.has_fallback and not exchange.deferred and state.reservation.adapter is None:
            state.fallbacks = FallbackChain(model, self.models, request, tenant)
        return ProxyRequest(state)

    def _route(self, exchange: Exchange) -> Handler:
        if self.cors is not None:
            exchange.extra_headers = self.cors.response_headers(exchange)
            if exchange.method == b"OPTIONS":
                return self.cors.answer_preflight
        route = ROUTES.get(exchange.path)
        if route is None:
            path = _plain_path(exchange.path)
            if (route := ROUTES.get(path.encode())) is None:
                return self._own_route(exchange, path)
        exchange.api = route.api
        if exchange.method != b"POST":
            raise GatewayError(405, "wrong_method", f"{route.path.decode()} takes POST.")
        tenant = self.tenants.authenticate(exchange.headers)
        if b"content-encoding" in exchange.headers:
            _require_not_compressed(exchange)
        return functools.partial(self._infer, route, tenant, self.tenants.generation)

    def _own_route(self, exchange: Exchange, path: str) -> Handler:
        if b"anthropic-version" in exchange.headers:
            exchange.api = Api.MESSAGES
        if path.encode() in _HEALTH_PATHS and exchange.method in (b"GET", b"HEAD", b"POST"):
            return functools.partial(self._health, path)
        _require_not_compressed(exchange)
        if handler := self.resources.find(exchange, path):
            return handler
        hint = "Try POST /v1/chat/completions."
        if path.startswith(("/v1/files", "/v1/batches")):
            hint = "Files and batches need `batches.dir` in the gateway's config."
        asked = f"{exchange.method.decode()} {path[:200]}"
        raise GatewayError(404, "unknown_route", f"{asked} is not served here. {hint}")

    async def _infer(self, route: Route, tenant: Tenant, generation: int, exchange: Exchange) -> None:
        try:
            if len(exchange.body) < LARGE_BYTES:
                request = parse(route, exchange.body)
            else:
                request = await self.parser.parse(route, exchange.body, self.listener.limits.parse_time_s)
            if len(request.body) != len(exchange.body):
                self.listener.memory.replace_body(exchange, request.body)
            if self.is_unknown(request.model):
                await self.adapter_discovery.refresh()
            if generation != self.tenants.generation:  # the keys changed while its body was arriving
                tenant = self.tenants.authenticate(exchange.headers)
            model = self.catalog.find(request.model, tenant)
            if route is INVOCATIONS and not any(r.traits.pools for r in model.pool.replicas.values()):
                route = invoked_route(request.fields)
                request = await self.parser.parse(route, request.body, self.listener.limits.parse_time_s)
                model = self.catalog.find(request.model, tenant)

            if request.stream and asks_to_be_resumable(exchange):
                answer = functools.partial(self._answer, request, tenant, model)
                await self.streams.start_or_resume(exchange, tenant, answer)
            elif route.api is Api.RESPONSES:
                await self._answer(request, tenant, model, exchange)
            else:
                await self.proxy_request(exchange, request, tenant, model).run(self.observers)
        except GatewayError as refusal:
            self.listener.refused[refusal.code] += 1
            raise

    async def _answer(self, request: Request, tenant: Tenant, model: Model, exchange: Exchange) -> None:
        if request.route.api is Api.RESPONSES:
            provider_may_have_it = not model.has_replicas and len(self.tenants.by_name) == 1
            await self.responses.create(exchange, request, tenant, model.name, provider_may_have_it)
        else:
            await self._proxy(exchange, request, tenant, None)

    async def _proxy(
        self, exchange: Exchange, request: Request, tenant: Tenant, recorder: ResponseRecorder | None
    ) -> None:
        """It finds the model anew, since the config may have changed while the request was prepared."""
        model = self.catalog.find(request.model, tenant)
        await self.proxy_request(exchange, request, tenant, model, recorder).run(self.observers)

    async def _describe(self, exchange: Exchange, tenant: Tenant, name: str) -> None:
        if self.is_unknown(name):
            await self.adapter_discovery.refresh()
        await self.catalog.describe(exchange, tenant, name)

    async def _health(self, path: str, exchange: Exchange) -> None:
        if path != "/healthz":
            if self.listener.draining and self.listener.pass_on is None:
                raise GatewayError(503, "shutting_down", "The gateway is shutting down.")
            if not any(model.can_serve for model in self.models.values()):
                raise GatewayError(
                    503, "no_replica", "No model has a ready replica. `tidegate status` says why."
                )
        exchange.reply(200, JSON_TYPE, b'{"status":"ok"}')


def _plain_path(path: bytes) -> str:
    """vLLM's server also takes a path with escapes, or with a slash at its end."""
    return unquote(path.decode("latin-1").rstrip("/")) or "/"


def _require_not_compressed(exchange: Exchange) -> None:
    """Some clients put `utf-8` in that header, and vLLM ignores it."""
    encoding = exchange.headers.get(b"content-encoding", b"").strip().lower()[:40].decode("latin-1")
    if encoding in ("gzip", "x-gzip", "deflate", "br", "zstd", "compress") or "," in encoding:
        message = f"A body with `Content-Encoding: {encoding}` is not taken. Send it uncompressed."
        raise GatewayError(415, "unsupported_encoding", message)


def _priority(exchange: Exchange, tenant: Tenant) -> int:
    given = exchange.headers.get(b"x-tidegate-priority")
    priority = STANDARD if given is None else _PRIORITIES.get(given.strip().lower())
    if priority is None:
        raise GatewayError(400, "bad_priority", "x-tidegate-priority must be interactive, standard or batch.")
    return priority if priority > tenant.best_priority else tenant.best_priority
