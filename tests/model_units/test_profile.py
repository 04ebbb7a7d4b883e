import json
import subprocess
import sys

import pytest

from model_units.profile import DEFAULT_PROFILE, ProfileError, load_profile, shipped_profiles
from model_units.timing import LLAMA_8B_H200, LLAMA_70B_4XH100

PROFILE = load_profile(DEFAULT_PROFILE)


def test_the_shipped_profiles_load_by_name_and_keep_their_credit():
    profiles = {name: load_profile(name) for name in shipped_profiles()}
    assert {name: (p.name, p.timing, p.gpus) for name, p in profiles.items()} == {
        "llama-8b-h200": ("llama-8b-h200", LLAMA_8B_H200, 1),
        "llama-70b-4xh100": ("llama-70b-4xh100", LLAMA_70B_4XH100, 4),
    }
    assert all("NVIDIA" in profile.source for profile in profiles.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_profile_loads_back_unchanged(tmp_path, encoding):
    path = tmp_path / "mine.json"
    path.write_text(PROFILE.to_json(), encoding=encoding)
    assert load_profile(path) == load_profile(str(path)) == PROFILE


@pytest.mark.parametrize(("max_batch", "batch"), [(0, 1), (7, 7), (10_000, PROFILE.batch)])
def test_costs_are_those_of_the_slots_or_of_the_batch_that_holds_the_targets(max_batch, batch):
    assert PROFILE.cost_model(max_batch) == PROFILE.timing.cost_model(batch)


@pytest.mark.parametrize("name", ["llama-8b", "~llama-8b/profile.json"])
def test_an_unknown_name_is_refused_with_the_names_that_exist(name):
    with pytest.raises(ProfileError, match=r"llama-8b.*No such file.*llama-70b-4xh100, llama-8b-h200"):
        load_profile(name)


def edited(**changes):
    return json.dumps(json.loads(PROFILE.to_json()) | changes)


TIMING = json.loads(PROFILE.to_json())["timing"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "truncated"),
        ("batch: 4", "malformed"),
        ("[]", "no `version`"),
        (edited(version=2), "its version is 2, and this Tidegate reads 1"),
        (edited(batch=0), "`batch` must be more than zero"),
        (edited(kv_tokens="many"), "kv_tokens"),
        (edited(targets={"inter_token_s": -1}), "`inter_token_s` must be more than zero"),
        (edited(timing={}), "missing required field `prefill_base_s`"),
        (edited(timing=TIMING | {"step_base_s": -1}), "`timing.step_base_s` must be zero or more"),
        (edited(timing=dict.fromkeys(TIMING, 0)), "takes no time"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "bad.json"
    path.write_text(text)
    with pytest.raises(ProfileError, match=cause) as error:
        load_profile(path)
    assert str(path) in str(error.value)


def test_a_gateway_can_load_a_profile_without_paying_for_numpy():
    script = "import sys, model_units.profile; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
