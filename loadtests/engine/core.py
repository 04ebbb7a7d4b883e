"""One engine rank: runs the batcher on the real clock, and sends each token as it is made."""

import asyncio
import math
import time
import zlib
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from fleet.endpoint import PROBE_PRIORITY
from loadtests.engine import kv_transfer
from loadtests.engine.answers import ChoiceState
from loadtests.engine.generation import Generation
from loadtests.engine.options import Options
from loadtests.engine.prompts import Json
from model_units.batching import Batcher, Job

if TYPE_CHECKING:
    from loadtests.engine.kv_events import SimulatedEventPublisher

_SHORTEST_TICK_S = 0.001
_HISTOGRAMS = ("time_to_first_token", "inter_token_latency", "e2e_request_latency", "request_queue_time")


class EngineCore:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.batcher = Batcher(
            options.timing, options.max_num_seqs, options.kv_tokens, max_loras=options.max_loras
        )
        self.batcher.slowdown = 1 / options.speed
        self.active: dict[Generation, list[Job]] = {}  # oldest first, each with its unfinished jobs here
        self.finishes: Counter[str] = Counter()
        self.latencies = {name: [0.0, 0.0] for name in _HISTOGRAMS}  # each one's count and sum
        self.adapters_seen_at: dict[str, float] = {}  # names with commas between → when they last ran
        self.pinned = kv_transfer.PinnedPrompts(options, self._unpin)
        self.remote_prefills = 0  # requests whose prompts it read from another replica
        self.failed_transfers = 0
        self.publisher: SimulatedEventPublisher | None = None
        self.weights = 0  # any other number gives other answers
        self.forced_token: int | None = None
        self.muted = False  # the engine runs, and nothing is sent
        self.fails_transfers = False
        self._probes: set[Generation] = set()
        self._misread: set[Job] = set()  # they were given blocks that are not their own
        self._misread_blocks: set[int] = set()  # those stay in the prefix cache, and mislead later jobs
        self._awaiting_blocks: set[Job] = set()
        self._transfers: set[asyncio.Task[None]] = set()
        self._stopped_at: float | None = None
        self._resumed = asyncio.Event()
        self._unseen_aborts = 0
        self._ended: list[Job] = []  # finished in the batcher, with tokens still to send
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return self.batcher.waiting + len(self._awaiting_blocks)

    @property
    def stopped(self) -> bool:
        return self._stopped_at is not None

    @property
    def in_flight(self) -> int:
        """As the API server counts. A stopped engine confirms no abort, so its count never falls."""
        return self.batcher.running + self.waiting + self._unseen_aborts

    @property
    def held(self) -> int:
        """Requests, probes aside."""
        return len(self.active) - len(self._probes)

    def add(self, generation: Generation, choices: list[ChoiceState]) -> None:
        params = generation.params
        if generation not in self.active:
            generation.on_drop.append(self._drop)
        if params.priority == PROBE_PRIORITY:
            self._probes.add(generation)
        jobs = [self._job(generation, choice) for choice in choices]
        self.active.setdefault(generation, []).extend(jobs)
        if source := kv_transfer.asked(params.body, "do_remote_prefill", self.options):
            self._awaiting_blocks.update(jobs)
            self._start_transfer(self._pull(generation, jobs, source))
        else:
            self._submit(jobs)

    def release_remote_blocks(self, source: Json) -> None:
        """Tells a prefill replica that the blocks which it pinned will not be read."""
        self._start_transfer(self._release_remote(source))

    def abort_all(self) -> None:
        for generation in list(self.active):
            generation.drop()
            for choice in generation.choices:
                if not choice.finished:
                    self.finishes["abort"] += 1
                    generation.deliver(choice, [choice.abort()])

    def clear_cache(self) -> bool:
        """Like vLLM, it refuses while any block is in use."""
        cache = self.batcher.cache
        if cache.in_use:
            return False
        cache.keep_at_most(0)
        if self.publisher:
            cache.changes = []
            self.publisher.publish_cleared()
        return True

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or monotonic()
        self._resumed.clear()
        self._schedule()

    def resume(self) -> None:
        if self._stopped_at is not None:
            self.batcher.stall(self.batcher.step_ends_at + monotonic() - self._stopped_at)
            self._stopped_at, self._unseen_aborts = None, 0
            self._resumed.set()
        self.tick()

    def close(self) -> None:
        self.stop()
        self.pinned.close()
        for transfer in self._transfers:
            transfer.cancel()
        if self.publisher:
            self.publisher.close()
            self.publisher = None

    def tick(self) -> None:
        self._ended += self.batcher.advance(self._stopped_at or monotonic())
        if self.publisher and (changes := self.batcher.cache.changes):
            self.publisher.publish(changes)
            changes.clear()
        if not self.muted:
            ended, self._ended = self._ended, []
            for job in (*self.batcher.decoding, *ended):
                if job.owner:
                    self._send_new_tokens(job)
        if self.options.max_loras and not self.stopped:
            names = dict.fromkeys(job.adapter for job in self.batcher.decoding if job.adapter)
            self.adapters_seen_at[",".join(names)] = time.time()
        self._schedule()

    def _job(self, generation: Generation, choice: ChoiceState) -> Job:
        params = generation.params
        return Job(
            len(choice.prompt),
            choice.limit,
            params.priority,
            _block_hashes(choice, self.batcher.block_tokens),
            owner=(generation, choice),
            adapter=params.adapter.name if params.adapter else None,
            pins_blocks=bool(kv_transfer.asked(params.body, "do_remote_decode", self.options)),
        )

    def _submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.batcher.submit(job, self._stopped_at or monotonic())
        if self._timer is None:
            self._schedule()

    def _drop(self, generation: Generation) -> None:
        for job in list(self.active.get(generation, ())):
            self._unseen_aborts += self.stopped
            self.batcher.abort(job)
            self._forget(job)
            if job.pins_blocks:
                self._unpin(job)

    def _forget(self, job: Job) -> None:
        generation, job.owner = job.owner[0], None
        self._awaiting_blocks.discard(job)
        self._misread.discard(job)
        self.active[generation].remove(job)
        if not self.active[generation]:
            del self.active[generation]
            self._probes.discard(generation)

    def _unpin(self, job: Job) -> None:
        self.batcher.unpin(job, self._stopped_at or monotonic())
        if self._timer is None:
            self._schedule()

    def _start_transfer(self, transfer: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(transfer)
        self._transfers.add(task)
        task.add_done_callback(self._transfers.discard)

    async def _read_remote(self, source: Json, tokens: int) -> int | None:
        while self.stopped:
            await self._resumed.wait()
        if self.fails_transfers:
            raise kv_transfer.KvTransferError
        return await kv_transfer.read(
            source, tokens / self.options.kv_transfer_tokens_per_s / self.options.speed
        )

    async def _release_remote(self, source: Json) -> None:
        with suppress(kv_transfer.KvTransferError):
            await self._read_remote(source, 0)

    async def _pull(self, generation: Generation, jobs: list[Job], source: Json) -> None:
        """It goes on when the client leaves, so the prefill replica's blocks are freed then too."""
        cached_blocks = self.batcher.cache.match(jobs[0].blocks)
        cached = cached_blocks * self.batcher.block_tokens
        try:
            digest = await self._read_remote(source, jobs[0].prompt_tokens - cached)
        except kv_transfer.KvTransferError:
            self.failed_transfers += 1
            if generation in self.active and self.options.kv_load_failure_policy == "fail":
                generation.connection.send(generation.opening())
                generation.fail("Internal server error")
        else:
            self.remote_prefills += 1
            for job in (job for job in jobs if job.owner):
                job.remote_tokens = job.prompt_tokens
                if digest == kv_transfer.digest_of(generation.params, job.owner[1]):
                    self._misread_blocks.difference_update(job.blocks[cached_blocks:])
                else:
                    self._misread.add(job)
                    self._misread_blocks.update(job.blocks[cached_blocks:])
        self._awaiting_blocks.difference_update(jobs)
        self._submit([job for job in jobs if job.owner])

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        due = min(self.batcher.step_ends_at, self.batcher.next_event_at())
        if self._stopped_at is None and due != math.inf:
            delay_s = max(_SHORTEST_TICK_S, due - monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.tick)

    def _send_new_tokens(self, job: Job) -> None:
        generation, choice = job.owner
        if not choice.count and choice.index % generation.params.n == 0:
            generation.wire.cached_tokens += self._cached_tokens(job)
        if not choice.count:
            self._observe("time_to_first_token", 1, monotonic() - job.submitted_at)
            if self._misread_blocks:
                hits = job.cached_tokens // self.batcher.block_tokens
                if self._misread_blocks.isdisjoint(job.blocks[:hits]):
                    self._misread_blocks.difference_update(job.blocks)  # it has computed them anew
                else:
                    self._misread.add(job)
        choice.model.weights = self.weights + 2 * (job in self._misread)
        deltas, generated = [], self.batcher.generated(job)
        while choice.count < generated and not choice.finished:
            deltas.append(choice.step(self.forced_token))
        if choice.finished:
            self.batcher.abort(job)  # it may have stopped short of its limit
            self._forget(job)
            self._record(job, choice.count, deltas[-1].finish_reason)
            if self.options.enable_per_request_metrics and len(generation.choices) == 1:
                generation.wire.metrics = _request_metrics(job, choice.count)
            if job.pins_blocks:
                self.batcher.pin(job)
                for_decode = self.pinned.lease(job, generation, choice, self.batcher.block_tokens)
                generation.wire.kv_transfer_params = generation.wire.kv_transfer_params or for_decode
        if deltas:
            generation.deliver(choice, deltas)

    def _cached_tokens(self, job: Job) -> int:
        """After a remote prefill, vLLM reports what the prefill replica had cached."""
        source = kv_transfer.asked(job.owner[0].params.body, "do_remote_prefill", self.options) or {}
        told = source.get("remote_prefill_cached_tokens")
        return told if isinstance(told, int) else job.cached_tokens

    def _record(self, job: Job, output_tokens: int, finish_reason: str) -> None:
        self.finishes["length" if finish_reason == "length" else "stop"] += 1
        now = monotonic()
        first_token_at = job.first_token_at or now
        for name, count, total_s in (
            ("inter_token_latency", output_tokens - 1, now - first_token_at),
            ("e2e_request_latency", 1, now - job.submitted_at),
            ("request_queue_time", 1, (job.admitted_at or now) - job.submitted_at),
        ):
            self._observe(name, count, total_s)

    def _observe(self, histogram: str, count: int, total_s: float) -> None:
        totals = self.latencies[histogram]
        totals[0] += count
        totals[1] += total_s


def _block_hashes(choice: ChoiceState, size: int) -> list[int]:
    """Each covers the prompt up to its block's end, the adapter and the `cache_salt`, in 64 bits."""
    params, hashes = choice.params, []
    chained = zlib.crc32(repr((params.adapter, params.body.get("cache_salt") or "")).encode())
    for block in zip(*[iter(choice.prompt)] * size, strict=False):
        chained = hash((chained, block)) % 2**64
        hashes.append(chained)
    return hashes


def _request_metrics(job: Job, output_tokens: int) -> Json:
    now = monotonic()
    admitted_at, first_token_at = job.admitted_at or now, job.first_token_at or now
    decode_ms = 1000 * (now - first_token_at)
    return {
        "time_to_first_token_ms": 1000 * (first_token_at - admitted_at),
        "generation_time_ms": decode_ms,
        "queue_time_ms": 1000 * (admitted_at - job.submitted_at),
        "mean_itl_ms": decode_ms / (output_tokens - 1) if output_tokens > 1 else None,
        "tokens_per_second": output_tokens / (now - admitted_at) if now > admitted_at else None,
        "speculative_decoding": None,
    }
