"""Finds an engine's limit on sequences, and whether it honours priorities, by filling its slots.

vLLM tells neither its `max_num_seqs` nor its scheduling policy, and ignores a priority silently.
So this sends long requests until one has to wait, queues a probe behind that, and frees one slot.
"""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from fleet.endpoint import PROBE_PRIORITY
from liveness.health_state import ProbeOutcome
from liveness.probes.client import ProbeReply
from liveness.probes.routes import COMPLETION
from tidegate.doctor.replica_client import ReplicaClient

_LAST_RANK = 100  # behind every client
_FILLER_TOKENS = 8192
_MOST_FILLERS = 2050
_WITHIN_S = 50.0  # under the time that a request is given
_POLL_EVERY_S = 0.1
_STEPS_TO_BE_SURE = 4  # an engine that has made this many has admitted all that it will
_IDLE_POLLS = 15
_FULL_CACHE = 0.9
_VALUE = r"(?:\{.*\})? (\d{1,20}\.?\d*(?:e[-+]\d\d)?)$"
_NAMES = {
    "running": "vllm:num_requests_running|sglang:num_running_reqs",
    "waiting": "vllm:num_requests_waiting|sglang:num_queue_reqs",
    "tokens": "vllm:generation_tokens_total|sglang:realtime_tokens_total",
    "cache": "vllm:kv_cache_usage_perc|vllm:gpu_cache_usage_perc|sglang:token_usage",
}


@dataclass(frozen=True, slots=True)
class SchedulingTrialResult:
    """None is unknown."""

    limit: int | None = None  # of each engine
    engines: int = 1
    probe_went_first: bool | None = None
    why_unknown: str = ""


@dataclass(frozen=True, slots=True)
class _Load:
    running: int
    waiting: int
    tokens: float
    cache: float
    engines: int


class _Inconclusive(Exception):
    pass


async def observe(client: ReplicaClient, max_model_len: int | None) -> SchedulingTrialResult:
    trial, trial_result = (
        _Trial(client, min(_FILLER_TOKENS, (max_model_len or 2048) - 16)),
        SchedulingTrialResult(),
    )
    try:
        async with asyncio.timeout(_WITHIN_S):
            await trial.require_idle()
            full = await trial.fill()
            trial_result = SchedulingTrialResult(full.running, full.engines)
            return replace(trial_result, probe_went_first=await trial.probe_goes_first(full))
    except TimeoutError:
        return replace(trial_result, why_unknown=f"its load did not settle in {_WITHIN_S:.0f} s")
    except _Inconclusive as why:
        return replace(trial_result, why_unknown=str(why))
    finally:
        await trial.cancel_requests()


class _Trial:
    def __init__(self, client: ReplicaClient, filler_tokens: int) -> None:
        self._client, self._filler_tokens = client, filler_tokens
        self._fillers: list[asyncio.Task[ProbeReply]] = []
        self._sent: list[asyncio.Task[ProbeReply]] = []
        self._headers: dict[str, str] = {}

    async def require_idle(self) -> None:
        """Polls for a moment, because the replica's gauges lag, and a gateway may be probing it."""
        for _ in range(_IDLE_POLLS):
            load = await self._read_load()
            if not load.running + load.waiting:
                self._headers = {"x-data-parallel-rank": "0"} if load.engines > 1 else {}
                return
        raise _Inconclusive("it has traffic, so it was not filled")

    async def fill(self) -> _Load:
        wanted = 1  # the first goes alone, so that it is known to hold a slot
        while True:
            for _ in range(wanted - len(self._fillers)):
                self._fillers.append(self._send(self._filler_tokens, _LAST_RANK))
            load = await self._settled(lambda load: load.running + load.waiting == len(self._fillers))
            if load.waiting and load.cache > _FULL_CACHE:
                raise _Inconclusive(f"its KV cache was full at {load.running} sequences")
            if load.waiting:
                return load
            if wanted >= _MOST_FILLERS:
                raise _Inconclusive(f"it ran all of {wanted} sequences at once")
            wanted = min(_MOST_FILLERS, max(self._client.max_num_seqs + 1, 2 * wanted))

    async def probe_goes_first(self, full: _Load) -> bool:
        """Whether the one free slot goes to the probe, though other requests were queued before it."""
        probe = self._send(1, PROBE_PRIORITY)
        await self._settled(lambda load: probe.done() or load.waiting == full.waiting + 1)
        self._fillers.pop(0).cancel()
        await self._settled(lambda load: probe.done() or load.waiting == full.waiting)
        if probe.done() and probe.result().outcome is not ProbeOutcome.ANSWERED:
            raise _Inconclusive(f"a probe with a priority got {probe.result().detail}")
        return probe.done()

    async def cancel_requests(self) -> None:
        for request in self._sent:
            request.cancel()
        await asyncio.gather(*self._sent, return_exceptions=True)

    def _send(self, tokens: int, priority: int) -> asyncio.Task[ProbeReply]:
        body = COMPLETION.body("1", tokens) | {"ignore_eos": True}
        if self._client.takes_priority:
            body["priority"] = self._client.endpoint.priority(priority)
        self._sent.append(asyncio.create_task(self._client.post(COMPLETION.path, body, self._headers)))
        return self._sent[-1]

    async def _settled(self, is_expected: Callable[[_Load], bool]) -> _Load:
        """Waits until the load is as expected, and has stayed the same while the engine worked on."""
        since: _Load | None = None
        while True:
            load = await self._read_load()
            if ended := next((filler for filler in self._fillers if filler.done()), None):
                raise _Inconclusive(f"a long request ended early ({ended.result().detail})")
            if not (load.running and is_expected(load)):
                since = None
            elif since is None or (since.running, since.waiting) != (load.running, load.waiting):
                since = load
            elif not load.waiting or load.tokens - since.tokens >= _STEPS_TO_BE_SURE * load.running:
                return load

    async def _read_load(self) -> _Load:
        await asyncio.sleep(_POLL_EVERY_S)
        page = (await self._client.get("/metrics")).body.decode(errors="replace")
        found = {
            figure: [float(text) for text in re.findall(rf"(?m)^(?:{names}){_VALUE}", page)]
            for figure, names in _NAMES.items()
        }
        if not (found["running"] and found["waiting"]):
            raise _Inconclusive("its /metrics does not show its load")
        running, waiting = round(sum(found["running"])), round(sum(found["waiting"]))
        return _Load(
            running, waiting, sum(found["tokens"]), max(found["cache"], default=0), len(found["running"])
        )
