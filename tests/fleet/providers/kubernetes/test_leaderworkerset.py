"""Groups of pods on a real control plane. The LeaderWorkerSet controller is a stand-in."""

import signal

import pytest

from fleet.provider import ProviderError
from fleet.replica import State
from tests.cluster.leaderworkerset import DEFINITION, DEFINITIONS, GROUP, LeaderWorkerSetController
from tests.fleet.providers.kubernetes.workloads import IN_NAMESPACE, RBAC, alerts, rule
from tests.fleet.waiting import until
from tidegate.config.file import make_config
from tidegate.doctor import targets

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(300)]

IDLE = {"image": "idle", "command": ["sh", "-c", "echo I am $HOSTNAME; exec sleep 600"]}
ENGINE = {"image": "vllm/vllm-openai", "args": ["--max-num-seqs=8"]}
# Only Tidegate's short grace period ends it in time.
STUBBORN = {"image": "idle", "command": ["sh", "-c", "trap '' TERM; echo I am $HOSTNAME; exec sleep 600"]}


def template(container, gpus, on_first_node):
    rule = {"key": "kubernetes.io/hostname", "operator": "In" if on_first_node else "NotIn"}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [rule | {"values": ["gpu-1"]}]}]}
    spec = {
        "containers": [{"name": "engine", "resources": {"limits": {"nvidia.com/gpu": gpus}}, **container}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "terminationGracePeriodSeconds": 200,
    }
    return {"spec": spec}


class Groups:
    """Leaders have one GPU of the first node, and each worker has one of the other three to itself."""

    def __init__(self, site, path):
        self._site, self._plane, self.path = site, site.plane, path

    async def set_defined(self, defined):
        if defined:
            self._plane.http.post(DEFINITIONS, json=DEFINITION)
        else:
            self._plane.http.delete(f"{DEFINITIONS}/{DEFINITION['metadata']['name']}")
        await until(lambda: self._plane.http.get(self.path).status_code == (200 if defined else 404))

    async def grant_rights(self):
        rules = [
            rule(GROUP, "leaderworkersets", "list watch") | {"resourceNames": ["model"]},
            rule(GROUP, "leaderworkersets/scale", "get patch") | {"resourceNames": ["model"]},
            *(each for each in IN_NAMESPACE if each["apiGroups"] != ["apps"]),
        ]
        namespace = self._site.namespace
        self._plane.patch(f"{RBAC}/namespaces/{namespace}/roles/{namespace}", {"rules": rules})
        await self._site.allowed(group=GROUP, resource="leaderworkersets", name="model")

    async def deploy(self, replicas, leader=IDLE, worker=IDLE, **group):
        await self.set_defined(True)
        await self.grant_rights()
        group |= {"size": 2, "workerTemplate": template(worker, 4, False)}
        group |= {"leaderTemplate": template(leader, 1, True)} if leader else {}
        lws = {"apiVersion": f"{GROUP}/v1", "kind": "LeaderWorkerSet", "metadata": {"name": "model"}}
        self._plane.create(self.path, lws | {"spec": {"replicas": replicas, "leaderWorkerTemplate": group}})

    def read(self):
        return self._plane.get(f"{self.path}/model")

    def change(self, **spec):
        self._plane.patch(f"{self.path}/model", {"spec": spec})

    def uids(self):
        pods = self._plane.get(f"{self._site.core}/pods")["items"]
        return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in pods}


@pytest.fixture
def groups(site, connect):
    controller = LeaderWorkerSetController(site.plane, site.namespace)
    controller.start()
    yield Groups(site, controller.path)
    controller.stop()


async def serving(pool, count, without=None):
    def settled():
        ready = sorted(pool.in_state(State.READY), key=lambda replica: replica.id)
        return len(ready) == len(pool.replicas) == count and without not in ready and ready

    return await until(settled, timeout_s=90)


def events(pool, kind):
    return [event for event in pool.journal.recent if event.kind == kind]


async def test_a_missing_right_or_definition_is_named_until_it_is_there(site, groups, provide, monkeypatch):
    async def doctor():
        config = make_config({"models": {"m": {"replicas": {"kubernetes": {"leaderworkerset": "model"}}}}})
        [checked] = [each async for each in targets.check_config(config, {}, fill=False)]
        return "\n".join(f"{each.result}: {each.evidence}" for each in checked.findings)

    monkeypatch.setenv("KUBECONFIG", str(site.kubeconfig("tidegate")))
    await groups.set_defined(False)
    _, provider = await provide(leaderworkerset="model")
    assert 'cannot list resource "leaderworkersets"' in provider.problems_by_name["kubernetes_refused"]

    await groups.grant_rights()
    await until(lambda: list(provider.problems_by_name) == ["workload_missing"])
    assert "does not know the kind LeaderWorkerSet: install" in provider.problems[0]
    assert await doctor() == "problem: the cluster does not know the kind LeaderWorkerSet"

    probed = ENGINE | {"readinessProbe": {"httpGet": {"path": "/health", "port": 8000}}}
    await groups.deploy(0, leader=None, worker=probed)
    await until(lambda: provider.room() is None and not provider.problems)
    assert provider.gpus_each == 8
    findings = await doctor()
    assert "its limit, 8," in findings and "warning: its workers have an HTTP readinessProbe" in findings

    groups.change(groupIdentity="Hash")
    await until(lambda: "workload_unsupported" in provider.problems_by_name)
    assert provider.room() == 0 and await doctor() == "problem: its groupIdentity is Hash, not Ordinal"


async def test_it_is_scaled_and_updated_by_group(site, groups, provide):
    await groups.deploy(0)
    pool, provider = await provide(leaderworkerset="model")
    await provider.add(3, "demand")
    await until(lambda: sum(bool(replica.url) for replica in pool.replicas.values()) == 3)
    await provider.add(1, "demand")
    first, last = pool.replicas["model-0"], pool.replicas["model-3"]
    await until(lambda: last.reason.startswith("its worker model-3-1 cannot be scheduled"))
    assert (last.url, provider.gpus_each, provider.removable()) == ("", 5, [last])
    assert provider.problems_by_name["pod_stuck"].startswith("pod model-3-1 ")
    assert first.url == f"http://{site.runner(first).ip}:8000"

    with pytest.raises(ProviderError, match="highest ordinal first"):
        await provider.remove(first, "too many")
    for name in ("model-3", "model-2", "model-1"):
        await provider.remove(pool.replicas[name], "too many")
    await until(lambda: groups.uids().keys() == {"model-0", "model-0-1"})
    await until(
        lambda: groups.read()["status"]["conditions"][1] == {"type": "Progressing", "status": "False"}
    )
    assert (list(pool.replicas), groups.read()["spec"]["replicas"]) == (["model-0"], 1)

    def successor(old):
        return next((each for each in pool.replicas.values() if each is not old and each.url), None)

    groups.change(leaderWorkerTemplate={"workerTemplate": template(IDLE, 2, False)})
    new = await until(lambda: successor(first))
    assert new.version != first.version and provider.gpus_each == 3

    site.kubelet.pod(site.namespace, "model-0-1").signal(signal.SIGKILL)  # the controller recreates the group
    assert (await until(lambda: successor(new))).version == new.version and len(pool.replicas) == 1
    assert alerts(pool.journal) == alerts(pool.journal, "pod_stuck")


async def test_a_group_that_loses_a_worker_is_restarted_whole_whatever_its_restart_policy(
    site, groups, control
):
    await groups.deploy(1, ENGINE, STUBBORN, restartPolicy="None")
    pool, _ = await control({"min": 1, "max": 1}, "leaderworkerset")
    [first], before = await serving(pool, 1), groups.uids()
    worker = site.kubelet.pod(site.namespace, "model-0-1")
    await until(lambda: worker.log.read_text())
    worker.signal(signal.SIGKILL)
    [second] = await serving(pool, 1, without=first)
    assert groups.uids().keys() == before.keys() and not groups.uids().items() & before.items()
    assert events(pool, "down")[0].reason.startswith("its process in pod model-0-1 ")
    logs = events(pool, "autopsy")[0].evidence["log_tail"]
    assert logs.startswith("==> model-0 on gpu-1 <==\n") and " <==\nI am model-0-1" in logs

    site.plane.delete(f"{site.core}/pods/model-0-1")  # as a node drain does
    [third] = await serving(pool, 1, without=second)
    assert [each.evidence["cause"] for each in events(pool, "restarting")] == ["exit", "node"]
    assert (third.restarts, third.max_num_seqs, alerts(pool.journal)) == (2, 8, [])


async def test_a_notice_or_a_gpu_fault_on_a_workers_node_moves_its_whole_group(site, groups, control):
    await groups.deploy(2, ENGINE)
    pool, faulty = await control({"min": 2, "max": 2}, "leaderworkerset", agent_port=1)
    (one, other), ready = await serving(pool, 2), []
    pool.watchers.append(lambda _: ready.append(len(pool.in_state(State.READY))))

    noticed = one.workers[0].node
    notice = {"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}
    site.plane.patch(f"/api/v1/nodes/{noticed}", {"spec": {"taints": [notice]}})
    moved, unmoved = await serving(pool, 2, without=one)
    assert unmoved is other and moved.workers[0].node != noticed

    site.plane.patch(f"/api/v1/nodes/{noticed}", {"spec": {"taints": None}})
    faulty.add(broken := other.workers[0].node)
    unmoved, last = await serving(pool, 2, without=other)
    assert unmoved is moved and last.workers[0].node == noticed and site.plane.marks(broken) == (True, True)
    kills = events(pool, "restarting")
    assert [each.evidence["cause"] for each in kills] == ["node", "gpu"] and min(ready) == 1
    assert noticed in kills[0].reason and f"of {broken} is quarantined" in kills[1].reason
