"""Carries out evictions, and follows each drained replica until it is replaced, ended or back in service."""

import time
from collections.abc import Mapping
from dataclasses import replace

from fleet.background_tasks import BackgroundTasks
from fleet.flags import AfterDrain, Flag
from fleet.gpus.evictions import Eviction, EvictionFacts, plan_evictions
from fleet.gpus.gpu_nodes import GpuNodes
from fleet.gpus.layout import GpuLayout, GpuUse, WatchedModel
from fleet.gpus.outgoing import outgoing_id, outgoing_replica, set_outgoing_replica
from fleet.gpus.quarantine_records import GpuKey, Quarantine
from fleet.provider import ProviderError
from fleet.providers.kubernetes.provider import KubernetesProvider
from fleet.replica import Replica, State
from fleet.state_store import StateStore

_AFTER_DRAIN = {Eviction.REPLACE: AfterDrain.RESTART, Eviction.HOLD: AfterDrain.STAY}
_RETRY_S = 30.0


class Evictor:
    """All that it needs is in the replicas' flags and the state store, so a new leader goes on from there."""

    def __init__(self, store: StateStore, tasks: BackgroundTasks) -> None:
        self._store, self._tasks = store, tasks
        self._removing: dict[Replica, float] = {}  # with the time of the next try
        self._tolerating: set[Replica] = set()

    def step(
        self, layout: GpuLayout, quarantines: Mapping[GpuKey, Quarantine], spare: int, nodes: GpuNodes | None
    ) -> None:
        now, notices = time.monotonic(), nodes.notices() if nodes else {}
        self._removing = {replica: at for replica, at in self._removing.items() if at > now}
        for model in layout.models:
            if model.may_act:
                self._pass_on_outgoing(model)
        facts = self._facts(layout, EvictionFacts(quarantines.keys(), spare, notices.keys()), nodes)
        for use in facts.worst_of_each_replica(layout.uses):
            if (
                use.model.may_act
                and use.replica not in facts.outgoing
                and _is_held(use.replica, Flag.GPU_FAULT)
            ):
                self._review_held(use, facts, now)
        displaced = {use.replica for use in layout.uses if facts.is_displaced(use)}
        for model in layout.models if nodes is None or nodes.view.listed else ():  # else notices are unknown
            if model.may_act and (replica := outgoing_replica(self._store, model.pool)):
                self._review_outgoing(model, replica, replica in displaced, replica in facts.movable, now)
        facts = replace(facts, outgoing=self._outgoing(layout))
        for use, eviction in plan_evictions(layout.uses, facts):
            if not facts.is_displaced(use):
                self._evict(use, eviction, Flag.TERMINATING, "it stood in for a replica that is back", now)
            elif not facts.is_faulty(use):
                reason = f"its node {use.node} is going away: {notices[use.node]}"
                self._evict(use, eviction, Flag.TERMINATING, reason, now)
            # It waits for the taint, which decides whether the pod can be replaced.
            elif not (nodes and use.model.kind == "kubernetes" and nodes.awaits_taint(use.node)):
                key, whose = min(use.gpus & quarantines.keys()), "its" if use.certain else "its node's"
                gpu = f"GPU {key.name} of {key.node}" if use.replica.workers else f"GPU {key.name}"
                reason = f"{whose} {gpu} is quarantined: {quarantines[key].reason}"
                self._evict(use, eviction, Flag.GPU_FAULT, reason, now)

    def _facts(self, layout: GpuLayout, known: EvictionFacts, nodes: GpuNodes | None) -> EvictionFacts:
        movable, tolerating, sole = set(), set[Replica](), set()
        for use in filter(known.is_displaced, layout.uses):
            replica, provider = use.replica, use.model.provider
            if not (nodes and isinstance(provider, KubernetesProvider) and use.model.may_act):
                continue
            if provider.is_kept_off_its_node(replica, nodes.taints(use.node)):
                movable.add(replica)
            elif nodes.is_closed(use.node):
                if replica not in self._tolerating | tolerating:
                    _alert_on_toleration(use)
                tolerating.add(replica)
            withheld = sum(map(_is_withheld, use.model.pool.replicas.values()))
            if provider.count - withheld <= 1 and provider.room() != 0:
                sole.add(use.model)
        self._tolerating = tolerating
        return replace(known, movable=movable, sole=sole, outgoing=self._outgoing(layout))

    def _outgoing(self, layout: GpuLayout) -> set[Replica]:
        return {one for model in layout.models if (one := outgoing_replica(self._store, model.pool))}

    def _evict(self, use: GpuUse, eviction: Eviction, flag: Flag, reason: str, now: float) -> None:
        pool, replica = use.model.pool, use.replica
        if eviction is Eviction.EVACUATE:
            pool.evacuate(replica, reason, now)
        elif eviction is Eviction.START_SUCCESSOR:
            set_outgoing_replica(self._store, pool, replica)
            pool.journal.record(
                "gpu", f"it serves until a successor is ready: {reason}", pool.model, replica.id
            )
        else:
            pool.drain(replica, flag, _AFTER_DRAIN[eviction], reason, now, evacuate=True)

    def _pass_on_outgoing(self, model: WatchedModel) -> None:
        """If the outgoing pod is replaced instead of removed, another pod is the one too many."""
        pool = model.pool
        if (name := outgoing_id(self._store, pool)) is None:
            return
        replica = pool.replicas.get(name)
        if (
            replica
            and replica.state is not State.RESTARTING
            and replica.after_drain is not AfterDrain.RESTART
        ):
            return
        removed = any(each.id == name for each in self._removing)
        others = pool.in_state(State.READY, State.STARTING) if _count(model) > 1 and not removed else []
        set_outgoing_replica(self._store, pool, max(others, key=lambda each: each.started_at, default=None))

    def _review_outgoing(
        self, model: WatchedModel, replica: Replica, displaced: bool, movable: bool, now: float
    ) -> None:
        pool = model.pool
        flag = next((flag for flag in (Flag.GPU_FAULT, Flag.TERMINATING) if _is_held(replica, flag)), None)
        removable = model.provider.removable()
        if flag is None:
            starting = [each for each in pool.in_state(State.STARTING) if each in removable]
            if not displaced and (starting or len(pool.replicas) == 1 == _count(model)):
                set_outgoing_replica(self._store, pool, None)
                for surplus in starting[-1:]:
                    self._remove(model, surplus, "no replica needs a successor any more")
        elif replica in self._removing or replica.drains != [flag] or not replica.empty:
            return
        elif replica in removable:
            self._remove(model, replica, f"another replica has taken over, and {replica.reason}")
        elif movable:
            # A StatefulSet can give up only its highest ordinal, so the successor serves until this is back.
            pool.drain(replica, flag, AfterDrain.RESTART, replica.reason, now, evacuate=True)
            self._pass_on_outgoing(model)
        elif not displaced:  # it stays, and a pod that can be removed goes instead
            pool.end_drains(replica, [flag], "it cannot be removed now", now)
            set_outgoing_replica(self._store, pool, removable[-1] if removable else None)

    def _review_held(self, use: GpuUse, facts: EvictionFacts, now: float) -> None:
        replica, pool, kind = use.replica, use.model.pool, use.model.kind
        back, only_ours = not facts.is_faulty(use), replica.drains == [Flag.GPU_FAULT]
        if back and (kind == "urls" or not only_ours):
            pool.move(replica, State.STARTING, "its GPUs are back in use", now)
            pool.clear(replica, Flag.GPU_FAULT, "its GPUs are back in use", now)
        elif not only_ours:  # someone else wants it kept as it is
            return
        elif back or replica in facts.movable:
            reason = "it can run on healthy GPUs again"
            pool.drain(replica, Flag.GPU_FAULT, AfterDrain.RESTART, reason, now, evacuate=True)
        elif kind == "command" and replica.empty:  # a GPU in use can be neither reset nor tested
            self._remove(use.model, replica, f"no healthy GPU is free, and {replica.reason}")

    def _remove(self, model: WatchedModel, replica: Replica, reason: str) -> None:
        async def remove() -> None:
            try:
                await model.provider.remove(replica, reason)
            except ProviderError as error:
                why = f"it could not be ended: {error}"
                model.pool.journal.record("alert", why, model.pool.model, replica.id, alert="restart_failed")
            finally:
                self._removing[replica] = time.monotonic() + _RETRY_S

        if replica not in self._removing:
            self._removing[replica] = float("inf")
            self._tasks.start(remove())


def _count(model: WatchedModel) -> int:
    return model.provider.count if isinstance(model.provider, KubernetesProvider) else 0


def _is_held(replica: Replica, flag: Flag) -> bool:
    detail = replica.flags.get(flag)
    return replica.state is State.DRAINING and detail is not None and detail.after_drain is AfterDrain.STAY


def _is_withheld(replica: Replica) -> bool:
    """It is out of service for good, and its workload still counts it."""
    return replica.state is State.QUARANTINED or (
        Flag.TERMINATING not in replica.flags and any(_is_held(replica, flag) for flag in replica.drains)
    )


def _alert_on_toleration(use: GpuUse) -> None:
    reason = (
        f"its pod is not replaced, because it ignores the taints of {use.node} and could land there again"
    )
    use.model.pool.journal.record(
        "alert", reason, use.model.pool.model, use.replica.id, alert="taint_ignored"
    )
