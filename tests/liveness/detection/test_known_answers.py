import math

import pytest

from fleet.known_answer import KnownAnswer
from fleet.replica import State
from liveness.health_state import ProbeOutcome
from liveness.probes.schedule import ProbeKind
from tests.liveness.rig import GARBAGE, FakeReplica, Rig, answers_of

SURE = KnownAnswer((" ", "8", ","), (-0.03, -0.08, -0.29))
TORN = KnownAnswer((" ", "8", ","), (-0.03, -0.9, -0.29))


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (SURE, KnownAnswer((" ", "8", ","), (-0.05, -0.02, -0.4)), True),
        (SURE, TORN, False),
        (SURE, KnownAnswer((" ", "9", ","), (-0.03, -0.08, -0.29)), False),
        (TORN, KnownAnswer((" ", "9", "!"), (-0.03, -0.91, -3.0)), True),
        (SURE, KnownAnswer((" ", "8", ","), (math.nan,) * 3), False),
        (SURE, KnownAnswer((" 8,",)), True),
        (SURE, KnownAnswer((" 9,",)), False),
        (KnownAnswer(vector=(1.0, 2.0)), KnownAnswer(vector=(1.01, 1.99)), True),
        (KnownAnswer(vector=(1.0, 2.0)), KnownAnswer(vector=(2.0, 1.0)), False),
        (KnownAnswer(vector=(1.0, 2.0)), KnownAnswer(vector=(0.0, 0.0)), False),
    ],
)
def test_answers_agree_within_rounding_and_near_ties(ours, theirs, agree):
    assert ours.agrees(theirs) is theirs.agrees(ours) is agree


@pytest.mark.parametrize("wrong", [GARBAGE, answers_of("corrupt")])
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_wrong_replica_is_out_within_five_seconds_of_suspicion_and_restarted(wrong, replicas):
    rig = Rig(replicas)
    rig.fake.streaming, rig.fake.answers = True, wrong
    rig.replica.odd_output_at = rig.now
    assert rig.run(5, lambda: rig.replica.state is not State.READY) < 5
    rig.until(State.READY)
    assert [order.cause for _, order in rig.kills] == ["wrong_answers"]


@pytest.mark.parametrize(("wrong", "replicas"), [(GARBAGE, 1), (answers_of("corrupt"), 2)])
def test_one_that_is_wrong_again_is_quarantined_without_having_served(wrong, replicas):
    rig = Rig(replicas)
    rig.fake.answers, rig.after_restart = wrong, lambda: FakeReplica(answers=wrong)
    rig.until(State.RESTARTING)
    served = len(rig.events("ready"))
    rig.until(State.QUARANTINED)
    assert len(rig.events("ready")) == served
    assert "a restart has not cured it" in rig.replica.reason


def test_a_new_pod_that_is_wrong_on_the_same_node_is_quarantined():
    rig = Rig(3)
    for replica, ends in zip(rig.replicas, [State.RESTARTING, State.QUARANTINED], strict=False):
        replica.node, rig.fakes[replica].answers = "node", GARBAGE
        rig.until(ends, replica)


def test_a_pod_that_is_scheduled_to_that_node_later_does_not_serve_before_its_check():
    rig = Rig(2)
    rig.replica.node, rig.fake.answers = "node", GARBAGE
    rig.until(State.RESTARTING)
    pod = rig.add("new", probe=ProbeOutcome.UNREACHABLE, answers=GARBAGE)
    rig.run(5)
    pod.node = "node"
    rig.pool.locate(pod, "http://pod", "its pod is running", rig.now)
    rig.heal(pod)
    rig.until(State.QUARANTINED, pod)
    assert pod.ready_at is None


def test_tokens_do_not_bring_back_a_replica_that_answers_wrongly_but_right_answers_do():
    rig = Rig(2, manages=False)
    rig.fake.streaming, rig.fake.answers = True, GARBAGE
    rig.until(State.DOWN)
    rig.run(600)
    assert rig.replica.state is State.DOWN
    rig.fake.answers = answers_of("first")
    assert rig.until(State.READY) < 5


def test_a_wrong_replica_that_then_hangs_is_still_killed():
    rig = Rig()
    rig.pool.watchers.append(lambda replica: replica.state is State.SUSPECT and rig.hang())
    rig.fake.answers = GARBAGE
    rig.until(State.RESTARTING)


def test_asking_a_healthy_replica_for_garbage_costs_a_bounded_number_of_checks():
    rig = Rig(2)
    rig.fake.streaming = True
    rig.asked.clear()
    for _ in range(240):
        rig.replica.odd_output_at = rig.now
        rig.run(0.25)
    assert 10 < rig.asked.count(ProbeKind.CHECK) <= 20
    assert not rig.events("suspect")


def test_a_new_version_is_not_held_to_the_old_ones_answers():
    rig = Rig(3)
    rig.add("new", version="2", answers=answers_of("second"))
    rig.run(700)
    assert not rig.events("suspect")


def test_new_weights_under_an_old_version_are_believed_once_two_replicas_have_them():
    rig = Rig(3, manages=False)
    first = rig.add("new1", answers=answers_of("second"))
    rig.until(State.DOWN, first)
    rig.add("new2", answers=answers_of("second"))
    rig.run(700)
    assert len(rig.pool.in_state(State.READY)) == 5


def test_two_replicas_stuck_on_one_token_do_not_vouch_for_each_other():
    rig = Rig(3)
    for replica in rig.replicas[:2]:
        rig.fakes[replica].answers = (KnownAnswer(("<unk>",) * 4),) * 3
    rig.run(400)
    assert sorted(name for name, _ in rig.kills) == ["r0", "r1"]


def test_routine_checks_are_rarer_on_a_replica_where_they_cost_more():
    rig = Rig()
    rig.monitor.health(rig.replica).check.took_s = 1.0
    rig.asked.clear()
    rig.run(1900)
    assert ProbeKind.CHECK not in rig.asked
    rig.run(200)
    assert rig.asked.count(ProbeKind.CHECK) == 1


def test_checks_can_be_turned_off():
    rig = Rig(check_answers_every_s=0)
    rig.replica.odd_output_at = rig.now
    rig.run(600)
    assert ProbeKind.CHECK not in rig.asked
