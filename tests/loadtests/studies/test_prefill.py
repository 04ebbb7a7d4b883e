from dataclasses import replace

import pytest

from loadtests.studies.baselines import LeastRequests
from loadtests.studies.engines import SimulatedFleet, StudyRequest
from loadtests.studies.prefill import WORKLOADS, PrefillStudy, prefill_replicas_of
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.profile import load_profile

PROFILE = load_profile("llama-70b-4xh100")


def test_every_gap_between_tokens_is_counted_with_the_stall_that_a_prefill_causes():
    engines, calls = SimulatedFleet(PROFILE, 1, 8), [StudyRequest(0, 100, 200), StudyRequest(1, 8000, 50)]
    engines.run(LeastRequests(engines), calls)
    assert sum(count for _, _, count in engines.gaps) == 199 + 49
    answering_s = sum(call.finished_at - call.first_token_at for call in calls)
    assert sum(gap_s * count for _, gap_s, count in engines.gaps) == pytest.approx(answering_s)
    assert max(gap_s for _, gap_s, _ in engines.gaps) == pytest.approx(
        PROFILE.timing.prefill_s(8000), rel=0.05
    )


def test_only_a_long_prompt_is_read_apart_and_it_waits_for_its_transfer():
    engines, calls = SimulatedFleet(PROFILE, 2, 8), [StudyRequest(0, 8000, 5), StudyRequest(5, 500, 5)]
    engines.transfer_tokens_per_s = 8000
    engines.run(TidegateBalancer(engines, prefill_replicas=1), calls)
    assert calls[0].first_token_at == pytest.approx(PROFILE.timing.prefill_s(8000) + 1, abs=0.02)
    assert (engines.batchers[1].prompt_tokens, engines.batchers[1].kv_used_tokens) == (8000, 0)


def test_the_planned_split_ends_stalls_for_later_first_tokens_and_a_slow_link_undoes_it():
    study = PrefillStudy(PROFILE, WORKLOADS["8,000 in, 200 out"], 0.8, 0.05, requests=300, duration_s=0)
    planned = prefill_replicas_of(study.plan())
    mixed, split = study.run(0, seed=3), study.run(planned, seed=3)
    assert split.gap_p99_s < mixed.gap_p99_s / 5 and split.p50_s > mixed.p50_s
    assert split.goodput > 0.95 > study.run(planned + 1, seed=3).goodput
    assert replace(study, transfer_tokens_per_s=3000).run(planned, seed=3).goodput < mixed.goodput
