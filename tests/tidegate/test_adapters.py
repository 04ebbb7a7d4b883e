"""LoRA adapters behind the whole gateway."""

import asyncio
import contextlib
import functools

import httpx
import pytest

from fleet.endpoint import Endpoint
from fleet.replica import State
from loadtests.engine import SimulatedReplica, expected_answer
from loadtests.engine.options import Options
from tests.fleet.waiting import until
from tests.gateway.rig import CHAT, chat, code_of, key, sdk, tenants_named
from tests.tidegate.whole_gateway import gateway_for, model_at
from tidegate.config.file import ConfigError, make_config
from tidegate.config.quick import upstream_models
from tidegate.doctor.finding import Result
from tidegate.doctor.replica_checks import check_replica
from tidegate.doctor.replica_client import ReplicaClient

PATHS = {"legal": "/adapters/legal", "medical": "/adapters/medical"}


def right_answer(body):
    return expected_answer(body, options=Options(lora_modules=PATHS)).text


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def loads_on(server):
    return sum(seen.path == "/v1/load_lora_adapter" for seen in server.received)


@contextlib.asynccontextmanager
async def serving(tmp_path, replicas=1, server=None, tenants=None, **model):
    options = {"max_loras": 2, "runtime_lora": True, "speed": 100} | (server or {})
    async with contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(SimulatedReplica(**options)) for _ in range(replicas)]
        models = {"sim": model_at(*servers, **model)}
        run = await stack.enter_async_context(gateway_for(tmp_path, models, tenants=tenants or {}))
        run.http = await stack.enter_async_context(
            httpx.AsyncClient(base_url=run.url, trust_env=False, timeout=60)
        )
        run.servers, run.pool = servers, run.service.models["sim"].pool
        yield run


async def tell(server, route, **fields):
    async with httpx.AsyncClient(trust_env=False) as http:
        (await http.post(f"{server.url}/v1/{route}_lora_adapter", json=fields)).raise_for_status()


async def test_an_adapter_is_loaded_once_and_only_where_it_is_needed(tmp_path):
    async with serving(tmp_path, replicas=3, adapters=PATHS) as run:
        body = chat(model="legal")
        for response in await asyncio.gather(*(run.http.post(CHAT, json=body) for _ in range(4))):
            assert (text_of(response), response.json()["model"]) == (right_answer(body), "legal")
        assert sorted(map(loads_on, run.servers)) == [0, 0, 1]
        assert text_of(await run.http.post(CHAT, json=chat())) != right_answer(body)


async def test_adapters_are_followed_as_they_come_and_go(tmp_path):
    async with serving(tmp_path, replicas=2) as run:
        body = chat(model="legal")
        assert code_of(await run.http.post(CHAT, json=body)) == (404, "model_not_found")
        await tell(run.servers[1], "load", lora_name="legal", lora_path=PATHS["legal"])
        for _ in range(3):
            assert text_of(await run.http.post(CHAT, json=body)) == right_answer(body)
        cards = (await run.http.get("/v1/models")).json()["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("sim", None), ("legal", "sim")]
        await tell(run.servers[1], "unload", lora_name="legal")
        assert (await run.http.post(CHAT, json=body)).status_code in (404, 503)
        assert code_of(await run.http.post(CHAT, json=body)) == (404, "model_not_found")


async def test_an_adapter_that_a_replica_has_lost_is_loaded_again(tmp_path):
    async with serving(tmp_path, adapters=PATHS) as run:
        body, [server] = chat(model="legal"), run.servers
        await run.http.post(CHAT, json=body)
        await tell(server, "unload", lora_name="legal")
        assert text_of(await run.http.post(CHAT, json=body)) == right_answer(body)
        server.inject("kill")
        await until(lambda: not run.pool.in_state(State.READY))
        server.heal()
        assert text_of(await run.http.post(CHAT, json=body)) == right_answer(body)


async def test_a_404_is_retried_though_another_request_has_loaded_the_adapter_again(tmp_path):
    async with serving(tmp_path, adapters=PATHS) as run:
        body, client = chat(model="legal"), run.service.gateway.models["sim"].adapter_client
        await run.http.post(CHAT, json=body)
        await tell(run.servers[0], "unload", lora_name="legal")

        async def read_after_another_has_reloaded_it(replica):
            await tell(run.servers[0], "load", lora_name="legal", lora_path=PATHS["legal"], load_inplace=True)

        client.read_list = read_after_another_has_reloaded_it
        assert text_of(await run.http.post(CHAT, json=body)) == right_answer(body)


async def test_a_cut_answer_goes_on_with_its_adapter_on_a_replica_that_lacked_it(tmp_path):
    async with (
        serving(tmp_path, replicas=2, server={"speed": 1}, adapters=PATHS) as run,
        sdk(run.url) as client,
    ):
        body, texts = chat(model="medical", max_tokens=120), []
        async for chunk in await client.chat.completions.create(**body, stream=True):
            texts.append(chunk.choices[0].delta.content or "")
            if len(texts) == 5:
                next(server for server in run.servers if loads_on(server)).inject("kill")
        assert "".join(texts) == right_answer(body)
        assert list(map(loads_on, run.servers)) == [1, 1]


@pytest.mark.parametrize(
    ("server", "path", "cause"),
    [
        ({}, "/adapters/missing", "No adapter found"),
        ({"runtime_lora": False}, "/adapters/legal", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"lora_modules": {"legal": "/elsewhere"}}, "/adapters/legal", "other weights"),
    ],
)
async def test_an_adapter_that_cannot_be_had_gets_an_error_that_says_why(tmp_path, server, path, cause):
    async with serving(tmp_path, replicas=2, server=server, adapters={"legal": path}) as run:
        response = await run.http.post(CHAT, json=chat(model="legal"))
        assert code_of(response) == (503, "adapter_unavailable") and cause in response.text
        assert len(run.pool.in_state(State.READY)) == 2


async def test_a_request_waits_in_the_gateway_for_an_adapter_slot_and_the_base_model_passes(tmp_path):
    async with serving(tmp_path, server={"max_loras": 1, "speed": 1}, max_loras=8, adapters=PATHS) as run:
        long = asyncio.create_task(
            run.http.post(CHAT, json=chat(model="legal", max_tokens=50_000, ignore_eos=True))
        )
        await until(lambda: run.pool.demand.inflight)
        other = asyncio.create_task(run.http.post(CHAT, json=chat(model="medical")))
        await until(lambda: run.pool.demand.queued)
        assert text_of(await run.http.post(CHAT, json=chat())) == right_answer(chat())
        assert (await run.http.post("/tokenize", json={"model": "medical", "prompt": "a"})).status_code == 200
        assert not any(b"medical" in seen.raw for seen in run.servers[0].received)
        long.cancel()
        assert text_of(await other) == right_answer(chat(model="medical"))


async def test_a_name_that_replicas_have_from_different_paths_is_served_from_one(tmp_path):
    async with serving(tmp_path, replicas=3) as run:
        for server, path in zip(run.servers, (PATHS["legal"], "/other", PATHS["legal"]), strict=True):
            await tell(server, "load", lora_name="legal", lora_path=path)
        for replica in run.pool.replicas.values():
            await run.service.gateway.models["sim"].adapter_client.read_list(replica)
        await until(lambda: all(replica.adapters.paths for replica in run.pool.replicas.values()))
        bodies = [chat(f"Question {number}", model="legal") for number in range(9)]
        assert [text_of(await run.http.post(CHAT, json=body)) for body in bodies] == list(
            map(right_answer, bodies)
        )
        assert [e for e in run.service.journal.recent if e.evidence.get("alert") == "adapter_conflict"]


async def test_a_request_waits_out_a_slow_load_that_makes_its_replica_suspect(tmp_path):
    async with serving(tmp_path, replicas=2, adapters=PATHS, liveness={"suspect_after": 1}) as run:
        for server in run.servers:
            server._answer = functools.partial(stall_on_load, server, server._answer)
        call = asyncio.create_task(run.http.post(CHAT, json=chat(model="legal")))
        await until(
            lambda: any(r.adapters.loading and r.state is State.SUSPECT for r in run.pool.replicas.values())
        )
        await asyncio.sleep(0.3)
        server, sent_while = next(server for server in run.servers if loads_on(server)), []
        replica = next(replica for replica in run.pool.replicas.values() if replica.url == server.url)
        generate = server._generate

        def note_state(request, connection):
            if b'"legal"' in request.raw:
                sent_while.append(replica.state)
            generate(request, connection)

        server._generate = note_state
        server.heal()
        assert text_of(await call) == right_answer(chat(model="legal"))
        assert sum(map(loads_on, run.servers)) == 1
        assert sent_while == [State.READY]  # from a replica that is still suspect, it could be moved


def stall_on_load(server, answer, seen, session):
    if seen.path == "/v1/load_lora_adapter" and not hasattr(server, "stalled"):
        server.stalled = True
        server.inject("block_api", seconds=600)
        server._unread.append((seen, session))
    else:
        answer(seen, session)


async def test_a_model_that_has_an_adapters_name_falls_back_to_the_base(tmp_path):
    async with SimulatedReplica(max_loras=1, lora_modules=PATHS, speed=100) as server:
        models = {"sim": model_at(server), "legal": model_at(server, served_name="legal", fallback=["sim"])}
        async with gateway_for(tmp_path, models) as run, sdk(run.url) as client:
            await until(lambda: "legal" in run.service.gateway.models["sim"].adapters.names)
            async with httpx.AsyncClient(base_url=run.admin_url, trust_env=False) as admin:
                await admin.post("/api/drain", json={"model": "legal", "replica": server.url})
            reply = await client.chat.completions.create(**chat(model="legal"))
            assert reply.choices[0].message.content == right_answer(chat())


@pytest.mark.parametrize(
    ("options", "results"),
    [
        ({"max_loras": 2, "runtime_lora": True, "kv_connector": True}, [Result.OK, Result.OK]),
        ({"max_loras": 2}, [Result.PROBLEM, Result.PROBLEM]),
    ],
)
async def test_the_doctor_tells_whether_a_replica_loads_adapters_and_transfers_kv(options, results):
    async with SimulatedReplica(speed=100, **options) as server:
        client = ReplicaClient(server.url, Endpoint("sim"), 256, loads_adapters=True, transfers_kv=True)
        found = {check.check: check.result for check in await check_replica(client, fill=False)}
        assert [found["adapters"], found["kv_transfer"]] == results


async def test_rights_and_usage_are_by_adapter(tmp_path):
    tenants = tenants_named("lawyer", models=["legal"]) | tenants_named("base", models=["sim"])
    server = {"lora_modules": PATHS}
    async with serving(tmp_path, server=server, tenants=tenants, adapters={"legal": None}) as run:
        await until(lambda: all(replica.adapters.paths for replica in run.pool.replicas.values()))
        statuses = {
            (tenant, model): (
                await run.http.post(CHAT, json=chat(model=model), headers=key(tenant))
            ).status_code
            for tenant in tenants
            for model in ("sim", "legal", "medical")
        }
        assert {pair for pair, status in statuses.items() if status != 403} == {
            ("lawyer", "legal"),
            ("base", "sim"),
        }
        accounts = run.service.gateway.tenants.by_name["lawyer"].accounts
        assert {name: account.requests for name, account in accounts.items()} == {"legal": 1}
        listed = (await run.http.get("/v1/models", headers=key("lawyer"))).json()["data"]
        assert [card["id"] for card in listed] == ["legal"]


async def test_an_upstreams_adapters_share_their_base_models_slots():
    async with SimulatedReplica(max_loras=2, lora_modules=PATHS) as server:
        assert list(await asyncio.to_thread(upstream_models, [server.url], None)) == ["sim"]


async def test_a_reload_cannot_give_a_name_other_weights(tmp_path):
    async with serving(tmp_path, adapters=PATHS) as run:
        changed = {"models": {"sim": model_at(*run.servers, adapters={"legal": "/adapters/legal-2"})}}
        with pytest.raises(ConfigError, match="a new name"):
            await run.service.configure(make_config(run.document | changed))


@pytest.mark.parametrize("name", ["sim", "other", "gpt"])
def test_an_adapter_needs_a_name_of_its_own(name):
    model = {"replicas": {"urls": ["http://127.0.0.1:1"]}}
    with pytest.raises(ConfigError, match="already a name"):
        make_config(
            {"models": {"sim": model | {"adapters": {name: "/a"}}, "other": model | {"aliases": ["gpt"]}}}
        )
