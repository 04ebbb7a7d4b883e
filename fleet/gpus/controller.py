"""The loop that reads the GPU agents, keeps the quarantines, and drives evictions and repairs."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from fleet.background_tasks import BackgroundTasks
from fleet.flags import Flag
from fleet.gpus.agent_poller import AgentPoller
from fleet.gpus.evictor import Evictor
from fleet.gpus.gpu_nodes import GpuNodes
from fleet.gpus.layout import GpuLayout, WatchedModel, pods_of
from fleet.gpus.preflight import run_preflight
from fleet.gpus.quarantine_policy import QuarantinePolicy
from fleet.gpus.quarantine_records import GpuKey, Quarantine, QuarantineRecords, RestartRecord
from fleet.gpus.quarantine_rules import RESTART_WEIGHTS, why_suspected
from fleet.gpus.remediation.driver import Remediator
from fleet.gpus.remediation.local import local_boot_id
from fleet.gpus.remediation.rules import RemediationState
from fleet.gpus.remediation.tasks import RemediationFacts, new_node_tasks, repair_id, repair_tasks
from fleet.gpus.settings import HERE, GpuHealthSettings, RemediationSettings
from fleet.journal import Journal
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.provider import KubernetesProvider
from fleet.replica import Replica
from fleet.state_store import StateStore
from gpu_health.verdict import Verdict

log = logging.getLogger(__name__)

_TICK_S = 1.0
_LEAST_PAUSE_S = 0.1  # hundreds of agents may each report a change
_FAILURES_BEFORE_ALERT = 5


class GpuController:
    def __init__(
        self,
        settings: GpuHealthSettings,
        journal: Journal,
        store: StateStore,
        allocator: GpuAllocator,
        connect: Callable[[], Awaitable[Cluster]],
    ) -> None:
        self.settings, self._journal, self._allocator, self._connect = settings, journal, allocator, connect
        self.models: dict[str, WatchedModel] = {}
        self.records = QuarantineRecords(store)
        self._changed = asyncio.Event()
        self.agents = AgentPoller(self._changed.set)
        self._policy = QuarantinePolicy(self.records, journal, settings.max_quarantined)
        self._nodes: GpuNodes | None = None
        self._excluded: set[str] = set()  # the GPUs that this controller has excluded in the allocator
        self._tasks = BackgroundTasks()
        self._evictor = Evictor(store, self._tasks)
        self.remediator = Remediator(store, journal, self._tasks, self._changed.set)
        self._alerted: set[str] = set()
        self._exclude_quarantined(self.layout())  # before any replica starts

    def configure(self, settings: GpuHealthSettings) -> None:
        if (settings.agents, settings.agent_port) != (self.settings.agents, self.settings.agent_port):
            self.agents.follow({})  # the next step finds each at its new address
        self.settings, self._policy.share = settings, settings.max_quarantined

    def layout(self) -> GpuLayout:
        models, quarantines = list(self.models.values()), self.records.quarantines()
        return GpuLayout(models, self.agents.nodes, quarantines, self._allocator.ids, self.settings)

    async def run(self) -> None:
        """Until cancelled."""
        try:
            while True:
                self._changed.clear()
                try:
                    await self._follow_nodes()
                    self.step()
                except Exception:
                    log.exception("A round of the GPU controller failed")
                await asyncio.sleep(_LEAST_PAUSE_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        await self._changed.wait()
        finally:
            if self._nodes:
                self._nodes.view.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(self.agents.close(), *self._tasks, return_exceptions=True)

    def step(self) -> None:
        self._follow_agents()
        held = (
            Flag.GPU_FAULT in each.flags for m in self.models.values() for each in m.pool.replicas.values()
        )
        to_undo = self._excluded or self._nodes or self.remediator.records() or any(held)
        if not (self.agents.nodes or self.records.quarantines() or to_undo):
            return
        self._assign_pods()
        layout = self.layout()
        free = self._free(layout)
        self._policy.under_repair = self._in_repair_state(RemediationState.RUNNING)
        for name, node in self.agents.nodes.items():
            if node.error is None:
                self._policy.review(name, node.report, self._agent_time(name), layout, free, time.time())
        self._alert_on_unknown_nodes()
        self._exclude_quarantined(layout)
        self._remediate(layout)
        self._mark_nodes(layout)
        self._evictor.step(layout, self.records.quarantines(), len(self._allocator.free()), self._nodes)

    async def preflight(self, model: str, gpus: tuple[str, ...]) -> None:
        """Tests GPUs before a `command` replica starts, and excludes those that fail from allocation."""
        self._follow_agents()
        if node := self.agents.nodes.get(HERE):
            await self.agents.read(node)
            self.step()
        watched = self.models.get(model)
        if not (self.settings.preflight and watched and watched.may_act) or self._excluded & set(gpus):
            return
        report = await run_preflight(gpus)
        found = "".join(f"; {finding}" for finding in report.findings[:3])
        self._journal.record(
            "gpu", f"the preflight of GPUs {', '.join(gpus)} says {report.verdict}{found}", model
        )
        layout = self.layout()
        self._policy.review_preflight(report, layout, self._free(layout), time.time())
        self._exclude_quarantined(self.layout())

    def restarted(self, model: str, replica: Replica, cause: str) -> None:
        """Liveness calls it before each kill, so that a GPU quarantined now is not used for the restart."""
        if cause not in RESTART_WEIGHTS:
            return
        layout, now = self.layout(), time.time()
        uses = (use for use in layout.uses if use.replica is replica and use.certain)
        if not (gpus := frozenset(key for use in uses for key in use.gpus)):
            return
        self.records.add_restart(RestartRecord(now, cause, model, gpus))
        for key in sorted(gpus):
            if why := why_suspected(key, self.records.recent_restarts(now)):
                quarantine = Quarantine(layout.gpus[key], why, now, self._agent_time(key.node))
                self._policy.quarantine_gpu(key, quarantine, layout, self._free(layout))
        self._exclude_quarantined(layout)
        self._changed.set()

    def quarantined(self, gpu: str, node: str | None) -> list[GpuKey]:
        """The quarantined GPUs that have this index, UUID or PCI address."""
        on_record, gpus = self.records.quarantines(), self.layout().gpus
        return [
            key
            for key, quarantine in on_record.items()
            if node in (None, key.node) and (gpu == key.name or gpus.get(key, quarantine.gpu).has_name(gpu))
        ]

    def release(self, key: GpuKey) -> None:
        """Lifts a quarantine. Only a new fault can impose it again."""
        self._policy.lift(key, self._agent_time(key.node), "an operator released it")
        self.step()

    def _agent_time(self, name: str) -> float:
        node = self.agents.nodes.get(name)
        return node.agent_time() if node and name != HERE else time.time()

    def _free(self, layout: GpuLayout) -> set[GpuKey]:
        free = self._allocator.free()
        return {key for key, name in layout.local.items() if name in free}

    def _exclude_quarantined(self, layout: GpuLayout) -> None:
        quarantines = self.records.quarantines()
        due = {name: quarantines[key].reason for key, name in layout.local.items() if key in quarantines}
        for name in self._excluded - due.keys():
            self._allocator.readmit(name)
        for name, reason in due.items():
            self._allocator.exclude(name, reason)
        self._excluded = set(due)

    def _follow_agents(self) -> None:
        in_use = self._nodes_in_use()
        urls = self._nodes.agent_urls(in_use) if self._nodes else {}
        listed = {agent.node_name: agent.url for agent in self.settings.agents}
        self.agents.follow(urls | listed, idle=urls.keys() - in_use - listed.keys())

    def _nodes_in_use(self) -> set[str]:
        """The Kubernetes nodes that hold a replica or a quarantined GPU."""
        pools = (model.pool for model in self.models.values() if model.kind == "kubernetes")
        replicas = (replica for pool in pools for replica in pool.replicas.values())
        names = {pod.node for replica in replicas for pod in pods_of(replica) if pod.node}
        return names | {key.node for key in self.records.quarantines()} - {HERE}

    def _assign_pods(self) -> None:
        for model in self.models.values():
            if isinstance(model.provider, KubernetesProvider):
                pods = (pod for replica in model.pool.replicas.values() for pod in pods_of(replica))
                for name in {pod.node for pod in pods if not pod.gpus}:
                    if name and (node := self.agents.nodes.get(name)) and node.report.pods:
                        model.provider.assign_gpus(name, dict(node.report.pods))

    async def _follow_nodes(self) -> None:
        wanted = self.settings.agent_port or self.settings.reads_node_notices
        if (
            self._nodes is None
            and wanted
            and any(model.kind == "kubernetes" for model in self.models.values())
        ):
            cluster = await self._connect()
            self._nodes = GpuNodes(cluster, lambda: self.settings, self._may_change_nodes, self._changed.set)
            self._tasks.start(self._nodes.reconciler.run())

    def _may_change_nodes(self) -> bool:
        return any(model.may_act for model in self.models.values() if model.kind == "kubernetes")

    def _remediate(self, layout: GpuLayout) -> None:
        settings, nodes = self.settings.remediation, self._nodes
        on_kubernetes = self.settings.agent_port and any(
            model.kind == "kubernetes" for model in layout.models
        )
        if not any(model.pool.leading for model in layout.models):
            self.remediator.stop_following()
            return
        if on_kubernetes and not (nodes and nodes.view.listed):
            return  # a task that is left out would lose its record
        facts = RemediationFacts(layout, self.records.quarantines(), self.agents.nodes, local_boot_id())
        if nodes:
            view, tainted = nodes.view, nodes.reconciler.tainted
            facts = replace(facts, nodes=view.nodes, tainted=tainted, with_agent_pod=view.agent_pods.keys())
        tasks = [*repair_tasks(facts)] if settings else []
        tasks += new_node_tasks(facts) if settings and settings.new_nodes else ()
        self.remediator.step(tasks, settings or RemediationSettings(), nodes, time.time())

    def _in_repair_state(self, state: RemediationState) -> set[GpuKey]:
        ids = {name for name, record in self.remediator.records().items() if record.state is state}
        return {key for key, each in self.records.quarantines().items() if repair_id(key, each) in ids}

    def _mark_nodes(self, layout: GpuLayout) -> None:
        if self._nodes is None:
            return
        elsewhere = {HERE, *(agent.node_name for agent in self.settings.agents)}
        gpus, faults = layout.gpus, dict[str, str]()
        for key, quarantine in self.records.quarantines().items():
            if key.node not in elsewhere and key in gpus:
                faults.setdefault(key.node, f"GPU {key.name}: {quarantine.reason}")
        reboots = {key.node for key in self._in_repair_state(RemediationState.NEEDS_REBOOT)}
        records = self.remediator.records()
        passed = {name for name, record in records.items() if record.state is RemediationState.PASSED}
        known = {key.node for key in gpus}
        self._nodes.want(faults, reboots, passed, known | self._nodes.view.agent_pods.keys())

    def unknown_nodes(self) -> dict[str, str]:
        """Why each node's GPUs are wholly or partly unknown. An unknown GPU is never quarantined."""
        reasons = {}
        for name, node in self.agents.nodes.items():
            unread = [finding for finding in node.report.findings if finding.verdict is Verdict.UNKNOWN]
            if node.error and node.failures >= _FAILURES_BEFORE_ALERT and node.exists:
                reasons[name] = f"the GPU agent of {name} cannot be read: {node.error}"
            elif unread and node.error is None:
                reasons[name] = f"the GPU agent of {name} cannot tell: {unread[0]}"
        return reasons

    def problems(self) -> dict[str, str]:
        """Not of an idle node: it may be starting or being scaled away, and no replica depends on it."""
        return {name: why for name, why in self.unknown_nodes().items() if not self.agents.nodes[name].idle}

    def _alert_on_unknown_nodes(self) -> None:
        problems = self.problems()
        for name in problems.keys() - self._alerted:
            self._journal.record("alert", problems[name], node=name, alert="gpu_unknown")
        self._alerted = set(problems)
