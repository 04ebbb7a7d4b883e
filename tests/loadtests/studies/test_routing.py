import pytest

from loadtests.studies.routing import OURS, POLICIES, calls_of, first_tokens, speed_for_load
from model_units.profile import load_profile
from model_units.traces import read_trace

PROFILE = load_profile("llama-8b-h200")


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "rows", "of_round_robin"),
    [("mooncake-conversation.jsonl", 2000, 0.7), ("azure-2023-code.csv", None, 1)],
)
def test_no_rival_gives_first_tokens_sooner_at_p95(shared_data, name, rows, of_round_robin):
    trace = read_trace(shared_data / "traces" / name)
    calls = calls_of(trace, 3, speed_for_load(trace, PROFILE))[:rows]
    p95 = {policy: first_tokens(calls, PROFILE, policy).p95_s for policy in POLICIES}
    assert p95[OURS] == min(p95.values()) <= of_round_robin * p95["round_robin"]
