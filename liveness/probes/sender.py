"""Sends requests to one replica as probes, and records what their replies show."""

import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from fleet.endpoint import PROBE_PRIORITY
from fleet.pool import Pool
from fleet.replica import Replica
from liveness.health_state import HealthState, ProbeOutcome
from liveness.probes.client import ProbeReply, send_request
from liveness.probes.progress import read_progress
from liveness.probes.routes import (
    ProbeRoute,
    error_message,
    value_at,
)
from liveness.probes.schedule import GET_TIMEOUT_S, PROBE_TIMEOUT_S, probe_timeout_s
from model_units.metrics_page import NIXL_METRIC, read_kv_tokens, read_max_loras

_CUT = ("abort", "error")


class ProbeSender:
    def __init__(self, pool: Pool, replica: Replica, health: HealthState, tls: Callable[[], ssl.SSLContext]):
        self._pool, self._replica, self.health, self._tls = pool, replica, health, tls

    async def infer(
        self,
        route: ProbeRoute,
        text: str,
        tokens: int,
        extra: Mapping[str, object] | None = None,
        dp_rank: int | str | None = None,
        timeout_s: float | None = None,
        with_priority: bool | None = None,
    ) -> ProbeReply:
        endpoint = self._pool.endpoint
        body = {"model": endpoint.served_name, **route.body(text, tokens), **(extra or {})}
        if self._replica.traits.accepts_priority if with_priority is None else with_priority:
            body["priority"] = endpoint.priority(PROBE_PRIORITY)
        headers = {} if dp_rank is None else {"x-data-parallel-rank": str(dp_rank)}
        reply = await self.send(route.path, body, headers, timeout_s or probe_timeout_s(self.health))
        if reply.outcome is not ProbeOutcome.ANSWERED or "stream" in body:
            return reply
        content = reply.json()
        if not content or content.get("error") or value_at(content, "choices", 0, "finish_reason") in _CUT:
            return replace(reply, outcome=ProbeOutcome.FAILED, detail="status 200 with no answer in it")
        return reply

    async def send(
        self,
        path: str,
        body: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = PROBE_TIMEOUT_S,
    ) -> ProbeReply:
        all_headers = {**self._pool.endpoint.headers(), **(headers or {})}
        return await send_request(
            self._replica.url.rstrip("/") + path, all_headers, body, self._tls, timeout_s
        )

    async def scrape(self) -> ProbeReply:
        reply = await self.send("/metrics", timeout_s=GET_TIMEOUT_S)
        if reply.outcome is ProbeOutcome.ANSWERED:
            self.health.record_scrape(self._replica, read_progress(reply.body), time.monotonic())
            traits = self._replica.traits
            traits.kv_tokens = traits.kv_tokens or read_kv_tokens(reply.body)
            traits.max_loras = read_max_loras(reply.body)
            traits.caches_prefixes = b'enable_prefix_caching="False"' not in reply.body
            traits.has_nixl = NIXL_METRIC in reply.body
        return reply

    def record(self, reply: ProbeReply, dp_rank: int | None = None) -> None:
        detail = reply.detail
        if reply.outcome is ProbeOutcome.REJECTED and reply.status:
            detail = f"{detail} {error_message(reply.json())}".rstrip()
            if key := self._pool.endpoint.api_key:
                detail = detail.replace(key, "[key]")
            detail += "; check the replicas' model name and API key"
        self.health.record_probe(self._replica, reply.outcome, time.monotonic(), detail, dp_rank)
