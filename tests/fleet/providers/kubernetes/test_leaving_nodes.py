"""The GPU controller with liveness and the autoscaler, on a real control plane. Agents' reports are given."""

import pytest

from fleet.flags import AfterDrain
from fleet.providers.kubernetes import node_view
from fleet.providers.kubernetes.node_taints import NodeTainter
from fleet.providers.kubernetes.nodes import FAULT_TAINT, NOTICE_TAINT, PREFLIGHT_TAINT, ClusterNode
from fleet.replica import State
from tests.cluster.rig import NODES
from tests.fleet.providers.kubernetes.workloads import RBAC, alerts, rule
from tests.fleet.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(300)]


def node_of(site, name):
    return ClusterNode.of(site.plane.get(f"/api/v1/nodes/{name}"))


async def serving(pool, count, off=None):
    def settled():
        ready = [replica for replica in pool.in_state(State.READY) if replica.node != off]
        return len(ready) == len(pool.replicas) == count and ready

    return await until(settled, timeout_s=90)


async def test_a_node_whose_capacity_lists_no_gpu_is_tainted(site, connect):
    """As with Dynamic Resource Allocation."""

    def show_gpus(count, label):
        for name in NODES:
            site.plane.patch(
                f"/api/v1/nodes/{name}/status", {"status": {"capacity": {"nvidia.com/gpu": count}}}
            )
            site.plane.patch(
                f"/api/v1/nodes/{name}", {"metadata": {"labels": {"nvidia.com/gpu.present": label}}}
            )

    cluster = await connect()
    try:
        show_gpus(None, "true")
        assert await NodeTainter(cluster, lambda: True).mark("gpu-1", "Xid 79")
        show_gpus(None, None)
        assert await NodeTainter(cluster, lambda: True, 0.5, NODES.keys()).mark("gpu-2", "Xid 79")
    finally:
        show_gpus("4", "true")


async def test_a_pod_that_tolerates_the_taint_is_drained_and_never_deleted(site, control):
    await site.deploy(2, engine=True, gpus=4, of_pod={"tolerations": [{"operator": "Exists"}]})
    pool, faulty = await control({"min": 2, "max": 2}, agent_port=1)
    hit, other = await serving(pool, 2)
    faulty.add(hit.node)
    await until(lambda: hit.state is State.DRAINING)
    faulty.add(idle := min(NODES.keys() - {hit.node, other.node}))
    await until(lambda: site.plane.marks(idle)[1])
    assert (site.plane.marks(hit.node), site.live_pods()) == ((True, True), {hit.id, other.id})
    assert (hit.after_drain, len(alerts(pool.journal, "taint_ignored"))) == (AfterDrain.STAY, 1)


async def test_the_first_releases_rights_and_config_still_taint_and_raise_nothing_new(
    site, control, monkeypatch
):
    monkeypatch.setattr(node_view, "_POLL_S", 0.5)
    rules = [rule("", "nodes", "get list patch"), rule("", "nodes/status", "patch")]
    site.plane.patch(f"{RBAC}/clusterroles/{site.namespace}", {"rules": rules})
    await site.deploy(2, engine=True, gpus=4)
    pool, faulty = await control({"min": 2, "max": 2}, agent_port=1)
    hit, other = await serving(pool, 2)
    for node, key in ((other.node, "karpenter.sh/disrupted"), (hit.node, "ToBeDeletedByClusterAutoscaler")):
        site.plane.patch(
            f"/api/v1/nodes/{node}", {"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}
        )
    faulty.add(hit.node)
    assert other in await serving(pool, 2, off=hit.node)
    assert node_of(site, hit.node).has_taint(FAULT_TAINT)
    assert alerts(pool.journal) == alerts(pool.journal, "gpu_quarantined")

    notice = {"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}
    site.plane.patch(f"/api/v1/nodes/{other.node}", {"spec": {"taints": [notice]}})
    await until(lambda: "spot instance" in other.reason or other.id not in pool.replicas)


@pytest.mark.parametrize("settings", [{}, {"agent_port": 1}])
async def test_with_no_rights_over_nodes_replicas_serve_and_only_an_agent_port_is_refused(
    site, control, settings
):
    site.plane.delete(f"{RBAC}/clusterrolebindings/{site.namespace}")
    await site.deploy(1, engine=True)
    pool, _ = await control({}, **settings)
    await serving(pool, 1)
    await until(lambda: not settings or alerts(pool.journal, "kubernetes_refused"))
    assert ["nodes is forbidden" in each for each in alerts(pool.journal)] == [True] * len(settings)


async def test_a_notice_replaces_a_nodes_replicas_at_once_but_for_the_models_last(site, control):
    site.cordon()
    site.plane.patch("/api/v1/nodes/gpu-1", {"spec": {"unschedulable": False}})
    await site.deploy(2, engine=True)
    site.cordon(False)
    pool, _ = await control({}, node_notices=True)
    await serving(pool, 2)
    ready = []
    pool.watchers.append(lambda _: ready.append(len(pool.in_state(State.READY))))
    notice = {"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}
    site.plane.patch("/api/v1/nodes/gpu-1", {"spec": {"taints": [notice]}})
    await serving(pool, 2, off="gpu-1")
    kills = [event for event in pool.journal.recent if event.kind == "restarting"]
    assert [(each.evidence["cause"], "spot instance" in each.reason) for each in kills] == [
        ("node", True)
    ] * 2
    assert (min(ready), site.count(), alerts(pool.journal)) == (1, 2, [])


@pytest.mark.parametrize(("kind", "scale"), [("deployment", {}), ("statefulset", {"max": 1})])
async def test_a_sole_replica_leaves_only_once_its_successor_serves(site, control, kind, scale):
    await site.deploy(1, f"{kind}s", engine=True)
    pool, _ = await control(scale, kind, node_notices=True)
    [old], ready = await serving(pool, 1), []
    pool.watchers.append(lambda _: ready.append(len(pool.in_state(State.READY))))

    def set_notice(status):
        conditions = [{"type": "Ready", "status": "True"}, {"type": "PreemptScheduled", "status": status}]
        site.plane.patch(f"/api/v1/nodes/{old.node}/status", {"status": {"conditions": conditions}})

    set_notice("True")
    await until(lambda: pool.replicas.get(old.id) is not old and site.count(f"{kind}s") == 1, 90)
    await serving(pool, 1, off=old.node)
    assert (min(ready), node_of(site, old.node).has_taint(NOTICE_TAINT), alerts(pool.journal)) == (
        1,
        True,
        [],
    )
    set_notice("False")
    await until(lambda: not node_of(site, old.node).taints)


async def test_a_sole_replica_that_is_lost_while_its_successor_waits_leaves_no_extra_pod(site, control):
    await site.deploy(1, engine=True)
    pool, faulty = await control({}, agent_port=1)
    [old] = await serving(pool, 1)
    faulty.add(old.node)
    for name in NODES.keys() - {old.node}:
        site.plane.patch(
            f"/api/v1/nodes/{name}", {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}
        )
    await until(lambda: len(pool.replicas) == 2)
    assert old.state is State.READY
    site.plane.delete(f"{site.core}/pods/{old.id}", gracePeriodSeconds=0)
    await until(lambda: old.id not in pool.replicas and site.count() == len(site.live_pods()) == 1)


async def test_jobs_admit_a_new_node_and_go_on_with_a_repair_after_a_reboot(site, control, tmp_path):
    """Each Job exits with the status in its node's file."""
    script = f'[ "$1" = agent ] && exec sleep 600; echo "$1 on $NODE"; exit $(cat {tmp_path}/$NODE)'
    env = [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    agent = {"name": "agent", "image": "any", "command": ["sh", "-c", script, "gpu", "agent"], "env": env}
    for name, status in {"gpu-1": 0, "gpu-2": 2, "gpu-3": 4}.items():
        (tmp_path / name).write_text(str(status))
        pod = {"nodeName": name, "containers": [agent], "serviceAccountName": "nobody"}
        site.plane.create(
            f"{site.core}/pods", {"metadata": {"name": name, "labels": {"a": "b"}}, "spec": pod}
        )
    for name in ("gpu-1", "gpu-2"):
        taints = [{"key": PREFLIGHT_TAINT, "effect": "NoSchedule"}]
        site.plane.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})
    await site.deploy(0, wait=False)
    remediation = {"new_nodes": "quick", "tries": 1}
    pool, faulty = await control(
        {"min": 0, "max": 1}, agent_port=1, agent_selector="a=b", remediation=remediation
    )
    faulty.add("gpu-3")

    await until(lambda: not node_of(site, "gpu-1").taints, 60)
    [failed] = await until(lambda: alerts(pool.journal, "remediation_failed"), 60)
    assert failed.endswith("preflight on gpu-2") and node_of(site, "gpu-2").has_taint(PREFLIGHT_TAINT)

    await until(lambda: node_of(site, "gpu-3").asks_for_reboot, 60)
    (tmp_path / "gpu-3").write_text("2")
    site.plane.patch("/api/v1/nodes/gpu-3/status", {"status": {"nodeInfo": {"bootID": site.namespace}}})
    await until(
        lambda: alerts(pool.journal, "gpu_needs_replacing") and not node_of(site, "gpu-3").asks_for_reboot
    )
    assert node_of(site, "gpu-3").has_taint(FAULT_TAINT)
    assert len(site.plane.get(f"/apis/batch/v1/namespaces/{site.namespace}/jobs")["items"]) == 4
