"""Continuous batching as vLLM does it, on whatever clock the caller keeps.

    engine = Batcher(LLAMA_8B_H200, max_num_seqs=64)
    engine.submit(Job(prompt_tokens=1000, output_tokens=200), now)
    finished = engine.advance(engine.next_event_at())

Between two events the batch does not change, so any number of decode steps costs one sum.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from model_units.block_pool import BlockPool
from model_units.timing import Timing

ADAPTER_LOAD_S = 0.05
"""To bring a LoRA adapter onto the GPU. Assumed, not measured: 80 MB (rank 16 on 8B) at 1.6 GB/s."""

KV_TRANSFER_TOKENS_PER_S = 190_000.0
"""From a prefill replica to a decode replica. Assumed, not measured: 128 KiB a token (8B) at 25 GB/s."""


@dataclass(slots=True, eq=False)
class Job:
    """One sequence. The caller fills in the first group of fields, and the batcher the rest."""

    prompt_tokens: int
    output_tokens: int
    priority: int = 0  # the lowest goes first
    blocks: Sequence[int] = ()  # hashes of the prompt's leading blocks
    owner: Any = None
    adapter: str | None = None  # LoRA. Its `blocks` must differ from those of the base model.
    remote_tokens: int = 0  # leading prompt tokens that arrive computed, from a prefill replica
    pins_blocks: bool = False  # once it has finished, its prompt keeps its KV cache room until `unpin`

    submitted_at: float = 0.0
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None
    cached_tokens: int = 0

    _order: int = field(default=0, repr=False)
    _computed: int = field(default=0, repr=False)  # how far its prefill has got
    _generated: int = field(default=0, repr=False)  # while it is not decoding
    _first_step: int | None = field(default=None, repr=False)  # while it is: steps minus its tokens


@dataclass(slots=True, eq=False, repr=False)
class Batcher:
    """A waiting job never preempts a running one. Only a full KV cache does, as in vLLM.

    The caller gives the first group of fields. It has slots because Python reads the attributes of an
    object that has over 30 of them more slowly.
    """

    timing: Timing
    max_num_seqs: int = 256
    kv_tokens: int = 1_000_000
    block_tokens: int = 16
    step_tokens: int = 8192  # vLLM's max_num_batched_tokens
    max_loras: int = 1  # the most adapters in a batch
    adapter_load_s: float = ADAPTER_LOAD_S
    slowdown: float = 1.0  # multiplies the time of every later step

    cache: BlockPool = field(default_factory=BlockPool)
    queue: dict[Job, None] = field(default_factory=dict)
    prefilling: dict[Job, None] = field(default_factory=dict)
    decoding: dict[Job, None] = field(default_factory=dict)
    running: int = 0  # prefilling or decoding
    pinned: set[Job] = field(default_factory=set)
    kv_used_tokens: int = 0
    running_adapters: dict[str, int] = field(default_factory=dict)  # adapter → its running jobs
    resident_adapters: dict[str, None] = field(default_factory=dict)  # on the GPU, least recently used first

    # Totals. Like vLLM's counters, they stay flat during a prefill.
    steps: int = 0
    generation_tokens: int = 0
    prompt_tokens: int = 0
    preemptions: int = 0
    cache_queries: int = 0  # tokens
    cache_hits: int = 0
    adapter_loads: int = 0
    busy_s: float = 0.0
    last_token_at: float = -math.inf

    step_ends_at: float = math.inf  # of the step under way
    _chunks: list[tuple[Job, int]] = field(default_factory=list)  # that step's prefills
    _by_priority: list[tuple[int, int, Job]] = field(default_factory=list)
    _skipped: list[tuple[int, int, Job]] = field(
        default_factory=list
    )  # their adapters would exceed max_loras
    _by_last_step: list[tuple[int, int, Job]] = field(default_factory=list)
    _last_step: float = math.inf  # the one in which the next job finishes
    _context_tokens: int = 0  # of the decoding jobs
    _finished: list[Job] = field(default_factory=list)
    _orders: Iterator[int] = field(default_factory=itertools.count)

    @property
    def waiting(self) -> int:
        return len(self.queue)

    def generated(self, job: Job) -> int:
        return job._generated if job._first_step is None else self.steps - job._first_step

    def submit(self, job: Job, now: float) -> None:
        self._run_until(now)
        job.submitted_at, job._order = now, next(self._orders)
        if job.blocks:
            job.blocks = job.blocks[: job.prompt_tokens // self.block_tokens]
        self._enqueue(job)
        if self.step_ends_at == math.inf:
            self._begin_step(now)

    def abort(self, job: Job) -> None:
        """Drops a job, as of the last `advance`. One that has finished is left alone."""
        if job in self.queue:
            del self.queue[job]
        elif job in self.prefilling or job in self.decoding:
            self._evict(job)

    def pin(self, job: Job) -> None:
        """Keeps the prompt of a job that has ended in the KV cache, for a decode replica to read."""
        if job not in self.pinned:
            self.pinned.add(job)
            self.kv_used_tokens += job.prompt_tokens
            self._hold_blocks(job)

    def unpin(self, job: Job, now: float) -> None:
        self._run_until(now)
        if job in self.pinned:
            self.pinned.remove(job)
            self.kv_used_tokens -= job.prompt_tokens
            self._release_blocks(job)
            if self.step_ends_at == math.inf:
                self._begin_step(now)

    def advance(self, now: float) -> list[Job]:
        """Runs every step that ends by `now`, and returns the jobs finished since the last call."""
        self._run_until(now)
        finished, self._finished = self._finished, []
        return finished

    def stall(self, until: float) -> None:
        """The step under way does not end before `until`."""
        self.step_ends_at = max(self.step_ends_at, until)

    def next_event_at(self) -> float:
        """No job starts, gets its first token or finishes before this time. Infinite when idle."""
        if self._finished:
            return self._finished[0].finished_at or 0.0
        if self._chunks or not self.decoding or (self.queue and self._may_admit()):
            return self.step_ends_at
        steps, batch = self._quiet_steps(), len(self.decoding)
        mean_context = self._context_tokens + batch * (steps + 1) / 2
        return self.step_ends_at + steps * self.timing.step_s(batch, mean_context) * self.slowdown

    def _run_until(self, now: float) -> None:
        # The extra nanosecond absorbs rounding: a run of steps is summed in more than one way.
        while (clock := self.step_ends_at) <= now + 1e-9 and clock != math.inf:
            self._end_step(clock)
            if self.decoding and not self.prefilling and not (self.queue and self._may_admit()):
                clock = self._skip_steps(clock, now)
            self._begin_step(clock)

    def _begin_step(self, clock: float) -> None:
        while self.kv_used_tokens + self.running > self.kv_tokens and self.running > 1:
            self._preempt()
        self._chunks = []
        step_s = self._begin_prefills(clock) if self.prefilling or self.queue else 0.0
        if self.decoding:
            step_s += self.timing.step_s(len(self.decoding), self._context_tokens) * self.slowdown
        self.busy_s += step_s
        self.step_ends_at = clock + step_s if self.running else math.inf

    def _begin_prefills(self, clock: float) -> float:
        """Returns their duration. A step's prefills are one forward pass, and share its fixed time."""
        timing, prefill_s, loads, computes = self.timing, 0.0, self.adapter_loads, False
        budget = max(1, self.step_tokens - len(self.decoding))
        started = [*self.prefilling]
        while budget and (started or (self.queue and self._may_admit())):
            job = started.pop(0) if started else self._admit(clock)
            tokens = min(job.prompt_tokens + job._generated - job._computed, budget)
            prefill_s += timing.prefill_s(job._computed + tokens) - timing.prefill_s(job._computed)
            self._chunks.append((job, tokens))
            budget -= tokens
            computes = computes or tokens > 1 or not job.remote_tokens
        if computes:
            prefill_s += timing.prefill_base_s
        elif self._chunks and not self.decoding:  # the last token of a remote prompt takes a decode step
            prefill_s += timing.step_s(len(self._chunks), 0)
        return (prefill_s + (self.adapter_loads - loads) * self.adapter_load_s) * self.slowdown

    def _end_step(self, clock: float) -> None:
        self._count_steps(1, clock)
        for job, tokens in self._chunks:
            if job in self.prefilling:
                job._computed += tokens
                if job._computed >= job.prompt_tokens + job._generated:
                    self._start_decoding(job, clock)
        while self._last_step <= self.steps:
            job = heapq.heappop(self._by_last_step)[2]
            self._evict(job)
            if job.pins_blocks:
                self.pin(job)
            job.finished_at = clock
            self._finished.append(job)

    def _skip_steps(self, clock: float, now: float) -> float:
        """Takes at once the decode steps that end by `now` and in which nothing else happens."""
        batch = len(self.decoding)
        first_s = self.timing.step_s(batch, self._context_tokens) * self.slowdown
        if clock + first_s > now or not (steps := self._quiet_steps()):
            return clock
        growth = self.timing.step_context_token_s * batch * self.slowdown / 2
        linear, spare = first_s - growth, now - clock
        if steps * (linear + growth * steps) > spare:
            steps = int(2 * spare / (linear + math.sqrt(linear * linear + 4 * growth * spare)))
        elapsed_s = steps * (linear + growth * steps)
        self.busy_s += elapsed_s
        self._count_steps(steps, clock + elapsed_s)
        return clock + elapsed_s

    def _quiet_steps(self) -> int:
        """The steps before the one in which a job finishes or the KV cache fills. It has room to run too."""
        steps, batch = int(self._last_step) - self.steps - 1, len(self.decoding)
        if batch > 1 and steps * batch > (spare := self.kv_tokens - self.kv_used_tokens - batch):
            return max(0, spare // batch)
        return steps

    def _count_steps(self, steps: int, clock: float) -> None:
        self.steps += steps
        if tokens := steps * len(self.decoding):
            self.generation_tokens += tokens
            self._context_tokens += tokens
            self.kv_used_tokens += tokens
            self.last_token_at = clock

    def _find_last_step(self) -> float:
        while self._by_last_step:
            step, _, job = self._by_last_step[0]
            if job._first_step is not None and job._first_step + job.output_tokens == step:
                return step
            heapq.heappop(self._by_last_step)
        return math.inf

    def _enqueue(self, job: Job) -> None:
        self.queue[job] = None
        heapq.heappush(self._by_priority, (job.priority, job._order, job))

    def _may_admit(self) -> bool:
        """Whether the first queued job whose adapter can run has a slot and KV cache room."""
        if self.running >= self.max_num_seqs:
            return False
        while self._by_priority:
            job = self._by_priority[0][2]
            if job not in self.queue:
                heapq.heappop(self._by_priority)
            elif job.adapter is None or self._has_room_for(job.adapter):
                break
            else:
                self._skipped.append(heapq.heappop(self._by_priority))
        else:
            return False
        spare = self.kv_tokens - self.kv_used_tokens - self.running - 1
        needed = job.prompt_tokens + job._generated
        if needed <= spare or not (self.running or self.pinned):
            return True
        return needed - self.block_tokens * sum(block in self.cache.in_use for block in job.blocks) <= spare

    def _admit(self, clock: float) -> Job:
        job = heapq.heappop(self._by_priority)[2]
        del self.queue[job]
        self.prefilling[job] = None
        self.running += 1
        self.cache.keep_at_most((self.kv_tokens - self.kv_used_tokens) // self.block_tokens)
        self.kv_used_tokens += job.prompt_tokens + job._generated
        job._computed = self._hold_blocks(job) if job.blocks else 0
        if job.adapter is not None:
            self._hold_adapter(job.adapter)
        if job.admitted_at is None:
            self.cache_queries += job.prompt_tokens
            self.cache_hits += job._computed
            if job.remote_tokens:  # only once: after a preemption it computes them itself
                job._computed = max(job._computed, min(job.remote_tokens, job.prompt_tokens - 1))
            job.admitted_at, job.cached_tokens = clock, job._computed
        return job

    def _start_decoding(self, job: Job, clock: float) -> None:
        del self.prefilling[job]
        self.decoding[job] = None
        job._first_step = self.steps - job._generated - 1
        heapq.heappush(self._by_last_step, (job._first_step + job.output_tokens, job._order, job))
        self._last_step = self._by_last_step[0][0]
        self._context_tokens += job.prompt_tokens + job._generated + 1
        self.kv_used_tokens += 1
        self.generation_tokens += 1
        self.last_token_at = clock
        if job.first_token_at is None:
            job.first_token_at = clock
            self.prompt_tokens += job.prompt_tokens

    def _preempt(self) -> None:
        job = max((*self.prefilling, *self.decoding), key=lambda job: (job.priority, job._order))
        self._evict(job)
        self._enqueue(job)
        self.preemptions += 1

    def _evict(self, job: Job) -> None:
        if job._first_step is not None:
            job._generated, job._first_step = self.steps - job._first_step, None
            del self.decoding[job]
            self._context_tokens -= job.prompt_tokens + job._generated
            self._last_step = self._find_last_step()
        else:
            del self.prefilling[job]
        self.running -= 1
        self.kv_used_tokens -= job.prompt_tokens + job._generated
        if job.blocks:
            self._release_blocks(job)
        if job.adapter is not None:
            self._release_adapter(job.adapter)

    def _has_room_for(self, adapter: str) -> bool:
        return adapter in self.running_adapters or len(self.running_adapters) < self.max_loras

    def _hold_adapter(self, adapter: str) -> None:
        self.running_adapters[adapter] = self.running_adapters.get(adapter, 0) + 1
        resident = self.resident_adapters
        if adapter not in resident:
            self.adapter_loads += 1
            if len(resident) >= self.max_loras:
                del resident[next(idle for idle in resident if idle not in self.running_adapters)]
            resident[adapter] = None

    def _release_adapter(self, adapter: str) -> None:
        self.running_adapters[adapter] -= 1
        if not self.running_adapters[adapter]:
            del self.running_adapters[adapter]
            self.resident_adapters[adapter] = self.resident_adapters.pop(adapter)
            while self._skipped:
                heapq.heappush(self._by_priority, self._skipped.pop())

    def _hold_blocks(self, job: Job) -> int:
        """Returns the job's cached tokens. A block that other jobs hold too takes no more room."""
        # The last token is always computed, for its logits.
        hits = min(self.cache.match(job.blocks), max(0, job.prompt_tokens - 1) // self.block_tokens)
        before = len(self.cache.in_use)
        self.cache.hold(job.blocks, job.owner)
        self.kv_used_tokens -= (len(job.blocks) - (len(self.cache.in_use) - before)) * self.block_tokens
        return hits * self.block_tokens

    def _release_blocks(self, job: Job) -> None:
        before = len(self.cache.in_use)
        self.cache.release(job.blocks, computed=job._computed // self.block_tokens)
        self.kv_used_tokens += (len(job.blocks) - (before - len(self.cache.in_use))) * self.block_tokens
