import asyncio
import json
import socket
import ssl

import pytest
import trustme
from click.testing import CliRunner

from loadtests.engine import SimulatedReplica
from model_units.profile import load_profile
from tidegate.commands.calibrate import command

FILES = ["prefill.csv", "decode.csv"]


@pytest.fixture(autouse=True)
def sweep_files(tmp_path, monkeypatch):
    """A prefill takes 10 + 0.1 I ms, but for one hiccup; a step takes 5 + B ms."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    prefills = [f"{n},{900 if n == 500 else 10 + n / 10}" for n in range(100, 1100, 100)]
    steps = [f"100000,{b * k / 100000},{k},{5 + b}" for k in (100, 1000) for b in (1, 4, 16, 32, 64)]
    (tmp_path / FILES[0]).write_text("\n".join(["prefill_isl,prefill_ttft", *prefills]))
    (tmp_path / FILES[1]).write_text("\n".join(["max_kv_tokens,x_kv_usage,y_context_length,z_itl", *steps]))


def run(*arguments, **env):
    return CliRunner().invoke(command, arguments, env=env, catch_exceptions=False)


def test_sweep_files_become_a_profile_that_loads_and_a_report():
    sizes = ["--input-tokens", "900", "--output-tokens", "100"]
    result = run(*FILES, "-o", "mine.json", "--inter-token", "25ms", *sizes, "--json")
    report, profile = json.loads(result.stdout), load_profile("mine.json")
    assert (profile.name, profile.kv_tokens) == ("mine", 100_000)
    assert profile.timing.prefill_s(2000) == pytest.approx(0.21)
    # At 10, a step of 15 ms, and 9 prefills of 100 ms spread over 100 tokens, make 24 ms. At 11 it is 26.
    assert profile.batch == report["capacity"]["batch"] == 10
    assert report["cost"]["beta"] == pytest.approx(0.001 + 0.005 / 10)
    assert report["notes"] == [
        "Left out the prefill of 500 tokens: it took 900.0 ms, where the other points say 60.0 ms."
    ]


def test_the_fit_is_told_and_drawn_and_the_users_words_stay_text(tmp_path):
    credit = "<script>[/bold]"
    result = run(*FILES, "--credit", credit)
    assert "10 + 0.1 I" in result.stdout
    assert credit in result.stdout
    page = (tmp_path / "profile.html").read_text()
    assert (page.count("<svg"), page.count("<circle")) == (3, 20)
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["localhost:8000"], "a URL that starts with http://"),
        (["http://127.0.0.1:port"], "malformed"),
        (["http://127.0.0.1:99999"], "malformed"),
        (["http://127.0.0.1:1", *FILES], "one URL, or sweep files"),
        ([*FILES, "--verify"], "--verify needs the URL"),
        ([*FILES, "--inter-token", "0"], "longer than zero"),
        ([*FILES, "--budget", "soon"], "'soon' is not a duration"),
        ([*FILES, "-o", "decode.csv"], "must be different"),
        ([*FILES, "-o", "fit.html"], "must be different"),
        ([*FILES, "-o", "missing/fit.json"], "missing is not a writable directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(tmp_path, arguments, message):
    result = run(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)


def test_an_unreachable_replica_is_named_without_its_password_and_the_old_profile_is_kept(tmp_path):
    (tmp_path / "profile.json").write_text("old")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run(f"http://me:hunter2@{address}")
    assert f"cannot talk to http://{address}" in result.stderr
    assert "hunter2" not in result.output
    assert (tmp_path / "profile.json").read_text() == "old"


async def test_a_replica_behind_tls_and_a_key_is_calibrated_with_both():
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    options = {"api_key": "sesame", "max_num_seqs": 2, "max_model_len": 2048, "kv_tokens": 65536}
    async with SimulatedReplica(tls=tls, **options) as replica:

        async def calibrate(*arguments, **env):
            return await asyncio.to_thread(run, f"{replica.url}/v1", "--budget", "0.5s", *arguments, **env)

        trusted = ("--ca-file", "ca.pem")
        assert "certificate verify failed" in (await calibrate()).stderr
        assert "Give its key in VLLM_API_KEY" in (await calibrate(*trusted)).stderr
        garbled = await calibrate(*trusted, VLLM_API_KEY="ses\name")
        assert "VLLM_API_KEY must be one line of ASCII" in garbled.stderr
        other = await calibrate(*trusted, "--model", "other", VLLM_API_KEY="sesame")
        assert "serves 'sim': choose one with --model" in other.stderr
        result = await calibrate(*trusted, "--max-num-seqs", "2", VLLM_API_KEY="sesame")
    assert result.exit_code == 0, result.output
    profile = load_profile("profile.json")
    assert profile.kv_tokens == 65536
    assert profile.source.startswith(f"Measured on sim at {replica.url} on ")
