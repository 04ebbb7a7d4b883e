"""Finds the open problems in the present facts. No I/O, and no memory: a problem ends when its cause does."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fleet.endpoint import Role
from fleet.flags import Flag
from fleet.journal import Event
from fleet.orders.standing import Order, OrderKind
from fleet.replica import Replica, State
from fleet.versions import Rollout
from model_units.on_time import OnTimeTarget
from tidegate.config.model import pool_name
from tidegate.problems.problem import Problem, Severity, count, gravest_first
from tidegate.slo.durations import format_duration
from tidegate.slo.period import Totals
from tidegate.slo.service_levels import verdicts

RECENT_REQUESTS_S = 300.0
RECENT_ALERT_S = 600.0
ALERTS_WITH_A_STATE = frozenset({
    "quarantined", "mass_hang", "restart_budget", "restart_failed", "probe_rejected", "slow_replica",
    "replica_flapping", "rival_autoscaler", "api_server_away", "kubernetes_refused", "workload_missing",
    "workload_stuck", "pod_stuck", "gpu_quarantined", "gpu_quarantine_capped", "gpu_unknown", "state_file",
    "rolled_back", "workload_unsupported",
})  # fmt: skip
"""A rule here reads the cause of each of these. Any other alert is a problem for `RECENT_ALERT_S`."""

_FINDINGS = {"slow_replica": "is slow", "probe_rejected": "cannot be probed, so its health is unknown"}
_LEAST_START_S = 60.0
_OUT_OF_SERVICE = (State.SUSPECT, State.DOWN, State.RESTARTING)
_FLAGS_OF_TROUBLE = frozenset({Flag.GPU_FAULT, Flag.RESTART, Flag.OPERATOR_RESTART})


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What every gateway knows of a model."""

    name: str
    replicas: Sequence[Replica] = ()
    desired: int = 0
    least: int = 0  # `scale.min`
    startup_s: float = 0.0
    scale_reason: str = ""
    paused: bool = False
    orders: Sequence[Order] = ()
    platform: Mapping[str, str] = field(default_factory=dict)  # a sentence for each problem, by its name
    requests: Totals = field(default_factory=dict)  # of the last `RECENT_REQUESTS_S`
    availability: float = 1.0  # the objective, as `on_time` is
    on_time: float = 1.0
    target: OnTimeTarget = field(default_factory=OnTimeTarget)
    rolled_back: Rollout | None = None  # by Tidegate, and it still needs a person's attention
    role: Role = "decode"


@dataclass(frozen=True, slots=True)
class LocalFacts:
    """What only this gateway knows, and so tells the others."""

    findings: Mapping[tuple[str, str], Mapping[str, str]] = field(default_factory=dict)  # by model, replica
    over_budget: Mapping[str, str] = field(default_factory=dict)  # why a model gets fewer than it needs
    state_file: str | None = None
    gpus: Sequence[Mapping[str, Any]] = ()  # as in /api/status
    unknown_nodes: Mapping[str, str] = field(default_factory=dict)
    open_alerts: Mapping[str, Event] = field(default_factory=dict)  # by source
    recent_alerts: Sequence[Event] = ()


@dataclass(frozen=True, slots=True)
class ProblemInputs:
    models: Sequence[ModelFacts]
    local: LocalFacts = field(default_factory=LocalFacts)
    reported: Sequence[Problem] = ()  # the other gateways' local problems
    unheard: Mapping[str, str] = field(default_factory=dict)  # a sentence for each gateway, by its name
    has_leader: bool = True
    shutting_down: bool = False


def open_problems(facts: ProblemInputs, now: float) -> list[Problem]:
    """`now` is on the replicas' clock."""
    of_models = [problem for model in facts.models for problem in _model_problems(model, now)]
    of_models += _role_conflicts(facts.models)
    return gravest_first([*of_models, *_group_problems(facts), *local_problems(facts.local), *facts.reported])


def local_problems(facts: LocalFacts) -> Iterator[Problem]:
    for (model, replica), findings in facts.findings.items():
        for name, reason in findings.items():
            yield Problem(
                name, "warning", f"{model}: replica {replica} {_FINDINGS[name]}", reason, model, replica
            )
    for model, reason in facts.over_budget.items():
        yield Problem("gpu_budget", "warning", f"{model} needs more GPUs than its share", reason, model)
    if facts.state_file:
        yield Problem("state_file", "warning", "The state file cannot be written", facts.state_file)
    yield from _gpu_problems(facts.gpus)
    for node, reason in facts.unknown_nodes.items():
        yield Problem("gpu_unknown", "warning", f"The GPUs of {node} are unknown", reason, subject=node)
    for source, alert in facts.open_alerts.items():
        summary = alert.reason[:1].upper() + alert.reason[1:]
        yield Problem(str(alert.evidence["alert"]), "warning", summary, subject=source)
    for alert in facts.recent_alerts:
        name = str(alert.evidence.get("alert", "other"))
        about = f" for {alert.model}" if alert.model else ""
        summary = f"An alert{about} in the last {format_duration(RECENT_ALERT_S)}: {name}"
        yield Problem(name, "warning", summary, alert.reason, alert.model, alert.replica)


def _model_problems(model: ModelFacts, now: float) -> Iterator[Problem]:
    name = model.name
    for replica in model.replicas:
        if found := _why_out(model, replica):
            kind, state, reason = found
            out = Problem(kind, "warning", f"{name}: replica {replica.id} {state}", reason, name, replica.id)
            yield _with_order(out, model, OrderKind.DRAIN) if kind == "drained" else out
    yield from _shortage(model, now)
    yield from _request_problems(model)
    for kind, reason in model.platform.items():
        if kind == "api_server_away":  # all models share it
            yield Problem(kind, "warning", "The Kubernetes API server cannot be used", reason)
        else:  # a pod may wait for a new node, and `_shortage` says when that has taken too long
            yield Problem(kind, "info" if kind == "pod_stuck" else "warning", f"{name}: {reason}", "", name)
    if rollout := model.rolled_back:
        serves = any(each.version == rollout.old and each.state is State.READY for each in model.replicas)
        summary = f"{name}: version {rollout.new} was rolled back"
        summary += "" if serves else f", and version {rollout.old} has no replica that is ready"
        severity: Severity = "warning" if serves else "critical"
        yield Problem("rolled_back", severity, summary, rollout.reason, name, since=rollout.step_at)
    if model.paused:
        paused = Problem("paused", "warning", f"Scaling and restarts are paused for {name}", model=name)
        yield _with_order(paused, model, OrderKind.PAUSE)


def _role_conflicts(models: Sequence[ModelFacts]) -> Iterator[Problem]:
    """The config refuses one URL in two roles, but it cannot know the addresses behind a DNS name."""
    ready = {
        model.name: {each.url: each.id for each in model.replicas if each.state is State.READY}
        for model in models
    }
    for name, decode in ready.items():
        for url in sorted(decode.keys() & ready.get(pool_name(name, "prefill"), {})):
            summary = f"{name}: replica {decode[url]} is listed for both prefill and decode"
            detail = "each role fills its slots, so requests and probes can wait inside it"
            yield Problem("role_conflict", "warning", summary, detail, name, decode[url])


def _why_out(model: ModelFacts, replica: Replica) -> tuple[str, str, str] | None:
    """The problem's name, the words for the state, and the reason. A smaller fleet's drain is no problem."""
    state, flags = replica.state, replica.flags
    if state is State.QUARANTINED:
        return "quarantined", "is quarantined", replica.reason
    if Flag.OPERATOR in flags:
        also = "" if state is State.DRAINING else f", and is {state}"
        return "drained", f"is drained until it is released{also}", ""
    if state in _OUT_OF_SERVICE or not _FLAGS_OF_TROUBLE.isdisjoint(flags):
        return "replica_out", f"is {state}", replica.reason
    return None


def _with_order(problem: Problem, model: ModelFacts, action: OrderKind) -> Problem:
    """Adds who gave the order that causes it, why and when."""
    for order in model.orders:
        if (order.action, order.replica) == (action, problem.replica) and order.by:
            detail = ": ".join(filter(None, (f"ordered by {order.by}", order.reason)))
            return replace(problem, detail=detail, since=order.at or 0.0)
    return problem


def _shortage(model: ModelFacts, now: float) -> Iterator[Problem]:
    states = Counter(replica.state for replica in model.replicas)
    ready, wanted = states.pop(State.READY, 0), max(model.desired, model.least)
    if ready >= wanted:
        return
    in_time_s = max(_LEAST_START_S, 2 * model.startup_s)
    coming = sum(each.state is State.STARTING and now - each.since < in_time_s for each in model.replicas)
    causes = [f"{amount} {'is' if amount == 1 else 'are'} {state}" for state, amount in states.items()]
    if ready + states.total() < wanted and model.scale_reason:
        causes.append(model.scale_reason)
    passing, detail = ready + coming >= wanted, "; ".join(causes)
    if ready or model.role == "prefill":  # the decode replicas do its work meanwhile
        summary = f"{model.name} has {ready} of {wanted} wanted replicas ready"
        yield Problem("below_desired", "info" if passing else "warning", summary, detail, model.name)
    else:
        severity: Severity = "info" if passing and not model.least else "critical"
        summary = f"{model.name} has no replica that is ready"
        yield Problem("no_ready_replica", severity, summary, detail, model.name)


def _request_problems(model: ModelFacts) -> Iterator[Problem]:
    name, lately = model.name, f"in the last {format_duration(RECENT_REQUESTS_S)}"
    failed, answered = (model.requests.get(key, 0.0) for key in ("failed", "answered"))
    on_time, late, unknown = verdicts(model.requests)
    judged = on_time + late + unknown
    if failed and answered / (answered + failed) < model.availability:
        summary = f"{name} is under its objective: {count(failed, 'request')} failed {lately}"
        yield Problem("requests_failing", "warning", summary, f"{answered:,.0f} were answered", name)
    if late and 1 - late / judged < model.on_time:
        share = f"{late:,.0f} of {count(judged, 'request')}"
        summary = f"{name}: {share} {'was' if late == 1 else 'were'} late {lately}"
        detail = f"the target is {model.target}"
        yield Problem("requests_late", "info", summary, detail, name)


def _gpu_problems(gpus: Iterable[Mapping[str, Any]]) -> Iterator[Problem]:
    for gpu in gpus:
        which = f"GPU {gpu['gpu']} of {gpu['node']}"
        evidence = "; ".join(finding["evidence"] for finding in gpu["findings"])
        if gpu["quarantine"]:
            reason = gpu["quarantine"]["reason"]
            yield Problem("gpu_quarantined", "warning", f"{which} is quarantined", reason, subject=which)
        elif gpu["verdict"] == "faulty":
            yield Problem("gpu_faulty", "warning", f"{which} is faulty and in use", evidence, subject=which)
        elif gpu["verdict"] == "degraded":
            yield Problem("gpu_degraded", "info", f"{which} is degraded", evidence, subject=which)


def _group_problems(facts: ProblemInputs) -> Iterator[Problem]:
    if not facts.has_leader:
        detail = "nothing is scaled or restarted, and the replicas' states may be out of date"
        yield Problem("no_leader", "critical", "No gateway leads. Traffic goes on", detail)
    for gateway, reason in facts.unheard.items():
        yield Problem("gateway_unheard", "warning", reason, subject=gateway)
    if facts.shutting_down:
        yield Problem("shutting_down", "info", "This gateway is shutting down")
