"""Sends probes, pings, scrapes and known-answer checks to one replica, and records the results."""

import asyncio
import math
import random
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from fleet.endpoint import PROBE_RANK
from fleet.known_answer import KnownAnswer, KnownAnswers
from fleet.pool import Pool
from fleet.replica import Replica
from liveness.detection.known_answers import ANSWER_TOKENS, PROMPTS
from liveness.detection.silence import UNMEASURED_TOKENS_PER_S
from liveness.health_state import NEVER, HealthState, ProbeOutcome, hides_ranks
from liveness.probes.added_fields import FieldProbeFailed, try_added_fields
from liveness.probes.client import ProbeReply, send_request
from liveness.probes.progress import read_progress
from liveness.probes.ranks import find_ranks
from liveness.probes.routes import (
    COMPLETION,
    PROBE_ROUTES,
    ProbeRoute,
    context_length,
    error_message,
    is_refusal,
    positive_int,
    read_answer,
    value_at,
)
from liveness.probes.schedule import GET_TIMEOUT_S, PROBE_TIMEOUT_S, each_rank, probe_timeout_s
from model_units.metrics_page import NIXL_METRIC, read_kv_tokens, read_max_loras

# Each is one token in any tokenizer, and a random run of them is in no prefix cache.
_WORDS = ("a", "an", "as", "at", "be", "by", "do", "go", "he", "if", "in", "is", "it", "me", "no", "of")
_SURVEY_WORDS = (128, 512, 2048)
_LONG_ENOUGH_S = 0.25
_MOST_SURVEYS = 4
_RESURVEY_S = 20.0
# vLLM compiles a kernel at the first request for logprobs, and every answer waits: on a CPU, for a minute.
_COMPILE_S = 150.0
_NO_SUCH_ROUTE = (404, 405, 501)
_CUT = ("abort", "error")


class Prober:
    def __init__(self, pool: Pool, replica: Replica, health: HealthState, tls: Callable[[], ssl.SSLContext]):
        self.health = health
        self._pool, self._replica, self._tls = pool, replica, tls
        self._route: ProbeRoute | None = None
        self._knows_added_fields = self._knows_ranks = False
        self._gives_logprobs = True
        self._compiled = False
        self._last_probe: tuple[str, ...] | None = None

    async def probe(self, dp_rank: int | None = None, will_check: bool = False) -> None:
        if self._route is None:
            reply, dp_rank = await self._find_route(), None
            await self._learn_ranks()
            # Done before the replica serves, so that no client waits for the compile, and so that
            # a hang is not mistaken for it.
            if will_check and (unanswered := await self._compile_logprobs()):
                reply = unanswered
        elif hides_ranks(self._replica):
            reply = await self._probe_unnamed_ranks(self._route)
        else:
            reply = await self._infer(self._route, PROMPTS[0], 1, dp_rank=dp_rank)
        if reply.outcome is ProbeOutcome.ANSWERED:
            reply = await self._learn_added_fields() or reply
        self._record(reply, dp_rank)
        if reply.outcome is ProbeOutcome.ANSWERED:
            # The probe is greedy, so a token that changes suggests that the replica's output is wrong.
            tokens = read_answer(reply.json()).tokens
            if self._last_probe not in (None, tokens):
                self._replica.saw_odd_output(time.monotonic())
            self._last_probe = tokens
        elif reply.outcome in (ProbeOutcome.REFUSED, ProbeOutcome.REJECTED):
            self._route = self._last_probe = None
        if reply.outcome is ProbeOutcome.REFUSED:
            self._compiled = False

    async def probe_rank(self, dp_rank: int | None) -> None:
        if self._route is not None:
            reply = await self._infer(self._route, PROMPTS[0], 1, dp_rank=dp_rank)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self._replica.saw_life(time.monotonic(), dp_rank)

    async def ping(self) -> None:
        # SGLang's /health generates, which would take a slot and hang with the engine.
        path = "/v1/models" if self._pool.endpoint.engine == "sglang" else "/health"
        reply = await self._send(path, timeout_s=GET_TIMEOUT_S)
        self.health.record_ping(reply.outcome, time.monotonic())

    async def scrape(self) -> ProbeReply:
        reply = await self._send("/metrics", timeout_s=GET_TIMEOUT_S)
        if reply.outcome is ProbeOutcome.ANSWERED:
            self.health.record_scrape(self._replica, read_progress(reply.body), time.monotonic())
            traits = self._replica.traits
            traits.kv_tokens = traits.kv_tokens or read_kv_tokens(reply.body)
            traits.max_loras = read_max_loras(reply.body)
            traits.caches_prefixes = b'enable_prefix_caching="False"' not in reply.body
            traits.has_nixl = NIXL_METRIC in reply.body
        return reply

    async def check(self) -> list[KnownAnswers] | None:
        """Each rank's answers to the known prompts, or None."""
        if self._route is None:
            await self.probe()
        if (route := self._route) is None:
            return None
        if self.health.check.latest is None:
            await self._read_model_card()
        await self._learn_ranks()
        await self._compile_logprobs()
        self.health.check.start(time.monotonic())  # the steps above do not count as the check's time
        by_rank = await asyncio.gather(
            *(self._answers(route, dp_rank) for dp_rank in each_rank(self._replica))
        )
        return [answers for answers in by_rank if answers] if all(by_rank) else None

    async def survey(self) -> None:
        health, replica = self.health, self._replica
        health.surveys += 1
        health.survey_at = time.monotonic() + _RESURVEY_S * min(health.surveys, 30)
        if replica.traits.max_model_len is None or health.surveys == 1:
            await self._read_model_card()
            await self.scrape()
        await self._learn_ranks()
        await self._learn_added_fields()
        undisturbed = replica.idle
        measured = await self._measure_prefill()
        # Other requests make a prefill look slower, so a busy replica is measured a few more times.
        is_final = measured and ((undisturbed and replica.idle) or health.surveys >= _MOST_SURVEYS)
        if is_final and self._knows_ranks:
            health.survey_at = math.inf

    async def _find_route(self) -> ProbeReply:
        """Finds the route that this model answers on, and whether the replica takes a priority."""
        traits, rejections = self._replica.traits, []
        self.health.unprobeable = self._knows_added_fields = self._knows_ranks = False
        for route in PROBE_ROUTES:
            reply = await self._infer(route, PROMPTS[0], 1, with_priority=True)
            refuses_priority = is_refusal(reply, "priority") and reply.status not in _NO_SUCH_ROUTE
            if refuses_priority:
                reply = await self._infer(route, PROMPTS[0], 1, with_priority=False)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self._route, traits.accepts_priority = route, not refuses_priority
                traits.pools = not route.generates
            if not is_refusal(reply):
                return reply
            rejections.append(replace(reply, outcome=ProbeOutcome.REJECTED))
        self.health.unprobeable = await self._read_model_card()
        return rejections[0]

    async def _learn_ranks(self) -> None:
        """After any failure, the next survey or check tries again."""
        if self._knows_ranks or (route := self._route) is None:
            return
        page, replica = await self.scrape(), self._replica
        found = await find_ranks(
            self._pool.endpoint.engine,
            page,
            lambda path: self._send(path, timeout_s=GET_TIMEOUT_S),
            lambda dp_rank: self._infer(route, PROMPTS[0], 1, dp_rank=dp_rank),
        )
        self._knows_ranks, traits = found is not None, replica.traits
        if found is not None and found != (traits.dp_ranks, traits.takes_dp_rank):
            traits.dp_ranks, traits.takes_dp_rank = found
            self.health.start_watching_ranks(replica)
            self._pool.notify(replica)

    async def _probe_unnamed_ranks(self, route: ProbeRoute) -> ProbeReply:
        """Returns the worst reply. An answer counts when it comes, not when the slowest probe gives up."""

        async def probe_one() -> ProbeReply:
            reply = await self._infer(route, PROMPTS[0], 1)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self._record(reply)
            return reply

        replies = await asyncio.gather(*(probe_one() for _ in each_rank(self._replica)))
        await self.scrape()
        return min(replies, key=lambda reply: reply.outcome is ProbeOutcome.ANSWERED)

    async def _learn_added_fields(self) -> ProbeReply | None:
        """Returns the reply only if none came. After any failure, the next probe or survey tries again."""
        if self._knows_added_fields or not (self._route and self._route.generates):
            return None
        if self._pool.role == "prefill":  # it is never asked for a stream
            return None
        try:
            support = await try_added_fields(lambda route, fields: self._infer(route, PROMPTS[0], 1, fields))
        except FieldProbeFailed as failed:
            return None if failed.reply.status else failed.reply
        traits, self._knows_added_fields = self._replica.traits, True
        traits.refused_fields, traits.returns_token_ids = support.refused, support.returns_token_ids
        if support.returns_token_ids:
            await self._learn_token_routes()
        return None

    async def _learn_token_routes(self) -> None:
        """vLLM's token routes come together. Streamed derendering is the newest, and needs no engine."""
        chunk = {"choices": [{"index": 0, "token_ids": [1]}]}
        body = {"model": self._pool.endpoint.served_name, "stream": True, "generate_chunk": chunk}
        reply = await self._send("/v1/completions/derender", body)
        self._replica.traits.has_token_routes = "stream_state" in reply.json()
        self._knows_added_fields = reply.outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.REJECTED)

    async def _answers(self, route: ProbeRoute, dp_rank: int | None) -> KnownAnswers | None:
        """The prompts are sent in turn, since one slot is free."""
        answers = []
        for prompt in PROMPTS:
            if (answer := await self._answer(route, prompt, dp_rank)) is None:
                return None
            answers.append(answer)
        return tuple(answers)

    async def _answer(self, route: ProbeRoute, prompt: str, dp_rank: int | None) -> KnownAnswer | None:
        logprobs = route is COMPLETION and self._gives_logprobs
        reply = await self._infer(route, prompt, ANSWER_TOKENS, {"logprobs": 1} if logprobs else {}, dp_rank)
        if logprobs and reply.status and reply.outcome is not ProbeOutcome.ANSWERED:
            # Some engines have no logprobs, and vLLM cannot write NaN ones as JSON. Compare the text.
            self._gives_logprobs = b"logprob" not in reply.body
            reply = await self._infer(route, prompt, ANSWER_TOKENS, dp_rank=dp_rank)
        self._record(reply, dp_rank)
        return read_answer(reply.json()) if reply.outcome is ProbeOutcome.ANSWERED else None

    async def _compile_logprobs(self) -> ProbeReply | None:
        """Has each new process compile its logprobs kernel. Returns the reply only if none came."""
        if self._compiled or self._route is not COMPLETION:
            return None
        self.health.slot_pause_s, self.health.compiling = _COMPILE_S, True
        replies = await asyncio.gather(
            *(
                self._infer(COMPLETION, PROMPTS[0], 1, {"logprobs": 1}, r, _COMPILE_S)
                for r in each_rank(self._replica)
            )
        )
        self.health.slot_pause_s, self._compiled = 0.0, True
        return next((reply for reply in replies if not reply.status), None)

    async def _read_model_card(self) -> bool:
        """Records the model's context length and weights. Returns whether the replica lists it."""
        cards = (await self._send("/v1/models", timeout_s=GET_TIMEOUT_S)).json().get("data")
        for card in cards if isinstance(cards, list) else ():
            if value_at(card, "id") == self._pool.endpoint.served_name:
                traits = self._replica.traits
                traits.max_model_len = context_length(card)
                traits.model_root = str(card.get("root") or "")[:200] or None
                traits.model_parent = str(card.get("parent") or "")[:200] or None
                self.health.weights = traits.model_root or ""
                return True
        return False

    async def _measure_prefill(self) -> bool:
        """Times ever longer prompts until one is long enough for fixed costs not to matter."""
        traits = self._replica.traits
        if self._route is None:
            return False
        best = traits.prefill_tokens_per_s if self.health.surveys > 1 else None
        for words in _SURVEY_WORDS:
            words = min(words, max(1, (traits.max_model_len or 2 * words) // 2))
            self.health.slot_tokens = words
            began = time.monotonic()
            text = " ".join(random.choices(_WORDS, k=words))
            timeout_s = PROBE_TIMEOUT_S + words / (best or UNMEASURED_TOKENS_PER_S)
            reply = await self._infer(self._route, text, 1, timeout_s=timeout_s)
            took_s = time.monotonic() - began
            self.health.slot_tokens = 0
            if reply.outcome is not ProbeOutcome.ANSWERED:
                break
            self._record(reply)
            usage = reply.json().get("usage")
            cached = positive_int(value_at(usage, "prompt_tokens_details", "cached_tokens")) or 0
            # A count below the number of words is wrong, and so low a speed would hide a hang for minutes.
            tokens = max(1, max(words, positive_int(value_at(usage, "prompt_tokens")) or 0) - cached)
            best = traits.prefill_tokens_per_s = max(best or 0.0, tokens / took_s)
            if tokens / best >= _LONG_ENOUGH_S and self._replica.idle:
                break
            if took_s >= 4 * _LONG_ENOUGH_S:
                break
        return best is not None

    def _record(self, reply: ProbeReply, dp_rank: int | None = None) -> None:
        detail = reply.detail
        if reply.outcome is ProbeOutcome.REJECTED and reply.status:
            detail = f"{detail} {error_message(reply.json())}".rstrip()
            if key := self._pool.endpoint.api_key:
                detail = detail.replace(key, "[key]")
            detail += "; check the replicas' model name and API key"
        if reply.outcome is ProbeOutcome.ANSWERED:
            self.health.compiling = False
        elif reply.outcome is ProbeOutcome.REFUSED:  # the next process on this port may have another speed
            self.health.surveys, self.health.survey_at = 0, NEVER
        self.health.record_probe(self._replica, reply.outcome, time.monotonic(), detail, dp_rank)

    async def _infer(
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
            body["priority"] = endpoint.priority(PROBE_RANK)
        headers = {} if dp_rank is None else {"x-data-parallel-rank": str(dp_rank)}
        reply = await self._send(route.path, body, headers, timeout_s or probe_timeout_s(self.health))
        if reply.outcome is not ProbeOutcome.ANSWERED or "stream" in body:
            return reply
        content = reply.json()
        if not content or content.get("error") or value_at(content, "choices", 0, "finish_reason") in _CUT:
            return replace(reply, outcome=ProbeOutcome.FAILED, detail="status 200 with no answer in it")
        return reply

    async def _send(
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
