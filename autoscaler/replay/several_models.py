"""Replays several models on one GPU budget, through the autoscaler that runs live.

Each model's policy decides at every step. The GPUs are shared anew only when something has changed.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from autoscaler.driver import Autoscaler
from autoscaler.policy.observation import FleetSample, ScalingDecision
from autoscaler.replay.platform import ReplayClock, ReplayProvider
from autoscaler.replay.pool_outcome import ModelOutcome, PoolOutcome
from autoscaler.replay.run import simulate_traffic
from autoscaler.replay.scenario import MOST_SIMULATED, ReplayScenario, prepare, step_for
from autoscaler.settings import GpuBudgetSettings, ScaleSettings
from fleet.demand import QUEUE_TIMEOUT_S
from fleet.endpoint import Endpoint
from fleet.gpus.replica_type import UNTYPED, ReplicaType
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.providers.command.gpus import GpuAllocator
from fleet.replica import Replica
from fleet.state_store import StateStore
from model_units.on_time import OnTimeTarget
from model_units.profile import Profile
from model_units.traces import Trace, TraceError
from model_units.traces.trace import Ints

_MIXED_PASS_S = 60  # a fleet of several types shrinks in steps, with no new decision


@dataclass(frozen=True, slots=True)
class ModelTraffic:
    name: str
    trace: Trace
    scale: ScaleSettings
    profile: Profile
    cold_start_s: float = 120.0
    wake_s: float = 10.0
    types: Sequence[ReplicaType] = ()  # none where GPUs have no types
    max_num_seqs: int = 256
    peak_replicas: int | None = None  # scales the trace
    target: OnTimeTarget = field(default_factory=OnTimeTarget)
    queue_timeout_s: float = QUEUE_TIMEOUT_S


def replay_models(models: Sequence[ModelTraffic], budget: GpuBudgetSettings, seed: int = 0) -> PoolOutcome:
    """Blocks, and raises `TraceError`. Each model begins ready for its first minute."""
    scenarios = on_one_clock(models, seed)
    return asyncio.run(_PoolReplay(models, scenarios, budget).run())


def on_one_clock(models: Sequence[ModelTraffic], seed: int = 0) -> list[ReplayScenario]:
    """A model has no traffic outside its own trace. A trace with no dates begins with the earliest."""
    start_s = min((one.trace.start_epoch_s for one in models if one.trace.start_epoch_s), default=0.0)
    offsets_s = [max(0.0, one.trace.start_epoch_s - start_s) for one in models]
    step_s = step_for(
        max(offset + one.trace.duration_s for offset, one in zip(offsets_s, models, strict=True))
    )
    placed = []
    for number, (one, offset_s) in enumerate(zip(models, offsets_s, strict=True)):
        profile = replace(one.profile, batch=max(1, min(one.profile.batch, one.max_num_seqs - 1)))
        try:
            scenario = prepare(one.trace, profile, one.cold_start_s, one.peak_replicas, seed + number, step_s)
        except TraceError as error:
            raise TraceError(f"{one.name}: {error}") from None
        least, most = one.scale.min, one.scale.max or one.scale.min
        scenario = replace(
            scenario, least=least, most=most, target=one.target, queue_timeout_s=one.queue_timeout_s
        )
        placed.append((scenario, round(offset_s / step_s)))
    steps = max(first + len(scenario.units) for scenario, first in placed)
    scenarios = [replace(one.padded(first, steps), start_epoch_s=start_s) for one, first in placed]
    if sum(len(one.requests.units) for one in scenarios if one.requests) > MOST_SIMULATED:
        return [one.aggregated() for one in scenarios]
    return scenarios


class _ReplayedModel:
    def __init__(
        self,
        spec: ModelTraffic,
        scenario: ReplayScenario,
        autoscaler: Autoscaler,
        allocator: GpuAllocator,
        clock: ReplayClock,
    ) -> None:
        self.spec, self.scenario = spec, scenario
        self.pool = Pool(spec.name, Endpoint(spec.name), Journal(), scenario.slots + 1)
        self.provider = ReplayProvider(self.pool, spec.profile.gpus, allocator, clock)
        scale = spec.scale.model_copy(update={"dry_run": False})
        self.scaler = autoscaler.add(self.pool, self.provider, scale, spec.types, self.provider)
        self.traffic = simulate_traffic(scenario, self.pool.demand)
        self.seen = FleetSample(self.pool.demand, 0, 0, 0, scenario.slots, 0.0, target=scenario.target)
        self.decision = ScalingDecision(0, "")
        self.changed = True  # its pool has, since the GPUs were last shared
        self.stale = True  # its pool has changed since its traffic was last told
        self.draining: list[Replica] = []
        self.short_of_gpus = self.was_idle = self.preloaded = False
        self.short_steps = 0
        self.gpu_changes: list[tuple[int, Mapping[str, int]]] = []  # from which step, and by type
        self.speeds: list[float] = []  # the fleet's mean, at each of those changes
        self.pool.watchers.append(self._on_change)

    def step(self, epoch_s: float, contested: bool) -> bool:
        """Serves a step and decides. Returns whether the GPUs need to be shared anew."""
        self.traffic.step()
        self.short_steps += self.short_of_gpus
        was, self.decision = self.decision, self.scaler.policy.decide(self.seen, epoch_s)
        wanted = self.decision.replicas
        # Wanting more or fewer of the replicas that the budget refuses changes nobody's share.
        if wanted != was.replicas and not (self.short_of_gpus and wanted > self.pool.desired):
            return True
        if contested and self.scaler.idle != self.was_idle:
            return True
        return bool(self.draining) and any(replica.empty for replica in self.draining)

    def observe(self, step: int) -> None:
        """Takes in what sharing the GPUs has changed."""
        scaler, seen = self.scaler, self.seen
        self.short_of_gpus, self.was_idle = self.pool.desired < self.decision.replicas, scaler.idle
        if not (self.stale or self.draining or self.preloaded or scaler.preloading):
            return
        groups, self.stale = scaler.actuator.groups(), False
        self.draining, self.preloaded = groups.leaving, bool(scaler.preloading)
        seen.ready, seen.starting = len(groups.ready), len(groups.coming) - len(scaler.preloading)
        seen.draining = len(groups.leaving)
        seen.startup_s, seen.speed = scaler.lead_time_s(groups), scaler.mean_speed(groups)
        self.traffic.set_fleet([*groups.ready, *groups.coming, *groups.leaving, *groups.withheld])
        self.gpu_changes.append((step, scaler.gpus.held()))
        self.speeds.append(seen.speed)

    def gpus_by_step(self, gpu_type: str) -> Ints:
        return np.repeat([held.get(gpu_type, 0) for _, held in self.gpu_changes], self._steps_of_changes())

    def steps_over_max(self) -> int:
        speeds = np.repeat(self.speeds, self._steps_of_changes())
        return int((self.scenario.demand > self.scenario.most * speeds).sum())

    def _steps_of_changes(self) -> Ints:
        return np.diff([step for step, _ in self.gpu_changes], append=len(self.scenario.units))

    def _on_change(self, _: Replica) -> None:
        self.changed = self.stale = True


class _PoolReplay:
    def __init__(
        self, specs: Sequence[ModelTraffic], scenarios: Sequence[ReplayScenario], budget: GpuBudgetSettings
    ) -> None:
        self._budget, self._clock, self._store = budget, ReplayClock(), StateStore()
        self._allocator = _simulated_gpus(specs, budget)
        self._autoscaler = Autoscaler(self._store, budget, lambda: self._clock.now)
        self._models = [
            _ReplayedModel(spec, scenario, self._autoscaler, self._allocator, self._clock)
            for spec, scenario in zip(specs, scenarios, strict=True)
        ]
        self._peak_host_bytes = 0

    async def run(self) -> PoolOutcome:
        models, clock, scenario = self._models, self._clock, self._models[0].scenario
        await self._begin()
        mixed = any(len(model.spec.types) > 1 for model in models)
        contested = any(model.short_of_gpus for model in models)
        for step in range(1, len(scenario.units) + 1):
            clock.now = now = float(step * scenario.step_s)
            due = [model.step(scenario.start_epoch_s + now, contested) for model in models]
            if any(due) or clock.next_timer_at <= now or (mixed and now % _MIXED_PASS_S == 0):
                await self._settle()
                for model in models:
                    model.observe(step)
                contested = any(model.short_of_gpus for model in models)
        return self._outcome()

    async def _begin(self) -> None:
        """The replicas of `scale.warm`, and then the first that are needed, load in no time."""
        await self._settle()
        for model in self._models:
            scenario = model.scenario
            model.decision = ScalingDecision(scenario.first_replicas, "", forecast=scenario.first_demand)
        await self._settle()
        for model in self._models:
            provider, spec = model.provider, model.spec
            provider.cold_start_s, provider.wake_s = spec.cold_start_s, spec.wake_s
            provider.starts = provider.wakes = 0
            model.scaler.actuator.time_starts()
            model.scaler.actuator.assume(spec.cold_start_s, spec.wake_s)
            model.observe(0)

    async def _settle(self) -> None:
        """Shares the GPUs until that changes nothing more, as the live loop would within a second or two."""
        models, clock = self._models, self._clock
        while True:
            clock.run_timers()
            await self._finish_calls()
            for model in models:
                model.changed, model.pool.desired = False, model.decision.replicas
                model.scaler.actuator.time_starts()
                model.scaler.follow(model.decision)
            self._autoscaler.resize(clock.now)
            for model in models:
                model.changed = False  # only what the calls change can allow a further step
            await self._finish_calls()
            if not any(model.changed for model in models) and clock.next_timer_at > clock.now:
                break
        self._peak_host_bytes = max(self._peak_host_bytes, self._allocator.sleep_host_bytes)

    async def _finish_calls(self) -> None:
        if not all(model.scaler.actuator.settled for model in self._models):
            await asyncio.sleep(0)  # each call runs
            await asyncio.sleep(0)  # and its task is forgotten

    def _outcome(self) -> PoolOutcome:
        scenario, budget = self._models[0].scenario, self._budget
        gpu_types = list(budget.types) or [UNTYPED]
        in_use = {gpu_type: np.zeros(len(scenario.units), np.int64) for gpu_type in gpu_types}
        outcomes = {}
        for model in self._models:
            hours = {}
            for gpu_type in gpu_types:
                in_use[gpu_type] += (gpus := model.gpus_by_step(gpu_type))
                hours[gpu_type] = float(gpus.sum()) * scenario.step_s / 3600
            costs = list(_costs(hours, budget).values())
            outcomes[model.spec.name] = ModelOutcome(
                model.scenario,
                model.traffic.outcome(),
                hours,
                None if None in costs else sum(cost or 0.0 for cost in costs),
                model.provider.starts,
                model.provider.wakes,
                model.short_steps * scenario.step_s,
                model.steps_over_max() * scenario.step_s,
            )
        hours = {name: sum(one.gpu_hours[name] for one in outcomes.values()) for name in gpu_types}
        return PoolOutcome(
            scenario.start_epoch_s,
            scenario.step_s,
            outcomes,
            np.sum(list(in_use.values()), axis=0),
            {gpu_type: int(gpus.max()) for gpu_type, gpus in in_use.items()},
            hours,
            _costs(hours, budget),
            self._peak_host_bytes,
        )


def _costs(gpu_hours: Mapping[str, float], budget: GpuBudgetSettings) -> dict[str, float | None]:
    prices = {gpu_type: budget.price_of(gpu_type) for gpu_type in gpu_hours}
    return {name: None if price is None else price * gpu_hours[name] for name, price in prices.items()}


def _simulated_gpus(models: Sequence[ModelTraffic], budget: GpuBudgetSettings) -> GpuAllocator:
    """GPUs need names only where replicas sleep on each other's. There are as many as could be used."""
    for model in models:
        if budget.types and not model.types:
            raise TraceError(f"{model.name} has no `profiles`, so its type of GPU is not known")
    if budget.sleep is None:
        return GpuAllocator()
    usable = Counter[str]()
    for model in models:
        for kind in model.types or [ReplicaType(UNTYPED, model.profile.gpus)]:
            usable[kind.gpu_type] += kind.gpus * max(model.scale.max or model.scale.min, model.scale.warm)
    totals = budget.totals()
    ids = {
        name: [f"{name}/{n}" for n in range(math.floor(min(gpus, totals[name])))]
        for name, gpus in usable.items()
    }
    allocator = GpuAllocator(gpu for of_type in ids.values() for gpu in of_type)
    allocator.set_types(ids)
    return allocator
