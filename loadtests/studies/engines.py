"""A fleet of simulated engines, its clients' requests, and the virtual clock that runs both."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.routing.reservation import STANDARD
from model_units.batching import KV_TRANSFER_TOKENS_PER_S, Batcher, Job
from model_units.profile import Profile
from model_units.traces.trace import BLOCK_TOKENS

KV_TOKENS_IF_UNKNOWN = 1_000_000
_TICK_S = 0.25


@dataclass(slots=True, eq=False)
class StudyRequest:
    """One request's true sizes, and its times. The time of what never happened is infinity."""

    at: float
    input_tokens: int
    output_tokens: int
    bytes_per_token: float = 4.0
    blocks: Sequence[int] = ()
    tenant: str = ""
    priority: int = STANDARD
    streaming: bool = True
    adapter: str | None = None

    admitted_at: float = math.inf  # by an engine
    first_token_at: float = math.inf
    believed_first_token_at: float = math.inf  # by the gateway
    finished_at: float = math.inf
    refused_at: float = math.inf
    cached_tokens: int = 0


class Balancer(Protocol):
    """Routes requests to the engines."""

    def arrive(self, call: StudyRequest, now: float) -> None: ...
    def first_token(self, call: StudyRequest, now: float) -> None: ...
    def finish(self, call: StudyRequest, now: float) -> None: ...
    def tick(self, now: float) -> None: ...


class SimulatedFleet:
    def __init__(self, profile: Profile, count: int, slots: int, max_loras: int = 1) -> None:
        self.profile, self.slots, self.max_loras = profile, slots, max_loras
        kv_tokens = profile.kv_tokens or KV_TOKENS_IF_UNKNOWN
        self.batchers = [
            Batcher(profile.timing, slots, kv_tokens, BLOCK_TOKENS, max_loras=max_loras) for _ in range(count)
        ]
        self.now = 0.0
        self.running: list[tuple[float, int]] = []  # sequences in the whole fleet, at each tick
        self.first_tokens = [(0, 0.0)] * count  # each engine's count, and the sum of their times
        self.gaps: list[tuple[float, float, int]] = []  # between tokens: until when, how long, how many
        self.transfer_tokens_per_s = KV_TRANSFER_TOKENS_PER_S  # for each transfer, however many there are
        self._transfers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._last_steps = [(0, 0.0, 0)] * count  # each engine's count, when the last ended, and its batch
        self._due = [math.inf] * count
        self._unanswered: list[list[Job]] = [[] for _ in range(count)]

    def send(self, index: int, call: StudyRequest, generated: int = 0, remote_tokens: int = 0) -> Job:
        blocks = call.blocks[: call.input_tokens // BLOCK_TOKENS]
        job = Job(
            call.input_tokens + generated,
            call.output_tokens - generated,
            call.priority,
            blocks,
            call,
            call.adapter,
        )
        job.remote_tokens = remote_tokens
        self.batchers[index].submit(job, self.now)
        self._unanswered[index].append(job)
        self._due[index] = self.now
        return job

    def abort(self, index: int, job: Job) -> int:
        """Gives the tokens that it had made."""
        batcher = self.batchers[index]
        batcher.abort(job)
        if job in self._unanswered[index]:
            self._unanswered[index].remove(job)
        self._due[index], job.owner = self.now, None
        return batcher.generated(job)

    def transfer(self, index: int, job: Job, then: Callable[[], None]) -> None:
        """The prompt of a job that has just ended stays in that engine's KV cache, until it has been read."""

        def end() -> None:
            self.batchers[index].unpin(job, self.now)
            self._due[index] = self.now
            then()

        ends_at = self.now + job.prompt_tokens / self.transfer_tokens_per_s
        heapq.heappush(self._transfers, (ends_at, next(self._serials), end))

    def run(self, balancer: Balancer, calls: Iterable[StudyRequest], until: float = math.inf) -> None:
        """Until that time, or until nothing is left to do."""
        arrivals, tick_at = iter(calls), 0.0
        call = next(arrivals, None)
        while self.now < until:
            due, transferred_at = min(self._due), self._transfers[0][0] if self._transfers else math.inf
            if (next_at := min(due, transferred_at, math.inf if call is None else call.at)) == math.inf:
                return
            self.now = now = min(next_at, tick_at)
            if now == due:
                self._advance(self._due.index(due), balancer)
            elif now == transferred_at:
                heapq.heappop(self._transfers)[2]()
            elif now == tick_at:
                balancer.tick(now)
                self.running.append((now, sum(batcher.running for batcher in self.batchers)))
                tick_at += _TICK_S
            elif call is not None:
                balancer.arrive(call, now)
                call = next(arrivals, None)

    def _advance(self, index: int, balancer: Balancer) -> None:
        batcher, now, unanswered = self.batchers[index], self.now, self._unanswered[index]
        finished = batcher.advance(now)
        self._due[index] = max(now, batcher.next_event_at())
        steps, stepped_at, batch = self._last_steps[index]
        if batch and (taken := batcher.steps - steps):
            self.gaps.append((now, (batcher.last_token_at - stepped_at) / taken, batch * taken))
        self._last_steps[index] = batcher.steps, batcher.last_token_at, len(batcher.decoding)
        for job in [job for job in unanswered if job.first_token_at is not None]:
            if (call := job.owner) is not None:
                unanswered.remove(job)
                count, total_s = self.first_tokens[index]
                self.first_tokens[index] = count + 1, total_s + now - job.submitted_at
                if call.first_token_at == math.inf:
                    call.admitted_at, call.cached_tokens = job.admitted_at, job.cached_tokens
                    call.first_token_at = now
                balancer.first_token(call, now)
        for job in finished:
            if (call := job.owner) is not None:
                call.finished_at = now
                balancer.finish(call, now)
