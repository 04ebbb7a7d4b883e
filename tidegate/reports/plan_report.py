"""A plan as sentences and tables, as JSON, and as an HTML report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

import numpy as np

from autoscaler.prefill_split import PrefillSplit
from autoscaler.replay.outcome import ReplayHour
from tidegate import reports
from tidegate.planning.capacity_plan import CapacityPlan
from tidegate.reports.replay_report import time_unit, tuning_json

_WORST_HOURS = 10
_MONTH_S = 30 * 86400


@dataclass(frozen=True, slots=True)
class PlanSection:
    """The terminal and the page show the same sections."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    sentences: Sequence[str] = ()
    config: str = ""


def sections(plan: CapacityPlan) -> Iterator[PlanSection]:
    yield PlanSection("Traffic", sentences=[*plan.workload.sources, _period(plan)])
    yield _cost(plan)
    if len(plan.outcome.gpu_hours) > 1:
        yield _types(plan)
    yield _models(plan)
    yield _worst_hours(plan)
    if plan.splits:
        yield _prefill(plan)
    for name, tuning in plan.tunings.items():
        alone = f"This replays {name} alone, with starts from cold: put it in the config, and plan again"
        if tuning.settings.on_time != tuning.target:
            alone += (
                f" with --target {name}={tuning.target:g}, or the plan takes the new on_time for the target"
            )
        yield PlanSection(
            f"Tuned settings for {name}", sentences=[tuning.verdict(), f"{alone}."], config=tuning.config()
        )
    if plan.notes:
        yield PlanSection("Left out or assumed", sentences=plan.notes)


def as_json(plan: CapacityPlan) -> dict[str, object]:
    outcome, current = plan.outcome, plan.current

    def hour_json(hour: ReplayHour) -> dict[str, object]:
        return {"hour": _when(plan, hour.start_epoch_s), **asdict(hour)}

    return {
        "start_epoch_s": outcome.start_epoch_s if plan.workload.is_dated else None,
        "duration_s": outcome.duration_s,
        "gpu_hours": outcome.total_gpu_hours,
        "cost": outcome.total_cost,
        "peak_gpus": outcome.peak_gpus_total,
        "peak_demand_gpus": int(plan.demand_gpus.max()),
        "peak_host_memory_bytes": outcome.peak_host_memory_bytes,
        "current": {**asdict(current), "gpus": current.total_gpus},
        "saving": {
            "gpu_hours": current.gpu_hours - outcome.total_gpu_hours,
            "share": 1 - outcome.total_gpu_hours / current.gpu_hours,
            "cost": _saved_cost(plan),
        },
        "gpu_types": {
            name: {"gpu_hours": hours, "cost": outcome.cost[name], "peak_gpus": outcome.peak_gpus[name]}
            for name, hours in outcome.gpu_hours.items()
            if name
        },
        "models": {
            name: {
                "simulation": "requests" if model.scenario.requests else "aggregate",
                "profile": model.scenario.profile.name,
                "cold_start_s": model.scenario.cold_start_s,
                "requests": model.requests,
                "refused": model.refused,
                "target": plan.targets[name],
                "on_time": model.on_time,
                "on_time_requests": model.on_time_requests,
                "first_token_s": {f"p{percent}": at_s for percent, at_s in plan.first_token_s(name).items()},
                "gpu_hours": sum(model.gpu_hours.values()),
                "cost": model.cost,
                "peak_replicas": model.peak_replicas,
                "starts": model.starts,
                "wakes": model.wakes,
                "short_of_gpus_s": model.short_of_gpus_s,
                "hours": list(map(hour_json, plan.hours[name])),
                **({"tuning": tuning_json(plan.tunings[name])} if name in plan.tunings else {}),
            }
            for name, model in outcome.models.items()
        },
        "worst_hours": [
            {"model": name, **hour_json(hour)} for name, hour in plan.missed_hours()[:_WORST_HOURS]
        ],
        "prefill": {name: split and asdict(split) for name, split in plan.splits.items()},
        "notes": plan.notes,
    }


def as_html(title: str, plan: CapacityPlan) -> str:
    outcome, (unit, unit_s) = plan.outcome, time_unit(plan.outcome.duration_s)
    time = np.arange(len(outcome.gpus)) * outcome.step_s / unit_s
    axis = f"{unit} from {_when(plan, outcome.start_epoch_s)}"
    headline = {
        "GPU-hours": f"{outcome.total_gpu_hours:,.1f}",
        "Saving": f"{1 - outcome.total_gpu_hours / plan.current.gpu_hours:.1%}",
        **({} if (saved := _saved_cost(plan)) is None else {"Money saved": _money(saved)}),
        "GPUs at the peak": str(outcome.peak_gpus_total),
        "Hours under target": str(len(plan.missed_hours())),
    }
    gpus = [
        reports.Series("filled by demand", time, plan.demand_gpus, "area"),
        reports.Series("in use", time, outcome.gpus),
        reports.Series(_baseline(plan).lower(), time[[0, -1]], [plan.current.total_gpus] * 2),
    ]
    blocks = [reports.figures(headline), reports.chart("GPUs", gpus, axis, "GPUs")]
    for section in sections(plan):
        blocks.append(reports.heading(section.title))
        blocks += [reports.table(section.header, section.rows)] if section.rows else []
        blocks += map(reports.paragraph, section.sentences)
        blocks += [reports.code(section.config)] if section.config else []
    for name, model in outcome.models.items():
        fleet = [
            reports.Series("demand", time, model.scenario.demand, "area"),
            reports.Series("ready", time, model.replay.fleet[:, 0]),
        ]
        hours = plan.hours[name]
        starts = [max(0.0, hour.start_epoch_s - outcome.start_epoch_s) / unit_s for hour in hours]
        late = [
            reports.Series("late or refused", starts, [100 - 100 * hour.on_time_requests for hour in hours])
        ]
        blocks += [
            reports.heading(name),
            reports.chart("Demand and replicas", fleet, axis, "replicas"),
            reports.chart("Late requests in each hour", late, axis, "% of requests"),
        ]
    return reports.page(f"Plan for {title}", *blocks)


def _period(plan: CapacityPlan) -> str:
    outcome, (unit, unit_s) = plan.outcome, time_unit(plan.outcome.duration_s)
    by_request = all(model.scenario.requests for model in outcome.models.values())
    start = f" from {_when(plan, outcome.start_epoch_s)}" if plan.workload.is_dated else ""
    how = "request by request" if by_request else "with the aggregate model"
    return f"Simulated {how}: {outcome.duration_s / unit_s:.3g} {unit}{start}."


def _cost(plan: CapacityPlan) -> PlanSection:
    outcome, current = plan.outcome, plan.current
    saved_hours, saved = current.gpu_hours - outcome.total_gpu_hours, _saved_cost(plan)
    rows = [
        (
            _baseline(plan),
            f"{round(current.total_gpus, 1):g}",
            f"{current.gpu_hours:,.1f}",
            _money(current.cost),
        ),
        (
            "With Tidegate",
            str(outcome.peak_gpus_total),
            f"{outcome.total_gpu_hours:,.1f}",
            _money(outcome.total_cost),
        ),
    ]
    amount = f"{abs(saved_hours):,.1f} GPU-hours ({abs(saved_hours) / current.gpu_hours:.1%})"
    sentences = [f"It saves {amount}." if saved_hours >= 0 else f"It takes {amount} more."]
    if saved is None:
        sentences[0] += " For money, give --price or gpus.price."
    else:
        monthly = f", or {_money(abs(saved) * _MONTH_S / outcome.duration_s)} in 30 days of such traffic"
        sentences[0] += (
            f" It costs {_money(abs(saved))} {'less' if saved >= 0 else 'more'}"
            f"{monthly if outcome.duration_s >= 86400 else ''}, if you pay for a GPU only while it is in use."
        )
    if missed := [name for name, one in outcome.models.items() if one.on_time_requests < plan.targets[name]]:
        sentences[0] += f" But it misses the on-time target of {', '.join(missed)}."
    peak = int(plan.demand_gpus.argmax())
    sentences += [
        f"The demand alone fills {plan.demand_gpus[peak]:.0f} GPUs at its peak, on "
        f"{_when(plan, outcome.start_epoch_s + peak * outcome.step_s)}. "
        f"With headroom, starts and drains, and within the config's limits, "
        f"{outcome.peak_gpus_total} are in use at most.",
        f"The comparison is with {current.source}."
        + " Give your own fleet with --have." * current.is_assumed,
    ]
    if outcome.peak_host_memory_bytes:
        sentences.append(
            f"Sleeping replicas hold up to {outcome.peak_host_memory_bytes / 2**30:,.0f} GiB of host memory."
        )
    return PlanSection("GPUs and money", ("Fleet", "GPUs", "GPU-hours", "Cost"), rows, sentences)


def _types(plan: CapacityPlan) -> PlanSection:
    outcome = plan.outcome
    rows = [
        (name, str(outcome.peak_gpus[name]), f"{hours:,.1f}", _money(outcome.cost[name]))
        for name, hours in outcome.gpu_hours.items()
    ]
    return PlanSection("Types of GPU", ("Type", "Most in use", "GPU-hours", "Cost"), rows)


def _models(plan: CapacityPlan) -> PlanSection:
    rows, sentences = [], []
    for name, model in plan.outcome.models.items():
        spec, first_token_s = plan.specs[name], plan.first_token_s(name)
        rows.append(
            (
                name,
                f"{model.requests:,}",
                _share(model.on_time_requests),
                f"{model.refused:,}",
                *(f"{first_token_s[percent]:.2f} s" if first_token_s else "-" for percent in (50, 95, 99)),
                str(model.peak_replicas),
                f"{sum(model.gpu_hours.values()):,.1f}",
                _money(model.cost),
            )
        )
        verdict = "meets" if model.on_time_requests >= plan.targets[name] else "misses"
        sentences.append(
            f"{name} {verdict} its target of {100 * plan.targets[name]:g}% with {spec.target}, "
            f"on replicas of {spec.profile.name} that start in {spec.cold_start_s:g} s."
        )
    header = (
        "Model",
        "Requests",
        "On time",
        "Refused",
        "TTFT p50",
        "p95",
        "p99",
        "Replicas",
        "GPU-hours",
        "Cost",
    )
    return PlanSection("Latency", header, rows, sentences)


def _worst_hours(plan: CapacityPlan) -> PlanSection:
    missed = plan.missed_hours()
    rows = [
        (
            _when(plan, hour.start_epoch_s),
            name,
            _share(hour.on_time_requests),
            f"{hour.late_requests:,.0f}",
            f"{hour.refused:,.0f}",
            *(f"{replicas:.1f}" for replicas in (hour.demand, hour.peak_demand, hour.ready)),
        )
        for name, hour in missed[:_WORST_HOURS]
    ]
    sentences = [
        f"{name} is under its target in {count:,} of {sum(hour.requests > 0 for hour in hours):,} hours."
        for name, hours in plan.hours.items()
        if (count := sum(name == other for other, _ in missed))
    ]
    if missed:
        sentences.append("Demand and Ready are means, and Peak is the highest demand, all in replicas.")
    header = ("Hour", "Model", "On time", "Late", "Refused", "Demand", "Peak", "Ready")
    return PlanSection("Worst hours", header, rows, sentences or ["Every hour meets its target."])


def _prefill(plan: CapacityPlan) -> PlanSection:
    rows = [
        (
            name,
            f"{split.long_share:.0%}",
            f"{split.ratio:.2f} to 1",
            *map(str, (split.prefill_replicas, split.decode_replicas, split.mixed_replicas)),
        )
        for name, split in plan.splits.items()
        if split and split.long_share
    ]
    sentences = [_benefit(name, split) for name, split in plan.splits.items()]
    if rows:
        sentences.append("Prefill, Decode and Mixed are the replicas that the busiest minutes need.")
    header = ("Model", "Long prompts", "Prefill to decode", "Prefill", "Decode", "Mixed")
    return PlanSection("Prefill apart from decode", header, rows, sentences)


def _benefit(name: str, split: PrefillSplit | None) -> str:
    if split is None:
        return f"No fleet of {name} can meet its inter-token target, with or without separate prefill."
    if split.benefit == "fewer_gpus":
        return (
            f"Separate prefill would help {name}: it needs fewer GPUs to keep "
            f"{1000 * split.inter_token_s:g} ms between tokens."
        )
    stall = f"a long prompt holds up other answers for {split.stall_s:.2f} s on a mixed replica"
    if split.benefit == "fewer_stalls":
        return f"Separate prefill would not save GPUs for {name}. It helps only if it matters that {stall}."
    cause = (
        "too little of its work is in prompts" if split.long_share else "its busiest minutes have no prompt"
    )
    return f"Separate prefill would not help {name}: {cause} of {split.min_tokens:,} tokens or more."


def _baseline(plan: CapacityPlan) -> str:
    return "Sized for the peak" if plan.current.is_assumed else "Today"


def _saved_cost(plan: CapacityPlan) -> float | None:
    now, planned = plan.current.cost, plan.outcome.total_cost
    return None if now is None or planned is None else now - planned


def _when(plan: CapacityPlan, epoch_s: float) -> str:
    local = datetime.fromtimestamp(epoch_s, plan.zone)
    if plan.workload.is_dated:
        return f"{local:%a} {local.day} {local:%b %Y %H:%M %Z}"
    first = datetime.fromtimestamp(plan.outcome.start_epoch_s, plan.zone)
    return f"day {(local.date() - first.date()).days + 1}, {local:%H:%M}"


def _money(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.2f}"


def _share(share: float) -> str:
    """Rounded down, so that a miss never reads as the target."""
    return f"{math.floor(share * 1e4 + 1e-6) / 1e4:.2%}"
