import json
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import yaml
from click.testing import CliRunner

from tests.model_units.traces.test_logs import as_csv, spend_log
from tests.model_units.traces.test_prometheus import replica
from tidegate.cli import main

MONDAY_8 = datetime(2026, 3, 2, 8, tzinfo=UTC).timestamp()
RATES = "time_s,model,requests_per_s,input_tokens,output_tokens\n"


@pytest.fixture(autouse=True)
def traffic(tmp_path, monkeypatch):
    """Ten minutes either side of 08:00, when chat's demand jumps from about one replica to about six."""
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{MONDAY_8 + 60 * n:.0f},{model},{rate},1000,50\n"
        for n in range(-10, 10)
        for model, rate in (("chat", 60 if n >= 0 else 8), ("code", 5))
    ]
    Path("rates.csv").write_text(RATES + "".join(rows))
    configure()


def configure(gpus=None, **changes):
    model = {
        "replicas": {"command": ["vllm", "serve", "-tp", "4", "--port", "{port}"]},
        "profile": "llama-70b-4xh100",
        "scale": {"max": 9},
    }
    models = {name: model | changes.get(name, {}) for name in {"chat": 0, "code": 0} | changes}
    Path("t.yaml").write_text(yaml.safe_dump({"models": models, "gpus": gpus or {}}))


def run(*arguments, command="plan"):
    return CliRunner().invoke(main, [command, *arguments], catch_exceptions=False)


def planned(*arguments, log="rates.csv"):
    result = run(log, "--config=t.yaml", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_money_is_against_the_fleet_of_today_and_the_bad_hour_has_a_name():
    plan = planned("--have=40", "--price=3", "--timezone=Europe/Paris")
    assert plan["current"]["gpu_hours"] == pytest.approx(40 / 3)
    assert plan["current"]["cost"] == pytest.approx(40)
    assert plan["gpu_hours"] == pytest.approx(sum(model["gpu_hours"] for model in plan["models"].values()))
    assert plan["saving"]["cost"] == pytest.approx(40 - 3 * plan["gpu_hours"])
    assert plan["peak_demand_gpus"] <= plan["peak_gpus"]
    worst, chat = plan["worst_hours"][0], plan["models"]["chat"]
    assert (worst["model"], worst["hour"]) == ("chat", "Mon 2 Mar 2026 09:00 CET")
    assert chat["first_token_s"]["p99"] > 2 > plan["models"]["code"]["first_token_s"]["p99"]
    assert chat["requests"] == pytest.approx(68 * 600, rel=0.02)


def test_a_target_judges_the_plan_and_leaves_the_fleet_alone():
    configure(chat={"scale": {"max": 9, "on_time": 0.5}})
    lax, strict = planned(), planned("--target=chat=99%")
    assert lax["worst_hours"] == []
    assert strict["worst_hours"][0]["model"] == "chat"
    assert (strict["models"]["chat"]["target"], strict["gpu_hours"]) == (0.99, lax["gpu_hours"])


def test_the_tuned_section_keeps_the_settings_that_were_not_tuned():
    kept = {"priority": 3, "guaranteed": 2, "dry_run": True, "idle_after": 90, "sleep": True, "warm": 2}
    kept |= {
        "sleep_memory": {"host": 2**30, "gpu": 2**20},
        "schedules": [{"min": 2, "dates": ["2027-03-02"]}],
    }
    configure(code={"scale": {"max": 9, **kept}})
    told = run("code=rates.csv", "--config=t.yaml", "--tune", "--target=95%").stdout
    section = yaml.safe_load(told[told.index("scale:") : told.index("Left out or assumed")])["scale"]
    assert section.items() >= kept.items()
    assert "plan again with --target code=0.95," in " ".join(told.split())


def test_a_gateways_record_is_planned_without_its_idle_and_new_models_and_gives_no_ttft(monkeypatch):
    def record(rate, rows):
        lines = (f"{MONDAY_8 + 10 * n},{rate},{rate / 10}\n" for n in range(rows))
        return "time_s,requests_per_s,units_per_s\n" + "".join(lines)

    records = {"chat": record(5, 30), "code": record(0, 30), "added": record(0, 0), "other": record(1, 30)}

    def gateway(method, url, params, **_):
        if url.endswith("/status"):
            return httpx.Response(200, json={"models": {name: {} for name in records}})
        return httpx.Response(200, text=records[params["model"]])

    monkeypatch.setattr(httpx, "request", gateway)
    configure(added={}, planned={})
    plan = planned(log="--admin=http://127.0.0.1:1")
    assert list(plan["models"]) == ["chat"]
    assert plan["models"]["chat"]["first_token_s"] == {}
    for words in ("no traffic for added, code, planned", "'other'", "Another profile does not change it"):
        assert words in " ".join(plan["notes"])
    records["chat:prefill"] = record(20, 30)
    configure_prefill()
    assert planned(log="--admin=http://127.0.0.1:1")["models"]["chat:prefill"]["peak_replicas"] > 1
    del records["chat"], records["chat:prefill"], records["other"]
    assert "no traffic to replay" in run("--admin=http://127.0.0.1:1", "--config=t.yaml").stderr


def test_a_profile_of_other_gpus_than_the_command_takes_is_told():
    configure(code={"profile": "llama-8b-h200"})
    (note,) = (note for note in planned()["notes"] if "its command" in note)
    assert "of code: the plan counts the 1 of the profile llama-8b-h200, but its command takes 4" in note


def test_a_schedule_with_a_date_helps_on_that_date_alone():
    configure(
        chat={"scale": {"max": 9, "schedules": [{"min": 8, "start": "07:55", "dates": ["2026-04-01"]}]}}
    )
    assert planned()["models"]["chat"]["on_time"] < 0.9
    launch = planned("--start=2026-04-01")
    assert launch["models"]["chat"]["on_time"] > 0.999
    assert launch["worst_hours"] == []


def test_a_short_budget_binds_is_told_and_is_the_fleet_of_today():
    configure({"total": 16, "price": 2})
    plan = planned()
    assert plan["peak_gpus"] == plan["current"]["gpus"] == 16 < plan["peak_demand_gpus"]
    assert plan["models"]["chat"]["refused"] > 0
    assert any("The GPU budget left chat fewer replicas" in note for note in plan["notes"])

    configure({"total": 16}, idle={})  # some of those GPUs are for a model that the logs do not show
    plan = planned()
    assert plan["current"]["is_assumed"]
    assert any("no traffic for idle" in note for note in plan["notes"])


def test_each_type_of_gpu_has_its_price():
    types = {"h100": {"price": 3, "count": 40}, "spare": {"price": 1, "count": 8}}
    profiles = {"profiles": dict.fromkeys(types, "llama-70b-4xh100")}
    configure({"types": types}, chat=profiles, code=profiles)
    plan = planned("--have=h100=30", "--have=spare=6")
    assert plan["current"]["cost"] == pytest.approx((90 + 6) / 3)
    hours = {name: one["gpu_hours"] for name, one in plan["gpu_types"].items()}
    assert plan["cost"] == pytest.approx(3 * hours["h100"] + hours["spare"])


@pytest.mark.parametrize(
    ("reference", "used", "is_told"),
    [("llama-70b-4xh100", "llama-8b-h200", False), ("llama-8b-h200", "llama-70b-4xh100", True)],
)
def test_scale_max_is_told_to_bind_by_the_speed_of_the_type_in_use(reference, used, is_told):
    command = ["vllm", "serve", "-tp", "{gpus}", "--port", "{port}"]
    model = {"profile": reference, "profiles": {"a": used}, "replicas": {"command": command}}
    configure({"types": {"a": {"price": 1}}}, chat=model | {"scale": {"max": 4}}, code=model)
    plan = planned(f"--peak-replicas=chat={3 if is_told else 5}")
    assert any("above its scale.max" in note for note in plan["notes"]) is is_told


def test_models_are_matched_by_their_other_names_and_the_rest_is_told():
    names = ["gpt-4o-mini", "hosted_vllm/Qwen/Coder", "chat", "old", "<b>claude"]
    Path("spend.csv").write_text(
        as_csv([spend_log(10 * n + 3, name, 100, 10) for n, name in enumerate(names)])
    )
    urls = {"urls": ["http://127.0.0.1:1", "http://127.0.0.1:2"]}
    configure(chat={"aliases": ["gpt-4o-mini"]}, code={"served_name": "Qwen/Coder", "replicas": urls})
    plan = planned("--rename=old=chat", "--have=chat=3", "--report=plan.html", log="spend.csv")
    assert {name: model["requests"] for name, model in plan["models"].items()} == {"chat": 3, "code": 1}
    assert plan["current"]["gpus"] == (3 + 2) * 4
    assert plan["notes"][0].startswith("Left out 1 requests")
    page = Path("plan.html").read_text()
    assert "&lt;b&gt;claude" in page
    assert page.count("<svg") == 5


def test_prometheus_shows_the_fleet_of_today():
    result = [one for pod in "abc" for one in replica(range(0, 600, 60), instance=pod)]
    Path("answer.json").write_text(json.dumps({"data": {"resultType": "matrix", "result": result}}))
    assert planned(log="answer.json")["current"]["gpus"] == pytest.approx(12)


def test_with_no_config_the_terminal_has_the_answer_and_what_it_rests_on():
    told = " ".join(run("rates.csv", "--cold-start=chat=5m").stdout.split())
    for words in (
        "Sized for the peak",
        "Mon 2 Mar 2026 08:00 UTC chat",
        "But it misses the on-time target of chat.",
        "that start in 300 s",
        "No profile is given for chat, code",
    ):
        assert words in told


def test_replay_takes_the_model_from_the_config_and_flags_override_it():
    def replayed(*flags):
        result = run(
            "rates.csv",
            "--config=t.yaml",
            "--model=chat",
            "--policy=tidegate",
            "--json",
            *flags,
            command="replay",
        )
        return json.loads(result.stdout)["policies"]["tidegate"]

    configure(chat={"scale": {"max": 9, "schedules": [{"min": 8, "days": ["mon"]}]}})
    assert replayed()["on_time"] > 0.999
    assert replayed("--min=9")["gpu_hours"] == pytest.approx(36 / 3)
    assert replayed()["gpu_hours"] == pytest.approx(planned()["models"]["chat"]["gpu_hours"], rel=0.05)
    assert "several models" in run("rates.csv", command="replay").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one LOG"),
        (["rates.csv", "./rates.csv"], "given twice"),
        (["rates.csv", "--last=1d"], "only with the address of a Prometheus"),
        (["rates.csv", "--have=cht=3"], "MODEL=REPLICAS for chat, code"),
        (["rates.csv", "--have=8", "--have=chat=3"], "give either"),
        (["rates.csv", "--cold-start=cht=3s"], "'cht' is not among"),
        (["rates.csv", "--rename=cht=chat"], "--rename names 'cht'"),
        (["rates.csv", "--price=nan"], "zero or more"),
        (["rates.csv", "--columns=tme=a"], "KEY=VALUE"),
        (["rates.csv", "--columns=model=Route"], "no column is named 'Route'"),
        (["other=rates.csv"], "'other' is not among them"),
        (["rates.csv", "--config=t.yaml", "--report=t.yaml"], "different files"),
        (["rates.csv", "--config=rates.csv"], "a config is a mapping"),
        (["http://127.0.0.1:port"], "not a URL"),
    ],
)
def test_a_wrong_call_says_what_to_change(arguments, message):
    result = run(*arguments)
    assert result.exit_code in (1, 2)
    assert message in " ".join(result.stderr.split())


def test_a_model_whose_log_is_shorter_is_not_a_silent_saving():
    rows = [
        f"{MONDAY_8 + 600 * n:.0f},{model},1,100,5\n"
        for model, count in (("chat", 6), ("code", 2))
        for n in range(count)
    ]
    Path("short.csv").write_text(RATES + "".join(rows))
    (note,) = planned(log="short.csv")["notes"]
    assert note.startswith("code has no traffic for 40")


def test_exports_that_overlap_are_refused_and_two_gateways_logs_are_added():
    for name, times in (("a", range(0, 120, 2)), ("overlap", range(60, 180, 2)), ("peer", range(1, 120, 2))):
        Path(f"{name}.csv").write_text(as_csv([spend_log(at, "chat", 100 + at, 10) for at in times]))
    assert "the same 30 requests to chat" in run("a.csv", "overlap.csv", "--config=t.yaml").stderr
    assert planned("peer.csv", log="a.csv")["models"]["chat"]["requests"] == 120


def test_taking_one_model_from_a_log_says_what_is_left_out():
    assert "leaves out its traffic to 'code'" in planned(log="chat=rates.csv")["notes"][0]


def long_and_short_prompts():
    """Two requests a second, for two minutes. Every other one has a long prompt."""
    rows = [f"{MONDAY_8 + n / 2},chat,{30_000 if n % 2 else 500},100\n" for n in range(240)]
    Path("requests.csv").write_text("time_s,model,input_tokens,output_tokens\n" + "".join(rows))
    return "requests.csv"


def configure_prefill(**changes):
    replicas = {"command": ["vllm", "serve", "-tp", "4", "--port", "{port}"]}
    configure(chat={"prefill": {"replicas": replicas, "scale": {"max": 30}} | changes})


def test_it_gives_the_ratio_of_the_roles_and_says_when_they_would_not_help():
    split = planned(log=long_and_short_prompts())["prefill"]["chat"]
    assert split["long_share"] == pytest.approx(0.5) and split["ratio"] > 1
    assert split["prefill_replicas"] > split["decode_replicas"] >= 1
    assert f"{split['ratio']:.2f} to 1" in run("requests.csv", "--config=t.yaml").stdout
    assert "Separate prefill would not help chat" in run("chat=rates.csv", "--config=t.yaml").stdout


def test_prefill_replicas_are_replayed_on_the_long_prompts_and_counted():
    mixed = planned(log=long_and_short_prompts())
    configure_prefill()
    plan = planned("--cold-start=chat=30s", "--have=chat=1", "--have=chat:prefill=3", log="requests.csv")
    decode, prefill = plan["models"]["chat"], plan["models"]["chat:prefill"]
    assert (decode["requests"], prefill["requests"], prefill["cold_start_s"]) == (240, 120, 30)
    assert decode["gpu_hours"] < mixed["gpu_hours"] / 2 < prefill["gpu_hours"]
    assert decode["first_token_s"] == {} and prefill["first_token_s"]["p50"] > 2
    assert plan["current"]["gpus"] == 16 and plan["prefill"] == mixed["prefill"]


@pytest.mark.parametrize(("log", "long_share"), [("requests.csv", 0.5), ("chat=rates.csv", 1)])
def test_a_peak_scales_both_roles_alike(log, long_share):
    long_and_short_prompts()
    configure_prefill(min_tokens=1000)
    own, scaled = (planned(*flags, log=log) for flags in ([], ["--peak-replicas=12"]))
    requests = scaled["models"]["chat"]["requests"]
    assert requests > 1.5 * own["models"]["chat"]["requests"]
    assert scaled["models"]["chat:prefill"]["requests"] == pytest.approx(long_share * requests, rel=0.1)
    assert scaled["prefill"]["chat"]["prefill_replicas"] > own["prefill"]["chat"]["prefill_replicas"]
    assert "follows that of chat" in run(log, "--config=t.yaml", "--peak-replicas=chat:prefill=2").stderr


def test_prefill_replicas_that_no_prompt_reaches_are_named():
    configure_prefill(min_tokens=50_000)
    plan = planned(log=long_and_short_prompts())
    assert list(plan["models"]) == ["chat"] and plan["prefill"]["chat"]["benefit"] == "none"
    assert any("no traffic for chat:prefill" in note for note in plan["notes"])
