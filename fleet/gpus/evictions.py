"""Decides what to do with each replica on a quarantined GPU, or on a node that is about to go away."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from fleet.flags import AfterDrain
from fleet.gpus.layout import GpuUse, WatchedModel
from fleet.gpus.quarantine_records import GpuKey
from fleet.replica import Replica, State

_IN_SERVICE = (State.READY, State.SUSPECT, State.STARTING, State.ASLEEP)


class Eviction(Enum):
    REPLACE = auto()  # liveness starts it again, and it cannot land on those GPUs
    HOLD = auto()  # drain it and leave it: it has nowhere to go, or its successor serves already
    EVACUATE = auto()  # it is draining already, and its answers should move now
    START_SUCCESSOR = auto()  # it is its model's last, so it serves until another is ready


@dataclass(frozen=True, slots=True)
class EvictionFacts:
    out: Set[GpuKey]
    spare_gpus: int = 0  # of this machine
    noticed: Set[str] = frozenset()  # the nodes that are about to go away
    movable: Set[Replica] = frozenset()  # pods whose replacements could not land on the same node
    sole: Set[WatchedModel] = frozenset()  # resizable, with one pod in service and no other on its way
    outgoing: Set[Replica] = frozenset()

    def is_faulty(self, use: GpuUse) -> bool:
        return not use.gpus.isdisjoint(self.out)

    def is_displaced(self, use: GpuUse) -> bool:
        return self.is_faulty(use) or (use.model.kind == "kubernetes" and use.node in self.noticed)

    def must_leave(self, use: GpuUse) -> bool:
        return self.is_displaced(use) or use.replica in self.outgoing

    def worst_of_each_replica(self, uses: Sequence[GpuUse]) -> list[GpuUse]:
        """A group stays or leaves whole, so its worst-placed pod decides."""
        worst: dict[Replica, GpuUse] = {}
        for use in uses:
            if worst.setdefault(use.replica, use) is not use:
                pair = worst[use.replica], use
                worst[use.replica] = max(pair, key=lambda one: (self.is_faulty(one), self.is_displaced(one)))
        return list(worst.values())


def plan_evictions(uses: Sequence[GpuUse], facts: EvictionFacts) -> Iterator[tuple[GpuUse, Eviction]]:
    uses = facts.worst_of_each_replica(uses)
    hit = [use for use in uses if facts.must_leave(use)]
    # Each model keeps one ready replica, even on a faulty GPU. The best one comes last.
    ready = (use for use in uses if use.replica.state is State.READY)
    kept = {use.model: use for use in sorted(ready, key=lambda use: _fitness(use, facts))}
    spare_gpus = facts.spare_gpus - sum(len(use.gpus & facts.out) for use in hit if _is_restarting_here(use))
    for use in hit:
        replica, best = use.replica, kept.get(use.model)
        if not use.model.may_act:
            continue
        if replica.state is State.DRAINING and not replica.evacuate and not replica.empty:
            yield use, Eviction.EVACUATE
        if replica.state not in _IN_SERVICE:
            continue
        if use.model.kind == "kubernetes":
            if eviction := _of_pod(use, best, facts):
                yield use, eviction
        elif use.model.kind == "command" and len(use.gpus & facts.out) <= spare_gpus:
            spare_gpus -= len(use.gpus & facts.out)
            yield use, Eviction.REPLACE
        elif best and not facts.must_leave(best):
            yield use, Eviction.HOLD


def _of_pod(use: GpuUse, best: GpuUse | None, facts: EvictionFacts) -> Eviction | None:
    covered, movable = best and not facts.must_leave(best), use.replica in facts.movable
    if use.replica in facts.outgoing:
        if covered:
            return Eviction.HOLD
        # A model that has scaled to zero gets no successor.
        return Eviction.REPLACE if movable and not use.model.pool.desired and use.replica.empty else None
    if movable and use is best:
        return Eviction.START_SUCCESSOR if use.model in facts.sole else None
    if movable and (best or use.replica.state is State.STARTING):
        return Eviction.REPLACE
    return Eviction.HOLD if covered and facts.is_faulty(use) else None


def _fitness(use: GpuUse, facts: EvictionFacts) -> tuple[bool, ...]:
    stays_anyway = use.replica in facts.outgoing or use.replica not in facts.movable
    return not facts.must_leave(use), not facts.is_faulty(use), stays_anyway


def _is_restarting_here(use: GpuUse) -> bool:
    replica = use.replica
    draining = replica.state is State.DRAINING and replica.after_drain is AfterDrain.RESTART
    return use.model.kind == "command" and (draining or replica.state is State.RESTARTING)
