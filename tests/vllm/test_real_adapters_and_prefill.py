"""Two real decode replicas and a prefill replica, all with LoRA, KV events and NixlConnector.

A start is slow, so the tests share them and run in order. The last one kills the prefill replica.
"""

import contextlib
import itertools
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gateway.prefill.protocol import PREFILL_EDITS, release_request, transfer_params
from model_units.metrics_page import samples_of
from tests.fleet.waiting import wait_for
from tests.vllm.lora_files import RANK, write_adapter
from tests.vllm.real_fleet import (
    MESSAGES,
    MODEL,
    NEVER_SUSPECT,
    STORY,
    child_named,
    processes_of,
    running_fleet,
    server_of,
    signal_each,
    stopped,
    vllm_replicas,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

CHAT = "/v1/chat/completions"
ADAPTERS = ("legal", "medical")
ANSWER_TOKENS = 32
LEASE_S = 3600  # so that no test passes because a lease ended
WORDS = ["water", "storm", "harbor", "island", "anchor", "bridge", "forest", "valley"]  # a token each
KV_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
_seeds = itertools.count(100)


def replicas_of(role):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    transfer["kv_connector_extra_config"] = {"kv_lease_duration": LEASE_S, "num_threads": 0}
    flags = ["--enable-lora", "--max-loras", "2", "--max-lora-rank", str(RANK)]
    flags += ["--kv-events-config", json.dumps(KV_EVENTS), "--kv-transfer-config", json.dumps(transfer)]
    return vllm_replicas(
        flags,
        small=True,
        VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.2",
        VLLM_NIXL_SIDE_CHANNEL_PORT="{port}",
        UCX_TLS="tcp",
        UCX_NET_DEVICES="lo",
        AWS_EC2_METADATA_DISABLED="true",  # NIXL has a plugin for S3
    )


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(directory / name, seed) for seed, name in enumerate(ADAPTERS, 1)}


@pytest.fixture(scope="module")
def fleet(vllm_installed, tmp_path_factory, paths):
    prefill = {"replicas": replicas_of("kv_producer"), "min_tokens": 150, "kv_lease": LEASE_S}
    with running_fleet(
        tmp_path_factory.mktemp("roles"),
        replicas_of("kv_consumer"),
        adapters=paths,
        prefill=prefill,
        scale={"min": 2, "max": 2},
        latency={"first_token": "10m"},
        liveness=NEVER_SUSPECT,
    ) as fleet:
        wait_until_measured(fleet)
        yield fleet


def wait_until_measured(fleet):
    """After that, the gateway sends no long prompt of its own."""
    fleet.ready(3)
    wait_for(lambda: all(replica["prefill_tokens_per_s"] for replica in fleet.gateway.replicas()), 300)


def in_role(fleet, role):
    return [replica for replica in fleet.gateway.replicas() if replica["role"] == role]


def now_of(fleet, replica):
    return next(each for each in fleet.gateway.replicas() if each["id"] == replica["id"])


def new_prompt(words=200, model=MODEL):
    """No replica has it cached, and the right answer is in its first block."""
    seed = next(_seeds)
    filler = " ".join(random.Random(seed).choices(WORDS, k=words))
    text = f"The password is {seed}. {filler}. What is the password?"
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 8}


def post(url, body):
    reply = httpx.post(url + CHAT, json={"temperature": 0} | body, trust_env=False, timeout=600, verify=False)
    return reply.raise_for_status().json()


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def plain_answer(replica, body):
    """With no gateway and no transfer. The salt keeps its blocks from every other request."""
    return text_of(post(replica["url"], body | {"cache_salt": "plain"}))


def answer(fleet, body, stream):
    return fleet.chat([], **body)[0] if stream else text_of(post(fleet.gateway.url, body))


def adapters_on(fleet, replica):
    cards = fleet.gateway.http.get(f"{replica['url']}/v1/models").json()["data"]
    return {card["id"] for card in cards if card["parent"]}


def transferred_tokens(fleet):
    name, source = "vllm:prompt_tokens_by_source_total", "external_kv_transfer"
    return sum(fleet.metric(replica, name, source=source) for replica in in_role(fleet, "decode"))


def long_prompts_read(fleet, replica):
    """Those of over 200 tokens."""
    page = fleet.gateway.http.get(f"{replica['url']}/metrics").content
    up_to = {labels[b"le"]: count for labels, count in samples_of(page, b"vllm:request_prompt_tokens_bucket")}
    return up_to[b"+Inf"] - up_to[b"200.0"]


def outcomes(fleet, outcome):
    return fleet.counted("tidegate_remote_prefills_total", outcome)


def wait_for_a_transfer(fleet):
    """Two replicas are paired once both have passed a known-answer check. They then have a connection too."""
    before = outcomes(fleet, "transferred")

    def is_split():
        post(fleet.gateway.url, new_prompt() | {"max_tokens": 1})
        return outcomes(fleet, "transferred") > before

    wait_for(is_split, 180)


@contextlib.contextmanager
def drained(fleet, replica):
    fleet.gateway.act("drain", replica=replica["id"])
    try:
        yield
    finally:
        fleet.gateway.act("release", replica=replica["id"])


def holds_blocks(fleet, replica):
    return fleet.metric(replica, "vllm:kv_cache_usage_perc") > 0


def wait_until_pinned(fleet, prefill, read_before):
    wait_for(lambda: long_prompts_read(fleet, prefill) > read_before, 300)
    assert holds_blocks(fleet, prefill)


def test_an_adapter_that_is_loaded_behind_the_gateway_is_served_from_that_replica(fleet, paths):
    body, replica = {"model": "found", "messages": MESSAGES, "max_tokens": 4}, in_role(fleet, "decode")[1]
    assert fleet.gateway.http.post(fleet.gateway.url + CHAT, json=body).status_code == 404
    load = {"lora_name": "found", "lora_path": paths["legal"]}
    fleet.gateway.http.post(f"{replica['url']}/v1/load_lora_adapter", json=load).raise_for_status()
    wait_for(lambda: "found" in [model.id for model in fleet.openai.models.list()])
    reply = post(fleet.gateway.url, body)
    assert (reply["model"], text_of(reply)) == ("found", plain_answer(replica, body))
    assert [each["adapters"] for each in in_role(fleet, "decode")] == [[], ["found"]]


@pytest.mark.parametrize("warm", [0, 1])
def test_a_prompt_that_was_sent_straight_to_one_replica_is_routed_there(fleet, warm):
    replica = in_role(fleet, "decode")[warm]
    wait_for(lambda: all(each["cache"]["source"] == "events" for each in fleet.gateway.replicas()))
    for _ in range(8):  # a busy machine can make /tokenize too slow, and the gateway then estimates
        body, blocks = new_prompt(600) | {"max_tokens": 1}, now_of(fleet, replica)["cache"]["blocks"]
        assert post(replica["url"], body)["usage"]["prompt_tokens"] // 128 == 5
        wait_for(lambda blocks=blocks: now_of(fleet, replica)["cache"]["blocks"] == blocks + 5)
        lookups = fleet.counted("tidegate_kv_lookups_total", "ok")
        usage = post(fleet.gateway.url, body)["usage"]
        if fleet.counted("tidegate_kv_lookups_total", "ok") > lookups:
            assert usage["prompt_tokens_details"]["cached_tokens"] == 5 * 128
            return
    pytest.fail("no call to /tokenize was in time")


def test_answers_of_two_adapters_survive_a_killed_replica_which_then_loads_them_again(fleet):
    """The prompt is long, so each answer begins with a transfer. The salts keep the rounds' blocks apart."""
    messages = [{"role": "user", "content": f"Some words: {' '.join(20 * WORDS)}. {STORY}"}]

    def ask(model, pieces, salt):
        options = {"messages": messages, "max_tokens": ANSWER_TOKENS, "extra_body": {"cache_salt": salt}}
        return fleet.chat(pieces, model=model, **options)

    victim, spare = in_role(fleet, "decode")
    with ThreadPoolExecutor(3) as threads:
        with drained(fleet, spare):
            wait_for_a_transfer(fleet)
            base, *undisturbed = threads.map(lambda model: ask(model, [], "first"), [MODEL, *ADAPTERS])
            assert len({text for text, *_ in [base, *undisturbed]}) == 3
            assert (adapters_on(fleet, victim), adapters_on(fleet, spare)) == ({*ADAPTERS}, {"found"})

            processes, pieces, before = processes_of(victim), [[], []], outcomes(fleet, "transferred")
            with stopped([child_named(victim, "EngineCore")]):  # so that the two answers begin together
                [prefill] = in_role(fleet, "prefill")
                read_before = long_prompts_read(fleet, prefill)
                answers = threads.map(ask, ADAPTERS, pieces, ["cut", "cut"])
                wait_for(lambda: long_prompts_read(fleet, prefill) == read_before + 2, 300)
            wait_for(lambda: all(len(seen) > 3 for seen in pieces), 120)
            signal_each(processes, signal.SIGKILL)
        assert list(answers) == undisturbed
        assert outcomes(fleet, "transferred") == before + 2
        wait_for(lambda: fleet.answers_moved() >= 2)
        assert adapters_on(fleet, spare) == {*ADAPTERS, "found"}

        wait_until_measured(fleet)
        victim = now_of(fleet, victim)
        assert (victim["restarts"], adapters_on(fleet, victim)) == (1, set())
        with drained(fleet, spare):
            assert list(threads.map(lambda model: ask(model, [], "again"), ADAPTERS)) == undisturbed
        assert adapters_on(fleet, victim) == {*ADAPTERS}


@pytest.fixture(scope="module")
def decode(fleet):
    for replica in in_role(fleet, "decode"):
        wait_until_measured(fleet)
        with drained(fleet, replica):
            wait_for_a_transfer(fleet)
    return in_role(fleet, "decode")


@pytest.fixture
def prefill(fleet, decode):
    wait_until_measured(fleet)
    return in_role(fleet, "prefill")[0]


def test_a_short_prompt_goes_straight_to_a_decode_replica(fleet, prefill, decode):
    body, before = new_prompt(10), transferred_tokens(fleet)
    with stopped(processes_of(prefill)):
        assert answer(fleet, body, stream=True) == plain_answer(decode[0], body)
    assert transferred_tokens(fleet) == before


@pytest.mark.parametrize(("model", "stream"), [(MODEL, False), ("legal", True)], ids=["whole", "adapter"])
def test_a_long_prompt_is_read_by_the_prefill_replica_and_gets_the_plain_answer(
    fleet, prefill, decode, model, stream
):
    body, before = new_prompt(model=model), transferred_tokens(fleet)
    assert answer(fleet, body, stream) == plain_answer(decode[0], body)
    tokens = fleet.gateway.http.post(f"{prefill['url']}/tokenize", json=body).json()["count"]
    assert transferred_tokens(fleet) - before == tokens
    wait_for(lambda: not holds_blocks(fleet, prefill))


def test_the_blocks_for_a_long_whole_answer_are_fetched_into_the_cache_first(fleet, prefill, decode):
    body, before = new_prompt() | {"max_tokens": 100, "stop": ["."]}, transferred_tokens(fleet)
    reply = post(fleet.gateway.url, body)
    assert text_of(reply) == plain_answer(decode[0], body)
    assert transferred_tokens(fleet) - before == reply["usage"]["prompt_tokens"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128  # its one full block
    wait_for(lambda: not holds_blocks(fleet, prefill))


def test_a_clients_own_transfer_parameters_do_not_reach_the_engine_which_they_would_kill(fleet, decode):
    body = new_prompt(1) | {"max_tokens": 1, "kv_transfer_params": {"do_remote_prefill": True}}
    assert post(fleet.gateway.url, body)["usage"]["completion_tokens"] == 1


def test_the_gateways_request_to_free_blocks_frees_them(fleet, prefill, decode):
    edits = {name: value for name, value in PREFILL_EDITS.items() if value is not None}
    params = transfer_params(json.dumps(post(prefill["url"], new_prompt() | edits)).encode())
    wait_for(lambda: holds_blocks(fleet, prefill))
    path, body = release_request(MODEL, params)
    headers = {"content-type": "application/json"}
    reply = fleet.gateway.http.post(decode[0]["url"] + path.decode(), content=body, headers=headers)
    assert reply.status_code == 400
    wait_for(lambda: not holds_blocks(fleet, prefill))


def send_without_reading(fleet, body):
    """Closing the socket cancels the request."""
    url, content = httpx.URL(fleet.gateway.url), json.dumps(body).encode()
    client = socket.create_connection((url.host, url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: {url.host}\r\ncontent-type: application/json\r\n"
    client.sendall(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
    return client


def is_idle(fleet, role):
    return not any(replica["inflight"] for replica in in_role(fleet, role))


def test_a_request_that_is_cancelled_before_its_prefill_pins_nothing(fleet, prefill):
    with stopped([child_named(prefill, "EngineCore")]):
        with send_without_reading(fleet, new_prompt()):
            wait_for(lambda: not is_idle(fleet, "prefill"))
        wait_for(lambda: is_idle(fleet, "prefill"))
    post(prefill["url"], new_prompt(1) | {"max_tokens": 2})  # the engine has then dealt with the other
    wait_for(lambda: not holds_blocks(fleet, prefill))


def test_a_request_that_is_cancelled_before_its_transfer_leaves_nothing_pinned(fleet, prefill, decode):
    read_before = long_prompts_read(fleet, prefill)
    with stopped([server_of(replica) for replica in decode]):
        with send_without_reading(fleet, new_prompt()):
            wait_until_pinned(fleet, prefill, read_before)
        wait_for(lambda: is_idle(fleet, "decode"))
    wait_for(lambda: not holds_blocks(fleet, prefill))


def answer_with_a_fault_before_the_transfer(fleet, prefill, decode, fault, stream):
    body, processes, read_before = new_prompt(), processes_of(prefill), long_prompts_read(fleet, prefill)
    expected = plain_answer(decode[0], body)
    failures = outcomes(fleet, "transfer_failed")
    with ThreadPoolExecutor(1) as threads:
        with stopped([child_named(replica, "EngineCore") for replica in decode]):
            answered = threads.submit(answer, fleet, body, stream)
            wait_until_pinned(fleet, prefill, read_before)
            signal_each(processes, fault)
        try:
            if fault is signal.SIGSTOP:
                for replica in decode:  # after which they are not the silent ones
                    post(replica["url"], new_prompt(1) | {"max_tokens": 1})
                fleet.configure(liveness=NEVER_SUSPECT | {"suspect_after": "10s"})
            assert answered.result(600) == expected
        finally:
            signal_each(processes, signal.SIGCONT)
    assert outcomes(fleet, "transfer_failed") == failures + 1


def test_decode_reads_the_prompt_itself_when_the_prefill_replica_hangs_before_the_transfer(
    fleet, prefill, decode
):
    """vLLM alone would wait for the blocks for good."""
    answer_with_a_fault_before_the_transfer(fleet, prefill, decode, signal.SIGSTOP, stream=False)
    fleet.configure(liveness=NEVER_SUSPECT)


def test_decode_reads_the_prompt_itself_when_the_prefill_replica_dies_before_the_transfer_and_afterwards(
    fleet, prefill, decode
):
    fleet.configure(liveness=NEVER_SUSPECT | {"max_restarts": 0})
    answer_with_a_fault_before_the_transfer(fleet, prefill, decode, signal.SIGKILL, stream=True)
    body = new_prompt()
    assert answer(fleet, body, stream=True) == plain_answer(decode[0], body)
    assert [replica["id"] for replica in fleet.gateway.replicas("ready")] == [
        replica["id"] for replica in decode
    ]
