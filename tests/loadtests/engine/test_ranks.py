import asyncio
import re

import pytest

from loadtests.engine import Fault
from tests.fleet.waiting import until
from tests.loadtests.engine.serving import CHAT, SHORT

RANK = "x-data-parallel-rank"


async def by_rank(http, counter):
    page = (await http.get("/metrics")).text
    return {int(rank): float(n) for rank, n in re.findall(rf'{counter}\{{engine="(\d+)".*\}} (.*)', page)}


async def test_under_hybrid_balancing_the_label_is_global_and_the_header_is_local(serve):
    replica, http = await serve(engines=2, first_rank=4)
    await http.post(CHAT, json=SHORT, headers={RANK: "1"})
    assert await by_rank(http, "generation_tokens_total") == {4: 0, 5: 8}
    for rank in "5", "-1":
        refusal = await http.post(CHAT, json=SHORT, headers={RANK: rank})
        assert refusal.status_code == 400
        assert refusal.json()["error"]["message"] == f"data_parallel_rank {rank} is out of range [0, 2)."
    assert (await http.post("/sim/status", json={})).json()["most_held_by_rank"] == [0, 1]
    assert replica.most_held_by_rank == [0, 0]


@pytest.mark.parametrize(
    ("path", "body", "rank"),
    [
        (CHAT, SHORT, "first"),
        ("/v1/responses", {"input": "Hi"}, "0"),
        ("/v1/embeddings", {"input": "Hi"}, "9"),
    ],
)
async def test_idle_ranks_take_turns_when_the_header_does_not_count(serve, path, body, rank):
    replica, http = await serve(engines=3)
    for _ in range(3):
        await http.post(path, json=body, headers={RANK: rank})
    assert replica.most_held_by_rank == [1, 1, 1]


async def test_a_hung_rank_is_avoided_even_after_its_client_has_left(serve):
    replica, http = await serve(engines=2)
    replica.inject(Fault.HANG, engine=0)
    stuck = asyncio.create_task(http.post(CHAT, json=SHORT))
    await until(lambda: replica.running)
    stuck.cancel()
    await until(lambda: not replica.running)
    for _ in range(3):
        await http.post(CHAT, json=SHORT)
    replica.heal()
    for _ in range(2):
        await http.post(CHAT, json=SHORT)
    assert await by_rank(http, "generation_tokens_total") == {0: 8, 1: 32}


async def test_a_pooling_model_spreads_inputs_over_its_ranks_and_generates_nothing(serve):
    _, http = await serve(engines=2, pooling=True)
    answer = await http.post("/v1/embeddings", json={"input": [[1], [1, 2, 3]]})
    assert [item["index"] for item in answer.json()["data"]] == [0, 1]
    assert await by_rank(http, "prompt_tokens_total") == {0: 1, 1: 3}
    assert await by_rank(http, "generation_tokens_total") == {0: 0, 1: 0}
    for path in CHAT, f"{CHAT}/render", "/v1/completions":
        assert (await http.post(path, json=SHORT)).status_code == 404


async def test_a_client_that_leaves_frees_every_rank_that_its_choices_were_on(serve):
    replica, http = await serve(engines=2)
    request = asyncio.create_task(http.post(CHAT, json=SHORT | {"n": 2, "max_tokens": 100_000}))
    await until(lambda: replica.running == 2)
    request.cancel()
    await until(lambda: not replica.running)
    assert replica.most_held_by_rank == [1, 1]
