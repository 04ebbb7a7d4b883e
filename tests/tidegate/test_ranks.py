"""Data-parallel replicas behind the whole gateway."""

import asyncio

import httpx
import pytest

from fleet.replica import State
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until
from tests.gateway.rig import CHAT, chat, sdk
from tests.tidegate.whole_gateway import gateway_for, model_at

QUICK = {"suspect_after": 2}


def only_replica(run):
    [replica] = run.service.models["sim"].pool.replicas.values()
    return replica


def ranks_asked_for(server, marker):
    return [seen.headers["x-data-parallel-rank"] for seen in server.received if marker.encode() in seen.raw]


async def test_each_rank_has_its_own_slots(tmp_path):
    async with (
        SimulatedReplica(engines=3, max_num_seqs=3) as server,
        gateway_for(tmp_path, {"sim": model_at(server, max_num_seqs=3)}) as run,
        httpx.AsyncClient(base_url=run.url, trust_env=False) as http,
    ):
        body, demand = chat("fill", max_tokens=50_000, ignore_eos=True), run.service.models["sim"].pool.demand
        calls = [asyncio.create_task(http.post(CHAT, json=body)) for _ in range(8)]
        await until(lambda: demand.queued == 2 and len(ranks_asked_for(server, "fill")) == 6)
        assert sorted(ranks_asked_for(server, "fill")) == ["0", "0", "1", "1", "2", "2"]
        for call in calls:
            call.cancel()


async def test_a_prompt_goes_back_to_the_rank_that_has_it_cached(tmp_path):
    async with (
        SimulatedReplica(engines=4, speed=1000) as server,
        gateway_for(tmp_path, {"sim": model_at(server)}) as run,
        httpx.AsyncClient(base_url=run.url, trust_env=False) as http,
    ):
        for _ in range(3):
            assert (await http.post(CHAT, json=chat("long prompt " * 2000))).status_code == 200
        assert len(set(ranks_asked_for(server, "long prompt"))) == 1


@pytest.mark.parametrize("first_rank", [0, 8], ids=["internal balancing", "hybrid balancing"])
async def test_an_answer_on_a_hung_rank_goes_on_on_the_other(tmp_path, first_rank):
    async with (
        SimulatedReplica(engines=2, first_rank=first_rank) as server,
        gateway_for(tmp_path, {"sim": model_at(server, liveness=QUICK)}) as run,
        sdk(run.url) as client,
    ):
        asked, texts, replica = chat("count", max_tokens=150), [], only_replica(run)
        async for chunk in await client.chat.completions.create(**asked, stream=True):
            texts.append(chunk.choices[0].delta.content or "")
            if len(texts) == 3:
                hung = int(ranks_asked_for(server, "count")[0])
                server.inject("hang", engine=hung)
        await until(lambda: replica.state is State.SUSPECT and replica.serves_on(1 - hung))
        assert f"rank {hung}" in replica.reason
        assert "".join(texts) == (await client.chat.completions.create(**asked)).choices[0].message.content


async def test_a_hung_rank_of_a_pooling_model_is_found(tmp_path):
    async with (
        SimulatedReplica(engines=3, pooling=True, speed=100) as server,
        gateway_for(tmp_path, {"sim": model_at(server, liveness=QUICK)}) as run,
    ):
        replica = only_replica(run)
        assert (replica.traits.dp_ranks, replica.traits.takes_dp_rank) == (3, False)
        server.inject("hang", engine=1)
        await until(lambda: replica.state is State.SUSPECT)
        assert not replica.serves_on(0), "its requests cannot be kept from the hung rank"


async def test_one_rank_that_gives_garbage_fails_the_replicas_check(tmp_path):
    async with (
        SimulatedReplica(engines=4, speed=100) as server,
        gateway_for(tmp_path, {"sim": model_at(server, liveness={"check_answers_every": 1})}) as run,
    ):
        server.inject("garbage", engine=3)
        replica = only_replica(run)
        replica.saw_odd_output(float("inf"))
        await until(lambda: replica.answers_wrongly)
        await until(lambda: replica.state is not State.READY)  # one turn of the event loop later
        assert not any(replica.serves_on(rank) for rank in range(4))
