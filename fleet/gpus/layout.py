"""A snapshot of which replica is on which GPU. It matches the GPU names of providers, agents and records."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fleet.gpus.agent_poller import NodeAgent
from fleet.gpus.quarantine_records import GpuKey, Quarantine
from fleet.gpus.settings import HERE, GpuHealthSettings, node_of
from fleet.pool import Pool
from fleet.provider import Provider
from fleet.providers.settings import Kind
from fleet.replica import PodPlacement, Replica
from gpu_health.verdict import Gpu, Report, pci_address


@dataclass(frozen=True, slots=True, eq=False)
class WatchedModel:
    pool: Pool
    provider: Provider
    kind: Kind
    observe_only: Callable[[], bool]

    @property
    def may_act(self) -> bool:
        return self.pool.leading and not self.pool.paused and not self.observe_only()


@dataclass(frozen=True, slots=True)
class GpuUse:
    """A replica's use of one node. A group has one for each of its pods."""

    model: WatchedModel
    replica: Replica
    node: str
    gpus: frozenset[GpuKey]
    certain: bool  # if not, it may be on any of `gpus`


def pods_of(replica: Replica) -> tuple[PodPlacement, ...]:
    """Of a replica on Kubernetes."""
    return PodPlacement(replica.id, replica.node, replica.gpus), *replica.workers


class GpuLayout:
    def __init__(
        self,
        models: Sequence[WatchedModel],
        nodes: Mapping[str, NodeAgent],
        quarantines: Mapping[GpuKey, Quarantine],
        local_ids: Sequence[str],
        settings: GpuHealthSettings,
    ) -> None:
        self.models = models
        self._by_node: dict[str, dict[GpuKey, Gpu]] = {}
        for key, quarantine in quarantines.items():
            if key.node not in nodes or nodes[key.node].exists:
                self._by_node.setdefault(key.node, {})[key] = quarantine.gpu
        for name, node in nodes.items():
            self.learn(name, node.report if node.exists else Report())
        self.local = {self.key(HERE, name): name for name in local_ids}
        """The allocator's id for each GPU of this machine."""
        self._listed = {
            name: (agent.node_name, gpus)
            for agent in settings.agents
            for name, gpus in agent.replicas.items()
        }
        located = [
            (model, replica, node, gpus)
            for model in models
            for replica in model.pool.replicas.values()
            for node, gpus in self._places(model, replica)
        ]
        self._sharing = Counter(node for _, _, node, _ in located)
        self.uses = [
            self._use_of(model, replica, node, gpus) for model, replica, node, gpus in located if node
        ]

    @property
    def gpus(self) -> dict[GpuKey, Gpu]:
        return {key: gpu for on_node in self._by_node.values() for key, gpu in on_node.items()}

    @property
    def fleet(self) -> set[GpuKey]:
        """All GPUs, for the quarantine cap. A replica on a node with no listed GPUs counts as one."""
        unlisted = {GpuKey(use.node, use.replica.id) for use in self.uses if not self.on(use.node)}
        return self.gpus.keys() | unlisted

    def on(self, node: str) -> dict[GpuKey, Gpu]:
        return self._by_node.setdefault(node, {})

    def learn(self, node: str, report: Report) -> None:
        """A GPU that is on record under one of its names keeps that key."""
        known = self.on(node)
        recorded = list(known)
        for gpu in report.gpus:
            known[next((key for key in recorded if gpu.has_name(key.name)), GpuKey(node, gpu.name))] = gpu

    def find(self, node: str, name: str) -> GpuKey | None:
        return next((key for key, gpu in self.on(node).items() if gpu.has_name(name)), None)

    def key(self, node: str, name: str) -> GpuKey:
        """A name that matches no known GPU is taken as a new GPU."""
        if (key := self.find(node, name)) is None:
            pci = pci_address(name)
            gpu = Gpu(int(name)) if name.isdecimal() else Gpu(uuid=None if pci else name, pci=pci)
            self.on(node)[key := GpuKey(node, gpu.name)] = gpu
        return key

    def _places(self, model: WatchedModel, replica: Replica) -> Iterator[tuple[str, Sequence[str]]]:
        if model.kind == "urls":
            yield self._listed.get(replica.id, (node_of(replica.url), ()))
        elif model.kind == "command":
            yield (HERE if replica.gpus else ""), replica.gpus
        else:
            yield from map(self._place_pod, pods_of(replica))

    def _place_pod(self, placed: PodPlacement) -> tuple[str, Sequence[str]]:
        node = placed.node or ""
        # A name that the agent does not use, such as a MIG instance's, says nothing of the GPU.
        if placed.gpus and all(self.find(node, name) for name in placed.gpus):
            return node, placed.gpus
        labelled = (gpu for gpu in self.on(node).values() if (gpu.pod or "").endswith(f"/{placed.pod}"))
        return node, [gpu.name for gpu in labelled]

    def _use_of(self, model: WatchedModel, replica: Replica, node: str, names: Sequence[str]) -> GpuUse:
        if names:
            return GpuUse(model, replica, node, frozenset(self.key(node, name) for name in names), True)
        gpus = frozenset(self.on(node))
        # A pod that may be on a faulty GPU can be replaced. A replica listed by URL cannot, so it is left
        # alone.
        if model.kind == "urls" and len(gpus) > 1 and self._sharing[node] > 1:
            gpus = frozenset()
        return GpuUse(model, replica, node, gpus, len(gpus) == 1)
