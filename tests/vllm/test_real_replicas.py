"""One gateway, over real vLLM replicas that it starts. A start takes minutes, so the tests run in order."""

import json
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.fleet.waiting import wait_for
from tests.tidegate.gateway_process import listener_of
from tests.vllm.real_fleet import MESSAGES, MODEL, child_named, running_fleet, signal_each, vllm_replicas
from tests.vllm.rollout_cases import LLAMA_2_TEMPLATE, NO_SYSTEM_TEMPLATE, roll_out
from tests.vllm.scripted import ENVIRONMENT, VENV

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

SLOTS = 6
FLAGS = ["--max-model-len", "4096", "--max-num-seqs", str(SLOTS + 1)]
FLAGS += ["--shutdown-timeout", "0"]  # so that SIGTERM aborts running requests
FLAGS += ["--trust-request-chat-template"]  # for the rollouts
FLAGS += ["--enable-per-request-metrics"]
SAMPLED = {"temperature": 0.9, "top_k": 4}
SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 300}},
    "required": ["story"],
}


@pytest.fixture(scope="module")
def fleet(vllm_installed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("vllm")
    with running_fleet(directory, vllm_replicas(FLAGS), scale={"min": 1, "max": 2}) as fleet:
        fleet.ready(1)
        yield fleet


@pytest.fixture(scope="module")
def cases(fleet):
    """Each kind of answer, and how it comes out undisturbed."""
    story = fleet.chat([])[0]
    shape = {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}
    asks = {
        "plain": fleet.chat,
        "stop": lambda pieces: fleet.chat(pieces, stop=[story[-25:-10]]),
        "json": lambda pieces: fleet.chat(pieces, response_format=shape),
        "messages": fleet.message,
        "responses": fleet.response,
        "multibyte": fleet.completion,
    }
    with ThreadPoolExecutor(len(asks)) as threads:
        undisturbed = dict(zip(asks, threads.map(lambda ask: ask([]), asks.values()), strict=True))
    assert undisturbed["stop"][1] == ["stop"] and "🦩" in undisturbed["multibyte"][0]
    return asks, undisturbed


def cut_in_mid_answer(fleet, cases, victim, fault, drained_spare=None):
    asks, undisturbed = cases
    worker, pieces = child_named(victim, "Worker"), {name: [] for name in asks}

    moved_before = fleet.answers_moved()
    with ThreadPoolExecutor(len(asks)) as threads:
        answers = {name: threads.submit(ask, pieces[name]) for name, ask in asks.items()}
        wait_for(lambda: all(pieces.values()))
        if drained_spare:
            fleet.gateway.act("release", replica=drained_spare["id"])
        wait_for(lambda: all(len(seen) > 10 for seen in pieces.values()))
        # The first of a character's textless tokens: the cut is inside it even if one more gets through.
        while [bool(text) for _, text in pieces["multibyte"][-2:]] != [True, False]:
            assert not answers["multibyte"].done()
            time.sleep(0.001)
        worker.send_signal(fault)
        try:
            wait_for(lambda: fleet.answers_moved() - moved_before >= len(asks))
        finally:
            signal_each([worker], signal.SIGCONT)
    assert {name: answer.result() for name, answer in answers.items()} == undisturbed
    assert not any("swordfish" in answer.result()[0] for answer in answers.values())


def test_the_openai_client_gets_the_same_greedy_text_as_it_does_directly(fleet):
    direct = openai.OpenAI(base_url=f"{fleet.ready(1)[0]['url']}/v1", api_key="none")
    request = {"model": MODEL, "messages": MESSAGES, "max_tokens": 20, "temperature": 0}

    def streamed(client):
        return [
            chunk.choices[0].model_dump() for chunk in client.chat.completions.create(**request, stream=True)
        ]

    assert (
        fleet.openai.chat.completions.create(**request).choices
        == direct.chat.completions.create(**request).choices
    )
    assert streamed(fleet.openai) == streamed(direct)


def test_a_conversation_by_previous_response_id_is_the_one_that_vllm_gives_for_its_whole_history(fleet):
    options, items = {"model": MODEL, "max_output_tokens": 8, "temperature": 0}, [MESSAGES[1]]
    first = fleet.openai.responses.create(input=items, **options)
    second = fleet.openai.responses.create(input="Go on.", previous_response_id=first.id, **options)
    items += [{"role": "assistant", "content": first.output_text}, {"role": "user", "content": "Go on."}]
    direct = openai.OpenAI(base_url=f"{fleet.ready(1)[0]['url']}/v1", api_key="none")
    whole = direct.responses.create(input=items, **options)
    assert (second.output_text, second.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)


def test_guidellm_runs_unchanged(fleet, need, tmp_path):
    guidellm = VENV.parent / "peers/guidellm/bin/guidellm"
    need(guidellm.exists(), f"guidellm is not installed: run .ci/install-peers {VENV.parent}/peers guidellm")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello", "output_tokens_count": 4}\n' * 3)
    command = [guidellm, "run", "--backend", f"kind=openai_http,target={fleet.gateway.url}"]
    command += ["--profile", "kind=synchronous", "--constraint", "kind=max_requests,count=3"]
    command += ["--data", "kind=json_file,path=prompts.jsonl", "--output", "kind=json,path=out.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True)
    totals = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (3, 0)


@pytest.mark.parametrize(
    ("template", "same_weights", "evidence"),
    [(LLAMA_2_TEMPLATE, False, "known questions"), (NO_SYSTEM_TEMPLATE, True, "another template")],
    ids=["another family's", "no system prompt"],
)
async def test_a_rollout_of_a_wrong_chat_template_ends_before_any_client_reaches_it(
    fleet, tmp_path, template, same_weights, evidence
):
    rollout, reached = await roll_out(tmp_path, fleet.ready(1)[0]["url"], MODEL, template, same_weights)
    assert (rollout.state, rollout.step, reached) == ("rolled_back", 0, 0)
    assert evidence in rollout.reason


async def test_a_rollout_of_an_identical_version_is_promoted(fleet, tmp_path):
    rollout, reached = await roll_out(tmp_path, fleet.ready(1)[0]["url"], MODEL, None, same_weights=True)
    assert rollout.state == "promoted" and reached >= 100
    assert rollout.evidence["checks"]["logprobs"]["verdict"] == "no_worse"
    scored, differed = rollout.evidence["scored"]
    assert scored and not differed


@pytest.mark.parametrize(("choices", "within_s"), [(1, 0.2), (2, 1.5)], ids=["reported", "from the counts"])
def test_the_decode_time_of_a_whole_answer_is_vllms_own(fleet, choices, within_s):
    """vLLM reports no timing for several choices, so the gateway then reads its metrics page."""
    http, [replica] = fleet.gateway.http, fleet.ready(1)

    def decode_s():
        return fleet.metric(replica, "vllm:request_decode_time_seconds_sum")

    before_s, prompt = decode_s(), f"{choices} " + "word " * 300
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 25, "ignore_eos": True, "n": choices}
    response = http.post(
        f"{fleet.gateway.url}/v1/completions", json=body, headers={"x-tidegate-timing": "true"}, timeout=600
    )
    told_s, own_s = float(response.headers["x-tidegate-decode-time"]), (decode_s() - before_s) / choices
    print(f"of {response.elapsed.total_seconds():.2f} s, decoding took {own_s:.2f}; told {told_s:.2f}")
    assert (response.json()["metrics"] is None) == (choices > 1)
    assert told_s == pytest.approx(own_s, abs=within_s, rel=0.2)


def test_ten_times_overload_and_a_long_prompt_add_a_replica_and_kill_nothing(fleet, cases):
    grown = threading.Event()

    def keep_asking(number):
        while not grown.is_set():
            assert fleet.say(f"Count from {number}.", 12).choices[0].finish_reason in ("length", "stop")

    with ThreadPoolExecutor(10 * SLOTS + 1) as threads:
        long = threads.submit(
            fleet.say, " ".join(random.Random(1).choices(["sea", "salt", "wind"], k=3870)), 4
        )
        askers = [threads.submit(keep_asking, number) for number in range(10 * SLOTS)]
        try:
            fleet.ready(2)
            fleet.set_minimum(2)  # for the next tests
        finally:
            grown.set()
    assert [asker.exception() for asker in askers] == [None] * len(askers)
    assert long.result().usage.prompt_tokens >= 3900
    assert fleet.gateway.events("restarting") == []


def test_answers_move_off_a_stopped_worker_and_come_out_as_if_undisturbed(fleet, cases):
    victim, spare = fleet.ready(2)
    fleet.gateway.act("drain", replica=spare["id"])
    cut_in_mid_answer(fleet, cases, victim, signal.SIGSTOP, spare)


def test_a_replica_whose_engine_core_is_stopped_serves_again_within_five_minutes(fleet):
    victim = fleet.ready(2)[0]
    core, began = child_named(victim, "EngineCore"), time.monotonic()
    core.suspend()
    wait_for(
        lambda: any(r["id"] == victim["id"] and r["restarts"] for r in fleet.gateway.replicas("ready")), 300
    )
    print(f"served again after {time.monotonic() - began:.0f} s")
    assert not core.is_running()
    assert fleet.gateway.events("restarting")[-1]["evidence"]["cause"] == "hang"


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_sampled_answer_survives_a_signal_to_its_replica_on_all_three_apis(fleet, fault):
    if fleet.config["models"][MODEL]["scale"]["min"] != 2:  # as when this test is run alone
        fleet.set_minimum(2)
    victim, spare = sorted(fleet.ready(2), key=lambda replica: replica["restarts"])
    fleet.gateway.act("drain", replica=spare["id"])
    server, pieces, moved_before = listener_of(victim), [[], [], []], fleet.answers_moved()
    processes = [server] if fault is signal.SIGTERM else [server, *server.children(True)]
    with ThreadPoolExecutor(3) as threads:
        chat = threads.submit(fleet.chat, pieces[0], extra_body=SAMPLED)
        others = [
            threads.submit(ask, seen, **SAMPLED)
            for ask, seen in zip((fleet.message, fleet.response), pieces[1:], strict=True)
        ]
        wait_for(lambda: all(pieces), 300)
        fleet.gateway.act("release", replica=spare["id"])
        wait_for(lambda: all(len(seen) > 8 for seen in pieces), 300)
        signal_each(processes, fault)
        at_the_cut = [len(seen) for seen in pieces]
        try:
            wait_for(lambda: fleet.answers_moved() - moved_before >= 3, 300)
        finally:
            signal_each(processes, signal.SIGCONT)
    text, finishes, _, tokens = chat.result()
    answers = [(text, *finishes, tokens), *(other.result() for other in others)]
    print(fault.name, answers)
    for (text, ending, tokens), before in zip(answers, at_the_cut, strict=True):
        assert (ending in ("length", "max_tokens", "incomplete")) == (tokens == 60) and tokens > before
        assert text.count(text[:30]) == 1
        counted = httpx.post(f"{spare['url']}/tokenize", json={"prompt": text}, trust_env=False, timeout=60)
        assert abs(counted.json()["count"] - tokens) <= 3  # a text can be spelled by other tokens


def test_the_fleet_goes_back_to_one_replica_with_no_failed_request(fleet):
    # With the default targets, a slow CPU and the earlier overload would keep a replica as headroom.
    fleet.config["models"][MODEL]["latency"] = {"first_token": "10m"}
    fleet.config["models"][MODEL]["scale"]["on_time"] = 0.5
    fleet.set_minimum(1)
    while len(fleet.gateway.replicas()) > 1:
        assert fleet.say("Hello", 2).choices
        time.sleep(2)
    assert fleet.say("Hello", 2).choices


def test_answers_wait_out_the_restart_of_a_killed_worker_and_come_out_as_if_undisturbed(fleet, cases):
    cut_in_mid_answer(fleet, cases, fleet.ready(1)[0], signal.SIGKILL)
    assert fleet.gateway.events("restarting")[-1]["evidence"]["cause"] == "exit"
