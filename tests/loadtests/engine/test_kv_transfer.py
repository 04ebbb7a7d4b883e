import asyncio

import pytest

from loadtests.engine import Fault, expected_answer
from tests.fleet.waiting import until
from tests.loadtests.engine.serving import CHAT, WORDY, cached_in, text_in

FOR_DECODE = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
RIGHT = expected_answer(WORDY)
LORA = {"max_loras": 1, "lora_modules": {"sql": "/sql"}}


async def prefilled(serve, **options):
    """A prefill replica that holds a prompt, and the request for the decode replica."""
    replica, http = await serve(kv_connector=True, **options)
    handed = (await http.post(CHAT, json=WORDY | FOR_DECODE)).json()["kv_transfer_params"]
    return replica, WORDY | {"kv_transfer_params": handed}


async def test_the_decode_replica_reads_the_prompt_and_frees_the_prefill_replicas_blocks(serve):
    prefill, body = await prefilled(serve, engines=2)
    assert (prefill.pinned, prefill.cores[0].batcher.kv_used_tokens) == (1, len(RIGHT.prompt_token_ids))
    _, http = await serve(kv_connector=True)
    answer = await http.post(CHAT, json=body)
    assert (text_in(answer), cached_in(answer)) == (RIGHT.text, 0)  # what the prefill replica had cached
    assert (prefill.pinned, prefill.cores[0].batcher.kv_used_tokens) == (0, 0)
    assert (await http.post("/sim/status", json={})).json()["remote_prefills"] == 1


async def test_the_decode_replica_computes_only_the_prompts_last_token(serve):
    _, body = await prefilled(serve)
    del body["kv_transfer_params"]["remote_prefill_cached_tokens"]  # it then reports its own figure
    _, http = await serve(kv_connector=True)
    assert cached_in(await http.post(CHAT, json=body)) == len(RIGHT.prompt_token_ids) - 1


async def test_the_token_routes_hand_over_too(serve):
    (prefill, to_prefill), (_, to_decode) = await serve(kv_connector=True), await serve(kv_connector=True)
    path, ids = "/inference/v1/generate", {"token_ids": RIGHT.prompt_token_ids}
    first = await to_prefill.post(path, json=ids | FOR_DECODE | {"sampling_params": {"max_tokens": 1}})
    rest = {"sampling_params": {"max_tokens": 8}, "kv_transfer_params": first.json()["kv_transfer_params"]}
    assert prefill.pinned == 1
    assert (await to_decode.post(path, json=ids | rest)).json()["choices"][0]["token_ids"] == RIGHT.token_ids
    assert prefill.pinned == 0


async def test_without_a_connector_the_parameters_are_ignored(serve):
    replica, http = await serve()
    assert (await http.post(CHAT, json=WORDY | FOR_DECODE)).json()["kv_transfer_params"] is None
    assert replica.pinned == 0


@pytest.mark.parametrize("mistake", ["expired", "read before", "other prompt", "other adapter"])
async def test_blocks_that_are_not_the_requests_own_give_a_wrong_answer_and_no_error(serve, mistake):
    prefill, body = await prefilled(serve, kv_lease_s=0.01 if mistake == "expired" else 30)
    decode, http = await serve(kv_connector=True, **LORA)
    if mistake == "expired":
        await until(lambda: prefill.expired_leases and not prefill.pinned)
    elif mistake == "read before":
        await http.post(CHAT, json=body)
    else:
        body |= {"model": "sql"} if mistake == "other adapter" else {"messages": WORDY["messages"] * 2}
    assert text_in(await http.post(CHAT, json=body)) != expected_answer(body, options=decode.options).text


async def test_wrong_blocks_mislead_later_requests_until_they_leave_the_cache(serve):
    prefill, body = await prefilled(serve, kv_lease_s=0.01)
    _, http = await serve(kv_connector=True)
    await until(lambda: prefill.expired_leases)
    await http.post(CHAT, json=body)
    assert text_in(await http.post(CHAT, json=WORDY)) != RIGHT.text
    await http.post("/reset_prefix_cache")
    assert [text_in(await http.post(CHAT, json=WORDY)) for _ in range(2)] == [RIGHT.text] * 2


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("cause", ["sender", "receiver", "killed", "restarted", "no address"])
async def test_a_failed_transfer_follows_the_policy(serve, policy, cause):
    prefill, body = await prefilled(serve)
    decode, http = await serve(kv_connector=True, kv_load_failure_policy=policy)
    if cause in ("sender", "receiver"):
        (prefill if cause == "sender" else decode).inject(Fault.FAIL_TRANSFER)
    elif cause == "no address":
        del body["kv_transfer_params"]["remote_host"]
    else:
        prefill.inject(Fault.KILL)
    if cause == "restarted":
        prefill.heal()
        await until(lambda: prefill.listening)
    whole, streamed = await http.post(CHAT, json=body), await http.post(CHAT, json=body | {"stream": True})
    if policy == "fail":
        assert (whole.status_code, streamed.status_code) == (500, 200)
        role, error, done = streamed.text.strip().split("\n\n")
        assert '"role":"assistant"' in role and "Internal server error" in error and done == "data: [DONE]"
    else:
        assert (text_in(whole), cached_in(whole)) == (RIGHT.text, 0)
    assert (decode.remote_prefills, decode.waiting) == (0, 0)
    assert 'failed_transfers_total{engine="0",model_name="sim"} 2.0' in (await http.get("/metrics")).text
    assert prefill.pinned == (cause not in ("killed", "restarted"))  # until the lease ends


async def test_a_read_from_a_hung_prefill_replica_waits_while_other_requests_are_answered(serve):
    prefill, body = await prefilled(serve, kv_lease_s=3600)
    decode, http = await serve(kv_connector=True, kv_load_failure_policy="recompute")
    prefill.inject(Fault.HANG)
    request = asyncio.create_task(http.post(CHAT, json=body))
    await until(lambda: decode.waiting)
    assert text_in(await http.post(CHAT, json=WORDY)) == RIGHT.text
    assert not request.done()
    prefill.heal()
    assert text_in(await request) == RIGHT.text


async def test_a_remote_prefill_without_blocks_kills_the_engine(serve):
    replica, http = await serve(kv_connector=True)
    answer = await http.post(CHAT, json=WORDY | {"kv_transfer_params": {"do_remote_prefill": True}})
    assert (answer.status_code, replica.faults) == (500, {Fault.ENGINE_DEATH})


async def test_a_refusal_by_the_decode_replica_frees_the_blocks(serve):
    prefill, body = await prefilled(serve, kv_lease_s=3600)
    _, http = await serve(kv_connector=True)
    assert (await http.post(CHAT, json=body | {"max_tokens": 10**9})).status_code == 400
    await until(lambda: not prefill.pinned)


async def test_a_hung_decode_replica_frees_the_blocks_of_an_abandoned_request_only_when_it_runs_again(serve):
    prefill, body = await prefilled(serve, kv_lease_s=3600)
    decode, http = await serve(kv_connector=True)
    decode.inject(Fault.HANG)
    request = asyncio.create_task(http.post(CHAT, json=body))
    await until(lambda: decode.waiting)
    request.cancel()
    await until(lambda: not decode.waiting)
    assert prefill.pinned == 1
    decode.heal()
    await until(lambda: not prefill.pinned)
    assert decode.cores[0].batcher.prompt_tokens == 0


async def test_a_prefill_that_is_abandoned_pins_nothing(serve):
    replica, http = await serve(kv_connector=True)
    replica.inject(Fault.HANG)
    request = asyncio.create_task(http.post(CHAT, json=WORDY | FOR_DECODE))
    await until(lambda: replica.running)
    request.cancel()
    await until(lambda: not replica.running)
    assert (replica.pinned, replica.cores[0].batcher.kv_used_tokens) == (0, 0)
