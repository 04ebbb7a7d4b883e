"""Plays the same chats through each router, on fresh simulated replicas, and judges the first tokens."""

import asyncio
import contextlib
import math
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from loadtests.engine import SimulatedReplica
from loadtests.gateways import OURS, StartedGateway, running_gateway
from loadtests.load.answer_checks import structural_flaw
from loadtests.load.client import LoadClient
from loadtests.load.reply import ReceivedResponse
from loadtests.routers.traffic import TOKEN_SCALE, TimedChat, scaled_profile
from loadtests.studies.routing import REPLICAS, SLOTS, quantile
from model_units.profile import Profile

TARGET_RATIO = 0.5
_MOST_LATENESS = 0.1  # at p99, as a share of the run's first-token p95
_WARM_UP = 0.25  # of the requests, which fill the caches and are not counted
_CACHE_AWARE = ("--policy", "cache_aware")
_TUNED = (*_CACHE_AWARE, "--cache-threshold", "0.5")  # docs/benchmarks.md says how that was chosen


@dataclass(frozen=True, slots=True)
class RouterSetup:
    gateway: str
    flags: Sequence[str] = ()
    kv_events: bool = False  # its replicas publish them


SETUPS = {
    "tidegate": RouterSetup(OURS),
    "tidegate-kv-events": RouterSetup(OURS, kv_events=True),
    "sglang-router": RouterSetup("sglang-router", _CACHE_AWARE),
    "sglang-router-tuned": RouterSetup("sglang-router", _TUNED),
    "vllm-router": RouterSetup("vllm-router", _CACHE_AWARE),
    "vllm-router-tuned": RouterSetup("vllm-router", _TUNED),
    "vllm-router-kv-events": RouterSetup("vllm-router", ("--policy", "kv_aware"), kv_events=True),
}


@dataclass(frozen=True, slots=True)
class RouterResult:
    """A request that failed counts as the slowest."""

    name: str
    requests: int
    errors: int
    p50_s: float
    p95_s: float
    p99_s: float
    cached: float  # of all prompt tokens
    lateness_p99_s: float  # in sending. The replicas share that event loop, so they were as late

    @property
    def is_trustworthy(self) -> bool:
        return self.p95_s < math.inf and self.lateness_p99_s <= _MOST_LATENESS * self.p95_s


@dataclass(frozen=True, slots=True)
class RouterVerdict:
    name: str
    rival: str
    p95_ratio: float
    met: bool | None  # None where a run was late, or lost so many requests that it has no p95


async def measure(name: str, chats: Sequence[TimedChat], profile: Profile, peers_dir: Path) -> RouterResult:
    """Raises `StartError`."""
    async with (
        running_router(SETUPS[name], scaled_profile(profile), peers_dir) as gateway,
        LoadClient(gateway.url) as client,
        asyncio.TaskGroup() as tasks,
    ):
        started_at, replies = monotonic(), []
        for chat in chats:
            due_at = started_at + chat.at_s
            await asyncio.sleep(due_at - monotonic())
            replies.append(tasks.create_task(client.ask(chat.body, due_at=due_at)))
    return result_of(name, [reply.result() for reply in replies[int(_WARM_UP * len(replies)) :]])


def result_of(name: str, replies: Sequence[ReceivedResponse]) -> RouterResult:
    whole = [reply for reply in replies if reply.token_times and not structural_flaw(reply)]
    errors = len(replies) - len(whole)
    waits = [reply.token_times[0] - reply.due_at for reply in whole] + [math.inf] * errors
    prompt_tokens = sum(reply.prompt_tokens or 0 for reply in whole)
    return RouterResult(
        name,
        len(replies),
        errors,
        quantile(waits, 0.5),
        quantile(waits, 0.95),
        quantile(waits, 0.99),
        sum(reply.cached_tokens or 0 for reply in whole) / max(1, prompt_tokens),
        quantile((max(0.0, reply.sent_at - reply.due_at) for reply in replies), 0.99),
    )


def verdicts(results: Sequence[RouterResult]) -> list[RouterVerdict]:
    """Each run of Tidegate against the best rival. Only one that had KV events meets rivals that had them."""
    judged = []
    for ours in (result for result in results if SETUPS[result.name].gateway == OURS):
        rivals = [
            result
            for result in results
            if SETUPS[result.name].gateway != OURS
            and SETUPS[result.name].kv_events <= SETUPS[ours.name].kv_events
        ]
        if rivals:
            best = min(rivals, key=lambda result: result.p95_s)
            ratio, known = ours.p95_s / best.p95_s, all(one.is_trustworthy for one in (ours, *rivals))
            judged.append(
                RouterVerdict(ours.name, best.name, ratio, ratio <= TARGET_RATIO if known else None)
            )
    return judged


@contextlib.asynccontextmanager
async def running_router(
    setup: RouterSetup, profile: Profile, peers_dir: Path
) -> AsyncIterator[StartedGateway]:
    """With its replicas, which run in this process."""
    async with contextlib.AsyncExitStack() as stack:
        urls, flags = [], [*setup.flags]
        for _ in range(REPLICAS):
            replica = SimulatedReplica(
                timing=profile.timing,
                max_num_seqs=SLOTS,
                kv_tokens=profile.kv_tokens,
                kv_events=setup.kv_events,
            )
            await stack.enter_async_context(replica)
            core, model = replica.cores[0], replica.options.model
            core.batcher.step_tokens //= TOKEN_SCALE
            urls.append(replica.url)
            if core.publisher:  # vllm-router's own discovery needs /get_server_info, which they lack
                flags += [
                    f"--kv-event-model={model}",
                    f"--kv-event-source={replica.url}={core.publisher.config['endpoint']}",
                    f"--kv-event-replay-source={replica.url}={core.publisher.config['replay_endpoint']}",
                ]
        if setup.gateway == OURS:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "profile.json"
            path.write_text(profile.to_json())
            settings = {"replicas": {"urls": urls}, "profile": str(path), "max_num_seqs": SLOTS}
            gateway = running_gateway(OURS, (), model, config={"models": {model: settings}})
        else:
            gateway = running_gateway(setup.gateway, urls, model, peers_dir, flags=flags)
        yield await stack.enter_async_context(gateway)
