import pytest

from fleet.versions import Rollout, RolloutState, Versions
from tests.gateway.admission.rig import controller, offer


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_replicas_left_by_the_last_rollout_take_what_has_no_room_during_the_next(share):
    admission = controller(replicas=2, slots=2)
    left, stable = admission.pool.replicas.values()
    stable.version = "2"
    rollout = Rollout(RolloutState.RUNNING, "2", "3", "", share=share)
    admission.pool.versions = Versions(stable="2", rollout=rollout, retired=("1",))
    for replica in (left, stable):
        admission.router.update(replica)
    loads = [offer(admission).load for _ in range(2)]
    assert [load and load.replica for load in loads] == [stable, left]


@pytest.mark.parametrize("rechecking", [False, True])
def test_the_new_version_takes_what_the_old_has_no_room_for_only_in_a_recheck(rechecking):
    admission = controller(replicas=2, slots=2)
    old, new = admission.pool.replicas.values()
    new.version = "2"
    rollout = Rollout(RolloutState.RUNNING, "1", "2", "", share=0.9, rechecking=rechecking)
    admission.pool.versions = Versions(stable="1", rollout=rollout)
    for replica in (old, new):
        admission.router.update(replica)
    loads = [offer(admission).load for _ in range(2)]
    assert [load and load.replica for load in loads] == [old, new if rechecking else None]
