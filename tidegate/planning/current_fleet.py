"""The fleet that the operator has, against which a plan saves or does not."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from autoscaler.replay.pool_outcome import PoolOutcome
from autoscaler.settings import GpuBudgetSettings
from fleet.gpus.replica_type import UNTYPED
from tidegate.config.schema import Config


@dataclass(frozen=True, slots=True)
class CurrentFleet:
    gpus: dict[str, float]  # the mean, by type
    gpu_hours: float
    cost: float | None
    source: str  # how it is known, in words
    is_assumed: bool  # some of it is not known, and was sized for the peak

    @property
    def total_gpus(self) -> float:
        return sum(self.gpus.values())


def check_have(have: Mapping[str, int], models: list[str], budget: GpuBudgetSettings) -> None:
    """`have` is replicas by model, or GPUs by type, where no name means all GPUs. Raises `ValueError`."""
    types = list(budget.types) or [UNTYPED]
    if not (have.keys() <= set(models) or have.keys() <= set(types)):
        whole = f"TYPE=GPUS for {', '.join(types)}" if budget.types else "a number of GPUs"
        raise ValueError(f"give either {whole}, or MODEL=REPLICAS for {', '.join(models)}")


def current_fleet(
    outcome: PoolOutcome,
    have: Mapping[str, int],
    replica_seconds: Mapping[str, float],
    config: Config | None,
    budget: GpuBudgetSettings,
) -> CurrentFleet:
    def fleet(gpus: Mapping[str, float], source: str, is_assumed: bool = False) -> CurrentFleet:
        hours = outcome.duration_s / 3600
        prices = [budget.price_of(gpu_type) for gpu_type in gpus]
        cost = sum(count * hours * (price or 0.0) for count, price in zip(gpus.values(), prices, strict=True))
        return CurrentFleet(
            dict(gpus), sum(gpus.values()) * hours, None if None in prices else cost, source, is_assumed
        )

    if have and not have.keys() <= outcome.models.keys():
        return fleet(have, "as given by --have")
    gpus: Counter[str] = Counter()
    pools = config.pools() if config else {}
    told, is_assumed = [], False
    for name, model in outcome.models.items():
        settings = pools.get(name)
        urls = settings.replicas.urls if settings and settings.replicas else None
        replicas: float
        if name in have:
            replicas, source = have[name], "by --have"
        elif name in replica_seconds:
            replicas, source = replica_seconds[name] / outcome.duration_s, "on average in Prometheus"
        elif urls and not any(entry.dns for entry in urls):
            replicas, source = len(urls), "in replicas.urls"
        else:
            replicas, source, is_assumed = model.static_replicas, "assumed for its peak", True
        profiles = settings.profiles if settings else {}
        own_type = (gpu_type for gpu_type, one in profiles.items() if settings and one == settings.profile)
        gpu_type = next(own_type, next(iter(profiles), UNTYPED))
        gpus[gpu_type] += replicas * model.scenario.profile.gpus  # type: ignore[assignment]
        told.append(f"{round(replicas, 1):g} replicas of {name} {source}")
    totals = {name: budget.totals()[name] for name in budget.types or [UNTYPED]}
    all_planned = config and all(name in outcome.models for name, one in pools.items() if one.replicas)
    if is_assumed and not have and all_planned and max(totals.values()) < math.inf:
        return fleet(totals, "all that the config's gpus section has")
    return fleet(gpus, ", ".join(told), is_assumed)
