"""The metrics at /metrics. They are read from the running parts at each scrape."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from fleet.gpus.status import gpu_status
from fleet.journal import Event
from fleet.replica import State
from fleet.versions import RolloutState
from gateway.routing.reservation import CLASS_NAMES
from gateway.stats import BUCKETS_S, OK, Histogram
from gpu_health.verdict import Verdict
from liveness.detection.diagnosis import RestartCause
from rollouts.comparison import Comparison
from tidegate.history import USAGE_FIELDS
from tidegate.service import Service
from tidegate.slo.incidents import restart_cause
from tidegate.slo.service_levels import ServiceLevels
from tidegate.workers.metrics import MetricsMerger

Rows = Iterable[tuple[str | tuple[str, ...], float]]  # one label or several, and the value

_SLOS: tuple[tuple[str, str, Callable[[ServiceLevels], float | None]], ...] = (
    ("objective", "The model's `availability` setting.", lambda f: f.objective),
    ("availability", "The share of requests that were answered, over 30 days.", lambda f: f.availability),
    ("error_budget_left", "The share of 30 days' error budget that is left.", lambda f: f.error_budget_left),
    (
        "on_time",
        "The share of requests that were on time, over 30 days, if known.",
        lambda f: f.on_time,
    ),
    (
        "time_to_detect_seconds",
        "From a hung replica's last sign of life to its removal from service: the mean over 30 days.",
        lambda f: f.time_to_detect.mean_s if f.time_to_detect else None,
    ),
    (
        "time_to_recover_seconds",
        "From an incident's first sign until the replica serves again: the mean over 30 days.",
        lambda f: f.time_to_recover.mean_s if f.time_to_recover else None,
    ),
    (
        "gpu_saved_seconds",
        "GPU time saved against a fleet kept at its peak size, over 30 days.",
        lambda f: 3600 * f.gpu_hours_saved,
    ),
)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._restarts: Counter[tuple[str, str]] = Counter()
        self._alerts: Counter[tuple[str, str]] = Counter()
        for event in service.journal.recent:
            self._count(event)
        service.journal.readers.append(self._count)
        self._merger = (
            MetricsMerger(service.peers, self.collect) if service.worker and service.peers else None
        )

    async def scrape(self) -> list[Metric]:
        return await self._merger.scrape() if self._merger else self.collect()

    def collect(self) -> list[Metric]:
        return [
            *self._traffic(),
            *self._demand(),
            *self._fleet(),
            *self._kv_events(),
            *self._rollouts(),
            self._problems(),
            *self._gpus(),
            *self._slos(),
            *self._tenants(),
            *self._peers(),
            *self._process(),
        ]

    def _count(self, event: Event) -> None:
        if cause := restart_cause(event):
            self._restarts[event.model or "", cause] += 1
        elif event.kind == "alert":
            self._alerts[event.model or "", str(event.evidence.get("alert", "other"))] += 1

    def _traffic(self) -> Iterator[Metric]:
        stats = {name: served.model.stats for name, served in self._service.models.items()}
        no_requests = {(priority, OK): 0 for priority in CLASS_NAMES}
        ended = (
            ((name, CLASS_NAMES[priority], outcome), count)
            for name, each in stats.items()
            for (priority, outcome), count in (no_requests | each.requests).items()
        )
        about = (
            "Ended requests. An outcome is ok, client_error, client_left, replica_error, an error's code, "
            "or deferred for a line of a batch that will be sent again."
        )
        yield counter("requests", about, "model priority outcome", ended)
        about = "Requests that were refused before they reached a model, by error code."
        yield counter("rejected_requests", about, "code", self._service.gateway.listener.refused.items())
        moves = (((name, str(cause)), n) for name, each in stats.items() for cause, n in each.moves.items())
        yield counter("moves", "Times that a request left a replica unfinished.", "model cause", moves)
        prefills = (
            ((m, str(how)), n) for m, each in stats.items() for how, n in each.remote_prefills.items()
        )
        about = "Prompts that were long enough for a prefill replica, by what came of that."
        yield counter("remote_prefills", about, "model outcome", prefills)
        for name, field, about in (
            ("answers_rescued", "rescued", "Answers that ended whole after a replica failed them."),
            ("answers_lost", "lost", "Answers that ended in an error after a replica failed them."),
            ("overflowed_requests", "overflowed", "Requests that the model's hosted provider took instead."),
            ("fallback_requests", "fell_back", "Requests that were passed to a model under `fallback`."),
        ):
            yield counter(name, about, "model", ((m, getattr(t, field)) for m, t in stats.items()))
        for name, field, about in (
            (
                "time_to_first_token",
                "first_token",
                "From a request's arrival to its first token, if known.",
            ),
            ("queue_wait", "queue_wait", "The time that answered requests waited for a slot."),
            ("request_duration", "duration", "From a request's arrival to the end of its answer."),
        ):
            yield histogram(name, about, {model: getattr(t, field) for model, t in stats.items()})

    def _demand(self) -> Iterator[Metric]:
        models = self._service.models
        for name, field, about in (
            ("arrived_requests", "arrived", "Requests that asked for capacity."),
            ("demand_units", "arrived_units", "Model units asked for. Its rate is demand in replicas."),
            ("served_units", "settled_units", "Model units that replicas have done."),
            ("refused_requests", "refused", "Requests refused for want of capacity."),
            ("late_requests", "late", "Requests that a replica took and that were late, batch aside."),
        ):
            yield counter(
                name, about, "model", ((m, getattr(s.pool.demand, field)) for m, s in models.items())
            )
        verdicts = (
            ((name, verdict), getattr(served.model.admission.on_time, verdict))
            for name, served in models.items()
            for verdict in ("on_time", "late", "unknown")
        )
        about = "Requests by whether their first token was on_time, late or unknown. A refused one is late."
        yield counter("first_tokens", about, "model verdict", verdicts)
        queued = (
            ((name, CLASS_NAMES[priority]), queue.count)
            for name, served in models.items()
            for priority, queue in served.model.admission.queues.items()
        )
        yield gauge("queued_requests", "Requests that are waiting for a slot.", "model priority", queued)

    def _fleet(self) -> Iterator[Metric]:
        pools = {name: served.pool for name, served in self._service.models.items() if served.provider}
        states = {name: Counter(r.state for r in pool.replicas.values()) for name, pool in pools.items()}
        replicas = [((name, r.id), r) for name, pool in pools.items() for r in pool.replicas.values()]
        in_state = (((name, str(state)), counts[state]) for name, counts in states.items() for state in State)
        yield gauge("replicas", "Replicas in each state.", "model state", in_state)
        about = "The replicas that the autoscaler wants. KEDA or an HPA can follow it."
        yield gauge(
            "desired_replicas", about, "model", ((name, pool.desired) for name, pool in pools.items())
        )
        about = "1 while scaling and restarts are paused."
        yield gauge("paused", about, "model", ((name, pool.paused) for name, pool in pools.items()))
        for field, about in (
            ("inflight", "Sequences on a replica."),
            ("units", "Model units outstanding on a replica."),
        ):
            rows = ((who, getattr(replica, field)) for who, replica in replicas)
            yield gauge(f"replica_{field}", about, "model replica", rows)
        # A rate misses the first rise of a series that did not exist before it.
        no_restarts = {(name, str(cause)): 0 for name in pools for cause in RestartCause}
        yield counter(
            "restarts", "Replicas killed, by cause.", "model cause", (no_restarts | self._restarts).items()
        )
        yield counter("alerts", "Alerts in the journal.", "model alert", self._alerts.items())

    def _kv_events(self) -> Iterator[Metric]:
        models = {name: served.model for name, served in self._service.models.items()}
        caches = [
            ((name, replica.id), model.kv_events.status(replica))
            for name, model in models.items()
            for replica in model.pool.replicas.values()
        ]
        about = "1 while routing knows a replica's cache from its KV events, and 0 while it estimates."
        yield gauge("kv_events_in_use", about, "model replica", ((w, c.reason is None) for w, c in caches))
        about = "Blocks that a replica holds, by its KV events."
        yield gauge("kv_blocks", about, "model replica", ((who, cache.blocks) for who, cache in caches))
        gaps = (
            ((*who, outcome), count)
            for who, cache in caches
            for outcome, count in (("repaired", cache.repaired_gaps), ("lost", cache.lost_gaps))
        )
        about = "Gaps in a replica's KV events: repaired from its replay socket, or lost."
        yield counter("kv_event_gaps", about, "model replica outcome", gaps)
        look_ups = (((name, o), n) for name, m in models.items() for o, n in m.kv_events.outcomes.items())
        about = "Prompts whose token ids routing wanted: ok, failed, or skipped since no replica was free."
        yield counter("kv_lookups", about, "model outcome", look_ups)

    def _rollouts(self) -> Iterator[Metric]:
        latest = {name: r for name, s in self._service.models.items() if (r := s.pool.versions.rollout)}
        states = (((name, str(each)), r.state is each) for name, r in latest.items() for each in RolloutState)
        yield gauge("rollout_state", "1 for the state of a model's latest rollout.", "model state", states)
        shares = (((name, r.new), r.share) for name, r in latest.items())
        yield gauge("rollout_share", "The new version's share of the traffic.", "model version", shares)
        counts = [
            ((name, version, signal), count)
            for name, rollout in latest.items()
            for signal, test in Comparison.of(rollout).rates.items()
            for version, count in zip((rollout.old, rollout.new), test.totals(), strict=True)
        ]
        for field, about in (
            ("answers", "Answers that the latest rollout has judged on a signal, at all gateways."),
            ("faults", "Those of them that were faulty."),
        ):
            rows = ((who, getattr(count, field)) for who, count in counts)
            yield gauge(f"rollout_{field}", about, "model version signal", rows)

    def _problems(self) -> Metric:
        return gauge(
            "open_problem",
            "1 for each problem that `tidegate status` lists.",
            "problem severity model replica subject",
            ((tuple(problem.labels.values()), 1) for problem in self._service.problems.open()),
        )

    def _gpus(self) -> Iterator[Metric]:
        gpus = gpu_status(self._service.gpu_controller)
        verdicts = Counter(gpu["verdict"] for gpu in gpus)
        yield gauge("gpus", "GPUs with each verdict.", "verdict", ((v, verdicts[v]) for v in Verdict))
        quarantined = (((gpu["node"], gpu["gpu"]), bool(gpu["quarantine"])) for gpu in gpus)
        yield gauge("gpu_quarantined", "1 while a GPU is in quarantine.", "node gpu", quarantined)
        for name in ("faults", "repairs"):
            known = (gpu for gpu in gpus if gpu[name] is not None)
            rows = (
                ((gpu["node"], gpu["gpu"], gpu["serial"] or gpu["uuid"] or ""), gpu[name]) for gpu in known
            )
            about = (
                f"A GPU's {name}, as its agent has counted them. With no serial number, `serial` is its UUID."
            )
            yield counter(f"gpu_{name}", about, "node gpu serial", rows)

    def _slos(self) -> Iterator[Metric]:
        months = {name: self._service.slos.month(name) for name in self._service.models}
        for name, about, read in _SLOS:
            known = ((model, value) for model, month in months.items() if (value := read(month)) is not None)
            yield gauge(f"slo_{name}", about, "model", known)

    def _tenants(self) -> Iterator[Metric]:
        tenants = self._service.gateway.tenants.by_name.values()
        accounts = [((t.name, model), account) for t in tenants for model, account in t.accounts.items()]
        for field in USAGE_FIELDS:
            about = f"A tenant's {field.replace('_', ' ')}."
            yield counter(
                f"tenant_{field}", about, "tenant model", ((who, getattr(a, field)) for who, a in accounts)
            )

    def _peers(self) -> Iterator[Metric]:
        peers = self._service.peers
        leads = peers is None or peers.leader == peers.local.name
        yield gauge("leader", "1 on the gateway that scales and restarts replicas.", "", [((), leads)])
        heard, silent = (1 + len(peers.others), len(peers.silent)) if peers else (1, 0)
        about = "Gateways or workers that this one hears, itself included, and those that it cannot."
        yield gauge("gateways", about, "state", [("heard", heard), ("silent", silent)])

    def _process(self) -> Iterator[Metric]:
        listener, failing = self._service.gateway.listener, self._service.state_file.problem is not None
        for name, about, value in (
            ("client_connections", "Open client connections.", len(listener.connections)),
            ("held_bytes", "Request bodies in memory.", listener.held_bytes),
            ("tasks", "Tasks on the event loop.", len(asyncio.all_tasks())),
            ("state_file_failing", "1 while the state file cannot be written.", failing),
        ):
            yield gauge(name, about, "", [((), value)])


def counter(name: str, about: str, labels: str, rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"tidegate_{name}", about, labels=labels.split()), rows)


def gauge(name: str, about: str, labels: str, rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"tidegate_{name}", about, labels=labels.split()), rows)


def histogram(name: str, about: str, by_model: dict[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"tidegate_{name}_seconds", about, labels=["model"])
    bounds = [*map(str, BUCKETS_S), "+Inf"]
    for model, seen in by_model.items():
        family.add_metric(
            [model], list(zip(bounds, itertools.accumulate(seen.counts), strict=True)), seen.total_s
        )
    return family


def _filled(family: CounterMetricFamily | GaugeMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        family.add_metric([labels] if isinstance(labels, str) else labels, float(value))
    return family


@dataclass(frozen=True, slots=True)
class _MetricsSnapshot:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*self.families, *PROCESS_COLLECTOR.collect()]


def render(families: list[Metric]) -> bytes:
    return generate_latest(_MetricsSnapshot(families))
