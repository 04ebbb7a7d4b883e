import asyncio
import contextlib
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from gateway.kv_events import subscriber as subscriber_module
from gateway.kv_events.events import MAX_BATCH_BYTES
from gateway.kv_events.sources import NoSources, read_sources
from gateway.kv_events.subscriber import EventSource, RankSubscriber
from tests.fleet.waiting import until
from tests.gateway.kv_events.batches import Publisher, held, prompt, removed, stored

A, B, C = (prompt(name, 3) for name in (1, 2, 3))


@contextlib.asynccontextmanager
async def following(publisher, subscriber=None):
    gaps = Counter()
    subscriber = subscriber or RankSubscriber(publisher.source, gaps)
    task = asyncio.create_task(subscriber.follow())
    try:
        await publisher.subscribed()
        await until(lambda: subscriber.problem is None)
        yield subscriber, gaps
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def seen(subscriber, tokens):
    """What it knows of A, B and C, once it has these tokens."""
    await until(lambda: held(subscriber.index, tokens) and subscriber.problem is None)
    return [held(subscriber.index, each) for each in (A, B, C)]


@pytest.mark.parametrize(
    ("options", "blocks", "gaps"),
    [
        ({}, [1, 3, 3], {"repaired": 1}),
        ({"replay": False}, [None, None, 3], {"lost": 1}),
        ({"buffer_steps": 2}, [None, 3, 3], {"lost": 1}),
    ],
)
async def test_a_gap_is_repaired_or_else_all_before_it_is_forgotten(options, blocks, gaps):
    async with Publisher(**options) as publisher, following(publisher) as (subscriber, counted):
        publisher.send(stored(A))
        assert await seen(subscriber, A) == [3, 0, 0]
        publisher.send(removed(A, 1), dropped=True)
        publisher.send(stored(B), dropped=True)
        publisher.send(stored(C))
        assert (await seen(subscriber, C), counted) == (blocks, gaps)


@pytest.mark.parametrize(("replay", "blocks"), [(True, [3, 3, 0]), (False, [None, 3, None])])
async def test_joining_late(replay, blocks):
    async with Publisher(replay) as publisher:
        publisher.send(stored(A))
        async with following(publisher) as (subscriber, _):
            publisher.send(stored(B))
            assert await seen(subscriber, B) == blocks


@pytest.mark.parametrize("dropped", [{1}, {1100}])
async def test_what_a_replay_drops_is_asked_for_again(dropped):
    async with Publisher() as publisher:
        for events in ([stored(A)], [stored(B)], *[[]] * 1098, [stored(C)]):
            publisher.send(*events)
        publisher.drops_from_replay = set(dropped)
        async with following(publisher) as (subscriber, gaps):
            assert (await seen(subscriber, A), gaps) == ([3, 3, 3], {})


async def test_a_replay_socket_that_stays_silent_leaves_the_gap_open(monkeypatch):
    monkeypatch.setattr(subscriber_module, "_REPLAY_SILENCE_S", 0.01)
    async with Publisher() as publisher:
        publisher._replaying.cancel()
        async with following(publisher) as (subscriber, gaps):
            publisher.send(stored(A))
            publisher.send(removed(A), dropped=True)
            publisher.send(stored(C))
            assert (await seen(subscriber, C), gaps) == ([None, None, 3], {"lost": 1})


async def test_an_unreadable_batch_is_a_gap():
    async with Publisher() as publisher, following(publisher) as (subscriber, gaps):
        publisher.send(stored(A))
        publisher.send(payload=b"\xc1")
        publisher.send(stored(B))
        assert (await seen(subscriber, B), gaps) == ([None, 3, None], {"lost": 1})


async def test_a_batch_over_the_limit_ends_the_connection_and_is_a_gap_afterwards():
    async with Publisher() as publisher:
        async with following(publisher) as (subscriber, gaps):
            publisher.send(stored(A))
            await seen(subscriber, A)
            publisher.send(payload=bytes(MAX_BATCH_BYTES + 1))
            await until(lambda: subscriber.unusable)
        async with following(publisher, subscriber):
            assert held(subscriber.index, A) is None
            publisher.send(stored(B))
            assert await seen(subscriber, B) == [None, 3, None] and gaps["lost"]


async def test_a_new_connection_to_the_same_publisher_goes_on_where_the_last_ended():
    async with Publisher(buffer_steps=2) as publisher:
        async with following(publisher) as (subscriber, gaps):
            publisher.send(stored(A))
            publisher.send(stored(B))
            await seen(subscriber, B)
        assert subscriber.unusable
        publisher.send(removed(B, 1))
        async with following(publisher, subscriber):
            assert (await seen(subscriber, A), gaps) == ([3, 1, 0], {})


@pytest.mark.parametrize(("replay", "blocks"), [(True, [0, 3, 3]), (False, [None, None, 3])])
async def test_a_new_process_with_the_same_sequence_numbers_starts_a_new_index(replay, blocks):
    async with Publisher(replay) as old, Publisher(replay) as new:
        async with following(old) as (subscriber, _):
            old.send(stored(A))
            await seen(subscriber, A)
            old.close()
            await until(lambda: subscriber.unusable)
        new.send(stored(B))
        subscriber.source = new.source
        async with following(new, subscriber):
            new.send(stored(C))
            assert await seen(subscriber, C) == blocks


async def test_a_large_batch_leaves_the_event_loop_turns():
    async with Publisher() as publisher, following(publisher) as (subscriber, _):
        publisher.send(*(stored(prompt(name, 10)) for name in range(500)))
        sizes = {0}
        while len(subscriber.index) < 5000:
            await asyncio.sleep(0)
            sizes.add(len(subscriber.index))
        assert len(sizes) > 5


async def test_connections_that_end_or_fail_leave_no_descriptor():
    async with Publisher() as publisher:
        publisher.send(stored(A))

        async def visit():
            async with following(publisher):
                pass
            await publisher.unsubscribed()
            wrong_kind = replace(publisher.source, port=publisher.source.replay_port)
            await RankSubscriber(wrong_kind, Counter()).follow()

        await visit()
        before = psutil.Process().num_fds()
        for _ in range(3):
            await visit()
        await until(lambda: psutil.Process().num_fds() <= before)


async def test_a_port_that_refuses_is_named(unused_tcp_port):
    subscriber = RankSubscriber(EventSource("localhost", unused_tcp_port, None), Counter())
    await subscriber.follow()
    assert subscriber.unusable == f"there is no connection to its KV events, on port {unused_tcp_port}"


def test_sources_are_in_the_order_of_their_ranks_and_on_the_replicas_own_host():
    body = b"""{"10": {"endpoint": "tcp://*:5567", "replay_endpoint": "ipc:///a"},
        "9": {"endpoint": "tcp://elsewhere.invalid:7", "replay_endpoint": "tcp://[::1]:8", "topic": ""}}"""
    assert read_sources(body, "own") == [EventSource("own", 7, 8), EventSource("own", 5567, None)]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"{}", "publishes no"),
        (b"<html>", "format"),
        (b'{"a": {"endpoint": "tcp://*:1"}}', "format"),
        (b'{"0": {"endpoint": "ipc:///tmp/a:1"}}', "TCP port"),
        (b'{"0": {"endpoint": "tcp://*:65536"}}', "TCP port"),
        (b"{%s}" % b",".join(b'"%d": {"endpoint": "tcp://*:1"}' % rank for rank in range(257)), "over 256"),
    ],
    ids=range(6),
)
def test_sources_that_cannot_be_used_say_why(body, reason):
    with pytest.raises(NoSources, match=reason):
        read_sources(body, "own")
