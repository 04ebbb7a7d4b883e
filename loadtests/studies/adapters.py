"""Many LoRA adapters of skewed popularity, through Tidegate and through least-requests routing."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gateway.settings import ServingSettings
from loadtests.studies.baselines import LeastRequests
from loadtests.studies.engines import Balancer, SimulatedFleet, StudyRequest
from loadtests.studies.overload import CHAT, SETTLING, requests_per_s
from loadtests.studies.routing import REPLICAS, SLOTS, quantile
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.profile import Profile

ADAPTERS = [f"adapter-{place}" for place in range(1, 201)]  # the most popular first
_RARE = frozenset(ADAPTERS[len(ADAPTERS) // 2 :])


@dataclass(frozen=True, slots=True)
class AdapterResult:
    """Times to the first token. A refused request never gets one, and so counts as the slowest."""

    p95_s: float
    p99_s: float
    rare_worst_s: float  # for the less popular half of the adapters
    baseline_p95_s: float
    baseline_p99_s: float
    baseline_rare_worst_s: float
    p95_ratio: float


def compare(profile: Profile, max_loras: int, load: float, seed: int, requests: int = 6000) -> AdapterResult:
    """`load` is a share of what the fleet could serve with no adapters. Every replica has them all loaded."""
    rng, per_s = random.Random(seed), load * REPLICAS * requests_per_s(profile, SLOTS - 1, CHAT)
    adapters = rng.choices(ADAPTERS, [1 / place for place in range(1, len(ADAPTERS) + 1)], k=requests)  # Zipf
    arrivals = itertools.islice(CHAT.calls(per_s, f"{seed} adapters"), requests)
    calls = [replace(call, adapter=adapter) for call, adapter in zip(arrivals, adapters, strict=True)]
    settings = ServingSettings.model_validate({"adapters": {name: f"/{name}" for name in ADAPTERS}})
    ours = _first_tokens(calls, profile, max_loras, lambda engines: TidegateBalancer(engines, settings))
    baseline = _first_tokens(calls, profile, max_loras, LeastRequests)
    return AdapterResult(*ours, *baseline, ours[0] / baseline[0])


def _first_tokens(
    calls: Sequence[StudyRequest],
    profile: Profile,
    max_loras: int,
    balancer: Callable[[SimulatedFleet], Balancer],
) -> tuple[float, float, float]:
    fresh, engines = [replace(call) for call in calls], SimulatedFleet(profile, REPLICAS, SLOTS, max_loras)
    engines.run(balancer(engines), fresh)
    counted = fresh[int(SETTLING * len(fresh)) :]
    waits = [call.first_token_at - call.at for call in counted]
    rare = [call.first_token_at - call.at for call in counted if call.adapter in _RARE]
    return quantile(waits, 0.95), quantile(waits, 0.99), quantile(rare, 1)
