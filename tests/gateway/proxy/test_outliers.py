import asyncio
import itertools

import pytest

from fleet.flags import Flag
from fleet.replica import State
from gateway.proxy.outliers import OutlierDetector
from loadtests.engine import SimulatedReplica
from tests.gateway.admission.rig import WARM, controller, offer
from tests.gateway.rig import CHAT, STREAM_HEAD, Scripted, chat, chunk, event, response, rig

WHOLE_STREAM = STREAM_HEAD + chunk(event("Hi", "stop") + b"data: [DONE]\n\n") + chunk(b"")
ERROR_EVENT = STREAM_HEAD + chunk(b'data: {"error":{"message":"a bug","code":500}}\n\n') + chunk(b"")


class Fleet:
    """The detector on a clock that the test moves."""

    def __init__(self, replicas, slots=8):
        self.admission, self.now = controller(replicas, slots), WARM
        self.pool = self.admission.pool
        self.outliers = OutlierDetector(self.pool, self.admission.router)
        self.replicas = list(self.pool.replicas.values())

    def die_and_return(self, index):
        for phase in State.DOWN, State.READY:
            assert self.pool.move(self.replicas[index], phase, "the test says so", self.now)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.outliers.tick(self.now)

    def seconds_out(self, index):
        began = self.now
        while self.replicas[index].state is not State.READY:
            self.wait(1)
        return self.now - began

    def alerts(self):
        return [event.evidence["alert"] for event in self.pool.journal.recent if event.kind == "alert"]


def test_a_replica_that_keeps_failing_is_held_out_for_longer_each_time_with_an_alert():
    fleet, times = Fleet(3), []
    for _ in range(9):
        fleet.die_and_return(0)
        times.append(fleet.seconds_out(0))
    assert times == [0, 5, 10, 20, 40, 80, 160, 320, 320]
    assert fleet.alerts() == ["replica_flapping"] * 8


def test_failures_are_forgiven_in_time():
    fleet = Fleet(3)
    for _ in range(3):
        fleet.die_and_return(0)
        assert fleet.seconds_out(0) == 0
        fleet.wait(60)
    assert fleet.alerts() == []


@pytest.mark.parametrize(("replicas", "most_out"), [(1, 0), (2, 1), (3, 2), (4, 2), (10, 5)])
@pytest.mark.parametrize("cause", ["deaths", "errors"])
def test_at_most_half_are_taken_out_and_never_the_last(replicas, most_out, cause):
    fleet = Fleet(replicas)
    for index, _ in itertools.product(range(replicas), range(3)):
        if cause == "deaths":
            fleet.die_and_return(index)
        else:
            fleet.outliers.record_error(fleet.admission.router.loads[fleet.replicas[index]][0], fleet.now)
    assert len(fleet.pool.in_state(State.SUSPECT)) == most_out


def test_an_ejected_replica_returns_early_when_it_is_needed():
    fleet = Fleet(2, slots=2)
    for _ in range(6):
        fleet.die_and_return(0)
    running, waiting = offer(fleet.admission), offer(fleet.admission)
    assert fleet.seconds_out(0) == 5 and waiting.load
    for reservation in running, waiting:
        fleet.admission.settle(reservation, 0.1, fleet.now)
    fleet.die_and_return(0)
    fleet.pool.suspect(fleet.replicas[1], Flag.HUNG, "the test says so", fleet.now)
    assert fleet.seconds_out(0) == 1


def test_a_moved_request_goes_to_the_most_stable_replica_though_it_is_the_busiest():
    fleet = Fleet(3)
    moved = offer(fleet.admission, prompt=10)
    first = fleet.replicas.index(moved.load.replica)
    unsteady, steady = (first + 1) % 3, (first + 2) % 3
    fleet.die_and_return(unsteady)
    fleet.admission.router.loads[fleet.replicas[steady]][0].units_elsewhere = 100.0
    moved.avoid = moved.load.replica
    fleet.admission.requeue(moved, WARM + 60, WARM)
    assert moved.load.replica is fleet.replicas[steady]


def in_turn(*responses):
    turns = itertools.cycle(responses)

    async def script(writer):
        writer.write(next(turns))

    return Scripted(script)


@pytest.mark.parametrize("failure", [response(500), ERROR_EVENT], ids=["5xx", "error event"])
async def test_rare_errors_between_good_streams_make_no_replica_suspect(failure):
    async with rig(*(in_turn(failure, WHOLE_STREAM, WHOLE_STREAM) for _ in range(3))) as r:
        for _ in range(60):
            await r.http.post(CHAT, json=chat(stream=True))
        assert all(len(server.requests) >= 9 for server in r.servers)
        assert [replica.state for replica in r.replicas] == [State.READY] * 3


@pytest.mark.parametrize("failure", [response(500), ERROR_EVENT], ids=["5xx", "error event"])
@pytest.mark.parametrize("others", [0, 1])
async def test_one_requests_own_retries_take_no_replica_out(failure, others):
    async with rig(*(Scripted(failure) for _ in range(1 + others))) as r:
        for _ in range(2):
            assert (await r.http.post(CHAT, json=chat(stream=True))).status_code >= 500
        assert sum(len(server.requests) for server in r.servers) == 6
        assert {replica.state for replica in r.replicas} == {State.READY}


async def passing_probes(r):
    while True:
        await asyncio.sleep(0.005)
        for index, replica in enumerate(r.replicas):
            if not replica.healthy:
                r.move(index, State.READY)


@pytest.mark.parametrize("fails_everywhere", [True, False])
async def test_errors_eject_a_replica_only_when_another_answers_the_same_requests(fails_everywhere):
    other = Scripted(response(500)) if fails_everywhere else SimulatedReplica(speed=1000)
    async with rig(Scripted(response(500)), other) as r:
        probing = asyncio.create_task(passing_probes(r))
        r.replicas[1].weight = 1e-6  # so that each request tries the other first
        for _ in range(7):
            await r.http.post(CHAT, json=chat())
            await asyncio.sleep(0.02)
        probing.cancel()
        ejections = [e.replica for e in r.model.pool.journal.recent if e.evidence.get("alert")]
        assert set(ejections) == (set() if fails_everywhere else {"r0"})


async def test_an_answer_that_is_too_long_for_one_call_counts_against_no_replica():
    async with rig(SimulatedReplica(), SimulatedReplica(), limits={"response": 20_000}) as r:
        await r.http.post(CHAT, json=chat(stream=True, max_tokens=120, ignore_eos=True))
        assert r.model.stats.moves["flooded"] == r.model.stats.rescued == 1
        assert [replica.failures for replica in r.replicas] == [0, 0]


async def test_an_error_that_quotes_the_words_of_an_engine_death_is_not_taken_for_one():
    quoting = response(500, b'{"error":{"message":"bad value: EngineCore encountered an issue"}}')
    async with rig(Scripted(quoting), Scripted(quoting)) as r:
        assert (await r.http.post(CHAT, json=chat())).status_code == 500
        assert {replica.state for replica in r.replicas} == {State.READY}
