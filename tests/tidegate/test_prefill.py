"""Prefill apart from decode, behind the whole gateway."""

import asyncio
import contextlib

import anthropic
import httpx
import pytest

from fleet.replica import State
from loadtests.engine import SimulatedReplica, expected_answer
from loadtests.engine.options import Options
from tests.fleet.waiting import until
from tests.gateway.rig import CHAT, chat, code_of, sdk
from tests.tidegate.whole_gateway import gateway_for
from tidegate.config.file import ConfigError, make_config

LONG = "A long prompt that takes a while to read. " * 400
ADAPTERS = {"legal": "/adapters/legal"}


def right_answer(body):
    return expected_answer(body, options=Options(lora_modules=ADAPTERS)).text


@contextlib.asynccontextmanager
async def split(tmp_path, decoders=1, prefill=None, decode=None, entry=None, **model):
    options = {"kv_connector": True, "speed": 20, "max_loras": 1, "runtime_lora": True}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        reader = await enter(SimulatedReplica(**options | (prefill or {})))
        servers = [await enter(SimulatedReplica(**options | (decode or {}))) for _ in range(decoders)]
        urls = [*(server.url for server in servers), {"url": reader.url, "role": "prefill"} | (entry or {})]
        run = await enter(gateway_for(tmp_path, {"sim": {"replicas": {"urls": urls}} | model}))
        run.http = await enter(httpx.AsyncClient(base_url=run.url, trust_env=False, timeout=60))
        run.client, run.prefill, run.decoders = await enter(sdk(run.url)), reader, servers
        run.model, run.pools = (
            run.service.gateway.models["sim"],
            [m.pool for m in run.service.models.values()],
        )
        await until(
            lambda: all(r.traits.prefill_tokens_per_s for pool in run.pools for r in pool.replicas.values())
        )
        yield run
        await until(lambda: not any(pool.demand.inflight for pool in run.pools))


async def answer(run, body, stream):
    if not stream:
        return (await run.client.chat.completions.create(**body)).choices[0].message.content
    chunks = [chunk async for chunk in await run.client.chat.completions.create(**body, stream=True)]
    assert sum(chunk.choices[0].delta.role is not None for chunk in chunks) == 1
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def outcomes(run):
    return dict(+run.model.stats.remote_prefills)


def reads_long_prompt(server):
    return any(LONG.encode() in seen.raw for seen in server.received)


@pytest.mark.parametrize("stream", [True, False])
async def test_only_a_long_uncached_prompt_goes_to_a_prefill_replica(tmp_path, stream):
    async with split(tmp_path) as run:
        for body in (chat("Short"), chat(LONG), chat(LONG + "And more.")):
            assert await answer(run, body, stream) == right_answer(body)
        assert outcomes(run) == {"transferred": 1}
        assert (run.decoders[0].remote_prefills, run.prefill.pinned) == (1, 0)


async def test_each_role_has_its_own_units_and_the_tenant_pays_for_both(tmp_path):
    async with split(tmp_path) as run:
        await answer(run, chat(LONG, max_tokens=2), stream=True)
        await until(lambda: all(pool.demand.settled_units for pool in run.pools))
        decode, prefill = (pool.demand.arrived_units for pool in run.pools)
        paid = run.service.gateway.tenants.by_name["anonymous"].accounts["sim"].units
        assert decode < prefill / 10
        assert paid == pytest.approx(decode + prefill, rel=0.3)


async def test_messages_and_adapters_are_split_too(tmp_path):
    async with split(tmp_path, adapters=ADAPTERS) as run:
        body = chat(LONG, model="legal")
        assert await answer(run, body, stream=True) == right_answer(body)
        async with anthropic.AsyncAnthropic(base_url=run.url, api_key="none", max_retries=0) as client:
            body = chat("Other. " + LONG)
            message = await client.messages.create(
                model="sim", messages=body["messages"], max_tokens=8, extra_body={"temperature": 0}
            )
        assert message.content[0].text == right_answer(body)
        assert outcomes(run) == {"transferred": 2}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("fault", "outcome"), [("fail_transfer", "transfer_failed"), ("hang", "prefill_failed")]
)
async def test_decode_reads_the_prompt_when_the_prefill_side_fails(tmp_path, fault, outcome, stream):
    async with split(tmp_path, liveness={"suspect_after": 2}, continuation={"enabled": False}) as run:
        (run.decoders[0] if fault == "fail_transfer" else run.prefill).inject(fault)
        assert await answer(run, chat(LONG), stream) == right_answer(chat(LONG))
        assert outcomes(run) == {outcome: 1}
        assert not run.model.stats.moves


async def test_decode_reads_the_prompt_when_no_prefill_replica_is_left(tmp_path):
    async with split(tmp_path) as run:
        run.prefill.inject("kill")
        for body in (chat(LONG), chat("Other. " + LONG)):
            assert await answer(run, body, stream=True) == right_answer(body)
        assert outcomes(run).keys() <= {"prefill_failed", "no_room"}


@pytest.mark.parametrize("stream", [True, False])
async def test_blocks_are_not_used_once_their_lease_may_have_ended(tmp_path, stream):
    async with split(tmp_path, prefill={"kv_lease_s": 2}) as run:
        run.model.kv_transfer = run.model.kv_transfer.model_copy(update={"kv_lease_s": 2.0})
        run.decoders[0].inject("block_api", seconds=3)
        assert await answer(run, chat(LONG), stream) == right_answer(chat(LONG))
        assert "transferred" not in outcomes(run)


async def test_the_answer_goes_on_when_its_decode_replica_dies(tmp_path):
    async with split(tmp_path, decoders=2, decode={"speed": 1}) as run:
        body, texts = chat(LONG, max_tokens=100), []
        async for chunk in await run.client.chat.completions.create(**body, stream=True):
            texts.append(chunk.choices[0].delta.content or "")
            if len(texts) == 5:
                next(filter(reads_long_prompt, run.decoders)).inject("kill")
        assert "".join(texts) == right_answer(body)


@pytest.mark.parametrize("speed", [0.3, 0.001], ids=["as it ends", "long before its end"])
async def test_a_request_that_is_cancelled_in_its_prefill_leaves_no_blocks_pinned(tmp_path, speed):
    async with split(tmp_path, prefill={"kv_lease_s": 3600}) as run:
        await until(lambda: not run.prefill.running)
        run.prefill.inject("slow", factor=20 / speed)
        call = asyncio.create_task(run.http.post(CHAT, json=chat(LONG)))
        await until(lambda: reads_long_prompt(run.prefill))
        call.cancel()
        await until(lambda: not run.pools[1].demand.inflight)
        await until(lambda: not run.prefill.pinned)
        assert not any(g.params.body.get("kv_transfer_params") for g in run.prefill.cores[0].active)


async def test_blocks_that_the_decode_replica_never_got_are_freed_through_another(tmp_path):
    async with split(tmp_path, decoders=2, prefill={"kv_lease_s": 3600}) as run:
        run.prefill.cores[0].stop()
        call = asyncio.create_task(answer(run, chat(LONG), stream=True))
        await until(lambda: reads_long_prompt(run.prefill))
        [held] = [replica for replica in run.pools[0].replicas.values() if replica.inflight]
        next(server for server in run.decoders if server.url == held.url).inject("kill")
        run.prefill.cores[0].resume()
        assert await call == right_answer(chat(LONG))
        await until(lambda: not run.pools[1].demand.inflight and not run.prefill.pinned)


async def test_a_prefill_replica_of_another_version_is_not_used(tmp_path):
    async with split(tmp_path, entry={"version": "2"}) as run:
        assert await answer(run, chat(LONG), stream=False) == right_answer(chat(LONG))
        assert not reads_long_prompt(run.prefill)


async def test_a_prefill_replica_without_the_connector_is_reported(tmp_path):
    async with split(tmp_path, prefill={"kv_connector": False}) as run:
        assert await answer(run, chat(LONG), stream=False) == right_answer(chat(LONG))
        assert [e for e in run.service.journal.recent if e.evidence.get("alert") == "no_kv_transfer"]


async def test_clients_cannot_name_the_prefill_replicas_and_operators_can(tmp_path):
    async with split(tmp_path) as run:
        assert code_of(await run.http.post(CHAT, json=chat(model="sim:prefill"))) == (404, "model_not_found")
        assert [card["id"] for card in (await run.http.get("/v1/models")).json()["data"]] == ["sim"]
        models = (await run.http.get(f"{run.admin_url}/api/status")).json()["models"]
        roles = {name: [replica["role"] for replica in model["replicas"]] for name, model in models.items()}
        assert roles == {"sim": ["decode"], "sim:prefill": ["prefill"]}


async def test_a_reload_takes_the_prefill_replicas_away_and_brings_them_back(tmp_path):
    async with split(tmp_path) as run:
        plain = {"models": {"sim": {"replicas": {"urls": [run.decoders[0].url]}}}}
        await run.service.configure(make_config(run.document | plain))
        assert await answer(run, chat(LONG), stream=False) == right_answer(chat(LONG))
        assert not reads_long_prompt(run.prefill)
        await run.service.configure(make_config(run.document))
        await until(lambda: run.model.prefill.pool.in_state(State.READY))


URLS, COMMAND = {"urls": ["http://127.0.0.1:1"]}, {"command": ["serve", "{port}"]}
PREFILL_URL = {"url": "http://127.0.0.1:2", "role": "prefill"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"replicas": {"urls": [PREFILL_URL]}}, "need others that decode"),
        ({"replicas": URLS, "prefill": {"min_tokens": 5}}, "needs its own `replicas`"),
        ({"replicas": {"urls": [*URLS["urls"], PREFILL_URL]}, "prefill": {"replicas": COMMAND}}, "not both"),
        ({"replicas": COMMAND, "prefill": {"replicas": COMMAND}, "rollout": {}}, "cannot match the versions"),
        ({"replicas": URLS, "prefill": {"replicas": COMMAND}, "engine": "sglang"}, "run vLLM"),
    ],
)
def test_roles_that_cannot_work_are_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        make_config({"models": {"sim": model}})
