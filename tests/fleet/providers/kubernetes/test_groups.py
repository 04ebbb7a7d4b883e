"""How a group's pods become one replica. It needs no cluster."""

from dataclasses import replace

import pytest

from fleet.endpoint import Endpoint
from fleet.flags import AfterDrain, Flag
from fleet.gpus.agent_poller import NodeAgent
from fleet.gpus.evictions import Eviction, EvictionFacts, plan_evictions
from fleet.gpus.layout import GpuLayout, WatchedModel
from fleet.gpus.quarantine_records import GpuKey
from fleet.gpus.settings import GpuHealthSettings
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.providers.kubernetes import sizing
from fleet.providers.kubernetes.groups import leaders_with_workers
from fleet.providers.kubernetes.objects import Pod, Workload
from fleet.providers.kubernetes.pod_sync import PodSync
from fleet.replica import State
from gpu_health.verdict import Gpu, Report
from tidegate.config.file import ConfigError, make_config


def pod(name, **fields):
    parent = name.rpartition("-")[0]
    running = {"url": f"http://{name}", "node": f"node-{name}", "phase": "Running", "started": "1"}
    group = {"group_size": 2, "leader": parent if "-" in parent else None}
    return Pod(**{"uid": name, "name": name, "workload": f"StatefulSet/{parent}"} | running | group | fields)


LEADER, WORKER = pod("m-0"), pod("m-0-1")


class Synced:
    def __init__(self, *pods, ready=False):
        self.pool = Pool("m", Endpoint("m"), Journal())
        self.sync = PodSync(self.pool)
        self.follow(*pods)
        self.follow(*pods)
        self.replica = self.pool.replicas["m-0"]
        for replica in self.pool.replicas.values() if ready else ():
            self.pool.move(replica, State.READY, "it answered", 0)

    def follow(self, *pods):
        self.sync.follow(leaders_with_workers(pods, "StatefulSet/m"), "found", 1)


@pytest.mark.parametrize(
    ("workers", "reason"),
    [
        ([], "it lacks 1 of its group's 2 pods"),
        ([replace(WORKER, version="older")], "it lacks 1 of its group's 2 pods"),
        ([replace(WORKER, terminating=True)], "its worker m-0-1 is ending"),
        ([replace(WORKER, started="")], "its worker m-0-1 has not started"),
        ([replace(WORKER, exit="exited with code 1")], "its worker m-0-1 exited with code 1"),
    ],
)
def test_a_group_has_no_address_until_all_its_workers_run(workers, reason):
    group = Synced(LEADER, *workers)
    assert (list(group.pool.replicas), group.replica.url, group.replica.reason) == (["m-0"], "", reason)
    group.follow(LEADER, WORKER)
    assert (group.replica.url, group.replica.state) == (LEADER.url, State.STARTING)


def test_crashes_before_a_group_has_served_are_left_to_the_kubelet():
    group = Synced(LEADER)
    group.follow(replace(LEADER, exit="exited"))
    group.follow(leader := replace(LEADER, restarts=1), WORKER)
    group.follow(leader, replace(WORKER, exit="exited"))
    assert (group.replica.state, group.replica.reason) == (State.STARTING, "its worker m-0-1 exited")
    group.follow(leader, replace(WORKER, restarts=1))
    assert (group.replica.exit, group.replica.reason) == (None, "its workers are running")


@pytest.mark.parametrize(
    ("pods", "exit"),
    [
        ([LEADER, replace(WORKER, exit="exited")], "in pod m-0-1 exited"),
        ([LEADER, replace(WORKER, restarts=1)], "in pod m-0-1 ended"),
        ([LEADER, replace(WORKER, phase="Failed")], "in pod m-0-1 ended"),
        ([replace(LEADER, restarts=1), WORKER], "in pod m-0 ended"),
    ],
)
def test_a_group_that_has_served_is_down_for_good_once_any_process_ends(pods, exit):
    group = Synced(LEADER, WORKER, ready=True)
    group.follow(*pods)
    group.follow(LEADER, WORKER)
    assert (group.replica.state, group.replica.exit) == (State.DOWN, exit)


@pytest.mark.parametrize("workers", [[], [replace(WORKER, terminating=True)], [replace(WORKER, uid="new")]])
def test_a_deleted_worker_moves_the_groups_answers_and_asks_for_its_restart(workers):
    group = Synced(LEADER, WORKER, ready=True)
    for _ in range(2):
        group.follow(LEADER, *workers)
    assert (group.replica.after_drain, group.replica.evacuate) == (AfterDrain.RESTART, True)
    assert (group.replica.reason, group.replica.exit) == ("its worker m-0-1 was deleted", None)


def test_a_group_that_a_person_drained_stays_drained_when_its_worker_dies():
    group = Synced(LEADER, WORKER, ready=True)
    group.pool.drain(group.replica, Flag.OPERATOR, AfterDrain.STAY, "by hand", 0)
    group.follow(LEADER, replace(WORKER, exit="exited"))
    assert (group.replica.drains, group.replica.after_drain) == ([Flag.OPERATOR], AfterDrain.STAY)
    assert group.replica.evacuate and group.replica.exit


def test_a_new_leading_gateway_acts_on_a_death_that_the_last_one_missed():
    group, restarted = Synced(LEADER, WORKER, ready=True), replace(WORKER, restarts=1)
    group.pool.following = True
    group.follow(LEADER, restarted)
    group.pool.copy(group.replica, State.READY, {}, False, "the leader says so", 1)
    group.follow(LEADER, restarted)
    assert group.replica.state is State.READY
    group.pool.following = False
    group.follow(LEADER, restarted)
    assert group.replica.state is State.DOWN


@pytest.mark.parametrize(("count", "names"), [(2, ["m-1"]), (1, [])])
def test_a_rolling_updates_extra_group_is_not_removable(count, names):
    removable = sizing.removable([LEADER, pod("m-1")], Workload("", count), "LeaderWorkerSet")
    assert [each.name for each in removable] == names


@pytest.mark.parametrize(("faulty", "plan"), [("a", [("m-0", Eviction.REPLACE)]), ("b", [])])
def test_a_group_leaves_once_for_a_gpu_that_its_worker_holds(faulty, plan):
    groups = Synced(LEADER, WORKER, pod("m-1"), pod("m-1-1"), ready=True)
    groups.sync.assign_gpus(WORKER.node, {WORKER.uid: ["GPU-a"]})
    agent = NodeAgent("http://agent")
    agent.report = Report((), (Gpu(0, "GPU-a"), Gpu(1, "GPU-b")))
    model = WatchedModel(groups.pool, None, "kubernetes", lambda: False)
    uses = GpuLayout([model], {WORKER.node: agent}, {}, (), GpuHealthSettings()).uses
    facts = EvictionFacts({GpuKey(WORKER.node, f"GPU-{faulty}")}, movable={groups.replica})
    assert [(use.replica.id, eviction) for use, eviction in plan_evictions(uses, facts)] == plan


def test_the_config_refuses_a_rollout():
    model = {"replicas": {"kubernetes": {"leaderworkerset": "m"}}, "rollout": {}}
    with pytest.raises(ConfigError, match="a LeaderWorkerSet cannot be paused or undone"):
        make_config({"models": {"m": model}})
