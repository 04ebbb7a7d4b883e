"""Reads, from the running parts, the facts that the rules need."""

import time
from collections.abc import Mapping

from autoscaler.driver import Autoscaler
from fleet.gpus.controller import GpuController
from fleet.gpus.status import gpu_status
from fleet.journal import Event, Journal
from fleet.pool import Pool
from fleet.store import AsyncStateFile
from fleet.versions import Rollout
from tidegate.problems.rules import (
    ALERTS_WITH_A_STATE,
    RECENT_ALERT_S,
    RECENT_REQUESTS_S,
    LocalFacts,
    ModelFacts,
)
from tidegate.served_model import ServedModel
from tidegate.slo.recorder import SloRecorder


class ProblemInputReader:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        autoscaler: Autoscaler,
        slos: SloRecorder,
        gpu_controller: GpuController,
        state_file: AsyncStateFile,
        journal: Journal,
    ) -> None:
        self._models, self._autoscaler, self._slos = models, autoscaler, slos
        self._gpu_controller, self._state_file, self._journal = gpu_controller, state_file, journal
        self._alerts: dict[tuple[object, ...], Event] = {}  # the latest of each kind
        journal.readers.append(self._note_alert)

    def models(self) -> list[ModelFacts]:
        return [self._model(served) for served in self._models.values()]

    def local(self) -> LocalFacts:
        since, now = time.time() - RECENT_ALERT_S, time.monotonic()
        self._alerts = {
            kind: alert
            for kind, alert in self._alerts.items()
            if alert.time > since and (alert.model is None or alert.model in self._models)
        }
        judged = [served for served in self._models.values() if served.provider and not served.pool.following]
        scales = {served: self._autoscaler.status(served.name) for served in judged}
        leads = any(served.pool.leading for served in judged)
        return LocalFacts(
            {
                (served.name, replica.id): findings
                for served in judged
                for replica in served.pool.replicas.values()
                if served.liveness and (findings := served.liveness.findings(replica, now))
            },
            {served.name: scale.reason for served, scale in scales.items() if scale.needed > scale.desired},
            self._state_file.problem,
            gpu_status(self._gpu_controller) if judged else (),
            self._gpu_controller.problems(),
            {
                source: alert
                for source, alert in self._journal.open_alerts.items()
                if leads or not alert.evidence.get("of_leader")
            },
            list(self._alerts.values()),
        )

    def _model(self, served: ServedModel) -> ModelFacts:
        settings, pool = served.settings, served.pool
        requests = self._slos.requests_since(served.name, time.time() - RECENT_REQUESTS_S)
        scale = self._autoscaler.status(served.name) if served.provider else None
        return ModelFacts(
            served.name,
            list(pool.replicas.values()),
            pool.desired,
            settings.scale.min if scale else 0,
            scale.startup_s if scale else 0.0,
            scale.reason if scale else "",
            pool.paused,
            served.orders.current.orders,
            getattr(served.provider, "problems_by_name", {}),
            requests,
            settings.availability,
            settings.scale.on_time,
            pool.on_time,
            rolled_back=_unseen_rollback(pool),
            role=pool.role,
        )

    def _note_alert(self, event: Event) -> None:
        name = event.evidence.get("alert")
        has_a_state = name in ALERTS_WITH_A_STATE or event in self._journal.open_alerts.values()
        if event.kind == "alert" and not has_a_state:
            self._alerts[name, event.model, event.replica] = event


def _unseen_rollback(pool: Pool) -> Rollout | None:
    """Until a person promotes or undoes it, or its version is gone and the alert is no longer recent."""
    rollout = pool.versions.rollout
    if rollout is None or rollout.by or rollout.new not in pool.versions.rejected:
        return None
    remains = rollout.new in (pool.target_version, *(each.version for each in pool.replicas.values()))
    return rollout if remains or time.time() - rollout.step_at < RECENT_ALERT_S else None
