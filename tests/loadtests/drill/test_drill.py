import asyncio
import json
import socket
from array import array
from dataclasses import replace

import pytest

from loadtests import gateways
from loadtests.drill.ejections import ejections
from loadtests.drill.plan import DrillPlan, replicas_for
from loadtests.drill.replicas import replica_processes
from loadtests.drill.runs import drill_fresh, drill_running
from loadtests.drill.scenario import observe
from loadtests.drill.scoring import DrillObservation, score
from loadtests.drill.shapes import SHAPES
from loadtests.engine import SimulatedReplica
from loadtests.load.bodies import KINDS, chat_body
from loadtests.load.client import LoadClient

BRIEF = DrillPlan(answers=6, answer_s=6, grace_s=0.5, watch_s=1, new_per_s=12)


async def test_a_score_tells_silent_losses_from_errors_and_times_only_pauses_after_the_fault():
    async with SimulatedReplica(speed=20) as replica, LoadClient(replica.url) as client:
        whole = await client.ask(chat_body("sim", "Hello", 4))
        refused = await client.ask(chat_body("other", "Hello", 4))
        replica.inject("garbage")
        garbled = await client.ask(chat_body("sim", "Hello", 4))
    whole.token_times, whole.ended_at = array("d", [0, 9, 9.5, 12]), 12.1
    result = score(
        "gateway", "garbage", DrillObservation(10, 2, [whole, refused, garbled], [whole], [garbled], 1)
    )
    assert result.cells() == ["gateway", "garbage", "2", "1", "2", "1", "2.50 s", "1 of 2", "1 of 1", "-"]
    assert score("gateway", "hang", DrillObservation(-20, 1, [whole], [], [], 0)).longest_pause_s == 20


async def test_an_answer_from_the_wrong_weights_is_lost():
    shape = SHAPES["adapters"]
    mixed_up = {"sql": shape.adapters["sql"], "legal": shape.adapters["sql"]}
    async with (
        SimulatedReplica(speed=20, max_loras=1, lora_modules=mixed_up) as replica,
        LoadClient(replica.url) as client,
    ):
        replies = [await client.ask(chat_body(model, "Hello", 8)) for model in ("sim", "sql", "legal")]
    result = score("gateway", "none", DrillObservation(0, 0, replies, [], [], 0), shape)
    assert (result.whole, result.flaws) == (2, {"wrong text": 1})


@pytest.mark.parametrize(
    ("changes", "ejected", "failures"),
    [
        ({}, {"http://struck": "hung"}, []),
        ({}, {"http://healthy": "hung"}, ["healthy replicas were taken out"]),
        ({"left_pinned": 1}, None, ["blocks were left pinned"]),
        ({"remote_prefills": 0}, None, ["no prefill replica was used"]),
    ],
)
def test_a_drill_can_fail_with_every_answer_whole(changes, ejected, failures):
    seen = replace(DrillObservation(0, 0, [], [], [], 0, ["http://healthy"], remote_prefills=1), **changes)
    assert score("gateway", "hang", seen, SHAPES["prefill"], ejected).failures == failures


@pytest.mark.parametrize(("answers", "replicas"), [(2, 3), (510, 3), (511, 4), (1000, 5)])
def test_the_other_replicas_have_room_for_every_answer(answers, replicas):
    assert replicas_for(answers) == replicas


def consecutive_free_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first:
            port = first.getsockname()[1]
            try:
                socket.create_server(("127.0.0.1", port + 1)).close()
            except OSError:
                continue
            return port


@pytest.mark.slow
async def test_a_gateway_that_is_already_running_can_be_drilled():
    port = consecutive_free_ports()
    async with (
        SimulatedReplica(port=port) as first,
        SimulatedReplica(port=port + 1) as second,
        gateways.running_gateway("tidegate", [first.url, second.url]) as gateway,
        LoadClient(gateway.url) as client,
    ):
        first.close()  # the drill's own replicas take these ports
        second.close()
        plan = replace(BRIEF, replicas=2)
        scores = [one async for one in drill_running(client, ["kill", "abort"], plan, port, print)]
    assert [(one.fault, one.whole, one.lost) for one in scores] == [("kill", 6, 0), ("abort", 6, 0)]


@pytest.mark.slow
async def test_the_drill_sees_a_plain_proxy_lose_answers_and_keep_using_a_garbage_replica(need):
    need(gateways.installed("nginx"), "nginx is not installed: run .ci/install-peers")
    result = await drill_fresh("nginx", "garbage", BRIEF)
    assert result.lost == result.lost_silently == result.on_replica > 0
    assert result.late_to_replica > 0


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("fault", ["kill", "engine_death", "hang"])
async def test_tidegate_keeps_a_thousand_answers_of_every_kind_whole(fault):
    plan = DrillPlan(1000, replicas_for(1000, KINDS), KINDS, token_rate=5, answer_s=6, grace_s=2, watch_s=0)
    result = await drill_fresh("tidegate", fault, plan)
    assert (result.flaws, result.lost, result.new_lost) == ({}, 0, 0), result.examples
    # Only those still in flight at the fault are counted, and on a slow machine the first have ended by then.
    assert result.on_replica > 50 and result.whole > 500


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "stays_in"), [("garbage", False), ("asked_for_garbage", True)])
async def test_tidegate_stops_using_a_garbage_replica_but_not_one_that_was_asked_for_garbage(fault, stays_in):
    result = await drill_fresh("tidegate", fault, DrillPlan(answers=12, watch_s=2, new_per_s=20))
    assert (result.late_to_replica > 0) == stays_in
    assert not (stays_in and result.flaws)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "fault"),
    [("adapters", "restart"), ("ranks", "hang_rank"), ("prefill", "hang_prefill"), ("prefill", "kill")],
)
async def test_tidegate_passes_a_drill_of_each_shape(shape, fault):
    plan = DrillPlan(20, token_rate=10, shape=SHAPES[shape], answer_s=4, grace_s=2, watch_s=0)
    result = await drill_fresh("tidegate", fault, plan)
    assert result.failures == [], result
    assert result.whole > 0 and result.healthy_taken_out == {}


@pytest.mark.slow
async def test_the_drill_sees_a_replica_taken_out_and_blocks_that_nobody_freed():
    plan = replace(BRIEF, replicas=1, shape=SHAPES["prefill"], answers=2, answer_s=0, watch_s=0)
    short_lease = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"kv_lease_duration": 0.1}}
    async with (
        replica_processes(2, ["--kv-transfer-config", json.dumps(short_lease)]) as replicas,
        gateways.running_gateway("tidegate", [replica.url for replica in replicas]) as gateway,
        LoadClient(replicas[1].url) as direct,
    ):
        await direct.ask(chat_body("sim", "Hello", 1) | {"kv_transfer_params": {"do_remote_decode": True}})
        seen = await observe("kill", direct, replicas, plan)
        assert (seen.healthy, seen.left_pinned) == ([replicas[1].url], 1)
        while not (ejected := await ejections(gateway.second_url)):
            await asyncio.sleep(0.1)
    assert replicas[0].url in ejected
