from dataclasses import replace

import numpy as np
import pytest

from autoscaler.prefill_split import RequestMix, SplitTargets, busiest_mix, prefill_split
from model_units.profile import load_profile
from model_units.traces import RequestTrace

PROFILE = load_profile("llama-70b-4xh100")


def split_of(input_tokens, per_s, inter_token_s=0.05, min_tokens=2048, prefill_profile=PROFILE):
    mix = RequestMix(np.array([input_tokens], float), np.array([200.0]), np.array([per_s], float))
    return prefill_split(mix, PROFILE, prefill_profile, 255, min_tokens, SplitTargets(2, 0.99, inter_token_s))


@pytest.mark.parametrize(
    ("traffic", "benefit"),
    [
        ((1000, 100), "none"),
        ((8000, 100, 0.05, 8001), "none"),
        ((8000, 0.2), "none"),
        ((32_000, 3), "fewer_stalls"),
        ((8000, 100, 0.015), "fewer_gpus"),
    ],
    ids=["short prompts", "under the threshold", "little traffic", "a loose target", "a tight target"],
)
def test_when_separate_prefill_helps(traffic, benefit):
    assert split_of(*traffic).benefit == benefit


def test_a_large_fleet_has_about_as_many_prefill_replicas_as_its_prompts_fill():
    split = split_of(8000, 1000)
    assert 1 < split.prefill_replicas / (1000 * PROFILE.timing.prefill_s(8000)) < 1.02
    assert split.ratio == pytest.approx(split.prefill_replicas / split.decode_replicas, rel=0.02)


def test_slower_prefill_replicas_raise_the_ratio():
    slow = replace(
        PROFILE, timing=replace(PROFILE.timing, prefill_token_s=2 * PROFILE.timing.prefill_token_s)
    )
    assert split_of(8000, 100, prefill_profile=slow).ratio > 1.3 * split_of(8000, 100).ratio


def test_a_target_under_an_idle_replicas_step_has_no_answer():
    assert split_of(8000, 1, inter_token_s=0.005) is None


def test_the_mix_is_that_of_the_busiest_minutes():
    time_s = np.arange(3600.0)
    lengths = np.where((time_s >= 1000) & (time_s < 1400), 9000, 100)
    mix = busiest_mix(RequestTrace(time_s, lengths, np.full(3600, 10)), PROFILE)
    assert set(mix.input_tokens) == {9000} and mix.per_s.sum() == pytest.approx(1, rel=0.01)
