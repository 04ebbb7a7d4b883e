"""Floods: of batch work, of one tenant, and of everyone under a latency target."""

import functools
import heapq
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from gateway.routing.reservation import BATCH, INTERACTIVE, STANDARD
from gateway.settings import ServingSettings
from loadtests.studies.baselines import LeastRequests
from loadtests.studies.engines import SimulatedFleet, StudyRequest
from loadtests.studies.routing import quantile
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.profile import Profile

REPLICAS = 2
TARGET_S = 2.0
SETTLING = 0.25  # of a run, which is not counted: the fleet starts empty


@dataclass(frozen=True, slots=True)
class PoissonTraffic:
    """Poisson arrivals. Each length is between half and one and a half times its mean."""

    input_tokens: int = 1000
    output_tokens: int = 200
    tenant: str = ""
    priority: int = STANDARD
    streaming: bool = True

    def calls(self, per_s: float, seed: str) -> Iterator[StudyRequest]:
        rng, at = random.Random(seed), 0.0
        while True:
            at += rng.expovariate(per_s)
            prompt, output = (
                round(mean * rng.uniform(0.5, 1.5)) for mean in (self.input_tokens, self.output_tokens)
            )
            density = rng.uniform(3, 4)
            yield StudyRequest(at, prompt, output, density, (), self.tenant, self.priority, self.streaming)


CHAT, SUMMARIES, SHORT = PoissonTraffic(), PoissonTraffic(4000, 20), PoissonTraffic(100, 200)


@dataclass(frozen=True, slots=True)
class BatchFloodResult:
    wait_p99_s: float  # of interactive requests, until an engine starts on them
    first_token_p99_s: float
    busy: float  # of all slots, the probe's included


@dataclass(frozen=True, slots=True)
class TenantShareResult:
    of_units: float  # that the fleet served
    of_alone: float  # its requests a second, against what the whole fleet could do of them


@dataclass(frozen=True, slots=True)
class SheddingResult:
    goodput: float  # tokens of requests that met the target, against the most that the fleet can do
    on_time: float  # of those that were admitted
    refusal_p50_s: float
    modest_on_time: float | None  # of all that a tenant within its share sent


@dataclass(frozen=True, slots=True)
class OverloadStudy:
    profile: Profile
    slots: int
    seed: int
    requests: int = 4000
    """A run lasts as long as the fleet needs for this many."""

    def capacity(self, traffic: PoissonTraffic) -> float:
        return REPLICAS * requests_per_s(self.profile, self.slots - 1, traffic)  # one slot is the probe's

    def batch_flood(self) -> BatchFloodResult:
        """Batch work at 10 times the fleet's capacity, and interactive requests at a fifth of it."""
        capacity = self.capacity(CHAT)
        loads = {
            replace(CHAT, priority=BATCH): 10 * capacity,
            replace(CHAT, priority=INTERACTIVE): capacity / 5,
        }
        calls, engines = self._run(loads, length_s := self.requests / capacity)
        urgent = [call for call in _arrived(calls, length_s) if call.priority == INTERACTIVE]
        running = fmean(count for at, count in engines.running if at > SETTLING * length_s)
        return BatchFloodResult(
            quantile((call.admitted_at - call.at for call in urgent), 0.99),
            quantile((call.first_token_at - call.at for call in urgent), 0.99),
            running / (REPLICAS * self.slots),
        )

    def tenant_share(self, more: int = 1, longer: int = 1, streaming: bool = True) -> TenantShareResult:
        """One tenant asks for 70% of the fleet. The other sends `more` times as many, or `longer` prompts."""
        capacity, modest = self.capacity(SHORT), replace(SHORT, tenant="modest", streaming=streaming)
        greedy = replace(modest, tenant="greedy", input_tokens=longer * modest.input_tokens)
        loads = {modest: 0.7 * capacity, greedy: more * 0.7 * capacity}
        calls, _ = self._run(loads, length_s := self.requests / capacity)
        begun, cost = _begun(calls, length_s), self.profile.cost_model(self.slots - 1)
        units = [cost.units(call.input_tokens, call.output_tokens) for call in begun]
        own = [each for call, each in zip(begun, units, strict=True) if call.tenant == "modest"]
        return TenantShareResult(sum(own) / sum(units), len(own) / (capacity * length_s * (1 - SETTLING)))

    def shedding(
        self, traffic: PoissonTraffic, cost_error: float = 1.0, flood: bool = False, streamed: float = 1.0
    ) -> SheddingResult:
        """Three times the fleet's capacity. In a flood, all but a tenth of that is one tenant's."""
        capacity, modest = self.capacity(traffic), 0.1 if flood else 0.0
        shares = {
            replace(traffic, tenant="modest"): modest,
            traffic: (1 - modest) * streamed,
            replace(traffic, streaming=False): (1 - modest) * (1 - streamed),
        }
        loads = {kind: 3 * capacity * share for kind, share in shares.items() if share}
        calls, _ = self._run(loads, length_s := self.requests / capacity, TARGET_S, cost_error)
        begun, arrived = _begun(calls, length_s), _arrived(calls, length_s)
        good = sum(call.input_tokens + call.output_tokens for call in begun if _on_time(call))
        most = capacity * length_s * (1 - SETTLING) * (traffic.input_tokens + traffic.output_tokens)
        return SheddingResult(
            good / most,
            fmean(map(_on_time, begun)),
            quantile((call.refused_at - call.at for call in arrived if call.refused_at < math.inf), 0.5),
            fmean(_on_time(call) for call in arrived if call.tenant == "modest") if flood else None,
        )

    def _run(
        self,
        loads: dict[PoissonTraffic, float],
        length_s: float,
        target_s: float | None = None,
        cost_error: float = 1.0,
    ) -> tuple[list[StudyRequest], SimulatedFleet]:
        calls: list[StudyRequest] = []

        def kept(arrivals: Iterable[StudyRequest]) -> Iterator[StudyRequest]:
            for call in arrivals:
                calls.append(call)
                yield call

        sources = [traffic.calls(per_s, f"{self.seed} {traffic}") for traffic, per_s in loads.items()]
        engines = SimulatedFleet(self.profile, REPLICAS, self.slots)
        settings = ServingSettings.model_validate({"queue": {"target_ttft": target_s}})
        balancer = TidegateBalancer(engines, settings, cost_error)
        # It goes on a little, so that the last to be counted can be on time.
        engines.run(balancer, kept(heapq.merge(*sources, key=lambda call: call.at)), length_s + TARGET_S)
        return calls, engines


@functools.cache
def requests_per_s(profile: Profile, slots: int, traffic: PoissonTraffic) -> float:
    """Of one engine whose own queue is never empty."""
    engines, arrivals = SimulatedFleet(profile, 1, slots), traffic.calls(math.inf, "capacity")
    calls = [next(arrivals) for _ in range(2000 + 8 * slots)]
    engines.run(LeastRequests(engines), calls)
    ends = sorted(call.finished_at for call in calls)[2 * slots : -2 * slots]
    return (len(ends) - 1) / (ends[-1] - ends[0])


def _arrived(calls: Sequence[StudyRequest], length_s: float) -> list[StudyRequest]:
    return [call for call in calls if SETTLING * length_s < call.at <= length_s]


def _begun(calls: Sequence[StudyRequest], length_s: float) -> list[StudyRequest]:
    return [call for call in calls if SETTLING * length_s < call.first_token_at <= length_s]


def _on_time(call: StudyRequest) -> bool:
    return call.first_token_at - call.at <= TARGET_S
