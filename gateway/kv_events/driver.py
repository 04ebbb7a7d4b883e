"""One model's KV events: which ranks are followed, and which requests are looked up in their indexes."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from fleet.endpoint import Endpoint
from fleet.pool import Pool
from fleet.replica import Replica
from gateway.apis.request import LARGE_BYTES, Request
from gateway.http.upstream import Upstream
from gateway.kv_events.discovery import ReplicaSubscriptions
from gateway.kv_events.keys import PromptBlocks, prompt_keys
from gateway.kv_events.subscriber import LOST, REPAIRED, RankSubscriber
from gateway.kv_events.tokenize import TokenizeCalls, can_tokenize, given_token_ids
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.routing.router import Router

_REVIEW_S = 0.25
_LEAST_TOKENS = 512  # reading fewer takes a replica about as long as the call to /tokenize
_LOOK_UP_S = 0.2
_LOOK_UP_S_A_BYTE = 0.8 / LARGE_BYTES
_MOST_MISMATCHES = 4
_MISMATCH_PAUSE_S = 600.0

ChatFormSource = Callable[[Replica, Endpoint], Awaitable[Request | None]]


@dataclass(frozen=True, slots=True)
class CacheStatus:
    source: str  # `events` or `estimate`
    reason: str | None  # why some of its ranks are not known from their events
    blocks: int
    repaired_gaps: int
    lost_gaps: int


class KvEventsDriver:
    def __init__(self, pool: Pool, router: Router, upstream: Callable[[Replica], Upstream]) -> None:
        self._pool, self._router = pool, router
        self.enabled = True
        self.prefill: KvEventsDriver | None = None  # of the model's prefill replicas
        self.live = False  # some rank's index is complete, so that looking a request up is worth while
        self.outcomes: Counter[str] = Counter(ok=0, failed=0, skipped=0)  # of look-ups
        self._caches = router.reported
        self._calls = TokenizeCalls(pool, upstream)
        self._replicas: dict[Replica, ReplicaSubscriptions] = {}
        self._problems: dict[Replica, str] = {}  # why a replica's subscribers are not used
        self._mismatches, self._paused_until = 0, -math.inf

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    self._review(tasks, monotonic())
                    await asyncio.sleep(_REVIEW_S)
        finally:
            self.live, self._replicas = False, {}
            self._caches.follow({}, monotonic())

    async def look_up(self, request: Request, reservation: Reservation, chat: ChatFormSource | None) -> None:
        """Gives the reservation its prompt's blocks and true length, if they can be had and could matter."""
        has_choice = len(self._router.ready) > 1 or self.prefill is not None
        if not has_choice or reservation.prompt_tokens < _LEAST_TOKENS or reservation.deferred:
            return
        own = self._ready_ranks()
        usable = own | (self.prefill._ready_ranks() if self.prefill else {})
        if not (usable and reservation.kv_tokens and can_tokenize(request)):
            return
        version = None
        if request.given_tokens:
            tokens = given_token_ids(request)
        elif replica := self._calls.choose({load.replica for load in own or self._router.ready}):
            version = replica.version
            request, tokens = await self._tokenize(replica, request, chat)
        else:
            self.outcomes["skipped"] += 1
            return
        salt = request.get("cache_salt")
        if not tokens or not isinstance(salt, str | None):
            self.outcomes["failed"] += 1
            return
        self.outcomes["ok"] += 1
        if all(len(tokens) <= (load.replica.traits.max_model_len or math.inf) for load in usable):
            sizes = {rank.index.block_size for rank in usable.values()} - {0}
            keys = {size: await prompt_keys(tokens, size, reservation.adapter, salt) for size in sizes}
            reservation.blocks = PromptBlocks(keys, version)
            reservation.tokens_a_byte *= len(tokens) / reservation.prompt_tokens
            reservation.kv_tokens += len(tokens) - reservation.prompt_tokens
            reservation.prompt_tokens = len(tokens)

    def status(self, replica: Replica) -> CacheStatus:
        if (subscriptions := self._replicas.get(replica)) is None:
            return CacheStatus("estimate", self._why_not_asked() or "it has not been ready yet", 0, 0, 0)
        ranks, gaps = subscriptions.ranks, subscriptions.gaps
        reason = self._problems.get(replica) or _why_not_known(ranks)
        if reason is None and monotonic() < self._paused_until:
            reason = "the replicas do not store the tokens that their /tokenize gives"
        blocks = sum(len(rank.index) for rank in ranks)
        return CacheStatus("estimate" if reason else "events", reason, blocks, gaps[REPAIRED], gaps[LOST])

    def _ready_ranks(self) -> dict[ReplicaLoad, RankSubscriber]:
        return {load: rank for load, rank in self._caches.usable().items() if load in self._router.ready}

    async def _tokenize(
        self, replica: Replica, request: Request, chat: ChatFormSource | None
    ) -> tuple[Request, list[int] | None]:
        """Also gives the request in the form that was tokenized."""
        deadline = asyncio.get_running_loop().time() + _LOOK_UP_S + _LOOK_UP_S_A_BYTE * len(request.body)
        if chat is not None:
            try:
                async with asyncio.timeout_at(deadline):
                    form = await chat(replica, self._pool.endpoint)
            except TimeoutError:
                form = None
            if form is None or not can_tokenize(form):
                return request, None
            request = form
        return request, await self._calls.tokenize(replica, request, deadline)

    def _review(self, tasks: asyncio.TaskGroup, now: float) -> None:
        wanted = set() if self._why_not_asked() else {r for r in self._pool.replicas.values() if r.url}
        for replica, subscriptions in list(self._replicas.items()):
            if replica not in wanted or subscriptions.url != replica.url:
                self._replicas.pop(replica).close()
        for replica in wanted - self._replicas.keys():
            self._replicas[replica] = ReplicaSubscriptions(self._pool, replica, tasks)
        for subscriptions in self._replicas.values():
            subscriptions.review(now)
        self._caches.follow(self._match_ranks(), now)
        self._check_tokenizer(now)
        has_index = any(rank.index.complete for rank in self._caches.usable().values())
        self.live = now >= self._paused_until and (has_index or bool(self.prefill and self.prefill.live))

    def _match_ranks(self) -> dict[ReplicaLoad, RankSubscriber]:
        ranks = [rank for each in self._replicas.values() for rank in each.ranks]
        listed = Counter((rank.source.host, rank.source.port) for rank in ranks)
        matched: dict[ReplicaLoad, RankSubscriber] = {}
        self._problems = {}
        for replica, each in self._replicas.items():
            loads = self._router.loads.get(replica, [])
            if not each.ranks:
                self._problems[replica] = each.problem
            elif any(listed[rank.source.host, rank.source.port] > 1 for rank in each.ranks):
                self._problems[replica] = "another replica lists the same host and port for its KV events"
            elif len(each.ranks) != len(loads) or (len(loads) > 1 and not replica.traits.takes_dp_rank):
                self._problems[replica] = "the gateway cannot choose among the ranks that publish"
            else:
                matched.update(zip(loads, each.ranks, strict=True))
        return matched

    def _check_tokenizer(self, now: float) -> None:
        """Some models' chat routes do not use the template that /tokenize does. Every look-up then misses."""
        for is_held in self._caches.check_prompts(now):
            self._mismatches = max(0, self._mismatches + (-1 if is_held else 1))
        if self._mismatches >= _MOST_MISMATCHES:
            self._mismatches, self._paused_until = 0, now + _MISMATCH_PAUSE_S

    def _why_not_asked(self) -> str | None:
        if not self.enabled:
            return "`kv_events` is off"
        return None if self._pool.endpoint.engine == "vllm" else "only vLLM's KV events are read"


def _why_not_known(ranks: list[RankSubscriber]) -> str | None:
    for dp_rank, rank in enumerate(ranks):
        missed = None if rank.index.complete else "some of its KV events were missed"
        if reason := rank.unusable or missed:
            return f"rank {dp_rank}: {reason}" if len(ranks) > 1 else reason
    return None if ranks else "it publishes no KV events"
