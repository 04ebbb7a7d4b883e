import random
from dataclasses import replace
from itertools import count, groupby

import pytest

from fleet.answer_record import AnswerTiming
from fleet.versions import Versions
from rollouts.comparison import Comparison
from rollouts.decisions import RolloutRefused, VersionView, follow_fleet, judge, promote, undo
from rollouts.settings import RolloutSettings
from rollouts.signals import Signal
from rollouts.tally import AnswerTally

SETTINGS = RolloutSettings(steps=[0.5, 1], hold=60)
LISTED = VersionView({"b": 3, "a": 1}, ("a", "b"), listed="a")
MANAGED = VersionView({"a": 2}, ("a",), target="b")


def at_first_step(view=LISTED):
    return judge(follow_fleet(Versions(), view, 0), Comparison(checks={}), SETTINGS, view, 0)


def compared(faulty=lambda number, on_new: False, timing=lambda on_new: None, conversation=int, answers=400):
    tally, comparison = AnswerTally(), Comparison(checks={})
    for number in range(answers):
        on_new = number % 2 == 1
        tally.add(
            on_new, conversation(number), {Signal.ERRORS: faulty(number, on_new)}, timing(on_new), number
        )
        comparison.add(tally.totals, 0.5)
        tally.totals.clear()
    return comparison


def state_after(comparison):
    return judge(at_first_step(), comparison, SETTINGS, LISTED, 1).rollout.state


@pytest.mark.parametrize(
    ("answers", "now", "view", "step", "says"),
    [
        (400, 59, LISTED, 1, "holds for 1 s more"),
        (400, 60, LISTED, 2, "no worse so far"),
        (100, 9999, LISTED, 1, "unknown, since there is too little traffic"),
        (400, 60, replace(LISTED, paused=True), 1, "paused"),
        (400, 60, replace(LISTED, ready=("a",)), 1, "none of its replicas is ready"),
        (400, 60, replace(LISTED, ready=("b",)), 1, "no replica of version a is ready"),
    ],
)
def test_a_step_ends_only_after_its_hold_and_on_enough_answers(answers, now, view, step, says):
    rollout = judge(at_first_step(), compared(answers=answers), SETTINGS, view, now).rollout
    assert rollout.step == step and says in rollout.reason


def test_a_fault_of_both_versions_or_of_one_conversation_is_not_held_against_the_new_one():
    def one_of_new(number, on_new):
        return on_new and number % 3 == 0

    assert state_after(compared(lambda number, _: 200 <= number < 300)) == "running"
    assert state_after(compared(one_of_new, conversation=lambda n: -1 if n % 6 == 3 else n)) == "running"
    assert state_after(compared(one_of_new)) == "rolled_back"


@pytest.mark.parametrize(
    ("old", "new", "state"),
    [
        (AnswerTiming(3, 1, 3), AnswerTiming(2, 1, 1), "rolled_back"),  # quicker only because it is idle
        (AnswerTiming(1, 1, 1), AnswerTiming(3, 1, 3), "running"),  # slower only because it is busy
        (AnswerTiming(9, 1, 3), AnswerTiming(9, 1, 1), "running"),  # the profile is wrong about load
        (AnswerTiming(9, 1, 3), AnswerTiming(18, 1, 1), "rolled_back"),
    ],
)
def test_latency_is_compared_at_the_same_load(old, new, state):
    assert state_after(compared(timing=lambda on_new: new if on_new else old)) == state


def test_a_version_that_does_not_come_up_stays_out_and_the_next_one_is_tried():
    versions = follow_fleet(Versions(), MANAGED, 0)
    versions = judge(versions, Comparison(), SETTINGS, replace(MANAGED, failed={"b": "exit 1"}), 1)
    assert "did not come up: exit 1" in versions.rollout.reason
    assert follow_fleet(versions, MANAGED, 2) == versions and not versions.may_serve("b")
    assert follow_fleet(versions, replace(MANAGED, target="c"), 2).running.new == "c"


def test_a_version_that_is_withdrawn_is_not_kept_out():
    versions = follow_fleet(at_first_step(), replace(LISTED, replicas={"a": 1}), 1)
    assert (versions.rollout.state, versions.rejected) == ("rolled_back", ())
    assert follow_fleet(versions, LISTED, 2).running.started_at == 2


def test_a_promotion_starts_no_rollout_back_to_what_the_platform_still_asks_for():
    reverted = replace(MANAGED, target="a")
    versions = promote(undo(at_first_step(MANAGED), MANAGED, "ana", None, 1), reverted, "ana", None, 2)
    assert follow_fleet(versions, reverted, 3).running is None
    assert follow_fleet(follow_fleet(versions, MANAGED, 4), reverted, 5).running.new == "a"


def test_an_undone_promotion_serves_on_only_where_the_old_replicas_have_to_start_first():
    for view, serves in ((MANAGED, True), (LISTED, False)):
        versions = undo(promote(at_first_step(view), view, None, None, 1), view, None, None, 2)
        assert (versions.stable, versions.may_serve("b")) == ("a", serves)


def test_with_no_other_version_listed_the_new_one_is_promoted_uncompared():
    alone = replace(LISTED, replicas={"b": 1})
    versions = judge(at_first_step(), Comparison(checks={}), SETTINGS, alone, 1)
    assert versions.stable == "b" and "not compared" in versions.rollout.reason
    with pytest.raises(RolloutRefused, match="serves already"):
        promote(versions, alone, None, None, 2)


@pytest.mark.parametrize("steps", [[], [0, 1], [0.5, 0.5], [5, 25, 100], [float("nan")]])
def test_steps_that_make_no_sense_are_refused(steps):
    with pytest.raises(ValueError, match="steps"):
        RolloutSettings(steps=steps)


@pytest.mark.parametrize(("new_calls_tools", "step"), [(True, 2), (False, 1)])
def test_a_version_that_has_stopped_calling_tools_is_not_found_no_worse(new_calls_tools, step):
    tally, comparison = AnswerTally(), Comparison(checks={})
    for number in range(400):
        on_new = number % 2 == 1
        calls = {Signal.TOOL_CALLS: False} if new_calls_tools or not on_new else {}
        tally.add(on_new, number, {Signal.ERRORS: False} | calls, None, number)
    comparison.add(tally.totals, 0.5)
    rollout = judge(at_first_step(), comparison, SETTINGS, LISTED, 60).rollout
    assert rollout.step == step and ("tool calls" in rollout.reason) != new_calls_tools


def through_all_steps(answer, settings=SETTINGS, seconds=3000):
    """Each record of a rollout, at one answer a second. `answer` gives its faults and its timing."""
    rng, tally, comparison = random.Random(1), AnswerTally(), Comparison(checks={})
    versions = follow_fleet(Versions(), LISTED, 0)
    for now in range(seconds):
        if (before := versions.running) is None:
            break
        on_new = rng.random() < before.share
        faults, timing = answer(on_new, before)
        tally.add(on_new, now, {Signal.ERRORS: False} | faults, timing, now)
        comparison.add(tally.totals, before.share)
        tally.totals.clear()
        versions = judge(versions, comparison, settings, LISTED, now)
        comparison.restart_at_step_or_recheck(before, versions.rollout)
        yield versions


def shares_of(records):
    return [share for share, _ in groupby(each.rollout.share for each in records)]


@pytest.mark.parametrize("signal", [Signal.ERRORS, Signal.MAX_TOKENS, Signal.LATENCY])
@pytest.mark.parametrize(("shared", "state"), [(True, "promoted"), (False, "rolled_back")])
def test_a_fault_that_begins_at_a_share_of_1_counts_only_if_the_old_version_lacks_it(signal, shared, state):
    def answer(on_new, rollout):
        faulty = rollout.step == 2 and (on_new or shared)
        if signal is Signal.LATENCY:
            return {}, AnswerTiming(3 if faulty else 1, 1, 1)
        return {signal: faulty}, None

    records = list(through_all_steps(answer))
    assert shares_of(records[:-1]) == [0.5, 1, 0.9] and records[-1].rollout.state == state
    assert "rechecking beside version a, 90% to version b" in records[-2].rollout.reason
    assert records[-2].shares() == {"a": 0, "b": 1}


def test_a_recheck_forgets_the_counts_of_signals_that_did_not_cause_it():
    numbers = count()

    def answer(on_new, rollout):
        new_client, number = rollout.step == 2, next(numbers)
        faults = {Signal.REJECTED: new_client and number % 2 == 0}
        return faults | {Signal.MAX_TOKENS: rollout.rechecking and number % 5 == 0}, None

    records = list(through_all_steps(answer, seconds=8000))
    first = next(each.rollout for each in records if each.rollout.rechecking)
    assert "may be worse in requests rejected with a 4xx: " in first.reason
    assert records[-1].rollout.state == "promoted"


def test_a_recheck_holds_anew_so_that_slow_faults_have_time_to_show():
    def answer(on_new, rollout):
        return {Signal.ERRORS: rollout.share == 1}, None

    records = [each.rollout for each in through_all_steps(answer, RolloutSettings(steps=[0.5, 1], hold=500))]
    began = next(at for at, each in enumerate(records) if each.rechecking)
    assert (records[-1].state, records[-1].step_at) == ("promoted", began + 500)


def test_a_rechecked_signal_holds_the_step_up_although_it_is_rare():
    def answer(on_new, rollout):
        return {Signal.JSON: rollout.share == 1} if not rollout.rechecking else {}, None

    *_, last = through_all_steps(answer)
    assert last.running.rechecking and "too little traffic to judge it on broken JSON" in last.running.reason


@pytest.mark.parametrize(("fails", "shares"), [(False, [1]), (True, [1, 0.9, 0])])
def test_a_first_step_of_all_the_traffic_is_rechecked_if_it_has_faults(fails, shares):
    records = through_all_steps(
        lambda on_new, _: ({Signal.ERRORS: fails and on_new}, None), RolloutSettings(steps=[1])
    )
    assert shares_of(records) == shares
