import pytest
from hypothesis import given
from hypothesis import strategies as st

from liveness.detection.silence import Silence, allowance_s
from liveness.settings import LivenessSettings
from model_units.timing import LLAMA_8B_H200, LLAMA_70B_4XH100


def test_an_unmeasured_replica_reads_a_hundred_tokens_a_second():
    assert allowance_s([3000, 900], None) == 39
    assert allowance_s([], None) == 0


@pytest.mark.parametrize("timing", [LLAMA_8B_H200, LLAMA_70B_4XH100])
@given(tokens=st.integers(2048, 1_000_000))
def test_a_speed_measured_on_a_short_prompt_covers_any_long_one_twice_over(timing, tokens):
    assert allowance_s([tokens], 2048 / timing.prefill_s(2048)) > 2 * timing.prefill_s(tokens)


def test_a_silence_that_is_noticed_late_gets_no_allowance_past_the_longest_wait():
    assert Silence(since=0, noticed_at=150, allowance_s=180).suspect_at(LivenessSettings()) == 220


@given(
    allowance=st.floats(0, 1e6),
    blocked=st.booleans(),
    suspect_after=st.floats(0.1, 100),
    hang_after=st.floats(0.1, 70),
)
def test_suspicion_comes_first_and_the_kill_within_four_minutes(
    allowance, blocked, suspect_after, hang_after
):
    settings = LivenessSettings(suspect_after_s=suspect_after, hang_after_s=hang_after)
    silence = Silence(0, 0.8 * settings.max_silence_s, allowance, blocked_since=0 if blocked else None)
    assert silence.suspect_at(settings) < silence.kill_at(settings) < 240
    assert silence.kill_at(settings) >= hang_after
