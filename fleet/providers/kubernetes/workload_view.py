"""The cached state of one workload: its pods, any HPA that targets it, and its problems."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fleet.providers.kubernetes.cluster import Cluster, Json
from fleet.providers.kubernetes.groups import leaders_with_workers
from fleet.providers.kubernetes.informer import Informer
from fleet.providers.kubernetes.objects import Pod, ReplicaSet, Workload, workloads_path
from fleet.providers.settings import KubernetesSettings


class WorkloadView:
    def __init__(self, cluster: Cluster, settings: KubernetesSettings, on_change: Callable[[], None]) -> None:
        self.kind, self._name = settings.kind, settings.name
        self.namespace = settings.namespace or cluster.namespace
        self.title = f"{self.kind} {self.namespace}/{self._name}"
        self.pods_path = f"/api/v1/namespaces/{self.namespace}/pods"
        self._workloads_path = workloads_path(settings, self.namespace)
        self.workload_path = f"{self._workloads_path}/{self._name}"
        self.scale_path = f"{self.workload_path}/scale"
        self.replica_sets_path = f"/apis/apps/v1/namespaces/{self.namespace}/replicasets"
        self.changed = asyncio.Event()  # set at the next event, and then replaced

        self._cluster, self._port, self._on_change = cluster, settings.port, on_change
        self._owner = f"{self.kind}/{self._name}"
        # A LeaderWorkerSet runs its leaders through a StatefulSet of the same name.
        self._pod_owner = f"StatefulSet/{self._name}" if self.ordered else self._owner
        self._workloads: Informer[Workload] | None = None
        self._autoscalers: Informer[str | None] | None = None
        self._pods: Informer[Pod] | None = None
        self._replica_sets: Informer[ReplicaSet] | None = None

    async def open(self) -> None:
        """Returns after the first listing, even a failed one. The informers keep retrying."""
        by_name = {"fieldSelector": f"metadata.name={self._name}"}
        autoscalers = f"/apis/autoscaling/v2/namespaces/{self.namespace}/horizontalpodautoscalers"
        self._workloads = Informer(self._cluster, self._workloads_path, by_name, Workload.of, self._notice)
        self._autoscalers = Informer(self._cluster, autoscalers, {}, self._name_if_targeting, self._notice)
        await self._workloads.tried.wait()
        await self._autoscalers.tried.wait()
        if self._pods:
            await self._pods.tried.wait()

    def close(self) -> None:
        for informer in self._informers():
            informer.close()

    @property
    def ordered(self) -> bool:
        """Whether its pods have ordinals, of which it gives up the highest first."""
        return self.kind != "Deployment"

    @property
    def workload(self) -> Workload | None:
        return next(iter(self._workloads.items.values()), None) if self._workloads else None

    @property
    def known(self) -> bool:
        """Whether its pods have been listed yet."""
        return self._pods is not None and self._pods.listed

    @property
    def hpa(self) -> str | None:
        """The HorizontalPodAutoscaler that targets it. KEDA works through one too."""
        return next(filter(None, self._autoscalers.items.values()), None) if self._autoscalers else None

    def pods(self) -> list[Pod]:
        """One for each replica. A leader stands for its group."""
        return leaders_with_workers(self._pods.items.values(), self._pod_owner) if self._pods else []

    def ending(self) -> list[Pod]:
        """The pods that may still hold GPUs after their replica has gone, workers without a leader too."""
        staying = {member.uid for pod in self.live() for member in pod.members if member.live}
        pods = self._pods.items.values() if self._pods else ()
        own = (pod for pod in pods if pod.leader or pod.workload == self._pod_owner)
        return [pod for pod in own if pod.uid not in staying and not pod.finished]

    def live(self) -> list[Pod]:
        return [pod for pod in self.pods() if pod.live]

    def pod(self, uid: str) -> Pod | None:
        return self._pods.items.get(uid) if self._pods else None

    def follow_replica_sets(self, wanted: bool) -> None:
        """Only a model with `rollout` needs them, and the right to list them."""
        query = {"labelSelector": self.workload.selector} if wanted and self.workload else None
        if self._replica_sets and self._replica_sets.query != query:
            self._replica_sets.close()
            self._replica_sets = None
        if query and self._replica_sets is None:
            path = self.replica_sets_path
            self._replica_sets = Informer(self._cluster, path, query, ReplicaSet.of, self._notice)

    def replica_sets(self) -> list[ReplicaSet] | None:
        """None until they have been listed, and empty while they are not followed."""
        if self._replica_sets is None:
            return []
        own = [each for each in self._replica_sets.items.values() if each.workload == self._owner]
        return own if self._replica_sets.listed else None

    async def wait(self, condition: Callable[[], object], timeout_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self.changed.wait()
        return bool(condition())

    def problems_by_alert(self) -> dict[str, str]:
        """A sentence for each, by the name of its alert."""
        found = {}
        if self._workloads and self._workloads.refusal and self._workloads.unknown_resource:
            found["workload_missing"] = (
                f"{self.title} cannot exist, because the cluster does not know the kind {self.kind}: "
                "install its resource definition and controller, or mend `replicas.kubernetes`"
            )
        elif refusal := next((informer.refusal for informer in self._informers() if informer.refusal), None):
            found["kubernetes_refused"] = f"{self.title} cannot be followed in full: {refusal}"
        if self._workloads and self._workloads.listed and not self.workload:
            found["workload_missing"] = (
                f"{self.title} does not exist: create it, or mend `replicas.kubernetes`"
            )
        if self.workload and self.workload.stuck:
            found["workload_stuck"] = f"{self.title} is stuck: {self.workload.stuck}"
        if self.workload and self.workload.unsupported:
            found["workload_unsupported"] = f"{self.title} cannot be used: {self.workload.unsupported}"
        if self.hpa:
            found["rival_autoscaler"] = (
                f"the HorizontalPodAutoscaler {self.hpa} scales {self.title}, so Tidegate does not: "
                "delete it, or feed it Tidegate's desired count"
            )
        if stuck := next((each for pod in self.live() for each in pod.members if each.stuck), None):
            found["pod_stuck"] = f"pod {stuck.name} {stuck.stuck}"
        return found

    def _informers(self) -> list[Informer[Any]]:
        informers = (self._workloads, self._pods, self._autoscalers, self._replica_sets)
        return [informer for informer in informers if informer]

    def _name_if_targeting(self, autoscaler: Json) -> str | None:
        target = autoscaler["spec"]["scaleTargetRef"]
        return autoscaler["metadata"]["name"] if f"{target['kind']}/{target['name']}" == self._owner else None

    def _notice(self) -> None:
        query = {"labelSelector": self.workload.selector} if self.workload else None
        if query and (self._pods is None or self._pods.query != query):  # made again with other labels
            if self._pods:
                self._pods.close()
            self._pods = Informer(
                self._cluster, self.pods_path, query, lambda pod: Pod.of(pod, self._port), self._notice
            )
        self._on_change()
        self.changed.set()
        self.changed = asyncio.Event()
