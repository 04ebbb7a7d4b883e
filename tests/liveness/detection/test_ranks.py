import pytest

from fleet.replica import State
from liveness.probes.schedule import ProbeKind, each_rank
from tests.liveness.rig import GARBAGE, Rig


def with_ranks(count, named=True, **options):
    rig = Rig(**options)
    rig.replica.traits.dp_ranks, rig.replica.traits.takes_dp_rank = count, named
    rig.fake.rising = dict.fromkeys(range(count), not named)
    rig.monitor.health(rig.replica).start_watching_ranks(rig.replica)
    rig.run(30)
    return rig


@pytest.mark.parametrize("count", [2, 32])
def test_idle_ranks_are_never_suspect_and_their_metrics_are_not_polled(count):
    rig = with_ranks(count)
    rig.asked.clear()
    rig.run(100)
    assert not rig.events("suspect")
    assert ProbeKind.SCRAPE not in rig.asked


def test_a_hung_rank_is_found_while_the_others_stream_and_they_serve_until_the_restart():
    rig = with_ranks(4)
    rig.fake.streaming, rig.fake.hung_rank = True, 2
    assert rig.until(State.SUSPECT) < 8
    rig.run(5)
    assert [rig.replica.serves_on(rank) for rank in range(4)] == [True, True, False, True]
    rig.until(State.RESTARTING, within_s=40)
    assert "rank 2" in rig.replica.reason
    assert not rig.replica.serves_on(0)


def test_no_rank_serves_when_all_have_hung():
    rig = with_ranks(4)
    rig.hang()
    rig.until(State.SUSPECT)
    assert not any(rig.replica.serves_on(rank) for rank in range(4))


def test_a_replica_that_is_not_ours_serves_on_its_other_ranks_for_good():
    rig = with_ranks(2, manages=False)
    rig.fake.hung_rank = 0
    rig.run(600)
    assert (rig.replica.state, rig.replica.serves_on(0), rig.replica.serves_on(1)) == (
        State.SUSPECT,
        False,
        True,
    )
    rig.fake.hung_rank = None
    assert rig.until(State.READY) < 15


def test_a_rank_that_cannot_be_named_is_judged_by_its_counters():
    rig = with_ranks(2, named=False)
    rig.run(100)
    assert not rig.events("suspect")
    rig.fake.rising[1] = False
    rig.until(State.RESTARTING, within_s=45)
    assert "rank 1" in rig.replica.reason


def busy_with_unnamed_ranks():
    rig = with_ranks(2, named=False)
    rig.send(rig.replica, 10)
    rig.fake.streaming = True
    return rig


def test_busy_ranks_that_cannot_be_named_get_no_probes():
    rig = busy_with_unnamed_ranks()
    rig.asked.clear()
    rig.run(60)
    assert set(rig.asked) == {ProbeKind.SCRAPE}


def test_lost_scrapes_do_not_make_a_working_replica_suspect():
    rig = busy_with_unnamed_ranks()
    for loses_scrapes in (True, False):
        rig.fake.loses_scrapes = loses_scrapes
        rig.run(100)
    assert not rig.events("suspect")


def test_a_long_prompt_that_comes_just_after_the_last_scrape_has_its_allowance():
    rig = busy_with_unnamed_ranks()
    rig.fake.loses_scrapes = True
    rig.run(7)
    rig.send(rig.replica, 100_000)
    rig.hang()
    assert rig.until(State.SUSPECT) > 50


def test_a_frozen_replica_is_killed_without_its_metrics():
    rig = busy_with_unnamed_ranks()
    rig.fake.loses_scrapes = True
    rig.hang()
    assert rig.until(State.SUSPECT) < 7
    rig.until(State.RESTARTING, within_s=37)


@pytest.mark.parametrize(("lost_s", "stalled_s"), [(100, 0), (0, 100), (50, 50)])
def test_a_hung_ranks_silence_is_paused_and_not_forgotten_while_it_cannot_be_seen(lost_s, stalled_s):
    rig = busy_with_unnamed_ranks()
    rig.fake.rising[1] = False
    rig.run(30)
    rig.fake.loses_scrapes = True
    rig.run(lost_s)
    if stalled_s:
        rig.stall(stalled_s)
    rig.fake.loses_scrapes = False
    assert not rig.kills
    assert 5 < rig.until(State.RESTARTING) < 16


def test_what_excused_one_ranks_silence_excuses_the_next_ranks():
    rig = with_ranks(2)
    rig.replica.adapters.loading = 1
    rig.hang()
    rig.run(100)
    rig.replica.adapters.loading = 0
    quietest = rig.monitor.health(rig.replica).quietest_rank(rig.replica)
    rig.replica.saw_life(rig.now, 1 - quietest)
    rig.replica.rank_life[quietest] += 1
    assert 50 < rig.until(State.RESTARTING) < 62


def test_loading_an_adapter_keeps_no_silent_rank_in_rotation():
    rig = with_ranks(2)
    rig.fake.hung_rank, rig.replica.adapters.loading = 0, 1
    rig.run(20)
    assert rig.replica.serves_on(1)
    rig.hang()
    rig.run(6)
    assert not rig.replica.serves_on(1)


def test_the_ranks_that_serve_beside_a_hung_one_still_take_known_answer_checks():
    rig = with_ranks(3, manages=False)
    rig.fake.hung_rank = 1
    rig.run(30)
    assert each_rank(rig.replica) == [0, 2]
    rig.fake.answers = GARBAGE
    rig.until(State.DOWN, within_s=320)


@pytest.mark.parametrize(("others_work", "suspect_within_s"), [(True, range(12)), (False, range(40, 200))])
def test_another_ranks_long_prompt_excuses_a_silence_only_while_all_ranks_are_silent(
    others_work, suspect_within_s
):
    rig = with_ranks(2)
    rig.send(rig.replica, 100_000)
    next(iter(rig.replica.work)).dp_rank = 0
    rig.fake.hung_rank = 1
    if not others_work:
        rig.hang()
    assert int(rig.until(State.SUSPECT)) in suspect_within_s
