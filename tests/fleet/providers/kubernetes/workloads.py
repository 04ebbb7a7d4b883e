"""One test's namespace, as its administrator sees it."""

from tests.fleet.waiting import until

RBAC = "/apis/rbac.authorization.k8s.io/v1"


def rule(group, resources, verbs):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


IN_NAMESPACE = [
    rule("", "pods", "list watch patch delete"),
    rule("", "pods/log", "get"),
    rule("apps", "deployments statefulsets", "list watch"),
    rule("apps", "deployments/scale statefulsets/scale", "get patch"),
    rule("apps", "deployments replicasets/scale", "patch"),
    rule("apps", "replicasets", "list watch"),
    rule("autoscaling", "horizontalpodautoscalers", "list watch"),
    rule("coordination.k8s.io", "leases", "get create update"),
    rule("", "configmaps", "get create update"),
    rule("batch", "jobs", "create get delete"),
]
IN_DEFAULT_NAMESPACE = [rule("", "events", "create")]
IN_CLUSTER = [rule("", "nodes", "get list watch patch"), rule("", "nodes/status", "patch")]


def alerts(journal, name=None):
    events = (event for event in journal.recent if event.kind == "alert")
    return [event.reason for event in events if name in (None, event.evidence.get("alert"))]


class Site:
    def __init__(self, plane, kubelet, namespace, directory):
        self.plane, self.kubelet, self.namespace, self._directory = plane, kubelet, namespace, directory
        self.core, self.apps = f"/api/v1/namespaces/{namespace}", f"/apis/apps/v1/namespaces/{namespace}"

    async def grant_rights(self):
        for account in ("tidegate", "nobody"):
            self.plane.create(f"{self.core}/serviceaccounts", {"metadata": {"name": account}})
        subject = {"kind": "ServiceAccount", "name": "tidegate", "namespace": self.namespace}
        metadata = {"name": self.namespace}
        for scope, kind, rules in (
            ("", "ClusterRole", IN_CLUSTER),
            ("/namespaces/default", "Role", IN_DEFAULT_NAMESPACE),
            (f"/namespaces/{self.namespace}", "Role", IN_NAMESPACE),
        ):
            self.plane.create(f"{RBAC}{scope}/{kind.lower()}s", {"metadata": metadata, "rules": rules})
            binding = {"metadata": metadata, "subjects": [subject], "roleRef": {"kind": kind, **metadata}}
            self.plane.create(f"{RBAC}{scope}/{kind.lower()}bindings", binding)
        await self.allowed(resource="pods")

    async def allowed(self, **resource):
        """Waits until the gateway's account may list it."""
        review = {
            "user": f"system:serviceaccount:{self.namespace}:tidegate",
            "resourceAttributes": {"namespace": self.namespace, "verb": "list", **resource},
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        await until(lambda: self.plane.create(path, {"spec": review})["status"]["allowed"])

    def kubeconfig(self, account, port=None):
        return self.plane.kubeconfig_for(self.namespace, account, self._directory / f"{account}-{port}", port)

    async def deploy(
        self,
        replicas,
        kind="deployments",
        name="model",
        engine=False,
        gpus=1,
        wait=True,
        extra=(),
        of_pod=(),
        **spec,
    ):
        """Without `engine` its pods only sleep, which is enough for most tests and starts sooner.

        `extra` adds to the container, and `of_pod` to the pod.
        """
        container = {"name": "engine", "image": "idle", "command": ["sleep", "600"]}
        if engine:
            container = {
                "name": "engine",
                "image": "vllm/vllm-openai",
                "args": ["--max-num-seqs=8"],
                "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}},
            }
        container.update(extra)
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
        labels = {"app": "vllm"}  # the same for every workload, as in many real clusters
        pod = {"containers": [container], "terminationGracePeriodSeconds": 20, **dict(of_pod)}
        spec |= {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        self.plane.create(
            f"{self.apps}/{kind}", {"metadata": {"name": name}, "spec": spec | {"replicas": replicas}}
        )
        if wait:
            await self.ready(replicas, kind, name)

    async def ready(self, count, kind="deployments", name="model"):
        def counts():
            status = self.plane.get(f"{self.apps}/{kind}/{name}")["status"]
            return {status.get(field, 0) for field in ("replicas", "readyReplicas", "updatedReplicas")}

        await until(lambda: counts() == {count}, timeout_s=60)

    def count(self, kind="deployments"):
        return self.plane.get(f"{self.apps}/{kind}/model")["spec"]["replicas"]

    def set_count(self, count):
        self.plane.patch(f"{self.apps}/deployments/model", {"spec": {"replicas": count}})

    def roll(self, weights="new"):
        template = {"metadata": {"annotations": {"weights": weights}}}
        self.plane.patch(f"{self.apps}/deployments/model", {"spec": {"template": template}})

    def cordon(self, cordoned=True):
        for node in self.plane.get("/api/v1/nodes")["items"]:
            self.plane.patch(
                f"/api/v1/nodes/{node['metadata']['name']}", {"spec": {"unschedulable": cordoned}}
            )

    def live_pods(self):
        pods = (pod["metadata"] for pod in self.plane.get(f"{self.core}/pods")["items"])
        return {pod["name"] for pod in pods if "deletionTimestamp" not in pod}

    def runner(self, replica):
        return self.kubelet.pod(self.namespace, replica.id)
