"""The few things that matter about a pod or a workload, read out of the API's JSON."""

import math
from dataclasses import dataclass, field
from typing import Self

from fleet.providers.command import flags
from fleet.providers.kubernetes.cluster import Json
from fleet.providers.kubernetes.nodes import Toleration
from fleet.providers.settings import KubernetesSettings
from gpu_health.passive.pods import is_gpu

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# These are labels, because `kubectl rollout undo` would bring old annotations back.
PAUSED = "tidegate/paused"
UNDONE = "tidegate/undone"  # the version that was undone, a dot, and the version that was restored

_TEMPLATE_HASH = "pod-template-hash"
_LWS = "leaderworkerset.sigs.k8s.io"
# A leader's `controller-revision-hash` differs from its workers', so the LeaderWorkerSet's label comes first.
_VERSION_LABELS = (f"{_LWS}/template-revision-hash", _TEMPLATE_HASH, "controller-revision-hash")
_WAITS_THAT_PASS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_OPERATORS = {"In": "{key} in ({values})", "NotIn": "{key} notin ({values})", "Exists": "{key}"}


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    name: str
    workload: str | None = None  # `Deployment/name` or `StatefulSet/name`
    version: str = ""
    node: str | None = None
    url: str = ""  # empty until it has an address
    phase: str = "Pending"
    ready: bool = False  # by the kubelet's readiness probe
    terminating: bool = False
    deletion_cost: int = 0
    container: str = ""  # the one that serves
    started: str = ""  # when that container last did, in a form that sorts
    restarts: int = 0
    exit: str | None = None  # how that container ended, until the kubelet starts it again
    stuck: str | None = None  # why it cannot be scheduled or started
    gpu_count: int = 0
    max_num_seqs: int | None = None
    tolerations: tuple[Toleration, ...] = ()
    # The rest matter only in a LeaderWorkerSet.
    group_size: int = 1
    leader: str | None = None  # of a worker: its leader's name
    workers: tuple["Pod", ...] = ()  # of a leader

    @classmethod
    def of(cls, pod: Json, port: int) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        container = serving_container(pod["spec"], port)
        states = {each["name"]: each for each in status.get("containerStatuses", ())}
        state = states.get(container["name"], {})
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        ip, cost = status.get("podIP", ""), annotations.get(DELETION_COST, "0")
        size = annotations.get(f"{_LWS}/size", "")
        return cls(
            uid=metadata["uid"],
            name=metadata["name"],
            workload=_workload(metadata),
            version=next(filter(None, map(labels.get, _VERSION_LABELS)), ""),
            node=pod["spec"].get("nodeName"),
            url=ip and url_at(ip, port),
            phase=status.get("phase", "Pending"),
            ready=conditions.get("Ready", {}).get("status") == "True",
            terminating="deletionTimestamp" in metadata,
            deletion_cost=int(cost) if cost.removeprefix("-").isdecimal() else 0,
            container=container["name"],
            started=state.get("state", {}).get("running", {}).get("startedAt", ""),
            restarts=state.get("restartCount", 0),
            exit=_exit(state),
            stuck=_stuck(conditions.get("PodScheduled", {}), state),
            gpu_count=_gpus(container),
            max_num_seqs=flags.max_num_seqs([*container.get("command", ()), *container.get("args", ())]),
            tolerations=tuple(map(Toleration.of, pod["spec"].get("tolerations", ()))),
            group_size=int(size) if size.isdecimal() else 1,
            leader=annotations.get(f"{_LWS}/leader-name"),
        )

    @property
    def members(self) -> tuple["Pod", ...]:
        return self, *self.workers

    @property
    def finished(self) -> bool:
        """It will never serve again, and its address may already be another pod's."""
        return self.phase in ("Succeeded", "Failed") or (self.terminating and self.exit is not None)

    @property
    def live(self) -> bool:
        """Its controller counts it as one of the replicas."""
        return not self.terminating and not self.finished

    @property
    def ordinal(self) -> int:
        """In a StatefulSet."""
        return int(self.name.rpartition("-")[2])


@dataclass(frozen=True, slots=True)
class Workload:
    selector: str
    replicas: int
    first_ordinal: int = 0
    rolling: bool = False  # some pods are not yet of the newest template
    stuck: str | None = None
    unsupported: str | None = None  # why Tidegate cannot use it
    template: Json = field(default_factory=dict)  # of the pods that serve
    worker_template: Json = field(default_factory=dict)
    group_size: int = 1
    # The rest matter only for a Deployment.
    resource_version: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    paused: bool = False
    observed: bool = True  # its controller has acted on the latest spec
    rolling_update: Json | None = None  # None for the strategy Recreate
    progress_deadline_s: int = 600

    @classmethod
    def of(cls, workload: Json) -> Self:
        metadata, spec, status = workload.get("metadata", {}), workload["spec"], workload.get("status", {})
        if group := spec.get("leaderWorkerTemplate"):
            identity = spec.get("groupIdentity", "Ordinal")
            return cls(
                selector=f"{_LWS}/name={metadata['name']}",
                replicas=spec.get("replicas", 1),
                stuck=_messages(status, ("Degraded", "True")),  # `Progressing` is false whenever all is well
                unsupported=None
                if identity == "Ordinal"
                else f"its groupIdentity is {identity}, not Ordinal",
                template=group.get("leaderTemplate") or group["workerTemplate"],
                worker_template=group["workerTemplate"],
                group_size=group.get("size", 1),
            )
        return cls(
            selector=_selector(spec["selector"]),
            replicas=spec.get("replicas", 0),
            first_ordinal=spec.get("ordinals", {}).get("start", 0),
            rolling=status.get("updatedReplicas", 0) < status.get("replicas", 0),
            stuck=_messages(status, ("ReplicaFailure", "True"), ("Progressing", "False")),
            resource_version=metadata.get("resourceVersion", ""),
            labels=metadata.get("labels", {}),
            template=_without_hash(spec.get("template", {})),
            paused=spec.get("paused", False),
            observed=status.get("observedGeneration", 0) >= metadata.get("generation", 0),
            rolling_update=spec.get("strategy", {}).get("rollingUpdate"),
            progress_deadline_s=spec.get("progressDeadlineSeconds", 600),
        )

    @property
    def gpu_count(self) -> int:
        """Of one replica, with all its workers."""
        return _template_gpus(self.template) + (self.group_size - 1) * _template_gpus(self.worker_template)

    @property
    def names_a_node(self) -> bool:
        """Such a pod skips the scheduler, and so ignores taints."""
        return any(each.get("spec", {}).get("nodeName") for each in (self.template, self.worker_template))

    @property
    def paused_by_tidegate(self) -> bool:
        return PAUSED in self.labels

    @property
    def undone(self) -> tuple[str, str] | None:
        """The version that Tidegate last undid, and the one whose template it restored."""
        undone, _, restored = self.labels.get(UNDONE, "").partition(".")
        return (undone, restored) if restored else None

    def pods_at_once(self, count: int) -> int:
        """How many new pods it would start before any of them is ready, if it had `count` pods."""
        if self.rolling_update is None:
            return count
        surge, unavailable = (
            _pods(self.rolling_update[key], count) for key in ("maxSurge", "maxUnavailable")
        )
        return max(1, math.ceil(surge) + math.floor(unavailable))


@dataclass(frozen=True, slots=True)
class ReplicaSet:
    name: str
    version: str
    replicas: int
    pods: int = 0  # that exist, and are not terminating
    template: Json = field(default_factory=dict)  # as its Deployment gave it
    workload: str | None = None
    created: str = ""

    @classmethod
    def of(cls, replica_set: Json) -> Self:
        metadata, spec = replica_set["metadata"], replica_set["spec"]
        return cls(
            name=metadata["name"],
            version=metadata.get("labels", {}).get(_TEMPLATE_HASH, ""),
            replicas=spec.get("replicas", 0),
            pods=replica_set.get("status", {}).get("replicas", 0),
            template=_without_hash(spec["template"]),
            workload=_workload(metadata),
            created=metadata["creationTimestamp"],
        )


def workloads_path(settings: KubernetesSettings, namespace: str) -> str:
    group = "leaderworkerset.x-k8s.io" if settings.leaderworkerset else "apps"
    return f"/apis/{group}/v1/namespaces/{namespace}/{settings.kind.lower()}s"


def url_at(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serving_container(pod_spec: Json, port: int) -> Json:
    container: Json = max(pod_spec["containers"], key=lambda each: (_gpus(each), _serves(each, port)))
    return container


def _without_hash(template: Json) -> Json:
    metadata = template.get("metadata", {})
    labels = {key: value for key, value in metadata.get("labels", {}).items() if key != _TEMPLATE_HASH}
    return template | {"metadata": metadata | {"labels": labels}}


def _messages(status: Json, *troubles: tuple[str, str]) -> str | None:
    """Of the conditions that have one of these types and statuses."""
    found = (each for each in status.get("conditions", ()) if (each["type"], each["status"]) in troubles)
    return "; ".join(each.get("message", each["type"]) for each in found) or None


def _pods(amount: int | str, count: int) -> float:
    return int(amount.removesuffix("%")) * count / 100 if isinstance(amount, str) else amount


def _selector(selector: Json) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for rule in selector.get("matchExpressions", ()):
        form = _OPERATORS.get(rule["operator"], "!{key}")
        terms.append(form.format(key=rule["key"], values=",".join(rule.get("values", ()))))
    return ",".join(terms)


def _workload(metadata: Json) -> str | None:
    """Selectors can overlap, so labels alone do not say whose a pod is."""
    for owner in metadata.get("ownerReferences", ()):
        if owner.get("controller") and owner["kind"] == "ReplicaSet":
            return f"Deployment/{owner['name'].rpartition('-')[0]}"
        if owner.get("controller"):
            return f"{owner['kind']}/{owner['name']}"
    return None


def _serves(container: Json, port: int) -> bool:
    return any(each.get("containerPort") == port for each in container.get("ports", ()))


def _gpus(container: Json) -> int:
    limits = container.get("resources", {}).get("limits", {})
    # A custom resource keeps a number as a number, where a pod has text.
    counts = (str(count) for name, count in limits.items() if is_gpu(name))
    return sum(int(count) for count in counts if count.isdecimal())


def _template_gpus(template: Json) -> int:
    return max(map(_gpus, template.get("spec", {}).get("containers", ())), default=0)


def _exit(container: Json) -> str | None:
    state = container.get("state", {})
    if "running" in state:
        return None
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    return f"exited with code {ended['exitCode']} ({ended.get('reason', 'Error')})" if ended else None


def _stuck(scheduled: Json, container: Json) -> str | None:
    if scheduled.get("status") == "False":
        return f"cannot be scheduled: {scheduled.get('message') or scheduled.get('reason')}"
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") and waiting["reason"] not in _WAITS_THAT_PASS:
        return f"cannot start: {waiting.get('message') or waiting['reason']}"
    return None
