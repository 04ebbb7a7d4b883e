"""A recorded trace through each balancer, sped up or slowed until it loads the fleet as asked."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from loadtests.studies.baselines import LeastRequests, RoundRobin
from loadtests.studies.engines import Balancer, SimulatedFleet, StudyRequest
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.profile import Profile
from model_units.traces import RequestTrace

OURS = "tidegate"
POLICIES: dict[str, Callable[[SimulatedFleet], Balancer]] = {
    OURS: TidegateBalancer,
    "round_robin": RoundRobin,
    "least_requests": LeastRequests,
}
REPLICAS, SLOTS, LOAD = 8, 256, 0.8
_JITTER_S = 1.0


@dataclass(frozen=True, slots=True)
class RoutingResult:
    """A refused request never gets its first token, and so counts as the slowest."""

    p50_s: float
    p95_s: float
    p99_s: float
    cached: float  # of all prompt tokens


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values) or [math.inf]
    return ordered[math.ceil(share * len(ordered)) - 1]


def calls_of(trace: RequestTrace, seed: int, speed: float) -> list[StudyRequest]:
    """The seed moves each arrival by up to a second, and sets how many bytes a token takes."""
    rng = random.Random(seed)
    density = rng.uniform(3, 5)
    calls = [
        StudyRequest(
            (float(at) + rng.uniform(0, _JITTER_S)) / speed,
            max(1, int(trace.input_tokens[row])),
            max(1, int(trace.output_tokens[row])),
            density if trace.blocks else density * rng.uniform(0.85, 1.15),
            trace.blocks[row] if trace.blocks else (),
        )
        for row, at in enumerate(trace.time_s)
    ]
    return sorted(calls, key=lambda call: call.at)


def speed_for_load(trace: RequestTrace, profile: Profile) -> float:
    """Full load is the pace at which round robin's engines work through the trace if they never wait."""
    busy_s, calls = 0.0, calls_of(trace, 0, math.inf)
    for turn in range(REPLICAS):
        engine = SimulatedFleet(profile, 1, SLOTS)
        batcher = engine.batchers[0]
        for call in calls[turn::REPLICAS]:
            engine.send(0, call)
        batcher.advance(math.nextafter(math.inf, 0))
        busy_s += batcher.busy_s
    return LOAD * (trace.duration_s + _JITTER_S) * REPLICAS / busy_s


def first_tokens(calls: Iterable[StudyRequest], profile: Profile, policy: str) -> RoutingResult:
    fresh, engines = [replace(call) for call in calls], SimulatedFleet(profile, REPLICAS, SLOTS)
    engines.run(POLICIES[policy](engines), fresh)
    waits = [call.first_token_at - call.at for call in fresh]
    cached = sum(call.cached_tokens for call in fresh) / sum(call.input_tokens for call in fresh)
    return RoutingResult(quantile(waits, 0.5), quantile(waits, 0.95), quantile(waits, 0.99), cached)
