"""Scales one Deployment, StatefulSet or LeaderWorkerSet, and restarts its pods."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from fleet.background_tasks import BackgroundTasks
from fleet.pool import Pool
from fleet.provider import ProviderError
from fleet.providers.kubernetes import sizing
from fleet.providers.kubernetes.cluster import Cluster, ClusterError, Json, LeaderCheck
from fleet.providers.kubernetes.deployment_rollout import DeploymentRollout
from fleet.providers.kubernetes.nodes import Taint
from fleet.providers.kubernetes.objects import DELETION_COST, Pod, Workload
from fleet.providers.kubernetes.pod_logs import read_logs
from fleet.providers.kubernetes.pod_sync import PodSync
from fleet.providers.kubernetes.workload_view import WorkloadView
from fleet.providers.settings import KubernetesSettings
from fleet.replica import Replica, State

_CONTROLLER_WAIT_S = 10.0
_CACHE_LAG_S = 0.25  # the controller's view of a pod may trail ours
_GONE_WAIT_S = 60.0
_STUCK_AFTER_S = 5.0  # a new pod often waits a moment for the GPUs of the one that it replaces
_FOUND = "its pod appeared"


class KubernetesProvider:
    """`leading` is asked just before every change. With several gateways it must be the lease's."""

    manages = True

    def __init__(
        self, pool: Pool, settings: KubernetesSettings, cluster: Cluster, leading: LeaderCheck
    ) -> None:
        self._pool, self._cluster, self._leading = pool, cluster, leading
        self._view = WorkloadView(cluster, settings, self._follow)
        self._pod_sync = PodSync(pool)
        self._resizing = asyncio.Lock()
        self._why_new = _FOUND
        self._count: int | None = None  # the workload's, as last seen
        self._asked: int | None = None  # by this gateway, and not yet seen
        self._problem_since: dict[str, float] = {}
        self._alerted: set[str] = set()
        self._rollout = DeploymentRollout(pool, self._view, cluster, leading, self._grow_to)
        self._loops = BackgroundTasks()
        pool.platform_surge = 0

    @property
    def gpus_each(self) -> int | None:
        """Of a whole group. None while there is no pod, unless the template asks for GPUs."""
        asked = self._view.workload.gpu_count if self._view.workload else 0
        held = [sum(each.gpu_count for each in pod.members) for pod in self._view.pods()]
        return max(asked, *held) if held else asked or None

    @property
    def count(self) -> int:
        """The replicas that the workload asks for."""
        return self._count or 0

    @property
    def problems(self) -> list[str]:
        return list(self.problems_by_name.values())

    @property
    def problems_by_name(self) -> dict[str, str]:
        away = {"api_server_away": self._cluster.problem} if self._cluster.problem else {}
        return away | self._view.problems_by_alert()

    async def open(self) -> None:
        await self._view.open()
        self._loops.start(self._tick())
        if not self._view.ordered:
            self._loops.start(self._rollout.run())

    async def close(self, keep_replicas: bool) -> None:
        """The pods are the cluster's, so they stay either way."""
        for loop in self._loops:
            loop.cancel()
        self._view.close()

    def assign_gpus(self, node: str, gpus: Mapping[str, Sequence[str]]) -> None:
        """Takes a node's GPU ids by pod UID, which only something on that node can know."""
        self._pod_sync.assign_gpus(node, gpus)

    def has_ending_pod_on(self, node: str) -> bool:
        """Such a pod has left the pool, and may still hold its GPUs."""
        return any(pod.node == node for pod in self._view.ending())

    def is_kept_off_its_node(self, replica: Replica, taints: Collection[Taint]) -> bool:
        """Whether the node's taints would keep every pod of this replica's replacement away."""
        pod, workload = self._pod_sync.pod_of(replica), self._view.workload
        if pod is None or workload is None or workload.names_a_node:
            return False
        return all(
            any(not any(each.tolerates(taint) for each in member.tolerations) for taint in taints)
            for member in pod.members
        )

    def room(self) -> int | None:
        # Pods that cannot be scheduled set no limit: they are how a cluster learns to add nodes.
        return 0 if self._why_not_resize() else None

    def removable(self) -> list[Replica]:
        if self._why_not_resize() or self._rollout.under_way or not (workload := self._view.workload):
            return []
        return self._pod_sync.replicas_of(sizing.removable(self._view.live(), workload, self._view.kind))

    async def add(self, count: int, reason: str) -> None:
        """Where the controller holds pods back, they join the pool after this has returned."""
        live = len(self._view.live())
        async with self._resizing:
            self._require_resizable()
            live = min(live, len(self._view.live()))
            self._why_new = reason
            try:
                wanted = await self._scale(lambda asked: sizing.grown(asked, live, count))
                await self._view.wait(lambda: len(self._view.live()) >= wanted, _CONTROLLER_WAIT_S)
            finally:
                self._why_new = _FOUND

    async def remove(self, replica: Replica, reason: str) -> None:
        async with self._resizing:
            if (pod := self._pod_sync.pod_of(replica)) is None or not pod.live:
                return
            if replica in self.removable():
                self._pod_sync.expect_end(pod, reason, replaced=False)
                try:
                    await (self._shrink_ordered if self._view.ordered else self._shrink_deployment)(pod)
                finally:
                    self._pod_sync.forget_end(pod)
                return
        if replica.state is State.RESTARTING:  # it is hung, so it is deleted out of order
            await self.kill(replica)
            return
        self._require_resizable()
        raise ProviderError(
            f"{self._view.title} gives up its highest ordinal first"
            if self._view.ordered
            else f"{self._view.title} is changing its pods, so the one that would go cannot be chosen"
        )

    async def autopsy(self, replica: Replica) -> dict[str, object]:
        pod = self._pod_sync.pod_of(replica)
        return await read_logs(self._cluster, self._view.pods_path, pod) if pod else {}

    async def kill(self, replica: Replica) -> None:
        """A quarantined pod is kept: if it were deleted, its successor would get the same GPUs."""
        if replica.state is not State.QUARANTINED:
            await self._replace(replica)

    async def revive(self, replica: Replica, reason: str) -> None:
        """The controller does it, under a new record, once the pod has been deleted."""
        await self._replace(replica)

    async def _replace(self, replica: Replica) -> None:
        """Its record goes too: the controller makes a successor at once, and both must not count."""
        if (pod := self._pod_sync.pod_of(replica)) is None:
            return
        self._pod_sync.expect_end(pod, "Tidegate deleted its pod", replaced=pod.live)
        # In the foreground, a leader outlasts its workers, so its successor cannot meet the old ones.
        cascade = {"propagationPolicy": "Foreground"} if pod.group_size > 1 else {}
        try:
            # Not 0, which would hand its GPUs to another pod before its processes are gone.
            await self._delete(pod, gracePeriodSeconds=1, **cascade)
            for worker in pod.workers:  # or each would get its whole grace period
                await self._delete(worker, gracePeriodSeconds=1)
        except ProviderError:
            self._pod_sync.forget_end(pod)
            raise
        self._follow()

        members = pod.members

        def remaining() -> list[Pod]:
            return [member for member in members if self._view.pod(member.uid)]

        if not await self._view.wait(lambda: not remaining(), _GONE_WAIT_S):
            pod = remaining()[-1]
            raise ProviderError(
                f"pod {pod.name} is still there {_GONE_WAIT_S:g} s after its deletion: check node {pod.node}"
            )

    def _why_not_resize(self) -> str | None:
        if self._view.hpa:
            return f"the HorizontalPodAutoscaler {self._view.hpa} scales {self._view.title}"
        if not (self._view.workload and self._view.known):
            return f"{self._view.title} has not been found"
        return self._view.workload.unsupported or self._cluster.problem

    def _require_resizable(self) -> Workload:
        if (why := self._why_not_resize()) or not self._view.workload:
            raise ProviderError(why)
        return self._view.workload

    async def _grow_to(self, count: int) -> None:
        async with self._resizing:
            self._require_resizable()
            await self._scale(lambda asked: max(asked, count))

    async def _shrink_ordered(self, pod: Pod) -> None:
        count = pod.ordinal - self._require_resizable().first_ordinal
        await self._scale(lambda asked: min(asked, count))
        # A StatefulSet may end no pod while a lower one is not ready. Above the count, the pod stays gone.
        # A group would come back, until the LeaderWorkerSet's controller has passed the count on.
        if self._view.kind == "StatefulSet":
            await self._delete(pod)
        if not await self._view.wait(lambda: not self._lives(pod), _CONTROLLER_WAIT_S):
            raise ProviderError(
                f"{self._view.title} was scaled to {count}, but has not removed {pod.name} yet"
            )

    async def _shrink_deployment(self, pod: Pod) -> None:
        before = self._view.live()
        if not await self._mark_for_deletion(pod):
            # A pod that is not ready would be picked, whatever the costs. So end this one by hand,
            # and shrink away its successor, which is then the least advanced.
            known = {each.uid for each in before}
            await self._delete(pod)
            await self._view.wait(lambda: {p.uid for p in self._view.live()} - known, _CONTROLLER_WAIT_S)
            for successor in [each for each in self._view.live() if each.uid not in known][:1]:
                await self._mark_for_deletion(successor)
        count = await self._scale(lambda asked: min(asked, len(before) - 1))
        settled = await self._view.wait(lambda: len(self._view.live()) <= count, _CONTROLLER_WAIT_S)
        if self._lives(pod):
            what = "removed another pod, whose answers are moved" if settled else "has not removed it yet"
            raise ProviderError(f"{self._view.title} was scaled to {count}, but Kubernetes {what}")

    async def _mark_for_deletion(self, pod: Pod) -> bool:
        """Gives it the lowest deletion cost. Returns whether that makes it the next to go."""
        cost = sizing.lowest_cost(self._view.live())
        patch = {"metadata": {"uid": pod.uid, "annotations": {DELETION_COST: str(cost)}}}
        await self._change_pod("PATCH", pod, patch)
        await self._view.wait(
            lambda: (seen := self._view.pod(pod.uid)) is None or seen.deletion_cost == cost,
            _CONTROLLER_WAIT_S,
        )
        await asyncio.sleep(_CACHE_LAG_S)
        seen = self._view.pod(pod.uid)
        return seen is not None and seen.live and sizing.goes_first(seen, cost, self._view.live())

    async def _delete(self, pod: Pod, **options: object) -> None:
        await self._change_pod("DELETE", pod, {"preconditions": {"uid": pod.uid}, **options})

    async def _change_pod(self, method: str, pod: Pod, body: Json) -> None:
        try:
            await self._cluster.change(method, f"{self._view.pods_path}/{pod.name}", body, self._leading)
        except ClusterError as error:
            if error.status not in (404, 409):  # it has gone, and in a 409 another pod has its name
                raise

    async def _scale(self, choose: Callable[[int], int]) -> int:
        chosen = 0

        def edit(scale: Json) -> Json | None:
            nonlocal chosen
            asked = scale["spec"].get("replicas", 0)  # zero is left out of the JSON
            self._asked = chosen = choose(asked)
            return None if chosen == asked else {"spec": {"replicas": chosen}}

        await self._cluster.amend(self._view.scale_path, edit, self._leading)
        await self._view.wait(lambda: self._count == chosen, _CONTROLLER_WAIT_S)
        return chosen

    def _lives(self, pod: Pod) -> bool:
        return (seen := self._view.pod(pod.uid)) is not None and seen.live

    async def _tick(self) -> None:
        """Checks what no event reports: a terminating pod that has emptied, or a problem that has lasted."""
        while True:
            await asyncio.sleep(1)
            self._follow()

    def _follow(self) -> None:
        now = time.monotonic()
        if self._view.known:
            self._pod_sync.follow(self._view.pods(), self._why_new, now)
        if self._view.workload:
            self._notice_count(self._view.workload.replicas)
            surge = sizing.surge(self._view.live(), self._view.workload)
            self._pool.platform_surge = surge if self._pool.rolls_out else 0
        problems_by_alert = self._view.problems_by_alert()
        self._problem_since = {name: self._problem_since.get(name, now) for name in problems_by_alert}
        self._alerted &= problems_by_alert.keys()
        for name in problems_by_alert.keys() - self._alerted:
            if name != "pod_stuck" or now - self._problem_since[name] >= _STUCK_AFTER_S:
                self._alerted.add(name)
                self._pool.journal.record("alert", problems_by_alert[name], self._pool.model, alert=name)

    def _notice_count(self, count: int) -> None:
        before, self._count = self._count, count
        if before is None or count == before:
            return
        asked, self._asked = self._asked, None
        if count != asked and self._leading() and not self._view.hpa:
            reason = (
                f"someone else scaled {self._view.title} from {before} to {count}: "
                "if its manifest sets `replicas`, take that line out"
            )
            self._pool.journal.record("alert", reason, self._pool.model, alert="scaled_by_another")
