"""Sends probes, pings, scrapes and known-answer checks to one replica, and records the results."""

import asyncio
import ssl
import time
from collections.abc import Callable

from fleet.known_answer import KnownAnswer, KnownAnswers
from fleet.pool import Pool
from fleet.replica import Replica
from liveness.detection.known_answers import ANSWER_TOKENS, PROMPTS
from liveness.health_state import HealthState, ProbeOutcome, hides_ranks
from liveness.probes.client import ProbeReply
from liveness.probes.routes import (
    COMPLETION,
    ProbeRoute,
    read_answer,
)
from liveness.probes.schedule import GET_TIMEOUT_S, each_rank
from liveness.probes.sender import ProbeSender
from liveness.probes.surveyor import Surveyor

# vLLM compiles a kernel at the first request for logprobs, and every answer waits: on a CPU, for a minute.
_COMPILE_S = 150.0


class Prober:
    def __init__(self, pool: Pool, replica: Replica, health: HealthState, tls: Callable[[], ssl.SSLContext]):
        self.health = health
        self._pool, self._replica = pool, replica
        self._sender = ProbeSender(pool, replica, health, tls)
        self._surveyor = Surveyor(pool, replica, self._sender)
        self._gives_logprobs = True
        self._compiled = False
        self._last_probe: tuple[str, ...] | None = None

    async def probe(self, dp_rank: int | None = None, will_check: bool = False) -> None:
        if self._surveyor.route is None:
            reply, dp_rank = await self._surveyor.find_route(), None
            await self._surveyor.learn_ranks()
            # Done before the replica serves, so that no client waits for the compile, and so that
            # a hang is not mistaken for it.
            if will_check and (unanswered := await self._compile_logprobs()):
                reply = unanswered
        elif hides_ranks(self._replica):
            reply = await self._probe_unnamed_ranks(self._surveyor.route)
        else:
            reply = await self._sender.infer(self._surveyor.route, PROMPTS[0], 1, dp_rank=dp_rank)
        if reply.outcome is ProbeOutcome.ANSWERED:
            reply = await self._surveyor.learn_added_fields() or reply
        self._record(reply, dp_rank)
        if reply.outcome is ProbeOutcome.ANSWERED:
            # The probe is greedy, so a token that changes suggests that the replica's output is wrong.
            tokens = read_answer(reply.json()).tokens
            if self._last_probe not in (None, tokens):
                self._replica.saw_odd_output(time.monotonic())
            self._last_probe = tokens
        elif reply.outcome in (ProbeOutcome.REFUSED, ProbeOutcome.REJECTED):
            self._surveyor.route = self._last_probe = None
        if reply.outcome is ProbeOutcome.REFUSED:
            self._compiled = False

    async def probe_rank(self, dp_rank: int | None) -> None:
        if self._surveyor.route is not None:
            reply = await self._sender.infer(self._surveyor.route, PROMPTS[0], 1, dp_rank=dp_rank)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self._replica.saw_life(time.monotonic(), dp_rank)

    async def ping(self) -> None:
        # SGLang's /health generates, which would take a slot and hang with the engine.
        path = "/v1/models" if self._pool.endpoint.engine == "sglang" else "/health"
        reply = await self._sender.send(path, timeout_s=GET_TIMEOUT_S)
        self.health.record_ping(reply.outcome, time.monotonic())

    async def scrape(self) -> None:
        await self._sender.scrape()

    async def survey(self) -> None:
        await self._surveyor.survey()

    async def check(self) -> list[KnownAnswers] | None:
        """Each rank's answers to the known prompts, or None."""
        if self._surveyor.route is None:
            await self.probe()
        if (route := self._surveyor.route) is None:
            return None
        if self.health.check.latest is None:
            await self._surveyor.read_model_card()
        await self._surveyor.learn_ranks()
        await self._compile_logprobs()
        self.health.check.start(time.monotonic())  # the steps above do not count as the check's time
        by_rank = await asyncio.gather(
            *(self._answers(route, dp_rank) for dp_rank in each_rank(self._replica))
        )
        return [answers for answers in by_rank if answers] if all(by_rank) else None

    async def _probe_unnamed_ranks(self, route: ProbeRoute) -> ProbeReply:
        """Returns the worst reply. An answer counts when it comes, not when the slowest probe gives up."""

        async def probe_one() -> ProbeReply:
            reply = await self._sender.infer(route, PROMPTS[0], 1)
            if reply.outcome is ProbeOutcome.ANSWERED:
                self._record(reply)
            return reply

        replies = await asyncio.gather(*(probe_one() for _ in each_rank(self._replica)))
        await self._sender.scrape()
        return min(replies, key=lambda reply: reply.outcome is ProbeOutcome.ANSWERED)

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
        reply = await self._sender.infer(
            route, prompt, ANSWER_TOKENS, {"logprobs": 1} if logprobs else {}, dp_rank
        )
        if logprobs and reply.status and reply.outcome is not ProbeOutcome.ANSWERED:
            # Some engines have no logprobs, and vLLM cannot write NaN ones as JSON. Compare the text.
            self._gives_logprobs = b"logprob" not in reply.body
            reply = await self._sender.infer(route, prompt, ANSWER_TOKENS, dp_rank=dp_rank)
        self._record(reply, dp_rank)
        return read_answer(reply.json()) if reply.outcome is ProbeOutcome.ANSWERED else None

    async def _compile_logprobs(self) -> ProbeReply | None:
        """Has each new process compile its logprobs kernel. Returns the reply only if none came."""
        if self._compiled or self._surveyor.route is not COMPLETION:
            return None
        self.health.slot_pause_s, self.health.compiling = _COMPILE_S, True
        replies = await asyncio.gather(
            *(
                self._sender.infer(COMPLETION, PROMPTS[0], 1, {"logprobs": 1}, r, _COMPILE_S)
                for r in each_rank(self._replica)
            )
        )
        self.health.slot_pause_s, self._compiled = 0.0, True
        return next((reply for reply in replies if not reply.status), None)

    def _record(self, reply: ProbeReply, dp_rank: int | None = None) -> None:
        if reply.outcome is ProbeOutcome.ANSWERED:
            self.health.compiling = False
        elif reply.outcome is ProbeOutcome.REFUSED:
            self._surveyor.forget_process()
        self._sender.record(reply, dp_rank)
