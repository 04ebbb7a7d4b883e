"""A request that does not fit must not keep others waiting, nor wait for ever itself."""

import time

import pytest

from gateway.routing.reservation import BATCH, INTERACTIVE, STANDARD
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until
from tests.gateway.admission.rig import WARM, controller, offer
from tests.gateway.rig import CHAT, Reports, chat, post, rig

LARGE = {"too wide": {"sequences": 256, "output": 1}, "too long": {"output": 99_500}}
each_large = pytest.mark.parametrize("large", LARGE.values(), ids=LARGE)


def lightly_used(slots=256, **queue):
    """Three replicas with two streams each."""
    admission = controller(replicas=3, slots=slots, **queue)
    for replica in admission.pool.replicas.values():
        replica.traits.kv_tokens = 100_000
    return admission, [offer(admission, output=700) for _ in range(6)]


@each_large
@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("tenant", ["large", "other"])
@pytest.mark.parametrize("priority", [INTERACTIVE, STANDARD])
def test_requests_that_do_not_fit_hold_back_one_replica_between_them(large, count, tenant, priority):
    admission, _ = lightly_used()
    waiting = [offer(admission, tenant="large", priority=priority, **large) for _ in range(count)]
    others = [offer(admission, tenant=tenant, priority=lower) for lower in (STANDARD, BATCH) * 10]
    assert not any(reservation.load for reservation in waiting)
    assert all(other.load for other in others) and len({other.load for other in others}) == 2


@each_large
def test_a_latency_target_sheds_nobody_for_a_request_that_they_can_pass(large):
    admission, _ = lightly_used(target_ttft="1s")
    offer(admission, **large)
    assert offer(admission).load


@each_large
def test_a_request_that_does_not_fit_runs_once_its_replica_is_empty_though_others_keep_coming(large):
    admission, running = lightly_used()
    waiting = offer(admission, **large)
    for _ in range(6):
        running.append(offer(admission, output=700))
        admission.settle(running.pop(0), 0.1, WARM)
    assert waiting.load and admission.router.blocked is None


@each_large
def test_requests_that_were_already_queued_pass_one_that_does_not_fit(large):
    admission, running = lightly_used(slots=3)
    waiting, small = offer(admission, **large), [offer(admission) for _ in range(3)]
    for first_on_a_replica in {reservation.load: reservation for reservation in running}.values():
        admission.settle(first_on_a_replica, 0.1, WARM)
    assert [bool(reservation.load) for reservation in (waiting, *small)] == [False, True, True, False]


def test_a_replica_is_held_back_no_longer_once_the_request_has_left():
    admission, _ = lightly_used()
    admission.settle(offer(admission, sequences=256), None, WARM)
    assert len({offer(admission).load for _ in range(6)}) == 3


async def test_a_stream_begins_at_once_beside_a_chat_with_256_choices():
    async with rig(*(SimulatedReplica() for _ in range(3))) as r:
        for index in range(6):
            await r.raw(post(chat(f"{index}", stream=True, max_tokens=100_000, ignore_eos=True)))
        await until(lambda: all(replica.inflight for replica in r.replicas))
        await r.raw(post(chat(n=256, max_tokens=1)))
        await until(lambda: r.model.pool.demand.queued)
        r.gateway.observers.append(reports := Reports())
        assert (await r.http.post(CHAT, json=chat(stream=True))).status_code == 200
        await until(lambda: reports)
        assert (reports[0].queued_s, r.model.pool.demand.queued) == (0, 1)


@pytest.mark.parametrize(
    ("fields", "reaches_replica"),
    [({"max_tokens": 1_000_000}, False), ({"text": "word " * 20_000}, True)],
    ids=["answer", "prompt"],
)
async def test_a_request_that_exceeds_the_context_gets_its_400_with_no_wait_for_room(fields, reaches_replica):
    async with rig(SimulatedReplica(max_model_len=4096, speed=0.01)) as r:
        r.replicas[0].traits.max_model_len = r.replicas[0].traits.kv_tokens = 4096
        r.model.tick(time.monotonic())
        await r.raw(post(chat(max_tokens=4000, ignore_eos=True)))
        await until(lambda: r.servers[0].running)
        refused = await r.http.post(CHAT, json=chat(**fields))
        assert refused.status_code == 400 and "context length" in refused.text
        assert len(r.servers[0].received) == 1 + reaches_replica
        await until(lambda: r.model.stats.requests[STANDARD, "client_error"] == 1)
