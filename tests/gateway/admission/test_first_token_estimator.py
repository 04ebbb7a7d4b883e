"""First tokens that no stream shows, from the counts on a replica's metrics page."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gateway.admission.first_token_estimator import FirstTokenEstimator
from loadtests.studies.engines import SimulatedFleet
from loadtests.studies.overload import CHAT, SUMMARIES
from loadtests.studies.tidegate_balancer import TidegateBalancer
from model_units.metrics_page import EngineCounts, read_engine_counts
from model_units.profile import load_profile
from tests.gateway.admission.rig import WARM, controller, offer


def estimating(requests=1, **fields):
    admission = controller()
    reservations = [offer(admission, streaming=False, **fields) for _ in range(requests)]
    estimator = FirstTokenEstimator(admission, reservations[0].load)

    def read(after_s, *counts):
        estimator.read(EngineCounts(*counts), WARM + after_s, WARM + after_s)

    return admission, reservations, read


@pytest.mark.parametrize(
    ("traffic", "per_s", "cost_error"),
    [(SUMMARIES, 4.5, 1), (SUMMARIES, 4.5, 0.5), (CHAT, 8, 2), (SUMMARIES, 0.3, 1)],
    ids=["overload", "costs halved", "long answers", "nearly idle"],
)
def test_estimates_are_within_about_one_reading_of_the_truth(traffic, per_s, cost_error):
    engines = SimulatedFleet(load_profile("llama-70b-4xh100"), 1, 256)
    calls = list(itertools.islice(replace(traffic, streaming=False).calls(per_s, "seed"), 250))
    engines.run(TidegateBalancer(engines, cost_error=cost_error), calls)
    errors_s = np.array([call.believed_first_token_at - call.first_token_at for call in calls])
    assert np.percentile(abs(errors_s), 95) < 0.5 and abs(np.median(errors_s)) < 0.2


def test_a_request_that_the_replica_keeps_waiting_is_late_before_it_ends():
    admission, (first, second), read = estimating(2)
    for step in range(1, 6):
        read(step / 2, 1, 1, 7, 1.0)
    assert first.first_token_at and not second.first_token_at
    assert (admission.on_time.late, admission.pool.demand.late) == (1, 1)


def test_a_prefill_far_slower_than_the_profile_is_found_by_its_first_token():
    _, [reservation], read = estimating()
    for step in range(1, 11):
        read(step / 2, 1, 0, 7, 1.0)
    read(5.5, 1, 0, 8, 6.2)
    assert reservation.first_token_at == pytest.approx(WARM + 5.2)


def test_after_a_gap_in_the_readings_a_first_token_is_unknown():
    admission, [reservation], read = estimating()
    read(10, 1, 0, 7, 1.0)
    read(10.5, 1, 0, 8, 1.1)  # a probe's
    assert reservation.first_token_of_whole(WARM + 11) == 0 and admission.on_time.late == 0


def test_other_gateways_waiting_requests_are_not_taken_for_its_own():
    _, reservations, read = estimating(4)
    reservations[0].load.inflight_elsewhere = 4
    read(0.5, 0, 8, 0, 0.0)
    read(1.0, 4, 4, 4, 3.2)
    assert [each.first_token_at - WARM > 0 for each in reservations] == [True, True, False, False]


def test_the_counts_are_read_from_a_real_page_and_from_no_other():
    page = (Path(__file__).parents[2] / "loadtests/engine/captures/metrics.txt").read_bytes()
    counts = read_engine_counts(page)[0]
    assert counts.first_tokens > 0 and counts.first_token_s > 0 and counts.waiting == 0
    assert read_engine_counts(page.replace(b"vllm:", b"sglang:")) == {}
