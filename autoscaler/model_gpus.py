"""The GPUs that one model's replicas hold, and those that it could still take."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from autoscaler.actuator import Actuator
from autoscaler.plan import ReplicasByScalingRole
from fleet.gpus.replica_type import UNTYPED, ReplicaType, type_named
from fleet.pool import Pool
from fleet.replica import Replica

_STRANDED_AFTER_S = 120.0


class ModelGpus:
    def __init__(self, pool: Pool, actuator: Actuator) -> None:
        self._pool, self._actuator = pool, actuator
        self.types: Sequence[ReplicaType] = ()  # those that meet the model's targets, where GPUs have types

    def replica_types(self) -> Sequence[ReplicaType]:
        """Replicas that Tidegate does not manage are outside the budget."""
        provider = self._actuator.provider
        if not provider.manages:
            return [ReplicaType(UNTYPED, 0)]
        if self.types and self._actuator.allocator:
            return self.types
        gpus = 1 if provider.gpus_each is None else provider.gpus_each
        return [replace(self.types[0], gpus=gpus) if self.types else ReplicaType(UNTYPED, gpus)]

    def held(self) -> dict[str, int]:
        """By type."""
        held, kind = self.held_by(self._pool.replicas.values()), self._actuator.adding_type
        if adding := self._actuator.adding:
            held[kind.gpu_type] = held.get(kind.gpu_type, 0) + adding * kind.gpus
        return held

    def held_by(self, replicas: Iterable[Replica]) -> dict[str, int]:
        """A sleeper whose GPUs others may use holds none."""
        allocator, held = self._actuator.allocator, dict[str, int]()
        if allocator and allocator.ids:
            awake = allocator.awake_holders()
            for replica in replicas:
                if replica.id in awake:
                    held[replica.gpu_type] = held.get(replica.gpu_type, 0) + len(replica.gpus)
        else:
            types = self.replica_types()
            for replica in replicas:
                kind = type_named(replica.gpu_type, types)
                held[kind.gpu_type] = held.get(kind.gpu_type, 0) + kind.gpus
        return held

    def stranded(self, groups: ReplicasByScalingRole, now: float) -> dict[str, int]:
        """GPUs of replicas that have long been out of service. They count toward no model's share."""
        old = [replica for replica in groups.withheld if now - replica.since > _STRANDED_AFTER_S]
        return self.held_by(ReplicasByScalingRole.of(old).withheld) if old else {}

    def wakeable(
        self, kind: ReplicaType, free_gpus: float, asleep: Sequence[Replica], count: int
    ) -> list[Replica]:
        """First those that kept their GPUs, then those whose shared GPUs are available."""
        allocator = self._actuator.allocator
        shared = {one.id: one for one in asleep if allocator and allocator.is_asleep(one.id)}
        kept = [replica for replica in asleep if replica.id not in shared]
        if not (allocator and shared):
            return kept
        count = min(count - len(kept), replicas_fitting(kind, free_gpus))
        return kept + [shared[name] for name in allocator.resumable(shared, count)]

    def platform_room(self, kind: ReplicaType) -> int | None:
        provider, allocator = self._actuator.provider, self._actuator.allocator
        return allocator.room(kind.gpus, kind.gpu_type) if allocator and self.types else provider.room()


def replicas_fitting(kind: ReplicaType, gpus: float) -> int:
    return int(min(gpus / kind.gpus, sys.maxsize)) if kind.gpus else sys.maxsize
