"""The same replicas, all mixed or split into prefill and decode, under prompts of several lengths."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autoscaler.prefill_split import PrefillSplit, RequestMix, SplitTargets, prefill_split
from autoscaler.settings import ScaleSettings
from gateway.settings import KvTransferSettings
from loadtests.studies.engines import SimulatedFleet, StudyRequest
from loadtests.studies.overload import CHAT, SETTLING, PoissonTraffic, requests_per_s
from loadtests.studies.routing import REPLICAS, SLOTS, quantile
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.batching import KV_TRANSFER_TOKENS_PER_S
from model_units.on_time import OnTimeTarget
from model_units.profile import Profile

# Each kind of traffic, with its share of the requests.
WORKLOADS: dict[str, Mapping[PoissonTraffic, float]] = {
    "1,000 in, 200 out": {CHAT: 1},
    "4,000 in, 2,000 out": {PoissonTraffic(4000, 2000): 1},
    "8,000 in, 200 out": {PoissonTraffic(8000, 200): 1},
    "32,000 in, 400 out": {PoissonTraffic(32_000, 400): 1},
    "1,000 in or a tenth 32,000, 200 out": {CHAT: 0.9, PoissonTraffic(32_000, 200): 0.1},
}
_ON_TIME = OnTimeTarget()


@dataclass(frozen=True, slots=True)
class PrefillResult:
    p50_s: float  # to the first token. A refused request counts as the slowest
    p95_s: float
    gap_p50_s: float  # between two tokens of an answer
    gap_p99_s: float
    gap_p999_s: float
    goodput: float  # of the requests: those that were on time, and whose mean gap met the target


@dataclass(frozen=True, slots=True)
class PrefillStudy:
    profile: Profile
    workload: Mapping[PoissonTraffic, float]
    load: float  # of what the replicas could serve if all were mixed
    inter_token_s: float
    transfer_tokens_per_s: float = KV_TRANSFER_TOKENS_PER_S
    requests: int = 1200  # at least
    duration_s: float = 60.0  # at least

    def plan(self) -> PrefillSplit | None:
        """What `tidegate plan` makes of this traffic, on the default settings."""
        calls = self._calls(seed=0)
        mix = RequestMix(
            np.array([call.input_tokens for call in calls], float),
            np.array([call.output_tokens for call in calls], float),
            np.full(len(calls), 1 / calls[-1].at),
        )
        targets = SplitTargets(_ON_TIME.first_token_s, ScaleSettings().on_time, self.inter_token_s)
        return prefill_split(
            mix, self.profile, self.profile, SLOTS - 1, KvTransferSettings().min_tokens, targets
        )

    def run(self, prefill_replicas: int, seed: int, replicas: int = REPLICAS) -> PrefillResult:
        calls, engines = self._calls(seed), SimulatedFleet(self.profile, replicas, SLOTS)
        engines.transfer_tokens_per_s = self.transfer_tokens_per_s
        engines.run(TidegateBalancer(engines, prefill_replicas=prefill_replicas), calls)
        counted = calls[int(SETTLING * len(calls)) :]
        waits = [call.first_token_at - call.at for call in counted]
        gaps = [(gap_s, count) for at, gap_s, count in engines.gaps if counted[0].at < at <= counted[-1].at]
        return PrefillResult(
            quantile(waits, 0.5),
            quantile(waits, 0.95),
            _weighted_quantile(gaps, 0.5),
            _weighted_quantile(gaps, 0.99),
            _weighted_quantile(gaps, 0.999),
            fmean(map(self._is_good, counted)),
        )

    def _calls(self, seed: int) -> list[StudyRequest]:
        shares = self.workload.items()
        request_s = sum(share / requests_per_s(self.profile, SLOTS - 1, kind) for kind, share in shares)
        per_s = self.load * REPLICAS / request_s
        sources = [kind.calls(share * per_s, f"{seed} {kind}") for kind, share in shares]
        arrivals = heapq.merge(*sources, key=lambda call: call.at)
        first = list(itertools.islice(arrivals, self.requests))
        return [*first, *itertools.takewhile(lambda call: call.at < self.duration_s, arrivals)]

    def _is_good(self, call: StudyRequest) -> bool:
        on_time = _ON_TIME.is_met(
            call.first_token_at - call.at, self.profile.timing.prefill_s(call.input_tokens)
        )
        return on_time and call.finished_at - call.first_token_at <= self.inter_token_s * (
            call.output_tokens - 1
        )


def prefill_replicas_of(split: PrefillSplit) -> int:
    """Its ratio, on the study's replicas."""
    return min(REPLICAS - 1, round(REPLICAS * split.ratio / (1 + split.ratio)))


def _weighted_quantile(counted: Sequence[tuple[float, int]], share: float) -> float:
    values, counts = np.array(sorted(counted)).T
    return float(values[np.searchsorted(np.cumsum(counts), share * counts.sum())])
