"""The cases of each study. A case gives its figures for one seed, and a row holds the worst of each."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from loadtests.studies import adapters, prefill, routing
from loadtests.studies.overload import CHAT, SUMMARIES, OverloadStudy
from model_units.batching import KV_TRANSFER_TOKENS_PER_S
from model_units.profile import Profile
from model_units.traces import RequestTrace

Row = dict[str, str | float]
Case = tuple[str, Callable[[int], Any]]


def batch(profile: Profile) -> Iterator[Case]:
    def run(slots: int, seed: int) -> Any:
        return OverloadStudy(profile, slots, seed, 2000).batch_flood()

    return ((f"{slots} slots", partial(run, slots)) for slots in (8, 64))


def tenants(profile: Profile) -> Iterator[Case]:
    def run(slots: int, requests: int, how: dict[str, Any], seed: int) -> Any:
        return OverloadStudy(profile, slots, seed, requests).tenant_share(**how)

    yield "100 times more, 64 slots", partial(run, 64, 1000, {"more": 100})
    for slots in (8, 64, 256):
        yield f"100 times longer, {slots} slots", partial(run, slots, max(1500, 60 * slots), {"longer": 100})


def shedding(profile: Profile) -> Iterator[Case]:
    def run(slots: int, how: dict[str, Any], seed: int) -> Any:
        return OverloadStudy(profile, slots, seed, max(1000, 8 * slots)).shedding(**how)

    for slots in (8, 64):
        yield f"chat, {slots} slots", partial(run, slots, {"traffic": CHAT})
    for name, traffic in ("chat", CHAT), ("summaries", SUMMARIES):
        yield f"{name}, costs halved", partial(run, 256, {"traffic": traffic, "cost_error": 0.5})
        yield f"{name}, costs doubled", partial(run, 256, {"traffic": traffic, "cost_error": 2})
    yield "summaries, one tenant floods", partial(run, 256, {"traffic": SUMMARIES, "flood": True})
    unstreamed = {"traffic": SUMMARIES, "streamed": 0}
    yield "summaries, none streamed", partial(run, 256, unstreamed)
    yield "summaries, none streamed, costs halved", partial(run, 256, unstreamed | {"cost_error": 0.5})
    yield "summaries, none streamed, costs doubled", partial(run, 256, unstreamed | {"cost_error": 2})
    some = {"traffic": SUMMARIES, "streamed": 0.25, "cost_error": 0.5}
    yield "summaries, a quarter streamed, costs halved", partial(run, 256, some)


def many_adapters(profile: Profile) -> Iterator[Case]:
    for max_loras, load in itertools.product((4, 8, 16), (0.2, 0.4, 0.6)):
        yield f"max_loras {max_loras}, {load:.0%} load", partial(adapters.compare, profile, max_loras, load)


def prefill_splits(profile: Profile) -> Iterator[Case]:
    """Mixed, each split near `plan`'s ratio, and its counts. The lighter load has a tighter target."""
    target_s = profile.targets.inter_token_s
    studies = {
        f"{name}, {load:.0%} load": prefill.PrefillStudy(profile, workload, load, share * target_s)
        for name, workload in prefill.WORKLOADS.items()
        for load, share in ((0.5, 0.5), (0.8, 1))
    }
    name = "32,000 in, 400 out, 50% load"
    studies[f"{name}, slow link"] = replace(
        studies[name], transfer_tokens_per_s=KV_TRANSFER_TOKENS_PER_S / 20
    )
    for name, study in studies.items():
        split = study.plan()
        planned = prefill.prefill_replicas_of(split) if split else 0
        yield f"{name}, mixed", partial(study.run, 0)
        for count in range(max(1, planned - 2), min(routing.REPLICAS, planned + 3)):
            yield f"{name}, {count} prefill{' (planned)' * (count == planned)}", partial(study.run, count)
        if split and planned:
            count, others = split.prefill_replicas, split.decode_replicas
            yield (
                f"{name}, plan's counts of {count} + {others}",
                partial(study.run, count, replicas=count + others),
            )


def policies(trace: RequestTrace, profile: Profile) -> Iterator[Case]:
    speed = routing.speed_for_load(trace, profile)

    def run(policy: str, seed: int) -> Any:
        return routing.first_tokens(routing.calls_of(trace, seed, speed), profile, policy)

    return ((policy, partial(run, policy)) for policy in routing.POLICIES)


def worst(results: Sequence[Any]) -> Row:
    """Times and their ratios are worse when larger. The other figures are shares, and worse when smaller."""
    figures = [asdict(result) for result in results]
    return {
        name: (max if name.endswith(("_s", "_ratio")) else min)(each[name] for each in figures)
        for name, value in figures[0].items()
        if value is not None
    }
