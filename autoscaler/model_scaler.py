"""One model's autoscaler: it observes the pool, asks the policy, and passes the decision to the actuator."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from autoscaler.actuator import Actuator
from autoscaler.external_changes import ExternalChangeDetector
from autoscaler.gpu_budget import GpuClaim
from autoscaler.gpu_types import cheapest_first, kept_on_shrinking
from autoscaler.model_gpus import ModelGpus, replicas_fitting
from autoscaler.plan import ReplicasByScalingRole, ResizePlan, plan, plan_with_sleep
from autoscaler.policy.observation import FleetSample, ScalingDecision
from autoscaler.policy.scaling_policy import ScalingPolicy
from autoscaler.settings import ScaleSettings, SleepMemory
from autoscaler.sleep import SleepControl
from autoscaler.sleepers import SharedSleepers
from autoscaler.version_plan import VersionPlanner, has_versions_to_size, rollout_surge
from fleet.demand import Demand
from fleet.flags import AfterDrain, Flag
from fleet.gpus.replica_type import ReplicaType, type_named
from fleet.pool import Pool
from fleet.provider import Provider
from fleet.replica import Replica
from fleet.state_store import StateStore

_SAVE_EVERY_S = 300.0
_REMEASURE_S = 60.0
_LONGEST_PASS_GAP_S = 30.0


@dataclass(frozen=True, slots=True)
class ScaleStatus:
    """Demand, forecast and capacity are in replicas. None is unknown."""

    desired: int
    demand: float | None
    forecast: float | None
    capacity: int
    startup_s: float
    units_per_replica_s: float  # 1 when the model's costs are right
    reason: str
    needed: int  # more than `desired` when the GPU budget holds the model back
    gpus: int  # that its replicas hold. A sleeper whose GPUs others may use holds none


class ModelScaler:
    def __init__(
        self,
        pool: Pool,
        provider: Provider,
        settings: ScaleSettings,
        store: StateStore,
        clock: Callable[[], float],
        sleep: SleepControl,
    ) -> None:
        self.pool = pool
        self.actuator = Actuator(pool, provider, store, clock, sleep)
        self.gpus = ModelGpus(pool, self.actuator)
        self.preloading: list[Replica] = []  # starting only to be put to sleep
        self.waiting = 0  # replicas that it was granted, and could neither take back nor wake
        self._remeasured_at = -math.inf
        self._sleep_limits: tuple[SleepMemory | None, SleepMemory | None] = None, None
        self._store, self._key = store, f"scale/{pool.model}"
        self.policy = ScalingPolicy(settings, store.get(self._key))
        self._size_before_rollout = size = len(pool.replicas) - rollout_surge(pool)
        self._decision = ScalingDecision(max(settings.min, size), "no demand has been seen yet")
        self._external, self._own_changes = ExternalChangeDetector(), 0
        self._max = settings.max
        self._surge = 0  # the replicas in its last claim that are for a rollout
        self._withheld: set[Replica] = set()
        self._elsewhere = Demand()
        self._led = pool.leading
        self._saved_at = self._decided_at = clock()
        self._journalled: tuple[int, int, int, str] | None = None

    @property
    def acts(self) -> bool:
        settings = self.policy.settings
        able = self.actuator.provider.manages or settings.sleep
        return able and self.pool.leading and not self.pool.paused

    @property
    def may_resize(self) -> bool:
        return self.acts and not self.policy.settings.dry_run

    def lead_time_s(self, groups: ReplicasByScalingRole) -> float:
        """How far ahead to plan: a wake, if sleepers are meant to cover the growth and one is left."""
        settings, actuator = self.policy.settings, self.actuator
        loaded = groups.total - len(self.preloading)
        covered = (settings.warm or loaded >= (settings.max or 0)) and all(
            loaded >= schedule.min for schedule in settings.schedules
        )
        spare = groups.asleep or groups.leaving or actuator.waking or not actuator.settled
        wakes = settings.sleep and covered and (spare or len(groups.ready) == settings.max)
        return actuator.wake_s if wakes else actuator.startup_s

    def mean_speed(self, groups: ReplicasByScalingRole) -> float:
        """Where types differ, starting replicas count too, so that slow ones are made up for at once."""
        counted = groups.ready + groups.coming if len(self.gpus.types) > 1 else groups.ready
        speeds = [
            replica.capacity * replica.traits.dp_ranks
            for replica in counted
            if replica not in self.preloading
        ]
        return fmean(speeds) if speeds else 1.0

    def share_sleep(self, room: SleepMemory | None) -> None:
        """Lets other replicas use the GPUs of its sleepers, which together may hold `room`."""
        each, allocator = self.policy.settings.sleep_memory, self.actuator.allocator
        if (each, room) == self._sleep_limits:
            return
        self._sleep_limits, self.actuator.sleepers = (each, room), None
        if each and room and allocator and allocator.ids:
            self.actuator.sleepers = SharedSleepers(self.pool.model, allocator, each, room)
            for replica in self.pool.replicas.values():
                self.actuator.follow_sleep(replica)

    def status(self) -> ScaleStatus:
        decision, ready = self._decision, len(self.actuator.groups().ready)
        return ScaleStatus(
            self.pool.desired,
            decision.demand,
            decision.forecast,
            ready,
            self.actuator.startup_s,
            self.policy.units_per_replica_s,
            decision.reason,
            max(self.pool.desired, decision.replicas if self.acts else 0),
            sum(self.gpus.held().values()),
        )

    def decide(self, now: float, epoch_s: float) -> None:
        if self.pool.leading and not self._led:
            self.policy = ScalingPolicy(self.policy.settings, self._store.get(self._key))
        self._led = self.pool.leading
        self.actuator.time_starts()
        self.follow(self.policy.decide(self._observe(now), epoch_s))
        if not self.pool.following:
            self.pool.desired = self._desired()
        self._detect_external_changes(now)
        if now - self._saved_at >= _SAVE_EVERY_S:
            self.save(now)

    def follow(self, decision: ScalingDecision) -> None:
        self._decision = decision

    def save(self, now: float) -> None:
        self._saved_at = now
        if self.pool.leading:
            self._store.put(self._key, self.policy.memory())

    def claim(self, groups: ReplicasByScalingRole, now: float) -> GpuClaim:
        """A model that cannot be resized now claims exactly what it has."""
        settings = self.policy.settings
        active = groups.ready + [replica for replica in groups.coming if replica not in self.preloading]
        surge, wanted = rollout_surge(self.pool), self._decision.replicas
        if not has_versions_to_size(self.pool):
            self._size_before_rollout = groups.active - surge
        if not self.acts:
            wanted, surge = groups.active, 0
        elif settings.dry_run:
            wanted = max(self._size_before_rollout, settings.min)
        elif self._external.forbids_shrinking(now):
            wanted = max(len(active) - surge, wanted)
        self._surge = surge if wanted else 0
        wanted += self._surge
        yields = self.may_resize and settings.max is not None
        guaranteed = max(settings.min, settings.guaranteed) if yields else wanted

        types = self.gpus.replica_types()
        existing = [types[0]] * len(active)
        if len(types) > 1:
            types = cheapest_first(types, (self._decision.forecast or 0.0) * self.mean_speed(groups))
            existing = sorted((type_named(replica.gpu_type, types) for replica in active), key=types.index)
            if wanted < len(existing) and len(set(existing)) > 1:
                wanted, existing = self._shrink_mixed(existing, wanted, now)
            for spare in (groups.leaving, groups.asleep, self.preloading):
                existing += sorted(
                    (type_named(replica.gpu_type, types) for replica in spare), key=types.index
                )
        return GpuClaim(
            self.pool.model, wanted, guaranteed, len(active), types, settings.priority, existing, self.idle
        )

    def _shrink_mixed(
        self, active: list[ReplicaType], wanted: int, now: float
    ) -> tuple[int, list[ReplicaType]]:
        """How many to keep, and all in the order to keep them.

        Each step changes the mean speed in which the policy counts, so it gets time to measure anew.
        """
        kept = active
        if now >= self._remeasured_at:
            forecast = self._decision.forecast
            kept = kept_on_shrinking(active, wanted, wanted if forecast is None else forecast)
            if len(kept) < len(active):
                self._remeasured_at = now + _REMEASURE_S
        shed = Counter(active) - Counter(kept)
        most = max(wanted, self.policy.settings.max or 0)
        return min(len(kept), most), [*kept, *shed.elements()]

    @property
    def idle(self) -> bool:
        """Whether it has no request, and would lose only seconds by giving up its GPUs."""
        demands = self.pool.demand, self.pool.demand_elsewhere
        return self.actuator.sleepers is not None and not any(one.inflight or one.queued for one in demands)

    def resize(
        self,
        groups: ReplicasByScalingRole,
        claim: GpuClaim,
        granted: Sequence[ReplicaType],
        free_gpus: Mapping[str, float],
        now: float,
    ) -> None:
        settings, reason = self.policy.settings, self._decision.reason
        self.preloading, self.waiting = [], 0
        if not self.may_resize:
            self._journal_dry_decision(groups)
        if not self.acts:
            return
        self.pool.next_version = None
        if replaces := has_versions_to_size(self.pool):
            plans, short, limit = self._plan_versions(groups, claim, len(granted), free_gpus)
        else:
            plans, short, limit = self._plan_each_type(groups, claim.types, granted, free_gpus)
        if self._surge:
            reason = f"a rollout runs up to {self._surge} more than the demand needs; {reason}"
        if short and not self.actuator.adding:
            reason = f"{short} more cannot start, because {limit}; {reason}"
        if len(granted) < claim.wanted:
            self.pool.desired = len(granted)
            reason = (
                f"{claim.wanted} are wanted and the GPU budget leaves this model {len(granted)}; {reason}"
            )
        if not settings.dry_run and not self.actuator.adding:
            self._journal_decision(claim.active, len(granted), claim.wanted, short, reason)
            self._decision = replace(self._decision, reason=reason)
        sleepers = self.actuator.sleepers
        sleeps = settings.sleep and (len(granted) == claim.wanted or sleepers is not None)
        sleeps &= not (replaces and self.actuator.provider.manages)
        for kind, steps in plans.items():
            self.actuator.apply(steps, kind, AfterDrain.SLEEP if sleeps else AfterDrain.REMOVE, reason, now)
            self.waiting += steps.waiting
            for replica in steps.preloading:
                if sleepers and (lacking := sleepers.reserve(replica)):
                    self.actuator.end(replica, f"it is not needed, and could not sleep, because {lacking}")
                else:
                    self.preloading.append(replica)
        drained = [replica for steps in plans.values() for replica in steps.drain]
        self.actuator.finish_drains(groups.leaving + drained, now)

    def has_spare_replicas(self, groups: ReplicasByScalingRole) -> bool:
        """Whether it holds GPUs for replicas that it does not need, or `scale.warm` asks it to."""
        unshared = groups.asleep and not self.actuator.sleepers
        return bool(unshared or self.preloading or len(self.pool.replicas) < self.policy.settings.warm)

    def warm_up(self, free_gpus: Mapping[str, float], now: float) -> bool:
        """Starts one replica that is to sleep, if `scale.warm` asks for more. Returns whether it did."""
        settings, sleepers = self.policy.settings, self.actuator.sleepers
        if len(self.pool.replicas) >= settings.warm or not self.may_resize or self._surge:
            return False
        groups = self.actuator.groups()
        for kind in cheapest_first(self.gpus.replica_types(), sys.maxsize):
            if self._room(groups, kind, free_gpus)[0] > 0 and (
                not sleepers or sleepers.has_room_for_another(kind)
            ):
                reason = f"scale.warm is {settings.warm}, and {groups.total} are loaded"
                self.actuator.apply(ResizePlan(start=1), kind, AfterDrain.SLEEP, reason, now)
                return self.actuator.adding > 0
        return False

    def _plan_each_type(
        self,
        groups: ReplicasByScalingRole,
        types: Sequence[ReplicaType],
        granted: Sequence[ReplicaType],
        free_gpus: Mapping[str, float],
    ) -> tuple[dict[ReplicaType, ResizePlan], int, str]:
        """Also how many replicas cannot start, and why."""
        plans: dict[ReplicaType, ResizePlan] = {}
        short, why = 0, ""
        if not groups.coming and len(groups.ready) == len(granted):
            serving = sorted([type_named(replica.gpu_type, types).gpu_type for replica in groups.ready])
            if serving == sorted([kind.gpu_type for kind in granted]):  # as in nearly every pass
                return plans, short, why
        for kind in types:
            own, target = groups, len(granted)
            if len(types) > 1:
                own = groups.only(
                    {one for one in self.pool.replicas.values() if type_named(one.gpu_type, types) == kind}
                )
                target = granted.count(kind)
            room, limit = self._room(groups, kind, free_gpus) if target > len(own.ready) else (0, "")
            removable = self.actuator.removable() if own.active > target else ()
            wakeable = partial(self.gpus.wakeable, kind, free_gpus[kind.gpu_type])
            if self.policy.settings.sleep:
                steps = plan_with_sleep(own, target, room, removable, self.actuator.waking, wakeable)
            else:
                steps = plan(replace(own, asleep=wakeable(own.asleep, target)), target, room, removable)
            plans[kind] = steps
            if steps.short:
                short, why = short + steps.short, limit
        return plans, short, why

    def _plan_versions(
        self, groups: ReplicasByScalingRole, claim: GpuClaim, granted: int, free_gpus: Mapping[str, float]
    ) -> tuple[dict[ReplicaType, ResizePlan], int, str]:
        """During a rollout, replicas are chosen by version, and start on the cheapest type that has room."""
        total, manages = min(granted, claim.wanted - self._surge), self.actuator.provider.manages
        planner = VersionPlanner(self.pool, groups, total, granted, manages)
        self.pool.next_version = planner.next_version()
        kind = min(claim.types, key=lambda kind: self._room(groups, kind, free_gpus)[0] <= 0)
        room, limit = self._room(groups, kind, free_gpus)
        steps = planner.plan(room, self.gpus.platform_room(kind) == 0, self.actuator.removable())
        wake = self.gpus.wakeable(kind, free_gpus[kind.gpu_type], steps.wake, len(steps.wake))
        steps = replace(steps, wake=tuple(wake), waiting=len(steps.wake) - len(wake))
        return {kind: steps}, steps.short, limit

    def _desired(self) -> int:
        """With no scaling to do or advise, every listed replica is wanted, even one that is held out."""
        if self.actuator.provider.manages or self.policy.settings.max is not None:
            return self._decision.replicas
        return sum(Flag.TERMINATING not in replica.flags for replica in self.pool.replicas.values())

    def _observe(self, now: float) -> FleetSample:
        pool, groups = self.pool, self.actuator.groups()
        # The other gateways' totals jump when one joins or leaves, and that jump is not traffic.
        before, self._elsewhere = self._elsewhere, replace(pool.demand_elsewhere)
        stepped = self._elsewhere.arrived < before.arrived or (self._elsewhere.arrived and not before.arrived)
        stalled, self._decided_at = now - self._decided_at > _LONGEST_PASS_GAP_S, now
        starting = sum(replica not in self.preloading for replica in groups.coming)
        # A policy that saw a rollout's extra replica would keep it, and the rollout would add another.
        beyond = max(0, len(groups.ready) + starting - self._decision.replicas)
        extra = pool.platform_surge or min(rollout_surge(pool), beyond)
        return FleetSample(
            demand=None if stepped or stalled else (pool.demand + self._elsewhere).without_deferred(),
            ready=max(0, len(groups.ready) - max(0, extra - starting)),
            starting=max(0, starting - extra),
            draining=sum(
                not replica.empty for replica in (*groups.leaving, *groups.withheld, *groups.coming)
            ),
            slots=pool.slots(groups.ready[0]) * groups.ready[0].traits.dp_ranks
            if groups.ready
            else pool.slots(),
            startup_s=self.lead_time_s(groups),
            speed=self.mean_speed(groups),
            target=pool.on_time,
        )

    def _room(
        self, groups: ReplicasByScalingRole, kind: ReplicaType, free_gpus: Mapping[str, float]
    ) -> tuple[int, str]:
        settings = self.policy.settings
        if not self.actuator.provider.manages:
            return 0, "Tidegate does not start this model's replicas"
        most = (settings.max or settings.min) + self._surge + (self.actuator.outgoing is not None)
        counted = groups.total - (len(groups.asleep) if self.actuator.sleepers else 0)
        platform = self.gpus.platform_room(kind)
        return min(
            (most - counted, f"replicas that are out of service count toward the limit of {most}"),
            (sys.maxsize if platform is None else platform, "the platform has no room"),
            (replicas_fitting(kind, free_gpus[kind.gpu_type]), "its GPUs have not been given back yet"),
        )

    def _detect_external_changes(self, now: float) -> None:
        actuator, settings = self.actuator, self.policy.settings
        if settings.max != self._max:  # a new limit overrides any earlier external growth
            self._external, self._max = ExternalChangeDetector(), settings.max
        ours = not actuator.settled or actuator.changes != self._own_changes
        self._own_changes = actuator.changes
        groups = actuator.groups()
        size = groups.total - len(groups.withheld)
        # A replica that comes back from a drain or a quarantine was not added by anyone.
        ours |= not self._withheld.isdisjoint(groups.ready + groups.coming)
        self._withheld = set(groups.withheld)
        if self._rolling_out():
            self._external.expect(None)
        elif ours or not self.acts or settings.dry_run or settings.max is None:
            self._external.expect(size if actuator.settled else None)
        elif message := self._external.notice(size, now):
            self.pool.journal.record("alert", message, model=self.pool.model, alert="scaled_by_another")

    def _rolling_out(self) -> bool:
        """The platform runs extra replicas while it replaces a version, and takes them back itself."""
        versions = {replica.version for replica in self.pool.replicas.values()}
        return len(versions) > 1 and not self.actuator.removable()

    def _journal_dry_decision(self, groups: ReplicasByScalingRole) -> None:
        if self.pool.leading and self.policy.settings.max is not None:
            why = "paused" if self.pool.paused else "dry run" if self.acts else "not ours to resize"
            wanted = self._decision.replicas
            self._journal_decision(
                groups.active, wanted, wanted, 0, self._decision.reason, f"{why}: would scale"
            )

    def _journal_decision(
        self, have: int, target: int, wanted: int, short: int, reason: str, verb: str = "scale"
    ) -> None:
        """Journals a decision once, however many passes repeat it. `short` of the target cannot start."""
        journalled, self._journalled = self._journalled, (target, wanted, short, verb)
        if journalled != self._journalled and (have != target or target != wanted):
            reached = target - short
            change = f"{verb} from {have} to {reached}" if have != reached else f"stay at {have}"
            self.pool.journal.record(
                "scale",
                f"{change}: {reason}",
                model=self.pool.model,
                replicas=have,
                desired=target,
                demand=self._decision.demand,
                forecast=self._decision.forecast,
            )
