import json
import re
import subprocess
import sys
from datetime import datetime
from xml.etree import ElementTree

import httpx
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from tests.fleet.waiting import wait_for
from tidegate.commands.loadtest import command

MODEL = "<b>[red]model"
QUICK = ["--burst", "5", "--duration", "1ms", "--output-tokens", "8", "--api-key", "key"]


@pytest.fixture(scope="module")
def url():
    flags = ["--port", "0", "--speed", "20", "--model", MODEL, "--api-key", "key"]
    with subprocess.Popen(
        [sys.executable, "-m", "loadtests.engine", *flags], stdout=subprocess.PIPE
    ) as replica:
        yield replica.stdout.readline().split()[-1].decode()
        replica.kill()


def loadtest(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False)


def test_a_bare_url_runs_a_load_test_and_reports_it(url, tmp_path):
    report = tmp_path / "report.html"
    result = loadtest(
        f"{url}/v1/", *QUICK, "--simulated", "--require", "whole=5", "--report", report, "--json"
    )
    figures = json.loads(result.stdout)
    assert (result.exit_code, figures["model"], figures["sent"], figures["whole"]) == (0, MODEL, 5, 5)
    assert 0 < figures["first_token_s"]["max"] <= figures["latency_s"]["max"]
    assert report.read_text().count("<svg") == 3
    assert "<b>" not in report.read_text()
    began = datetime.fromtimestamp(figures["started_at"])
    for told in (
        f"{began:%Y-%m-%d %H:%M}",
        "5 at once every",
        "Prompts",
        "no error was raised",
        "(it was 5)",
    ):
        assert told in report.read_text()


def test_a_missed_threshold_fails_the_run(url):
    result = loadtest(url, *QUICK, "--require", "errors=0", "--require", "first_token_s.p50<0.001ms")
    assert result.exit_code == 1
    assert "Met: errors=0" in result.stdout
    assert "missed first_token_s.p50<0.001ms" in result.stderr


def test_garbage_is_whole_in_structure_and_broken_token_by_token(url):
    httpx.post(f"{url}/sim/fault", json={"fault": "garbage"})
    structural, exact = loadtest(url, *QUICK), loadtest(url, *QUICK, "--simulated")
    httpx.post(f"{url}/sim/fault", json={"fault": None})
    assert (structural.exit_code, exact.exit_code) == (0, 1)
    assert "5 failed with wrong text" in exact.stdout


def test_a_trace_is_played_to_its_last_request(url, tmp_path):
    rows = [json.dumps({"timestamp": ms, "input_length": 9, "output_length": 2}) for ms in (0, 500, 1000)]
    (tmp_path / "trace.jsonl").write_text("\n".join(rows))
    result = loadtest(
        url, "--api-key", "key", "--trace", tmp_path / "trace.jsonl", "--trace-speed", 20, "--json"
    )
    assert json.loads(result.stdout)["whole"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--api-key", "wrong"], "401 Unauthorized"),
        (["--model", "other"], "HTTP 404"),
        (["--rate", "nan"], "above zero"),
        (["--duration", "soon"], "not a duration"),
        (["--require", "speed>1"], "no figure 'speed'"),
        (["--trace", "missing.csv"], "cannot read missing.csv"),
        (["--report", "no/such/folder.html"], "not a writable directory"),
        (["--header", "a: b\r\nc: d"], "line break"),
        (["--body", "[]"], "JSON object"),
        (["--body", '{"user": "\\ud800"}'], "JSON object"),
        (["--body", '{"n": "2"}'], "n must be a whole number"),
        (["--body", '{"max_tokens": 8.0}'], "max_tokens must be a whole number"),
        (["--body", '{"n": -1}'], "HTTP 400"),
        (["--simulated", "--body", '{"temperature": 1}'], "needs a seed"),
        (["--concurrency", "2"], "--concurrency cannot be used with --burst"),
        (["--search"], "--search cannot be used with --burst"),
        (["--tolerance", "5%"], "--tolerance needs --baseline"),
        (["--tolerance", "5", "--baseline", "b.json"], "not a tolerance"),
        (["--baseline", "missing.json"], "cannot read missing.json"),
        (["--baseline", "pyproject.toml"], "is not a baseline"),
        (["--baseline", "b.json", "--report", "b.json"], "would be overwritten"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["--profile", "missing"], "cannot read the profile"),
        (["--turns", "2", "--body", '{"messages": []}'], "would replace those of --turns"),
        (["--turns", "1000", "--input-tokens", "1000000"], "words at most"),
    ],
)
def test_bad_input_gets_a_message_that_names_it(url, arguments, message):
    result = loadtest(url, *QUICK, *arguments)
    assert result.exit_code != 0
    assert message in result.output


@pytest.mark.parametrize(
    ("address", "message"), [("localhost:8080", "such as http://"), ("http://a..b", "not a host name")]
)
def test_a_malformed_url_is_explained(address, message):
    assert message in loadtest(address, "--model", "sim").output


def test_a_field_of_another_route_does_not_upset_the_checks(url):
    assert loadtest(url, *QUICK, "--simulated", "--body", '{"prompt": ["a", "b"]}').exit_code == 0


def test_a_run_that_sends_nothing_says_so(url):
    result = loadtest(url, "--api-key", "key", "--rate", "0.001", "--duration", "1ms", "--seed", 1)
    assert result.exit_code == 1
    assert "no request was due" in result.stderr


def test_conversations_from_a_file_run_at_a_fixed_concurrency_after_a_warm_up(url, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"turns": ["Hello", "And then?"], "output_tokens": 3}')
    load = "--concurrency", 2, "--warmup", "1ms", "--duration", "1ms", "--prompts", tmp_path / "p.jsonl"
    figures = json.loads(loadtest(url, "--api-key", "key", "--simulated", *load, "--json").stdout)
    assert figures["warmup"] == {"sent": 4, "failed": 0}
    load = "--no-stream", "--shared-prefix", 100, "--prompts", tmp_path / "p.jsonl"
    figures = json.loads(loadtest(url, *QUICK, "--simulated", *load, "--json").stdout)
    assert [(turn["whole"], turn["prompt_tokens"] > 100) for turn in figures["turns"]] == [(5, True)] * 2
    assert figures["inter_token_s"]["max"] is None
    assert "Hello" not in json.dumps(figures)


def test_a_search_reports_the_rate_that_it_found_or_that_there_is_none(url, monkeypatch):
    monkeypatch.setattr("loadtests.load.rate_search._NOTABLE_WAIT_S", 60)  # the tests may have little CPU
    load = (
        url,
        "--api-key",
        "key",
        "--search",
        "--duration",
        "0.1s",
        "--output-tokens",
        1,
        "--input-tokens",
        1,
    )
    result = loadtest(*load, "--require", "sent<=40", "--max-rate", 400, "--json")
    figures = json.loads(result.stdout)
    assert [(step["rate_per_s"], step["sent"]) for step in figures["search"]["steps"]] == [
        (200, 20),
        (400, 40),
    ]
    assert (result.exit_code, figures["search"]["highest_rate_per_s"], figures["sent"]) == (0, 400, 40)
    result = loadtest(*load, "--require", "sent=0")
    assert result.exit_code != 0
    assert "No rate met the target" in result.stderr


GATED = [
    "--rate",
    "400",
    "--duration",
    "0.2s",
    "--output-tokens",
    "4",
    "--input-tokens",
    "4",
    "--api-key",
    "key",
]


@pytest.fixture(scope="module")
def recorded(url):
    return json.loads(loadtest(url, *GATED, "--seed", 1, "--json").stdout)


@pytest.fixture
def gated(url, recorded, tmp_path, monkeypatch):
    """Runs against the recorded baseline, with each of its latencies set to `seconds`."""
    monkeypatch.setattr("loadtests.load.baseline.NOTABLE_LAG_S", 60)  # the tests may have little CPU

    def gated(seconds, *options, **changes):
        baseline = recorded | {"samples": dict(recorded["samples"])} | changes
        for name in "first_token_s", "per_token_s", "latency_s":
            baseline[name] = dict.fromkeys(recorded[name], seconds)
            baseline["samples"][name] = [seconds] * 80
        (tmp_path / "b.json").write_text(json.dumps(baseline), encoding="utf-16")  # as PowerShell's > does
        reports = [word for name in ("r.xml", "r.md", "r.json") for word in ("--report", tmp_path / name)]
        return loadtest(url, *GATED, "--baseline", tmp_path / "b.json", *reports, *options)

    return gated


@pytest.mark.parametrize(
    ("seconds", "changes", "exit_code", "verdict", "tag"),
    [
        (100, {}, 0, "pass", "system-out"),
        (1e-7, {}, 1, "fail", "failure"),
        (100, {"length_share": 0.5}, 3, "unknown", "error"),
    ],
)
def test_the_exit_code_and_every_report_give_one_verdict(
    gated, recorded, tmp_path, seconds, changes, exit_code, verdict, tag
):
    result = gated(seconds, "--tolerance", "latency_s.p50=10%", "--tolerance", "on_time=off", **changes)
    assert (result.exit_code, f"Against the baseline: {verdict}." in result.stdout) == (exit_code, True)
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (saved["verdict"], saved["seed"], saved["sent"]) == (verdict, 1, recorded["sent"])
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert suite.find("testcase[@name='latency_s.p50']")[0].tag == tag
    counts = [len(suite.findall(path)) for path in ("testcase", "*/failure", "*/error")]
    assert [int(suite.get(name)) for name in ("tests", "failures", "errors")] == counts
    assert f"**{verdict.capitalize()}" in (tmp_path / "r.md").read_text()


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        (["--rate", 300], {}, "--rate was 400 and is 300"),
        (["--no-stream"], {}, "--no-stream was not given and is given"),
        (["--body", '{"n": 2}'], {}, "--body was not given"),
        (["--first-token", "9s"], {}, "within 9 s"),
        (["--seed", 2], {}, "leave --seed out"),
        ([], {"whole": 49}, "has 49 whole answers"),
        ([], {"interrupted": True}, "was interrupted"),
        ([], {"load": None}, "is not a baseline"),
    ],
)
def test_a_baseline_that_is_not_comparable_is_refused_before_any_load(gated, options, changes, message):
    result = gated(100, *options, **changes)
    assert (result.exit_code != 0, result.stdout) == (True, "")
    assert message in result.stderr


def test_a_name_stays_text_in_markdown_and_xml(url, tmp_path):
    name = "<b>|*a* _b_ `c` [d](e) ![f](g) &amp; https://h.example ]]>\x1b\n# i"
    loadtest(url, *QUICK, "--model", name, "--report", tmp_path / "r.md", "--report", tmp_path / "r.xml")
    shown = name.replace("\x1b\n", "  ")
    tokens = MarkdownIt().enable("table").parse((tmp_path / "r.md").read_text())
    assert [child.content for child in tokens[1].children] == [f"Load test of {shown}"]
    kinds = {child.type for token in tokens for child in token.children or ()}
    assert kinds == {"text", "strong_open", "strong_close"}
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("name"), suite.get("failures")) == (f"Load test of {shown}", "1")


def test_an_interrupted_run_fails_and_still_reports(url):
    def answers():
        return re.findall("request_success_total.*", httpx.get(f"{url}/metrics").text)

    before, flags = answers(), ["--api-key", "key", "--duration", "1m", "--output-tokens", "8", "--json"]
    arguments = [sys.executable, "-m", "tidegate", "loadtest", url, *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        wait_for(lambda: answers() != before)
        process.terminate()
        figures = json.loads(process.stdout.read())
    assert (process.returncode, figures["interrupted"]) == (1, True)
    assert figures["sent"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fault", "hang_rank"], "--fault hang_rank needs --shape ranks"),
        (["--shape", "prefill", "--gateway", "nginx"], "start another gateway yourself"),
    ],
)
def test_a_drill_refuses_what_its_shape_does_not_have(flags, words):
    result = loadtest("drill", *flags)
    assert (result.exit_code, words in result.output) == (2, True)


def test_a_peer_that_is_not_installed_is_named_as_skipped(tmp_path):
    result = loadtest("drill", "--gateway", "nginx", "--peers-dir", tmp_path, "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (1, {"scores": [], "skipped": ["nginx"]})
