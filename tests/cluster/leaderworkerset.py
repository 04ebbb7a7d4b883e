"""LeaderWorkerSet's resource definition, and a stand-in for its controller.

Like the real one, it keeps a StatefulSet of leaders, gives each leader a StatefulSet of workers that the
leader pod owns, and applies `restartPolicy`. Kubernetes' own controllers do the rest. It has no webhooks,
so no pod gets a label for its own ordinal, and it leaves a rolling update's pace to the StatefulSet.
"""

import hashlib
import json
import threading
from contextlib import suppress

import httpx

GROUP = "leaderworkerset.x-k8s.io"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
KEY = "leaderworkerset.sigs.k8s.io"
REVISION = f"{KEY}/template-revision-hash"


def _object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def _choice(*values):
    return {"type": "string", "enum": values, "default": values[0]}


_ANY = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_COUNT, _AMOUNT = {"type": "integer", "format": "int32"}, {"x-kubernetes-int-or-string": True}
_SPEC = _object(
    ["leaderWorkerTemplate"],
    replicas=_COUNT | {"default": 1, "minimum": 0},
    startupPolicy=_choice("LeaderCreated", "LeaderReady"),
    groupIdentity=_choice("Ordinal", "Hash"),
    rolloutStrategy=_object(
        type=_choice("RollingUpdate"),
        rollingUpdateConfiguration=_object(partition=_COUNT, maxUnavailable=_AMOUNT, maxSurge=_AMOUNT),
    ),
    leaderWorkerTemplate=_object(
        ["workerTemplate"],
        leaderTemplate=_ANY,
        workerTemplate=_ANY,
        size=_COUNT | {"default": 1},
        restartPolicy=_choice("RecreateGroupOnPodRestart", "RecreateGroupAfterStart", "None", "Default"),
    ),
)
_STATUS = _object(
    conditions={"type": "array", "items": _ANY},
    hpaPodSelector={"type": "string"},
    replicas=_COUNT,
    readyReplicas=_COUNT,
    updatedReplicas=_COUNT,
)
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.hpaPodSelector",
}
DEFINITION = {
    "metadata": {"name": f"leaderworkersets.{GROUP}"},
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "LeaderWorkerSet", "plural": "leaderworkersets", "shortNames": ["lws"]},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": _object(spec=_SPEC, status=_STATUS)},
                "subresources": {"status": {}, "scale": _SCALE},
            }
        ],
    },
}


class LeaderWorkerSetController(threading.Thread):
    """For one namespace."""

    def __init__(self, plane, namespace):
        super().__init__(daemon=True)
        self.path = f"/apis/{GROUP}/v1/namespaces/{namespace}/leaderworkersets"
        self._plane, self._stopping = plane, threading.Event()
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._stateful_sets = f"/apis/apps/v1/namespaces/{namespace}/statefulsets"
        self._revisions, self._applied = {}, {}

    def stop(self):
        self._stopping.set()
        self.join()

    def run(self):
        while not self._stopping.wait(0.15):
            with suppress(httpx.HTTPError):  # the next round tries again
                for each in self._plane.get(self.path)["items"]:
                    self._reconcile(each)

    def _reconcile(self, lws):
        name, group = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]
        revision = hashlib.sha256(json.dumps(group, sort_keys=True).encode()).hexdigest()[:10]
        self._revisions[revision] = group
        selector = {f"{KEY}/name": name, f"{KEY}/worker-index": "0"}
        template = group.get("leaderTemplate", group["workerTemplate"])
        leaders = _stateful_set(lws, selector, revision, template, {f"{KEY}/size": str(group["size"])})
        leaders["spec"]["replicas"] = lws["spec"]["replicas"]
        self._apply(f"{self._stateful_sets}/{name}", leaders)

        pods = self._plane.get(self._pods, labelSelector=f"{KEY}/name={name}")["items"]
        sets = {each["metadata"]["name"]: each for each in self._plane.get(self._stateful_sets)["items"]}
        groups = [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]
        ready = 0
        for leader in (pod for pod in groups if "deletionTimestamp" not in pod["metadata"]):
            if (own := sets.get(leader["metadata"]["name"])) is None:
                self._create_workers(name, leader)
            elif _owner(own) == leader["metadata"]["uid"]:
                members = [leader, *(pod for pod in pods if _owner(pod) == own["metadata"]["uid"])]
                self._apply_restart_policy(group, members)
                ready += sum(map(_is_ready, members)) == group["size"]
        available = ready == lws["spec"]["replicas"]
        status = {
            "replicas": len(groups),
            "readyReplicas": ready,
            "updatedReplicas": sum(pod["metadata"]["labels"][REVISION] == revision for pod in groups),
            "hpaPodSelector": ",".join(f"{key}={value}" for key, value in selector.items()),
            "conditions": [
                {"type": "Available", "status": str(available)},
                {"type": "Progressing", "status": str(not available)},
            ],
        }
        if status != lws.get("status"):
            self._plane.patch(f"{self.path}/{name}/status", {"status": status})

    def _create_workers(self, name, leader):
        leader_name, revision = leader["metadata"]["name"], leader["metadata"]["labels"][REVISION]
        group = self._revisions[revision]
        selector = {f"{KEY}/name": name, f"{KEY}/group-index": leader_name.rpartition("-")[2]}
        annotations = {f"{KEY}/size": str(group["size"]), f"{KEY}/leader-name": leader_name}
        owner = leader | {"apiVersion": "v1", "kind": "Pod"}
        workers = _stateful_set(owner, selector, revision, group["workerTemplate"], annotations)
        workers["spec"] |= {"replicas": group["size"] - 1, "ordinals": {"start": 1}}
        self._plane.create(self._stateful_sets, workers)

    def _apply_restart_policy(self, group, members):
        pending = len(members) < group["size"] or any(pod["status"]["phase"] == "Pending" for pod in members)
        recreates = {"RecreateGroupOnPodRestart": True, "RecreateGroupAfterStart": not pending}
        restarted = any(each["restartCount"] for pod in members for each in _containers(pod))
        deleted = any("deletionTimestamp" in pod["metadata"] for pod in members)
        if recreates.get(group["restartPolicy"]) and (restarted or deleted):
            leader = members[0]["metadata"]
            options = {"propagationPolicy": "Foreground", "preconditions": {"uid": leader["uid"]}}
            self._plane.delete(f"{self._pods}/{leader['name']}", **options)

    def _apply(self, path, body):
        if self._applied.get(path) != body:
            headers = {"content-type": "application/apply-patch+yaml"}
            self._plane.send("PATCH", path, json=body, headers=headers, params={"fieldManager": "lws"})
            self._applied[path] = body


def _stateful_set(owner, selector, revision, template, annotations):
    """It has its owner's name."""
    name, labels = owner["metadata"]["name"], selector | {REVISION: revision}
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "uid": owner["metadata"]["uid"]}
    reference |= {"name": name, "controller": True, "blockOwnerDeletion": True}
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name, "labels": labels, "ownerReferences": [reference]},
        "spec": {
            "serviceName": selector[f"{KEY}/name"],
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": {"labels": labels, "annotations": annotations},
                "spec": template["spec"],
            },
        },
    }


def _owner(thing):
    return next((each["uid"] for each in thing["metadata"].get("ownerReferences", ())), None)


def _containers(pod):
    return pod["status"].get("containerStatuses", ())


def _is_ready(pod):
    return any(each["ready"] for each in _containers(pod))
