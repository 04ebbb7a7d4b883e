"""Prefill apart from decode, behind the whole gateway."""

import asyncio
import contextlib
import json

import anthropic
import httpx
import pytest

from fleet.known_answer import KnownAnswer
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
            lambda: all(
                r.traits.prefill_tokens_per_s and r.vouched_at
                for pool in run.pools
                for r in pool.replicas.values()
            )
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


@pytest.mark.parametrize(("stream", "tokens"), [(True, 8), (False, 8), (False, 100)])
async def test_a_request_that_a_live_decode_replica_does_not_take_is_withdrawn_within_the_lease(
    tmp_path, stream, tokens
):
    async with split(tmp_path) as run:
        run.model.kv_transfer = run.model.kv_transfer.model_copy(update={"kv_lease_s": 2.0})
        [decoder], body = run.decoders, chat(LONG, max_tokens=tokens)
        take = decoder._answer
        decoder._answer = lambda seen, session: b"remote_block_ids" in seen.raw or take(seen, session)
        assert await answer(run, body, stream) == right_answer(body)
        assert "transferred" not in outcomes(run)


async def test_blocks_whose_reply_comes_long_after_it_was_due_are_not_used(tmp_path):
    async with split(tmp_path) as run:
        run.model.kv_transfer = run.model.kv_transfer.model_copy(update={"kv_lease_s": 1.0})
        take, later = run.prefill._answer, asyncio.get_running_loop().call_later
        run.prefill._answer = lambda seen, session: later(
            1.5 * (LONG.encode() in seen.raw), take, seen, session
        )
        assert await answer(run, chat(LONG), stream=True) == right_answer(chat(LONG))
        assert outcomes(run) == {"prefill_failed": 1}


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
        # The replica sees the closed connection a moment after the gateway has given up its place.
        active = run.prefill.cores[0].active
        await until(lambda: not any(g.params.body.get("kv_transfer_params") for g in active))
        await until(lambda: not run.prefill.pinned)
        assert not any(g.params.body.get("kv_transfer_params") for g in active)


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


def alerts(run):
    return [e.reason for e in run.service.journal.recent if e.evidence.get("alert") == "no_kv_transfer"]


@pytest.mark.parametrize("lacking", [["prefill"], ["decode"], ["prefill", "decode"]])
async def test_a_replica_without_the_connector_is_reported_and_nothing_is_pinned(tmp_path, lacking):
    async with split(tmp_path, **{role: {"kv_connector": False} for role in lacking}) as run:
        assert await answer(run, chat(LONG), stream=False) == right_answer(chat(LONG))
        assert "does not run NixlConnector" in alerts(run)[0] and not run.prefill.pinned


async def test_a_prefill_replica_that_answers_the_known_prompts_differently_is_not_used(tmp_path):
    async with split(tmp_path) as run:
        [replica] = run.pools[1].replicas.values()
        replica.traits.known_answers = (KnownAnswer(("other",)),) * 3
        await answer(run, chat(LONG), stream=False)
        assert outcomes(run) == {"other_weights": 1} and "known prompts" in alerts(run)[0]


async def test_transfers_that_keep_failing_are_paused_and_reported(tmp_path):
    async with split(tmp_path) as run:
        run.decoders[0].inject("fail_transfer")
        for number in range(5):
            await answer(run, chat(f"{number} {LONG}"), stream=True)
        assert outcomes(run) == {"transfer_failed": 3, "paused": 2} and "keep failing" in alerts(run)[0]


async def test_a_long_whole_answer_has_its_blocks_fetched_by_a_request_for_one_token(tmp_path):
    async with split(tmp_path) as run:
        body, [decoder] = chat(LONG, max_tokens=100), run.decoders
        response = await run.client.chat.completions.create(**body)
        assert response.choices[0].message.content == right_answer(body)
        sent = [json.loads(seen.raw) for seen in decoder.received if LONG.encode() in seen.raw]
        assert [(each["max_tokens"], "kv_transfer_params" in each) for each in sent] == [
            (1, True),
            (100, False),
        ]
        assert decoder.cores[0].batcher.cache_hits > 0.9 * response.usage.prompt_tokens
        assert outcomes(run) == {"transferred": 1}


async def test_a_pause_of_a_model_holds_for_both_roles(tmp_path):
    async with split(tmp_path) as run:
        await run.http.post(f"{run.admin_url}/api/pause", json={"model": "sim"})
        assert [pool.paused for pool in run.pools] == [True, True]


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
        ({"replicas": URLS, "prefill": {"replicas": URLS}}, "the same replicas"),
        ({"replicas": URLS, "prefill": {"min_tokens": 5}}, "needs its own `replicas`"),
        ({"replicas": {"urls": [*URLS["urls"], PREFILL_URL]}, "prefill": {"replicas": COMMAND}}, "not both"),
        ({"replicas": COMMAND, "prefill": {"replicas": COMMAND}, "rollout": {}}, "cannot match the versions"),
        ({"replicas": URLS, "prefill": {"replicas": COMMAND}, "engine": "sglang"}, "run vLLM"),
    ],
)
def test_roles_that_cannot_work_are_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        make_config({"models": {"sim": model}})
