"""Routing on KV events, through the gateway, over simulated replicas."""

import asyncio
import contextlib
import time
from collections import deque

import httpx
import pytest

from fleet.replica import State
from gateway.kv_events import discovery, driver, reported_cache, subscriber
from gateway.settings import TenantSettings
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until
from tests.gateway.rig import CHAT, chat, code_of, key, post, rig, tenants_named
from tests.tidegate.whole_gateway import gateway_for, model_at
from tidegate.config.file import make_config

_TLS = httpx.create_ssl_context()
TEMPLATE_TOKENS = 16  # one block, with which every chat begins
ENDLESS = {"stream": True, "max_tokens": 5000, "ignore_eos": True}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(driver, "_REVIEW_S", 0.01)
    monkeypatch.setattr(driver, "_LOOK_UP_S", 60)
    monkeypatch.setattr(discovery, "_FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(subscriber, "_GATHER_S", 0)
    monkeypatch.setattr(reported_cache, "_REPORT_S", 0.01)


class PublishingReplica(SimulatedReplica):
    """`on_tokenize(request, connection)` answers /tokenize in its place."""

    def __init__(self, **options):
        super().__init__(**{"speed": 1000, "kv_events": True} | options)
        self.on_tokenize, self.tokenized = None, 0

    def _answer(self, request, connection):
        self.tokenized += request.path == "/tokenize"
        if request.path == "/tokenize" and self.on_tokenize:
            self.on_tokenize(request, connection)
        else:
            super()._answer(request, connection)


def text(name, words=1000):
    return f"{name} " + "more text " * (words // 2)


async def directly(server, body, path=CHAT, rank=0):
    """Behind the gateway's back."""
    async with httpx.AsyncClient(trust_env=False, verify=_TLS, timeout=60) as http:
        response = await http.post(server.url + path, json=body, headers={"x-data-parallel-rank": str(rank)})
        assert response.status_code == 200


@contextlib.asynccontextmanager
async def following(*servers, **settings):
    """Two replicas by default. Each rank has stored a first block, as it would have for a probe."""
    async with rig(*(servers or (PublishingReplica(), PublishingReplica())), **settings) as run:
        run.router, run.kv = run.model.admission.router, run.model.kv_events
        for server, replica in zip(run.servers, run.replicas, strict=True):
            replica.traits.dp_ranks = ranks = server.options.engines
            replica.traits.takes_dp_rank = ranks > 1
            run.router.update(replica)
        task = asyncio.create_task(run.kv.run())
        try:
            for index, server in enumerate(run.servers):
                if server.options.kv_events:
                    await start_publishing(run, index)
            yield run
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


async def start_publishing(run, index):
    server, loads = run.servers[index], run.router.loads[run.replicas[index]]
    for load in loads:
        await directly(server, chat(text("probe", 20)), rank=load.dp_rank)
    await until(lambda: run.router.reported.usable().keys() >= set(loads) and run.kv.live)


def status(run, index):
    return run.kv.status(run.replicas[index])


def subscribers(run, index):
    return run.kv._replicas[run.replicas[index]].ranks


async def warm(run, index, body, **how):
    await directly(run.servers[index], body, **how)
    await caught_up(run)


async def caught_up(run):
    ranks = [
        pair
        for index, server in enumerate(run.servers)
        for pair in zip(subscribers(run, index), server.cores, strict=server.options.kv_events)
    ]
    await until(lambda: all(rank._next == core.publisher._sequence for rank, core in ranks))


async def route(run, body, path=CHAT, **how):
    """The replica and rank that it goes to, and the tokens that it is taken to have cached there."""
    await caught_up(run)
    run.router.affinity.news = placed = deque()
    assert (await run.http.post(path, json=body, **how)).status_code == 200
    [(reservation, load)] = placed
    return run.replicas.index(load.replica), load.dp_rank, reservation.cached_tokens


async def reported(run):
    """Waits until the estimate no longer speaks for any prompt."""
    caches = [run.router.affinity.cache_of(load) for load in run.router.reported.usable()]
    await until(lambda: all(cache.reported_tokens == cache.written_tokens for cache in caches))


async def test_a_prompt_goes_where_it_was_warmed_behind_the_gateways_back():
    async with following() as run:
        for name, index in enumerate((1, 1, 0)):
            await warm(run, index, chat(text(name)))
            went_to, _, cached = await route(run, chat(text(name)))
            assert went_to == index and cached >= 992 and cached % 16 == 0


async def test_a_prompt_goes_to_the_rank_that_holds_it():
    async with following(PublishingReplica(engines=3, first_rank=9)) as run:
        for name, rank in enumerate((2, 2, 0)):
            await warm(run, 0, chat(text(name)), rank=rank)
            assert (await route(run, chat(text(name))))[:2] == (0, rank)


async def test_a_prompt_that_was_evicted_no_longer_counts_as_cached():
    async with following(*(PublishingReplica(kv_tokens=1500) for _ in range(2))) as run:
        index, _, _ = await route(run, chat(text("a")))
        assert (await route(run, chat(text("a"))))[2] > 500
        for name in "bc":
            await warm(run, index, chat(text(name, 1440), max_tokens=1))
        await reported(run)
        assert (await route(run, chat(text("a"))))[2] < 100


async def test_a_hybrid_model_is_taken_to_hold_only_what_the_estimate_also_has():
    async with following() as run:
        for index in (0, 1):
            subscribers(run, index)[0].index.hybrid = True
        await warm(run, 1, chat(text("a")))
        assert (await route(run, chat(text("a"))))[2] == 0
        await reported(run)
        assert (await route(run, chat(text("a"))))[2] > 500


async def test_one_versions_tokens_are_not_looked_up_in_anothers_cache():
    async with following() as run:
        await warm(run, 1, chat(text("a")))
        run.router.affinity.news = placed = deque()
        await run.http.post(CHAT, json=chat(text("a")))
        [(reservation, load)], reported_caches = placed, run.router.reported
        assert reported_caches.cached_tokens(reservation, reservation.blocks, {})[load] >= 992
        load.replica.version = "2"
        assert reported_caches.cached_tokens(reservation, reservation.blocks, {load: 5.0})[load] == 5.0


async def test_a_prompt_that_is_placed_and_not_yet_stored_attracts_its_followers():
    async with following() as run:
        for server in run.servers:
            server.inject("hang")
        for count in range(1, 4):
            await run.raw(post(chat(text("a", 4000), stream=True)))
            await until(lambda count=count: run.model.pool.demand.inflight == count)
            await asyncio.sleep(0.05)  # the events are overdue, but the prompt has not been read
        first, *followers = run.model.requests
        assert all(each.blocks and each.load is first.load and each.cached_tokens for each in followers)


@pytest.mark.parametrize(("buffer_steps", "gaps"), [(100, ("events", 1, 0)), (1, ("estimate", 0, 1))])
async def test_after_a_gap_that_cannot_be_repaired_the_estimate_is_used(buffer_steps, gaps):
    servers = PublishingReplica(), PublishingReplica(kv_events_config={"buffer_steps": buffer_steps})
    async with following(*servers) as run:
        await warm(run, 1, chat(text("a")))
        servers[1].inject("drop_events")
        await directly(servers[1], None, "/reset_prefix_cache")
        servers[1].heal()
        await directly(servers[1], chat(text("b", 40)))
        await until(lambda: (s := status(run, 1)) and (s.source, s.repaired_gaps, s.lost_gaps) == gaps)
        assert (await route(run, chat(text("a"))))[2] == TEMPLATE_TOKENS


async def test_a_restart_that_the_gateway_did_not_notice_empties_the_index():
    async with following() as run:
        await warm(run, 1, chat(text("a")))
        run.servers[1].close()
        await until(lambda: "no connection" in (status(run, 1).reason or ""))
        await run.servers[1].start()
        await start_publishing(run, 1)
        assert status(run, 1).source == "events" and status(run, 1).blocks < 5
        assert (await route(run, chat(text("a"))))[2] == TEMPLATE_TOKENS


async def test_a_replica_that_is_removed_is_no_longer_followed():
    async with following() as run:
        [kept], [gone] = subscribers(run, 0), subscribers(run, 1)
        run.model.pool.remove(run.replicas[1], "the test says so", 0.0)
        await until(lambda: gone.unusable)
        assert list(run.router.reported.usable().values()) == [kept]


async def test_a_replica_without_events_keeps_its_estimate_beside_one_with_them():
    async with following(PublishingReplica(), PublishingReplica(kv_events=False)) as run:
        await until(lambda: status(run, 1).reason == "it publishes no KV events")
        run.move(0, State.SUSPECT)
        assert await route(run, chat(text("a"))) == (1, 0, 0)
        run.move(0, State.READY)
        await warm(run, 0, chat(text("b")))
        assert [(await route(run, chat(text(name))))[0] for name in "aabb"] == [1, 1, 0, 0]
        assert [server.tokenized for server in run.servers] == [4, 0]


async def test_replicas_that_list_the_same_publisher_are_both_estimated(monkeypatch):
    async with following() as run:
        run.servers[1].cores[0].publisher.config = run.servers[0].cores[0].publisher.config
        monkeypatch.setattr(discovery, "_ASK_AGAIN_S", 0.05)
        await until(lambda: not run.kv.live and all("same host" in status(run, i).reason for i in (0, 1)))


async def test_salted_blocks_count_only_for_the_same_salt():
    async with following() as run:
        await warm(run, 1, chat(text("a"), cache_salt="ours"))
        assert (await route(run, chat(text("a"))))[2] == TEMPLATE_TOKENS
        assert (await route(run, chat(text("a"), cache_salt="theirs")))[2] == 0
        index, _, cached = await route(run, chat(text("a"), cache_salt="ours"))
        assert index == 1 and cached >= 992


async def test_an_adapters_blocks_count_only_for_that_adapter():
    paths = {"legal": "/adapters/legal", "medical": "/adapters/medical"}
    servers = [PublishingReplica(max_loras=2, runtime_lora=True, lora_modules=paths) for _ in range(2)]
    async with following(*servers, adapters=paths) as run:
        run.gateway.catalog.index_aliases()
        await warm(run, 1, chat(text("a"), model="legal"))
        index, _, cached = await route(run, chat(text("a"), model="legal"))
        assert index == 1 and cached >= 992
        assert (await route(run, chat(text("a"), model="medical")))[2] == 0
        assert (await route(run, chat(text("a"))))[2] == TEMPLATE_TOKENS


async def test_messages_and_responses_are_looked_up_as_their_chat():
    async with following() as run:
        await warm(run, 1, chat(text("a")))
        index, _, cached = await route(run, chat(text("a")), "/v1/messages")
        assert index == 1 and cached >= 992
        await reported(run)
        index, _, cached = await route(run, {"model": "sim", "input": text("a")}, "/v1/responses")
        assert index == 1 and cached >= 992


async def test_token_ids_short_prompts_and_a_single_replica_need_no_call():
    async with following() as run:
        body = {"model": "sim", "prompt": list(range(300, 1301)), "max_tokens": 1}
        await warm(run, 1, body, path="/v1/completions")
        assert await route(run, body, "/v1/completions") == (1, 0, 992)
        await route(run, chat(text("short", 100)))
        run.move(0, State.SUSPECT)
        await route(run, chat(text("long")))
        assert [server.tokenized for server in run.servers] == [0, 0]


@pytest.mark.parametrize("failure", ["silence", "error", "garbage", "cut"])
async def test_when_tokenize_fails_the_estimate_is_used_and_the_replica_rests(failure, monkeypatch):
    monkeypatch.setattr("gateway.kv_events.tokenize._REST_S", 600)
    monkeypatch.setattr(driver, "_LOOK_UP_S", 0.01 if failure == "silence" else 60)
    async with following() as run:
        for server in run.servers:
            server.on_tokenize = {
                "silence": lambda request, connection: None,
                "error": lambda request, connection: connection.respond(500),
                "garbage": lambda request, connection: connection.respond(200, {"tokens": "a"}),
                "cut": lambda request, connection: connection.transport.abort(),
            }[failure]
        index, _, _ = await route(run, chat(text("a")))
        for _ in range(2):
            again, _, cached = await route(run, chat(text("a")))
            assert again == index and cached > 500
        assert run.kv.outcomes == {"ok": 0, "failed": 2, "skipped": 1}


async def test_calls_are_capped_and_clients_that_leave_during_them_settle():
    async with following(tenants=tenants_named("a", quota=100)) as run:
        for server in run.servers:
            server.on_tokenize = lambda request, connection: None
        for _ in range(8):
            await run.raw(post(chat(text("a")), headers="authorization: Bearer a\r\n"))
        await until(lambda: [server.tokenized for server in run.servers] == [4, 4])
        assert (await run.http.post(CHAT, json=chat(text("b")), headers=key("a"))).status_code == 200
        for writer in run.writers:
            writer.close()
        await run.settled()
        assert run.model.stats.requests == {(0, "ok"): 1, (0, "client_left"): 8}
        quota, used = run.gateway.tenants.by_name["a"].quota, run.gateway.tenants.by_name["a"].accounts["sim"]
        assert quota.left(time.monotonic()) >= 100 - used.units - 1e-9
        assert not run.kv._calls._running


async def test_a_request_that_is_refused_costs_no_call():
    async with following(tenants=tenants_named("a", requests_per_minute=1)) as run:
        await route(run, chat(text("a")), headers=key("a"))
        assert code_of(await run.http.post(CHAT, json=chat(text("a")), headers=key("a")))[0] == 429
        assert sum(server.tokenized for server in run.servers) == 1


async def test_a_key_that_is_revoked_during_the_look_up_gets_no_slot():
    async with following(tenants=tenants_named("a", "b")) as run:
        held = []
        for server in run.servers:
            server.on_tokenize = lambda request, connection: held.append(connection)
        call = asyncio.create_task(run.http.post(CHAT, json=chat(text("a")), headers=key("a")))
        await until(lambda: held)
        run.gateway.configure_tenants({"b": TenantSettings(**tenants_named("b")["b"])})
        held[0].respond(200, {"tokens": [1] * 600})
        assert (await call).status_code == 401
        assert run.model.pool.demand.arrived == 0
        await run.settled()


async def test_look_ups_stop_when_tokenize_gives_other_tokens_than_the_replicas_store():
    async with following(*(PublishingReplica(speed=0.5) for _ in range(2))) as run:
        for server in run.servers:
            server.on_tokenize = lambda request, connection: connection.respond(200, {"tokens": [1] * 600})
        for name in range(4):
            await run.raw(post(chat(text(name), **ENDLESS)))
        await until(lambda: not run.kv.live)
        assert "/tokenize" in status(run, 0).reason


async def test_the_whole_gateway_shows_what_routing_uses_and_a_reload_turns_it_off(tmp_path):
    async with (
        PublishingReplica() as first,
        SimulatedReplica(speed=1000) as second,
        gateway_for(tmp_path, {"sim": model_at(first, second)}) as run,
        httpx.AsyncClient(base_url=run.admin_url, trust_env=False, verify=_TLS) as admin,
    ):
        kv, replicas = run.service.models["sim"].model.kv_events, run.service.models["sim"].pool.replicas
        await directly(first, chat(text("a")))
        await until(lambda: kv.live and "no KV" in kv.status([*replicas.values()][1]).reason)
        shown = (await admin.get("/api/status")).json()["models"]["sim"]["replicas"]
        assert [each["cache"]["source"] for each in shown] == ["events", "estimate"]
        page = (await admin.get("/metrics")).text
        for replica, in_use in zip(replicas, (1.0, 0.0), strict=True):
            assert f'tidegate_kv_events_in_use{{model="sim",replica="{replica}"}} {in_use}' in page

        [rank] = run.service.models["sim"].model.admission.router.reported.usable().values()
        models = {"sim": model_at(first, second, kv_events=False)}
        await run.service.configure(make_config(run.document | {"models": models}))
        await until(lambda: not kv.live and rank.unusable)
        assert {kv.status(replica).reason for replica in replicas.values()} == {"`kv_events` is off"}


@pytest.mark.parametrize("holder", ["decode", "prefill"])
async def test_either_roles_events_count_even_with_one_decode_replica(tmp_path, holder):
    async with (
        PublishingReplica(kv_connector=True, kv_events=holder == "decode") as decode,
        PublishingReplica(kv_connector=True, kv_events=holder == "prefill") as prefill,
    ):
        urls = [decode.url, {"url": prefill.url, "role": "prefill"}]
        async with (
            gateway_for(tmp_path, {"sim": {"replicas": {"urls": urls}}}) as run,
            httpx.AsyncClient(base_url=run.url, trust_env=False, verify=_TLS, timeout=60) as http,
        ):
            model, body = run.service.gateway.models["sim"], chat(text("a", 5000))
            server, role = (decode, model) if holder == "decode" else (prefill, model.prefill)
            router, publisher = role.admission.router, server.cores[0].publisher
            replicas = [*model.pool.replicas.values(), *model.prefill.pool.replicas.values()]
            await until(lambda: all(replica.vouched_at for replica in replicas))  # or they are not paired
            await directly(server, body)
            [rank] = (await until(router.reported.usable)).values()
            await until(lambda: model.kv_events.live and rank._next == publisher._sequence)
            router.affinity.news = placed = deque()
            assert (await http.post(CHAT, json=body)).status_code == 200
            assert placed[0][0].cached_tokens >= 4992
            assert decode.tokenized == 1 and not (holder == "decode" and decode.remote_prefills)
