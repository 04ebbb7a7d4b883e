"""One model's parts, wired together."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoscaler.driver import Autoscaler
from autoscaler.sleep import find_sleepers
from fleet.endpoint import Role
from fleet.gpus.controller import GpuController
from fleet.gpus.layout import WatchedModel
from fleet.gpus.replica_type import ReplicaType
from fleet.journal import Journal
from fleet.orders.enforcer import OrderEnforcer
from fleet.orders.standing import Order, StandingOrders
from fleet.pool import Pool
from fleet.provider import Provider
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.command.ports import PortAllocator
from fleet.providers.command.provider import CommandProvider
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.provider import KubernetesProvider
from fleet.providers.settings import ReplicasSettings
from fleet.providers.urls import UrlsProvider
from fleet.replica import Replica
from fleet.state_store import StateStore
from gateway.model import Model
from gateway.routing.reservation import CLASS_NAMES
from gateway.version_calls import call_version
from liveness.driver import LivenessDriver
from liveness.restart.history import RestartHistory
from model_units.profile import load_profile
from rollouts.driver import RolloutDriver
from tidegate.config.model import ModelSettings
from tidegate.peers.local_peer import LocalPeer
from tidegate.peers.relayed import RelayedProvider


@dataclass(frozen=True, slots=True)
class SharedServices:
    """The parts of the gateway that all models share."""

    journal: Journal
    store: StateStore
    state_dir: Path
    gpus: GpuAllocator
    ports: PortAllocator
    gpu_controller: GpuController
    local: LocalPeer | None  # None for a gateway with no peers
    autoscaler: Autoscaler
    cluster: Callable[[], Awaitable[Cluster]]


class ServedModel:
    def __init__(
        self, name: str, settings: ModelSettings, shared: SharedServices, role: Role = "decode"
    ) -> None:
        self.name, self.settings, self._shared = name, settings, shared
        self.pool = Pool(
            name,
            settings.endpoint(name, settings.engine),
            shared.journal,
            settings.engine_max_num_seqs,
            settings.engine_max_loras,
            role,
        )
        self.orders = StandingOrders(self.pool, shared.store)
        workload = settings.replicas.kubernetes if settings.replicas else None
        self._enforcer = OrderEnforcer(self.pool, self.orders, renames=bool(workload and workload.deployment))
        profile = load_profile(settings.profile)
        self.model = Model(self.pool, settings, profile, shared.store, settings.replicas is not None)
        self.types: Sequence[ReplicaType] = ()  # assign it before `open` or `configure`
        call = functools.partial(call_version, self.model)
        self.rollouts = RolloutDriver(self.pool, shared.store, call, self.model.follow_versions)
        self.rollouts.configure(settings.rollout, _listed_version(settings))
        self.model.on_answer = self.rollouts.take
        self.provider: Provider | None = None  # a hosted model has neither
        self.liveness: LivenessDriver | None = None
        self.counters_elsewhere: dict[str, float] = {}  # the other gateways' part of the service levels
        self.queued_elsewhere: Counter[str] = Counter()
        self._loops: list[asyncio.Task[None]] = []

    @property
    def queued_by_class(self) -> dict[str, int]:
        """At all gateways."""
        queues, elsewhere = self.model.admission.queues, self.queued_elsewhere
        return {name: queues[priority].count + elsewhere[name] for priority, name in CLASS_NAMES.items()}

    async def open(self) -> None:
        if self.settings.replicas is None:
            return
        provider = await self._make_provider(self.settings.replicas)
        self.liveness = LivenessDriver(self.pool, provider, self.settings.liveness, self._shared.store)
        if isinstance(provider, CommandProvider):
            provider.types, provider.ports = self.types, self._shared.ports
        await provider.open()
        if self.settings.scale.sleep and not self.pool.following:
            await find_sleepers(self.pool)
        self.provider = provider
        gpu_controller, kind = self._shared.gpu_controller, self.settings.replicas.kind
        gpu_controller.models[self.name] = WatchedModel(
            self.pool, provider, kind, lambda: self.settings.liveness.observe_only
        )
        self.liveness.on_restart.append(functools.partial(gpu_controller.restarted, self.name))
        self.model.admission.starts_on_demand = provider.manages or self.settings.scale.sleep
        self.rollouts.review()
        parts = (self._enforcer, self.liveness, self.rollouts, self.model.kv_events)
        self._loops = [asyncio.create_task(part.run()) for part in parts]
        self._shared.autoscaler.add(self.pool, provider, self.settings.scale, self.types)

    def configure(self, settings: ModelSettings) -> None:
        """Takes new settings, with the same kind of replicas."""
        self.settings = settings
        self.pool.endpoint = settings.endpoint(self.name, settings.engine)
        self.pool.max_num_seqs, self.pool.max_loras = settings.engine_max_num_seqs, settings.engine_max_loras
        self.rollouts.configure(settings.rollout, _listed_version(settings))
        self.rollouts.review()  # before the replicas change, so that it knows which version served first
        if self.provider is not None and self.liveness is not None and settings.replicas is not None:
            self.liveness.settings = settings.liveness
            self._shared.autoscaler.update(self.name, settings.scale, self.types)
            self.model.admission.starts_on_demand = self.provider.manages or settings.scale.sleep
            if isinstance(self.provider, UrlsProvider):
                self.provider.update(settings.replicas.urls or [], settings.replicas.version)
            elif isinstance(self.provider, CommandProvider):
                self.provider.settings = settings.replicas
                self.provider.types = self.types
        self.model.configure(settings, load_profile(settings.profile))

    def give(self, order: Order) -> None:
        self.orders.give(order)
        self._enforcer.review(time.monotonic())

    def release(self, replica: Replica) -> None:
        for order in self.orders.about(replica.id):
            self.orders.end(order.action, replica.id)
        if self.liveness:
            self.liveness.release(replica)

    async def suspend(self) -> None:
        """Returns when no process of a replica is being started or ended. None is, until `resume`."""
        if isinstance(self.provider, CommandProvider):
            await self.provider.gate.close()

    def resume(self) -> None:
        if isinstance(self.provider, CommandProvider):
            self.provider.gate.open()

    async def hand_over(self) -> None:
        """Leaves the replicas' processes to the gateway that has taken over, and follows its list of them."""
        if isinstance(provider := self.provider, CommandProvider):
            self.provider = RelayedProvider(self.pool, manages=True)
            await provider.close(keep_replicas=True)

    async def close(self, keep_replicas: bool) -> None:
        if self._loops:
            self._shared.autoscaler.remove(self.name)
            del self._shared.gpu_controller.models[self.name]
            for loop in self._loops:
                loop.cancel()
            await asyncio.gather(*self._loops, return_exceptions=True)
        if self.provider is not None:
            await self.provider.close(keep_replicas)
        self.model.close_connections()

    def _leads(self) -> bool:
        """The pool's flag is set by a timer, so it can be stale in a process that has just been woken."""
        return self.pool.leading and (self._shared.local is None or self._shared.local.leading)

    async def _make_provider(self, replicas: ReplicasSettings) -> Provider:
        shared, local = self._shared, self._shared.local
        if local and local.copies_leader:
            return RelayedProvider(self.pool, manages=not replicas.urls)
        if replicas.urls:
            return UrlsProvider(self.pool, replicas.urls, replicas.version)
        if replicas.kubernetes:
            cluster = await shared.cluster()
            return KubernetesProvider(self.pool, replicas.kubernetes, cluster, self._leads)
        preflight = functools.partial(shared.gpu_controller.preflight, self.name)
        held = {order.replica for order in self.orders.current.orders if order.replica}
        held |= RestartHistory(shared.store, self.name).quarantines().keys()
        return CommandProvider(self.pool, replicas, shared.state_dir, shared.gpus, preflight, held)


def _listed_version(settings: ModelSettings) -> str | None:
    return settings.replicas.version if settings.replicas and settings.replicas.urls else None
