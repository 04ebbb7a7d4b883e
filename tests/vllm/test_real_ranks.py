"""One real vLLM replica with two data-parallel ranks. The tests run in order, and the last one ends it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.waiting import wait_for
from tests.vllm.real_fleet import NEVER_SUSPECT, child_named, running_fleet, signal_each, vllm_replicas

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

FLAGS = ["--data-parallel-size", "2", "--api-server-count", "1"]


@pytest.fixture(scope="module")
def fleet(vllm_installed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with running_fleet(directory, vllm_replicas(FLAGS, small=True), liveness=NEVER_SUSPECT) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def replica(fleet):
    return fleet.ready(1)[0]


@pytest.fixture(scope="module")
def asks(fleet):
    return 2 * [fleet.chat, fleet.message, fleet.response]


@pytest.fixture(scope="module")
def undisturbed(replica, asks):
    with ThreadPoolExecutor(3) as threads:
        return 2 * list(threads.map(lambda ask: ask([], max_tokens=40), asks[:3]))


@pytest.fixture(scope="module")
def second_core(replica):
    core = child_named(replica, "EngineCore_DP1")
    yield core
    signal_each([core], signal.SIGCONT)


def test_the_gateway_learns_the_ranks_and_keeps_a_slot_of_each_for_probes(replica):
    assert (replica["dp_ranks"], replica["slots"]) == (2, 8)


def test_answers_on_a_stopped_rank_go_on_on_the_other_and_come_out_as_if_undisturbed(
    fleet, replica, asks, undisturbed, second_core
):
    pieces = [[] for _ in asks]
    with ThreadPoolExecutor(len(asks)) as threads:
        answers = [threads.submit(ask, seen, max_tokens=40) for ask, seen in zip(asks, pieces, strict=True)]
        wait_for(lambda: all(len(seen) > 3 for seen in pieces), 120)  # more answers than one rank has slots
        second_core.suspend()
        cut = fleet.metric(replica, "vllm:num_requests_running", engine=1)
        fleet.configure(liveness=NEVER_SUSPECT | {"suspect_after": "5s"})
    assert [answer.result() for answer in answers] == undisturbed
    assert cut >= 2
    wait_for(lambda: fleet.answers_moved() >= 2)


def test_the_other_rank_takes_new_requests_on_all_three_apis(fleet, asks, undisturbed, second_core):
    wait_for(lambda: "rank 1" in fleet.gateway.replicas()[0]["reason"], 300)
    for ask, (whole, *_) in zip(asks[:3], undisturbed, strict=False):
        text, *_, tokens = ask([], max_tokens=3)
        assert whole.startswith(text) and tokens == 3
    assert fleet.gateway.replicas()[0]["state"] == "suspect"


def test_the_replica_is_restarted_for_its_stopped_rank(fleet, second_core):
    fleet.configure(liveness=NEVER_SUSPECT | {"suspect_after": "5s", "hang_after": "10s"})
    [event] = wait_for(lambda: fleet.gateway.events("restarting"), 300)
    assert event["evidence"]["cause"] == "hang" and "rank 1" in event["reason"]
    wait_for(lambda: not second_core.is_running(), 300)
