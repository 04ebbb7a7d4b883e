import shlex

import pytest

from loadtests.engine import Options
from loadtests.engine.flags import read_flags


def options_of(flags):
    arguments = read_flags(["--port", "0", *shlex.split(flags)])
    del arguments["port"]
    return Options(**arguments)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {}),
        ("--data-parallel-size 4 --runner pooling", {"engines": 4, "pooling": True}),
        (
            "--data-parallel-size-local 2 --data-parallel-size 4 --data-parallel-start-rank 2",
            {"engines": 2, "first_rank": 2},
        ),
        ("--max-loras 4", {}),
        ("--enable-lora --lora-modules a=/a b=/b", {"max_loras": 1, "lora_modules": {"a": "/a", "b": "/b"}}),
        (
            """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {"kv_lease_duration": 5}}'""",
            {"kv_connector": True, "kv_load_failure_policy": "recompute", "kv_lease_s": 5},
        ),
    ],
)
def test_vllms_flags_set_the_options(flags, fields):
    assert options_of(flags) == Options(**fields)


def test_events_have_vllms_default_endpoints_and_runtime_loading_its_variable(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    options = options_of("""--kv-events-config '{"enable_kv_cache_events": true}'""")
    assert options.kv_events and options.runtime_lora
    assert options.kv_events_config.items() >= {"endpoint": "tcp://*:5557", "replay_endpoint": None}.items()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules sql", "must be NAME=PATH"),
        ("--kv-transfer-config {", "truncated"),
        ("""--kv-transfer-config '{"kv_connector": "Other"}'""", "$.kv_connector"),
        ("""--kv-events-config '{"endpoint": "5557"}'""", "$.endpoint"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, cause, capsys):
    with pytest.raises(SystemExit):
        options_of(flags)
    assert cause in capsys.readouterr().err
