"""Gives each model of a config its traffic from the logs, all on one clock."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from zoneinfo import ZoneInfo

from model_units.traces import Trace, TraceError, Traffic
from model_units.traces.trace import EARLIEST_DATE_S
from model_units.traces.traffic import UNNAMED, check_clocks, joined, listed, request_count
from tidegate.config.schema import Config
from tidegate.planning.coverage import check_repeats

_FIRST_MONDAY = date(1970, 1, 5)
_NAME_OF_THE_UNNAMED = "model"


@dataclass(frozen=True, slots=True)
class TrafficByModel:
    traces: dict[str, Trace]  # by the config's name for the model
    replica_seconds: dict[str, float]  # that served it, where the logs show that
    sources: list[str]  # a sentence for each log
    notes: list[str]

    @property
    def is_dated(self) -> bool:
        return all(trace.start_epoch_s >= EARLIEST_DATE_S for trace in self.traces.values())


def gather(
    logs: Sequence[tuple[str, Traffic]], config: Config | None, renames: Mapping[str, str]
) -> TrafficByModel:
    """`logs` have their titles. With no config, each model in them is planned under its own name."""
    in_logs = list(dict.fromkeys(name for _, traffic in logs for name in traffic.models))
    if unused := renames.keys() - set(in_logs):
        raise TraceError(f"--rename names {min(unused)!r}, and the logs have {listed(in_logs)}")
    parts: dict[str, list[Trace]] = defaultdict(list)
    replica_seconds: dict[str, list[float]] = defaultdict(list)
    left_out: Counter[str] = Counter()
    sources, notes = [], []
    for title, traffic in logs:
        count = sum(map(request_count, traffic.models.values()))
        sources.append(f"{title} is {traffic.kind}, with {count:,.0f} requests.")
        notes += [f"{title}: {note}" for note in traffic.notes]
        for name, trace in traffic.models.items():
            if not request_count(trace):
                continue
            if (owner := _owner(name, title, config, renames)) is None:
                left_out[name] += round(request_count(trace))
                continue
            parts[owner].append(trace)
            if name in traffic.replicas:
                replica_seconds[owner].append(traffic.replicas[name] * trace.duration_s)
    if not (parts or left_out):
        raise TraceError("there is no traffic to replay: every rate is 0")
    if not parts:
        raise TraceError(
            f"the logs have {listed(in_logs)}, and the config has replicas of "
            f"{listed(_with_replicas(config)) or 'no model'}: match them with --rename LOGGED=MODEL"
        )
    if left_out:
        names = [name for name, _ in left_out.most_common()]
        notes.append(
            f"Left out {left_out.total():,} requests to models that have no replicas in the config: "
            f"{listed(names)}. To count one, add --rename LOGGED=MODEL."
        )
    check_clocks([trace for traces in parts.values() for trace in traces])
    for name, traces in parts.items():
        check_repeats(name, traces)
    return TrafficByModel(
        {name: joined(parts[name]) for name in (config.pools() if config else list(parts)) if name in parts},
        {name: sum(each) for name, each in replica_seconds.items() if len(each) == len(parts[name])},
        sources,
        notes,
    )


def on_calendar(workload: TrafficByModel, first_day: date | None, zone: ZoneInfo) -> TrafficByModel:
    """Moves the traffic to begin on `first_day`. Traffic with no dates begins at midnight, on a Monday."""
    start_s = min(trace.start_epoch_s for trace in workload.traces.values())
    if workload.is_dated and first_day is None:
        return workload
    clock = datetime.fromtimestamp(start_s, zone).time() if workload.is_dated else datetime.min.time()
    shift_s = datetime.combine(first_day or _FIRST_MONDAY, clock, zone).timestamp() - start_s
    traces = {
        name: replace(one, start_epoch_s=one.start_epoch_s + shift_s) for name, one in workload.traces.items()
    }
    return replace(workload, traces=traces)


def _with_replicas(config: Config | None) -> list[str]:
    return [name for name, model in config.models.items() if model.replicas] if config else []


def _owner(logged: str, title: str, config: Config | None, renames: Mapping[str, str]) -> str | None:
    """The model whose replicas served what a log calls `logged`."""
    if config is None:
        return renames.get(logged) or logged or _NAME_OF_THE_UNNAMED
    candidates = _with_replicas(config)
    if logged in renames:
        if renames[logged] not in candidates:
            raise TraceError(f"--rename names {renames[logged]!r}, and the config has {listed(candidates)}")
        return renames[logged]
    if logged in config.pools().keys() - config.models.keys():  # a gateway's record of prefill replicas
        return logged
    if logged == UNNAMED:
        if len(candidates) > 1:
            raise TraceError(f"{title} names no model: write MODEL={title}, for one of {listed(candidates)}")
        return next(iter(candidates), None)
    # LiteLLM puts its provider's name first, as in hosted_vllm/chat.
    for name in (logged, logged.removeprefix("hosted_vllm/").removeprefix("openai/")):
        for model, settings in config.models.items():
            if name == model or name in settings.aliases or name in settings.adapters:
                return model if settings.replicas else None
        served = [model for model in candidates if config.models[model].served_name == name]
        if len(served) > 1:
            raise TraceError(
                f"{listed(served)} are each served as {name!r}: choose with --rename {logged}=MODEL"
            )
        if served:
            return served[0]
    return None
