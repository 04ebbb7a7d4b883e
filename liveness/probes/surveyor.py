"""Learns a replica's traits: its route, its ranks, the fields that it takes and how fast it reads."""

import math
import random
import time
from dataclasses import replace

from fleet.pool import Pool
from fleet.replica import Replica
from liveness.detection.known_answers import PROMPTS
from liveness.detection.silence import UNMEASURED_TOKENS_PER_S
from liveness.health_state import NEVER, ProbeOutcome
from liveness.probes.added_fields import FieldProbeFailed, try_added_fields
from liveness.probes.client import ProbeReply
from liveness.probes.ranks import find_ranks
from liveness.probes.routes import (
    PROBE_ROUTES,
    ProbeRoute,
    context_length,
    is_refusal,
    positive_int,
    value_at,
)
from liveness.probes.schedule import GET_TIMEOUT_S, PROBE_TIMEOUT_S
from liveness.probes.sender import ProbeSender

# Each is one token in any tokenizer, and a random run of them is in no prefix cache.
_WORDS = ("a", "an", "as", "at", "be", "by", "do", "go", "he", "if", "in", "is", "it", "me", "no", "of")
_SURVEY_WORDS = (128, 512, 2048)
_LONG_ENOUGH_S = 0.25
_MOST_SURVEYS = 4
_RESURVEY_S = 20.0
_NO_SUCH_ROUTE = (404, 405, 501)


class Surveyor:
    def __init__(self, pool: Pool, replica: Replica, sender: ProbeSender) -> None:
        self._pool, self._replica, self._sender, self.health = pool, replica, sender, sender.health
        self.route: ProbeRoute | None = None
        self._knows_added_fields = self._knows_ranks = False

    def forget_process(self) -> None:
        """The next process on this port may have another speed."""
        self.health.surveys, self.health.survey_at = 0, NEVER

    async def survey(self) -> None:
        health, replica = self.health, self._replica
        health.surveys += 1
        health.survey_at = time.monotonic() + _RESURVEY_S * min(health.surveys, 30)
        if replica.traits.max_model_len is None or health.surveys == 1:
            await self.read_model_card()
            await self._sender.scrape()
        await self.learn_ranks()
        await self.learn_added_fields()
        undisturbed = replica.idle
        measured = await self._measure_prefill()
        # Other requests make a prefill look slower, so a busy replica is measured a few more times.
        is_final = measured and ((undisturbed and replica.idle) or health.surveys >= _MOST_SURVEYS)
        if is_final and self._knows_ranks:
            health.survey_at = math.inf

    async def find_route(self) -> ProbeReply:
        """Finds the route that this model answers on, and whether the replica takes a priority."""
        traits, rejections = self._replica.traits, []
        self.health.unprobeable = self._knows_added_fields = self._knows_ranks = False
        for route in PROBE_ROUTES:
            reply = await self._sender.infer(route, PROMPTS[0], 1, with_priority=True)
            refuses_priority = is_refusal(reply, "priority") and reply.status not in _NO_SUCH_ROUTE
            if refuses_priority:
                reply = await self._sender.infer(route, PROMPTS[0], 1, with_priority=False)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self.route, traits.accepts_priority = route, not refuses_priority
                traits.pools = not route.generates
            if not is_refusal(reply):
                return reply
            rejections.append(replace(reply, outcome=ProbeOutcome.REJECTED))
        self.health.unprobeable = await self.read_model_card()
        return rejections[0]

    async def learn_ranks(self) -> None:
        """After any failure, the next survey or check tries again."""
        if self._knows_ranks or (route := self.route) is None:
            return
        page, replica = await self._sender.scrape(), self._replica
        found = await find_ranks(
            self._pool.endpoint.engine,
            page,
            lambda path: self._sender.send(path, timeout_s=GET_TIMEOUT_S),
            lambda dp_rank: self._sender.infer(route, PROMPTS[0], 1, dp_rank=dp_rank),
        )
        self._knows_ranks, traits = found is not None, replica.traits
        if found is not None and found != (traits.dp_ranks, traits.takes_dp_rank):
            traits.dp_ranks, traits.takes_dp_rank = found
            self.health.start_watching_ranks(replica)
            self._pool.notify(replica)

    async def learn_added_fields(self) -> ProbeReply | None:
        """Returns the reply only if none came. After any failure, the next probe or survey tries again."""
        if self._knows_added_fields or not (self.route and self.route.generates):
            return None
        if self._pool.role == "prefill":  # it is never asked for a stream
            return None
        try:
            support = await try_added_fields(
                lambda route, fields: self._sender.infer(route, PROMPTS[0], 1, fields)
            )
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
        reply = await self._sender.send("/v1/completions/derender", body)
        self._replica.traits.has_token_routes = "stream_state" in reply.json()
        self._knows_added_fields = reply.outcome in (ProbeOutcome.ANSWERED, ProbeOutcome.REJECTED)

    async def read_model_card(self) -> bool:
        """Records the model's context length and weights. Returns whether the replica lists it."""
        cards = (await self._sender.send("/v1/models", timeout_s=GET_TIMEOUT_S)).json().get("data")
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
        if self.route is None:
            return False
        best = traits.prefill_tokens_per_s if self.health.surveys > 1 else None
        for words in _SURVEY_WORDS:
            words = min(words, max(1, (traits.max_model_len or 2 * words) // 2))
            self.health.slot_tokens = words
            began = time.monotonic()
            text = " ".join(random.choices(_WORDS, k=words))
            timeout_s = PROBE_TIMEOUT_S + words / (best or UNMEASURED_TOKENS_PER_S)
            reply = await self._sender.infer(self.route, text, 1, timeout_s=timeout_s)
            took_s = time.monotonic() - began
            self.health.slot_tokens = 0
            if reply.outcome is not ProbeOutcome.ANSWERED:
                break
            self._sender.record(reply)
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
