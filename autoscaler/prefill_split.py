"""How many prefill and decode replicas a model's busiest minutes need, against replicas that do both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from autoscaler.policy.queueing import late_by_chance
from model_units.batching import KV_TRANSFER_TOKENS_PER_S
from model_units.profile import Profile
from model_units.traces import RequestTrace, Trace
from model_units.traces.trace import Floats

BUSIEST_S = 300.0
_LEAST_PREFILL_REPLICAS = 0.5  # of work. With less, one prefill replica is idle most of the time
_MOST_REPLICAS = 1e7

Benefit = Literal["none", "fewer_stalls", "fewer_gpus"]


@dataclass(frozen=True, slots=True, eq=False)
class RequestMix:
    """Each pair of lengths arrives at its own rate."""

    input_tokens: Floats
    output_tokens: Floats
    per_s: Floats


@dataclass(frozen=True, slots=True)
class SplitTargets:
    wait_s: float  # before a prompt is read
    on_time: float  # the share of prompts that should wait no longer
    inter_token_s: float  # the mean


@dataclass(frozen=True, slots=True)
class PrefillSplit:
    min_tokens: int
    inter_token_s: float  # the target
    long_share: float  # of the requests: those of `min_tokens` or more
    stall_s: float  # for which one of those holds up the answers on a mixed replica, on average
    ratio: float  # of prefill to decode replicas, before they are rounded up
    prefill_replicas: int
    decode_replicas: int
    mixed_replicas: int
    benefit: Benefit


def busiest_mix(trace: Trace, profile: Profile) -> RequestMix:
    """The traffic of its busiest minutes or row of rates. The trace must have lengths."""
    assert trace.input_tokens is not None and trace.output_tokens is not None
    inputs, outputs = trace.input_tokens.astype(float), trace.output_tokens.astype(float)
    units = np.vectorize(profile.cost_model(profile.batch).units, otypes=[float])(inputs, outputs)
    if isinstance(trace, RequestTrace):
        ends = np.searchsorted(trace.time_s, trace.time_s + BUSIEST_S, "right")
        done = np.append(0.0, np.cumsum(units))
        first = int((done[ends] - done[:-1]).argmax())
        rows = slice(first, ends[first])
        per_s = np.full(len(units), 1 / min(BUSIEST_S, max(1.0, trace.duration_s)))
    else:
        first = int((units * trace.requests_per_s).argmax())
        rows, per_s = slice(first, first + 1), trace.requests_per_s
    return RequestMix(inputs[rows], outputs[rows], per_s[rows])


def prefill_split(
    mix: RequestMix,
    profile: Profile,
    prefill_profile: Profile,
    slots: int,
    min_tokens: int,
    targets: SplitTargets,
) -> PrefillSplit | None:
    """None where no number of replicas meets the inter-token target."""
    is_long = mix.input_tokens >= min_tokens
    every_s = cast(Floats, profile.timing.prefill_s(cast(float, mix.input_tokens)))
    remote_s = cast(Floats, prefill_profile.timing.prefill_s(cast(float, mix.input_tokens))) * is_long

    def replicas_that_decode(prefill_s: Floats, first_token_s: Floats) -> float:
        for_answers = _for_answers(mix, prefill_s, first_token_s, profile, slots, targets)
        return max(_for_prompts(mix, prefill_s, targets), for_answers)

    short_s, transfer_s = every_s * ~is_long, mix.input_tokens * is_long / KV_TRANSFER_TOKENS_PER_S
    mixed = replicas_that_decode(every_s, every_s)
    decode = replicas_that_decode(short_s, short_s + remote_s + transfer_s)
    if mixed == math.inf:
        return None
    prefill, long_per_s = _for_prompts(mix, remote_s, targets), float(mix.per_s @ is_long)
    long_work = float(mix.per_s @ (every_s * is_long))
    stall_s = long_work / long_per_s if long_per_s else 0.0
    benefit: Benefit = "none"
    if math.ceil(prefill) * prefill_profile.gpus < (math.ceil(mixed) - math.ceil(decode)) * profile.gpus:
        benefit = "fewer_gpus"
    elif long_work >= _LEAST_PREFILL_REPLICAS and stall_s > targets.inter_token_s:
        benefit = "fewer_stalls"
    return PrefillSplit(
        min_tokens,
        targets.inter_token_s,
        long_per_s / float(mix.per_s.sum()),
        stall_s,
        prefill / decode,
        math.ceil(prefill),
        math.ceil(decode),
        math.ceil(mixed),
        benefit,
    )


def _for_prompts(mix: RequestMix, prefill_s: Floats, targets: SplitTargets) -> float:
    """The replicas on which prompts seldom wait too long for one another, as the autoscaler reckons it."""
    if not (work := float(mix.per_s @ prefill_s)):
        return 0.0
    clump_s = float(mix.per_s @ prefill_s**2) / work
    return _fewest(lambda count: late_by_chance(count, work, targets.wait_s, clump_s) <= 1 - targets.on_time)


def _for_answers(
    mix: RequestMix,
    prefill_s: Floats,
    first_token_s: Floats,
    profile: Profile,
    slots: int,
    targets: SplitTargets,
) -> float:
    """The replicas that step often enough, and on which requests seldom wait too long for room.

    Work that grows with the traffic takes some share of a replica's time. Each step's fixed time must fit
    into the rest, so a step takes `step_base_s` divided by that rest. A request holds its room from its
    arrival, also while a prefill replica reads its prompt.
    """
    timing, outputs = profile.timing, mix.output_tokens.clip(1)
    context_per_s = float(mix.per_s @ (outputs * (mix.input_tokens + outputs / 2)))
    work = (
        float(mix.per_s @ prefill_s)
        + timing.step_s(float(mix.per_s @ outputs), context_per_s)
        - timing.step_base_s
    )
    room = ((mix.input_tokens + outputs) / (profile.kv_tokens or math.inf)).clip(1 / slots, 1)  # of a replica

    def are_enough(count: float) -> bool:
        if count <= work or (step_s := timing.step_base_s / (1 - work / count)) > targets.inter_token_s:
            return False
        held_s = first_token_s + outputs * step_s
        filled = mix.per_s * room * held_s
        # The queue's servers are places for a request of the size and duration that fill most of the room.
        size, clump_s = (float(np.average(each, weights=filled)) for each in (room, held_s))
        places = count * max(1.0, 1 / size - 0.5)  # half a place is left over on each replica
        return (
            late_by_chance(places, float(filled.sum()) / size, targets.wait_s, clump_s) <= 1 - targets.on_time
        )

    return _fewest(are_enough)


def _fewest(are_enough: Callable[[float], bool]) -> float:
    low, high = 0.0, _MOST_REPLICAS
    if not are_enough(high):
        return math.inf
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (low, middle) if are_enough(middle) else (middle, high)
    return high
