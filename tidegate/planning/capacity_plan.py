"""Replays a workload under a config, and gathers all that a plan's report tells."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar
from zoneinfo import ZoneInfo

import numpy as np

from autoscaler.prefill_split import PrefillSplit, SplitTargets, busiest_mix, prefill_split
from autoscaler.replay.outcome import ReplayHour
from autoscaler.replay.pool_outcome import ModelOutcome, PoolOutcome
from autoscaler.replay.several_models import ModelTraffic, replay_models
from autoscaler.replay.tuning import TuningResult, tune
from autoscaler.settings import GpuBudgetSettings, ScaleSettings
from fleet.providers.command import flags
from model_units.profile import load_profile
from model_units.traces import RateTrace, Trace, TraceError
from model_units.traces.trace import Floats
from model_units.traces.traffic import request_count
from tidegate.config.model import ModelSettings, PrefillSettings, pool_name
from tidegate.config.schema import Config
from tidegate.planning.coverage import silences
from tidegate.planning.current_fleet import CurrentFleet, current_fleet
from tidegate.planning.options import DEFAULT_COLD_START_S, DEFAULT_PROFILE
from tidegate.planning.prefill_pools import at_its_peak, long_prompts, without_long_prefills
from tidegate.planning.workload import TrafficByModel

_Value = TypeVar("_Value")

EVERY_MODEL = ""
MOST_MODELS = 50
_NO_MAX = 1000  # replicas


@dataclass(frozen=True, slots=True)
class PlanAssumptions:
    """What the command line adds to the config. Each mapping is by model, or has `EVERY_MODEL`."""

    budget: GpuBudgetSettings
    profiles: Mapping[str, str]
    cold_start_s: Mapping[str, float]
    wake_s: Mapping[str, float]
    peak_replicas: Mapping[str, int]
    targets: Mapping[str, float]
    have: Mapping[str, int]
    zone: ZoneInfo
    seed: int
    tuned: bool


@dataclass(frozen=True, slots=True, eq=False)
class CapacityPlan:
    workload: TrafficByModel
    specs: dict[str, ModelTraffic]  # by pool, as are the others but `splits`
    targets: dict[str, float]  # the share of each model's requests that should be on time
    outcome: PoolOutcome
    hours: dict[str, list[ReplayHour]]
    current: CurrentFleet
    tunings: dict[str, TuningResult]
    splits: dict[str, PrefillSplit | None]  # by model, where its lengths are known
    notes: list[str]
    zone: ZoneInfo

    @property
    def demand_gpus(self) -> Floats:
        """At each step, the GPUs of the whole replicas that the demand fills, with no headroom."""
        scenarios = [model.scenario for model in self.outcome.models.values()]
        return np.asarray(sum(np.ceil(one.demand - 1e-9) * one.profile.gpus for one in scenarios))

    def first_token_s(self, name: str) -> dict[int, float]:
        """By percentile. It is empty where the prompts' lengths are not known, or another pool reads some."""
        model = self.outcome.models[name]
        return (
            model.first_token_s
            if model.scenario.prefill_s and pool_name(name, "prefill") not in self.specs
            else {}
        )

    def missed_hours(self) -> list[tuple[str, ReplayHour]]:
        """The hours in which a model was under its target, those with the most late requests first."""
        missed = [
            (name, hour)
            for name, hours in self.hours.items()
            for hour in hours
            if hour.on_time_requests < self.targets[name]
        ]
        return sorted(missed, key=lambda one: -one[1].late_requests)


def make_plan(workload: TrafficByModel, config: Config | None, given: PlanAssumptions) -> CapacityPlan:
    """Raises `TraceError` and `ProfileError`."""
    pools = config.pools() if config else {}
    whole = {name: _spec(name, trace, config, given) for name, trace in workload.traces.items()}
    specs = {one.name: one for spec in whole.values() for one in _by_role(spec, config, given)}
    targets = {name: _given(given.targets, name, spec.scale.on_time) for name, spec in specs.items()}
    outcome = replay_models(list(specs.values()), given.budget, given.seed)
    notes = [*workload.notes, *silences(workload.traces), *_assumed(workload, specs, pools, given)]
    for name, model in outcome.models.items():
        notes += _about_the_profile(name, model, pools.get(name))
        notes += _limits_reached(name, model, specs[name].scale)
    if unknown := [name for name, model in outcome.models.items() if not model.scenario.prefill_s]:
        notes.append(f"The replay of {', '.join(unknown)} has no prompt lengths, so it gives no TTFT.")
    tunings = {
        name: _tuned(model, specs[name].scale, targets[name], given.zone if workload.is_dated else None)
        for name, model in (outcome.models.items() if given.tuned else ())
    }
    return CapacityPlan(
        workload,
        specs,
        targets,
        outcome,
        {name: model.hours for name, model in outcome.models.items()},
        current_fleet(outcome, given.have, workload.replica_seconds, config, given.budget),
        tunings,
        {
            name: _split(spec, specs, outcome.models[name], pools.get(name), targets[name])
            for name, spec in whole.items()
            if spec.trace.input_tokens is not None and spec.trace.output_tokens is not None
        },
        notes,
        given.zone,
    )


def pools_of(workload: TrafficByModel, config: Config | None) -> list[str]:
    """The models that have traffic, and the pools of prefill replicas among them."""
    prefill = {pool_name(name, "prefill") for name in workload.traces}
    return (
        [name for name in config.pools() if name in workload.traces or name in prefill]
        if config
        else [*workload.traces]
    )


def _given(values: Mapping[str, _Value], name: str, default: _Value) -> _Value:
    """Prefill replicas take their model's value, unless they have their own."""
    return next(
        (
            values[key]
            for key in (name, name.removesuffix(pool_name("", "prefill")), EVERY_MODEL)
            if key in values
        ),
        default,
    )


def _by_role(spec: ModelTraffic, config: Config | None, given: PlanAssumptions) -> list[ModelTraffic]:
    """A gateway's own record of demand, which has no lengths, is by role already."""
    name, pools = pool_name(spec.name, "prefill"), config.pools() if config else {}
    if name not in pools or spec.trace.input_tokens is None:
        return [spec]
    if name in given.peak_replicas:
        raise TraceError(f"the traffic of {name} follows that of {spec.name}: give --peak-replicas for that")
    spec, min_tokens = at_its_peak(spec, given.seed), pools[spec.name].prefill.min_tokens
    if (long := long_prompts(spec.trace, min_tokens)) is None:
        return [spec]
    return [
        without_long_prefills(spec, min_tokens),
        replace(_spec(name, long, config, given), peak_replicas=None),
    ]


def _split(
    spec: ModelTraffic,
    specs: Mapping[str, ModelTraffic],
    model: ModelOutcome,
    settings: ModelSettings | None,
    on_time: float,
) -> PrefillSplit | None:
    mix = busiest_mix(spec.trace, spec.profile)
    if spec.peak_replicas:
        mix = replace(mix, per_s=mix.per_s * model.requests / request_count(spec.trace))
    inter_token_s = spec.scale.inter_token_s or spec.profile.targets.inter_token_s
    return prefill_split(
        mix,
        spec.profile,
        specs.get(pool_name(spec.name, "prefill"), spec).profile,
        max(1, spec.max_num_seqs - 1),
        (settings.prefill if settings else PrefillSettings()).min_tokens,
        SplitTargets(spec.target.first_token_s, on_time, inter_token_s),
    )


def _spec(name: str, trace: Trace, config: Config | None, given: PlanAssumptions) -> ModelTraffic:
    settings = config.pools()[name] if config else None
    profile = _given(given.profiles, name, "")
    scale = settings.scale if settings else ScaleSettings()
    spec = ModelTraffic(
        name,
        trace,
        scale.model_copy(update={"max": scale.max or max(_NO_MAX, scale.min)}),
        load_profile(profile or (settings.profile if settings else DEFAULT_PROFILE)),
        _given(given.cold_start_s, name, DEFAULT_COLD_START_S),
        peak_replicas=given.peak_replicas.get(name, given.peak_replicas.get(EVERY_MODEL)),
    )
    spec = replace(spec, wake_s=_given(given.wake_s, name, spec.wake_s))
    if config is None or settings is None:
        return spec
    return replace(
        spec,
        types=config.replica_types(name),
        max_num_seqs=settings.engine_max_num_seqs,
        target=settings.on_time_target(),
        queue_timeout_s=settings.queue.timeout_s,
    )


def _tuned(model: ModelOutcome, scale: ScaleSettings, target: float, zone: ZoneInfo | None) -> TuningResult:
    most = scale.max or 0
    if most >= _NO_MAX:
        most = max(scale.min, scale.guaranteed, model.peak_replicas, math.floor(1.25 * model.static_replicas))
    settings = scale.model_copy(update={"max": most, "on_time": target})
    return tune(replace(model.scenario, most=most), settings, zone)


def _assumed(
    workload: TrafficByModel,
    specs: Mapping[str, ModelTraffic],
    pools: Mapping[str, ModelSettings],
    given: PlanAssumptions,
) -> Iterator[str]:
    """What the config and the logs left open, and what was taken in its place."""
    models = {name: one for name, one in pools.items() if one.replicas}
    planned = {name: one for name, one in models.items() if name in specs}
    divided = [
        name
        for name in workload.traces
        if pool_name(name, "prefill") in specs.keys() - workload.traces.keys()
    ]
    unmeasured = [
        name
        for name in workload.traces
        if not given.profiles.keys() & {name, EVERY_MODEL}
        and not (name in planned and "profile" in planned[name].model_fields_set)
    ]
    for names, note in (
        (
            unmeasured,
            "No profile is given for {}, so a shipped one stands in. Run tidegate calibrate.",
        ),
        (
            [name for name in models if name not in planned],
            "The logs have no traffic for {}. The plan counts no GPUs for that.",
        ),
        (
            [name for name, one in planned.items() if one.scale.max is None],
            "No scale.max is set for {}. The plan sets no limit, but a gateway scales only with one.",
        ),
        (
            [
                name
                for name, one in planned.items()
                if one.replicas and one.replicas.urls and not one.scale.sleep
            ],
            "Tidegate cannot start the replicas.urls of {}. To scale, it needs a command or Kubernetes.",
        ),
        (
            [name for name, one in planned.items() if one.cost],
            "The cost coefficients of {} are not used: a replay needs the timings of a profile.",
        ),
        (
            [name for name, one in planned.items() if one.scale.sleep],
            "Sleeping, as for {}, has not run on a GPU. Measure a wake, and give its time as --wake.",
        ),
        (
            [name for name, one in planned.items() if one.scale.schedules and not workload.is_dated],
            "The logs have no dates, so for the schedules of {} they begin on a Monday. See --start.",
        ),
        (
            [name for name, one in workload.traces.items() if one.input_tokens is None],
            "The demand for {} is recorded in replicas like those that served it. "
            "Another profile does not change it: to try other GPUs, give logs of requests.",
        ),
        (
            divided,
            "The prefill and decode replicas of {} are replayed apart, each against the whole target. "
            "A long prompt waits for both and for its transfer, so fewer may be on time than either shows.",
        ),
        (
            [name for name in divided if isinstance(workload.traces[name], RateTrace)],
            "The logs of {} have only mean lengths, so a period's prompts count as all long or all short. "
            "From Prometheus, take only the decode replicas with --labels, or long prompts count twice.",
        ),
        (
            [name for name in workload.traces if given.peak_replicas.keys() & {name, EVERY_MODEL}],
            "The traffic of {} is scaled by --peak-replicas.",
        ),
    ):
        if names:
            yield note.format(", ".join(names))


def _about_the_profile(name: str, model: ModelOutcome, settings: ModelSettings | None) -> Iterator[str]:
    replicas, profile = settings.replicas if settings else None, model.scenario.profile
    if settings and replicas and replicas.command and not settings.profiles:
        gpus = flags.gpus_needed(replicas.command) if replicas.gpus is None else replicas.gpus
        if gpus and gpus != profile.gpus:
            yield (
                f"GPUs for each replica of {name}: the plan counts the {profile.gpus} of the profile "
                f"{profile.name}, but its command takes {gpus}. Give a profile of that command."
            )


def _limits_reached(name: str, model: ModelOutcome, scale: ScaleSettings) -> Iterator[str]:
    if model.short_of_gpus_s:
        minutes = model.short_of_gpus_s / 60
        yield f"The GPU budget left {name} fewer replicas than it wanted for {minutes:,.1f} minutes."
    if over_s := model.over_max_s:
        yield f"The demand for {name} was above its scale.max of {scale.max} for {over_s / 60:,.1f} minutes."
