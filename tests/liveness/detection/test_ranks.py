import pytest

from fleet.replica import State
from liveness.probes.schedule import ProbeKind
from tests.liveness.rig import Rig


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
