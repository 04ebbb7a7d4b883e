"""Lets one model's batch lines start as it has room for them, and runs each."""

import asyncio
import time

from gateway.apis.request import Request
from gateway.batches.pacing import LinePace, OtherRequests, at_least, pace_beside
from gateway.gateway import Gateway
from gateway.http.detached import DetachedExchange
from gateway.model import Model
from gateway.routing.reservation import BATCH, ReplicaLoad
from gateway.stats import OK, RequestReport
from gateway.tenants import Tenant

_POLL_S, _IDLE_POLL_S = 0.01, 0.25
_MOST_QUEUED = 64
_SPARE_LINES = 2  # beyond this gateway's slots, so that its share of them can grow
_AT_A_PROVIDER = 8
_RECENT_LINES = 200
_UNMEASURED_UNITS = 1e-9  # more than none, so that a model with no replica gets one
_HEADERS = {b"content-type": b"application/json", b"x-tidegate-priority": b"batch"}


class LineCosts:
    """What one batch's latest lines have cost on one model. It observes their requests."""

    def __init__(self, model: Model) -> None:
        self._pool = model.pool
        self.line_units = _UNMEASURED_UNITS
        self._lines = 0

    def wants(self, troubled: bool) -> bool:
        return not troubled

    def observe(self, report: RequestReport) -> None:
        """A line took at least its slot's share of a replica, even if the model's costs are far too low."""
        if report.outcome == OK:
            units = max(report.units, (report.duration_s - report.queued_s) / self._pool.slots())
            self._lines = min(_RECENT_LINES, self._lines + 1)
            self.line_units += (units - self.line_units) / self._lines


class ModelFeeder:
    def __init__(self, gateway: Gateway, model: Model) -> None:
        self._gateway, self.model = gateway, model
        self._others = OtherRequests()
        self._turn = asyncio.Lock()
        self.running = 0
        self._in_group, self._next_group_at = 0, 0.0
        self._group_replica: ReplicaLoad | None = None

    async def take_turn(self, request: Request, tenant: Tenant, line_units: float, slowdown: float) -> None:
        """Waits until one more line may start. The caller must then call `line_ended`."""
        while not self._has_quota_to_spare(tenant):
            await asyncio.sleep(_IDLE_POLL_S)
        async with self._turn:
            while wait_s := self._wait_s(pace := self._pace(request, line_units, slowdown)):
                await asyncio.sleep(wait_s)
            if self._in_group == 0:
                self._next_group_at = time.monotonic() + pace.period_s
                ready = self._not_reading(time.monotonic()) if pace.group > 1 else []
                self._group_replica = min(ready, key=lambda load: load.units, default=None)
            self._in_group = (self._in_group + 1) % pace.group
            self.running += 1

    def line_ended(self) -> None:
        self.running -= 1

    async def send(
        self, request: Request, tenant: Tenant, request_id: str, costs: LineCosts
    ) -> DetachedExchange:
        gateway = self._gateway
        exchange = DetachedExchange(gateway.listener.write_batcher)
        exchange.method, exchange.target, exchange.path = b"POST", request.route.path, request.route.path
        exchange.api, exchange.request_id, exchange.deferred = request.route.api, request_id.encode(), True
        exchange.headers = dict(_HEADERS)
        proxied = gateway.proxy_request(
            exchange, request, tenant, gateway.catalog.find(request.model, tenant)
        )
        if self._group_replica is not None and not self.is_retired:
            proxied.join_group(self._group_replica)
        gateway.listener.memory.held_bytes += len(request.body)
        try:
            await proxied.run([*gateway.observers, costs])
        finally:
            gateway.listener.memory.release(len(request.body))
        return exchange

    @property
    def is_ready(self) -> bool:
        model = self.model
        return (
            bool(model.admission.router.ready)
            if model.has_replicas
            else model.is_ready(BATCH, time.monotonic())
        )

    @property
    def is_retired(self) -> bool:
        return self._gateway.models.get(self.model.name) is not self.model

    def _not_reading(self, now: float) -> list[ReplicaLoad]:
        """The ready replicas that have no prompt left to read."""
        return [load for load in self.model.admission.router.ready if load.prefill_until <= now]

    def _has_quota_to_spare(self, tenant: Tenant) -> bool:
        """Half of it is left for the tenant's other requests."""
        return tenant.quota is None or tenant.quota.left(time.monotonic()) > tenant.quota.units_per_minute / 2

    def _pace(self, request: Request, line_units: float, slowdown: float) -> LinePace:
        model, now = self.model, time.monotonic()
        pool, ready = model.pool, model.admission.router.ready
        self._others.observe(pool.demand + pool.demand_elsewhere, now)
        if not ready or (other_prefill_s := self._others.long_prefill_s(now)) is None:
            return LinePace()
        tokens = request.given_tokens or model.estimator.input_tokens(request.text_bytes, request.media)
        pace = pace_beside(other_prefill_s, slowdown, model.pricing.profile.timing, tokens, len(ready))
        return at_least(pace, pool.demand.deferred_replicas, line_units, pool.slots())

    def _wait_s(self, pace: LinePace) -> float:
        model, memory, now = self.model, self._gateway.listener.memory, time.monotonic()
        if self.is_retired:
            return 0.0
        if not self.is_ready:
            return _IDLE_POLL_S
        if now >= self._next_group_at or not pace.period_s:
            self._in_group = 0
        elif self._in_group == 0:
            return min(_IDLE_POLL_S, self._next_group_at - now)
        ready = model.admission.router.ready
        if pace.period_s and not self._in_group and len(self._not_reading(now)) < min(2, len(ready)):
            return _POLL_S  # one replica is left for the next request that arrives
        slots = sum(load.slots for load in ready) + _SPARE_LINES
        most_running = min(pace.most_running, slots) if model.has_replicas else _AT_A_PROVIDER
        starting = 1 if self._in_group else min(pace.group, int(most_running))
        is_full = self.running + starting > most_running or model.pool.demand.deferred_queued >= _MOST_QUEUED
        return _POLL_S if is_full or memory.held_bytes > memory.limit_bytes // 4 else 0.0
