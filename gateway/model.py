"""Everything that the gateway keeps for one model."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from fleet.answer_record import AnswerRecord
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from gateway.adapters.client import AdapterClient
from gateway.adapters.registry import AdapterRegistry
from gateway.admission.controller import AdmissionController
from gateway.apis.dialects import Dialects
from gateway.apis.end_tokens import EndTokens
from gateway.apis.model_name import ModelRenamer
from gateway.apis.request import Request
from gateway.errors import GatewayError
from gateway.hosted.provider import HostedProvider
from gateway.http.upstream import Upstream
from gateway.kv_events.driver import KvEventsDriver
from gateway.prefill.pairing import PrefillPairing
from gateway.pricing import ModelCosts
from gateway.proxy.outliers import OutlierDetector
from gateway.proxy.poison import PoisonList
from gateway.proxy.retry_budget import RetryBudget
from gateway.routing.reservation import Reservation
from gateway.routing.split import TrafficSplit
from gateway.settings import KvTransferSettings, ServingSettings
from gateway.stats import ModelStats
from gateway.tenants import Tenants
from model_units.estimate import TokenEstimator
from model_units.profile import Profile

_REVIEWS_A_TICK = 2000


class ActiveRequest(Protocol):
    def review(self, now: float) -> None:
        """Called on a timer, and when a replica changes state."""

    def reauthorize(self, tenants: Tenants) -> None:
        """Called when the keys change."""


class Model:
    def __init__(
        self,
        pool: Pool,
        settings: ServingSettings,
        profile: Profile,
        store: StateStore,
        has_replicas: bool = True,
    ) -> None:
        self.pool, self.name, self.has_replicas = pool, pool.model, has_replicas
        self._store = store
        self.admission = AdmissionController(pool, profile.cost_model(pool.slots()))
        self.provider: HostedProvider | None = None
        self.requests: dict[Reservation, ActiveRequest] = {}
        self.adapters = AdapterRegistry(pool, self._index_names)
        self.adapter_client = AdapterClient(pool, self.adapters, self.upstream)
        self.names: dict[str, ModelRenamer] = {}  # all that clients may send
        self.estimator = TokenEstimator()
        self.stats = ModelStats()
        self.outliers = OutlierDetector(pool, self.admission.router)
        self.retry_budget = RetryBudget()
        self.poison = PoisonList(pool)
        self.dialects = Dialects()
        self.kv_events = KvEventsDriver(pool, self.admission.router, self.upstream)
        self.end_tokens = EndTokens()
        self.context_tokens: int | None = None  # the longest of any ready replica, if all are known
        self.lacks_token_routes = False  # some ready replica does
        self.prefill: Model | None = None  # its prefill replicas, which clients cannot name
        self.prefill_pairing = PrefillPairing(pool)
        self.kv_transfer = KvTransferSettings()
        self.split: TrafficSplit | None = None  # while a rollout runs
        self.on_answer: Callable[[AnswerRecord], None] = lambda record: None  # called only then
        self._upstreams: dict[Replica, Upstream] = {}
        self._moved: Counter[tuple[str, str]] = Counter()  # by replica and cause, since the last tick
        self._first_moved_at: dict[str, float] = {}  # by replica, since the last tick
        self._lost: Counter[tuple[str, str, bool]] = Counter()  # by the arguments of `note_lost`
        self._review_due = False
        self._turn = 0
        self.configure(settings, profile)
        pool.watchers.append(self._replica_changed)

    def configure(self, settings: ServingSettings, profile: Profile) -> None:
        self.settings, self.continuable = settings, settings.continuation.enabled
        self.adapters.configure(settings.adapters, (self.name, *settings.aliases))
        self.has_fallback = bool(settings.fallback)
        self.kv_events.enabled = settings.kv_events
        self.pricing = ModelCosts(self.name, profile, settings.cost, self.pool.slots(), self._store)
        self.pool.on_time = settings.on_time_target()
        self.admission.configure(settings.queue)
        self.admission.cost = self.pricing.cost()
        self.close_connections()
        self.provider = HostedProvider(self.name, settings.hosted) if settings.hosted else None
        for replica in self.pool.replicas.values():
            self.admission.router.update(replica)

    def follow_versions(self) -> None:
        """Call it after `pool.versions` or a replica's version may have changed."""
        rollout, split = self.pool.versions.running, self.split
        if rollout is None:
            self.split = None
        elif split is None or split.rollout.started_at != rollout.started_at:
            self.split = TrafficSplit(rollout)
        else:
            split.rollout = rollout
        for replica in self.pool.replicas.values():
            self.admission.router.update(replica)

    @property
    def can_serve(self) -> bool:
        """Now, or once a request has woken it."""
        admission = self.admission
        sleeps = admission.starts_on_demand and not self.pool.desired
        return bool(admission.router.ready) or sleeps or self.provider is not None

    def is_ready(self, priority: int, now: float) -> bool:
        """Whether a request would be served without waiting for a replica to start."""
        if not self.has_replicas:
            return self.provider is not None and now >= self.provider.paused_until
        return bool(self.admission.router.ready) or self.overflows(priority, now)

    def has_route(self, request: Request) -> bool:
        return self.has_replicas or (self.provider is not None and self.provider.serves(request))

    def upstream(self, replica: Replica) -> Upstream:
        upstream = self._upstreams.get(replica)
        if upstream is None or upstream.url != replica.url:
            if upstream is not None:
                upstream.close()
            endpoint = self.pool.endpoint
            upstream = self._upstreams[replica] = Upstream(replica.url, endpoint.headers(), endpoint.tls)
        return upstream

    def overflows(self, priority: int, now: float) -> bool:
        ready = bool(self.admission.router.ready)
        return self.provider is not None and self.provider.takes_overflow(self.pool, ready, priority, now)

    def max_tokens_error(self, request: Request) -> GatewayError | None:
        """vLLM would refuse it, so it need not wait for a slot to be told."""
        context = self.context_tokens
        too_many = context is not None and (request.max_tokens or 0) > context
        if too_many and self.pool.endpoint.engine == "vllm" and request.limit_field in request.fields:
            message = (
                f"`{request.limit_field}` cannot be greater than this model's maximum context length, "
                f"which is {context} tokens. Ask for fewer output tokens."
            )
            return GatewayError(400, "context_length_exceeded", message)
        return None

    def note_move(self, replica: Replica, cause: str) -> None:
        self.stats.moves[cause] += 1
        self._moved[replica.id, cause] += 1
        self._first_moved_at.setdefault(replica.id, time.monotonic())

    def note_lost(self, replica: str, outcome: str, had_moved: bool) -> None:
        """An answer has ended in an error, and that replica was the last to fail it."""
        self.stats.lost += 1
        self._lost[replica, outcome, had_moved] += 1

    def tick(self, now: float) -> None:
        self.admission.cost = self.pricing.cost()
        lengths = [load.replica.traits.max_model_len or 0 for load in self.admission.router.ready]
        self.context_tokens = max(lengths) if lengths and all(lengths) else None
        self.lacks_token_routes = not all(
            r.replica.traits.has_token_routes for r in self.admission.router.ready
        )
        self.outliers.tick(now)
        self.admission.tick(now)
        self._review_in_turn(now)
        if self.pool.leading:
            self.pricing.save(now)
        for upstream in self._all_upstreams():
            if upstream.idle:
                upstream.close_idle(now)
        if self._moved or self._lost:
            self._journal_answers()

    def _journal_answers(self) -> None:
        journal = self.pool.journal
        for (replica, cause), count in self._moved.items():
            reason = f"{count} {'answer' if count == 1 else 'answers'} left it, to go on elsewhere"
            ago_s = round(time.monotonic() - self._first_moved_at[replica], 4)
            journal.record("moved", reason, self.name, replica, answers=count, cause=cause, ago_s=ago_s)
        for (replica, outcome, had_moved), count in self._lost.items():
            reason = f"{count} of its answers ended in the error `{outcome}`"
            journal.record(
                "lost", reason, self.name, replica, answers=count, error=outcome, had_moved=had_moved
            )
        self._moved, self._first_moved_at, self._lost = Counter(), {}, Counter()

    def close_connections(self) -> None:
        """Those in use end with their requests."""
        for upstream in self._all_upstreams():
            upstream.close()
        self._upstreams.clear()

    def _index_names(self) -> None:
        names = (self.name, *self.settings.aliases, *self.adapters.names)
        self.names = {name: self.names.get(name) or ModelRenamer(name) for name in names}

    def _all_upstreams(self) -> list[Upstream]:
        return [*self._upstreams.values(), *([self.provider.upstream] if self.provider else [])]

    def _review_in_turn(self, now: float) -> None:
        """While no replica is in trouble, many requests are spread over several ticks, to keep each short."""
        stride = 1 + len(self.requests) // _REVIEWS_A_TICK
        if stride > 1 and any(r.inflight and r.state is not State.READY for r in self.pool.replicas.values()):
            stride = 1
        self._turn = turn = (self._turn + 1) % stride
        for request in [request for held, request in self.requests.items() if held.serial % stride == turn]:
            request.review(now)

    def _review_requests(self) -> None:
        self._review_due, now = False, time.monotonic()
        for request in list(self.requests.values()):
            request.review(now)

    def _replica_changed(self, replica: Replica) -> None:
        gone = self.pool.replicas.get(replica.id) is not replica
        if gone:
            self.dialects.forget(replica)
        if gone and (upstream := self._upstreams.pop(replica, None)):
            upstream.close()
        if replica.inflight and not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review_requests)
