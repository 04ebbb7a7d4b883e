import asyncio
import itertools

import msgspec
import pytest
import zmq
import zmq.asyncio

from loadtests.engine import Fault
from tests.loadtests.engine.serving import CHAT, WORDY

COMPLETIONS = "/v1/completions"


@pytest.fixture
def connect():
    context, sockets = zmq.asyncio.Context(), []

    def connected(kind, endpoint):
        sockets.append(context.socket(kind))
        sockets[-1].connect(endpoint)
        return sockets[-1]

    yield connected
    context.destroy(linger=0)


@pytest.fixture
def replay(connect):
    async def batches(http, rank="0", start=0):
        source = (await http.get("/kv_event_sources")).json()[rank]
        socket, found = connect(zmq.DEALER, source["replay_endpoint"]), {}
        await socket.send_multipart([b"", start.to_bytes(8, "big")])
        while (frames := await asyncio.wait_for(socket.recv_multipart(), 20))[2] != b"\xff" * 8:
            found[int.from_bytes(frames[2], "big")] = msgspec.msgpack.decode(frames[3])
        return found

    return batches


async def test_stored_blocks_hold_the_tokens_that_tokenize_gives(serve, replay):
    _, http = await serve(kv_events=True, engines=2, first_rank=2, max_loras=1, lora_modules={"sql": "/sql"})
    longer = WORDY | {"messages": WORDY["messages"] * 2}
    for body in WORDY, longer, WORDY | {"model": "sql"}:
        await http.post(CHAT, json=body, headers={"x-data-parallel-rank": "1"})
    assert await replay(http, "2") == {}
    batches = await replay(http, "3")
    assert {sequence: batch[2] for sequence, batch in batches.items()} == {0: 3, 1: 3, 2: 3}
    [first], [second], [adapted] = (batch[1] for batch in batches.values())
    ids = (await http.post("/tokenize", json=longer)).json()["tokens"]
    assert first["token_ids"] + second["token_ids"] == ids[: len(ids) // 16 * 16]
    assert (first["parent_block_hash"], second["parent_block_hash"]) == (None, first["block_hashes"][-1])
    assert (first["lora_name"], adapted["lora_name"], adapted["token_ids"]) == (
        None,
        "sql",
        first["token_ids"],
    )
    assert not {*first["block_hashes"]} & {*adapted["block_hashes"]}


async def test_the_events_add_up_to_what_the_cache_holds(serve, replay):
    replica, http = await serve(kv_events=True, kv_tokens=160)
    prompts = [[token] * 64 for token in (1, 2, 3, 1, 4, 5)]
    await http.post(COMPLETIONS, json={"prompt": prompts, "max_tokens": 24})
    held, stored = set(), {}
    for event in (event for batch in (await replay(http)).values() for event in batch[1]):
        if event["type"] == "BlockStored":
            held |= {*event["block_hashes"]}
            stored |= dict.fromkeys(event["block_hashes"])
        else:
            held -= {*event["block_hashes"]}
    assert held == {block for block in stored if replica.cores[0].batcher.cache.match([block])}
    assert 0 < len(held) < len(stored)
    await http.post("/reset_prefix_cache")
    assert [*(await replay(http)).values()][-1][1] == [{"type": "AllBlocksCleared"}]


async def test_dropped_events_leave_a_gap_that_the_replay_fills(serve, connect, replay):
    replica, http = await serve(kv_events=True, kv_events_config={"topic": "kv", "buffer_steps": 2})
    subscriber = connect(zmq.SUB, (await http.get("/kv_event_sources")).json()["0"]["endpoint"])
    subscriber.subscribe(b"kv")
    sequences = itertools.count()

    async def store():
        sequence = next(sequences)
        await http.post(COMPLETIONS, json={"prompt": [sequence] * 20, "max_tokens": 1})
        return sequence

    async with asyncio.timeout(20):
        while not await subscriber.poll(5):  # a subscription takes a moment to reach the publisher
            await store()
        replica.inject(Fault.DROP_EVENTS)
        dropped = await store()
        replica.heal()
        last, received = await store(), []
        while last not in received:
            received.append(int.from_bytes((await subscriber.recv_multipart())[1], "big"))
    assert received[-2:] == [dropped - 1, last]
    assert [*await replay(http)] == [dropped, last]


async def test_a_replica_without_events_names_no_source(serve):
    _, http = await serve()
    assert (await http.get("/kv_event_sources")).json() == {}
