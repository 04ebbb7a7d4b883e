"""Imposes and lifts quarantines. It does no I/O: it reads reports, and writes the records and the journal."""

from collections.abc import Set
from dataclasses import replace

from fleet.gpus.layout import GpuLayout
from fleet.gpus.quarantine_records import GpuKey, Quarantine, QuarantineRecords
from fleet.gpus.quarantine_rules import ModelPlacement, why_kept_in_use
from fleet.gpus.settings import HERE
from fleet.journal import Journal
from fleet.replica import State
from gpu_health.policy import WorkloadPolicy
from gpu_health.text import printable
from gpu_health.verdict import Finding, Gpu, Report

_LOST = (State.QUARANTINED, State.DOWN)


class QuarantinePolicy:
    def __init__(self, records: QuarantineRecords, journal: Journal, share: float) -> None:
        self._records, self._journal, self.share = records, journal, share
        self.under_repair: Set[GpuKey] = frozenset()  # these stay out until their repairs have ended
        self._journalled: dict[GpuKey, str] = {}

    def review(
        self, node: str, report: Report, agent_time: float, layout: GpuLayout, free: Set[GpuKey], now: float
    ) -> None:
        quarantines = self._records.quarantines()
        for key, gpu in list(layout.on(node).items()):
            faults, quarantine = self._faults(key, gpu, report), quarantines.get(key)
            if quarantine is None and faults:
                self.quarantine_gpu(key, Quarantine(gpu, _reason(faults[0]), now, agent_time), layout, free)
            elif quarantine is None:
                self._journalled.pop(key, None)
            elif not may_act_on(key, layout):
                continue
            elif quarantine.is_replaced(report.gpus):
                self.lift(key, -1, "it has been replaced by another GPU")
            elif (
                not faults and (gpu.cleared_at or 0) > quarantine.agent_time and key not in self.under_repair
            ):
                self.lift(
                    key, gpu.cleared_at or 0, "it passed a test under load, or was released at its node"
                )

    def review_preflight(self, report: Report, layout: GpuLayout, free: Set[GpuKey], now: float) -> None:
        """A preflight reads the whole kernel log, so faults that the agent has seen cleared are skipped."""
        cleared = {key: gpu.cleared_at or -1 for key, gpu in layout.on(HERE).items()}
        layout.learn(HERE, report)
        for key, gpu in list(layout.on(HERE).items()):
            if faults := [f for f in self._faults(key, gpu, report) if (f.time or 0) > cleared.get(key, -1)]:
                self.quarantine_gpu(key, Quarantine(gpu, _reason(faults[0]), now, now), layout, free)

    def _faults(self, key: GpuKey, gpu: Gpu, report: Report) -> list[Finding]:
        """The faults that rule out serving. A dead InfiniBand port does not: most replicas use one node."""
        faults = WorkloadPolicy.SERVING.faults(report, gpu.name) if report.findings else []
        return [fault for fault in faults if (fault.time or 0) > self._records.cleared_until(key)]

    def quarantine_gpu(
        self, key: GpuKey, quarantine: Quarantine, layout: GpuLayout, free: Set[GpuKey]
    ) -> None:
        out = self._records.quarantines().keys()
        if key in out or not any(model.pool.leading for model in layout.models):
            return
        subject = f"GPU {key.name} of {key.node}"
        if not may_act_on(key, layout):
            self._note_once(key, "would_quarantine", f"{subject} would be quarantined: {quarantine.reason}")
        elif why := why_kept_in_use(key, out, layout.fleet, free, _placements(layout), self.share):
            reason = f"{subject} stays in use, because {why}. It is faulty: {quarantine.reason}"
            self._note_once(key, "alert", reason, alert="gpu_quarantine_capped")
        else:
            others = (gpu.uuid for other, gpu in layout.on(key.node).items() if other != key and gpu.uuid)
            self._records.impose(key, replace(quarantine, neighbours=tuple(others)))
            self._note_once(
                key, "alert", f"{subject} is quarantined: {quarantine.reason}", alert="gpu_quarantined"
            )

    def lift(self, key: GpuKey, agent_time: float, why: str) -> None:
        self._records.lift(key, agent_time)
        self._journalled.pop(key, None)
        self._journal.record(
            "gpu", f"GPU {key.name} of {key.node} is back: {why}", node=key.node, gpu=key.name
        )

    def _note_once(self, key: GpuKey, kind: str, reason: str, alert: str | None = None) -> None:
        if self._journalled.get(key) != (topic := alert or kind):
            self._journalled[key] = topic
            evidence = {"node": key.node, "gpu": key.name} | ({"alert": alert} if alert else {})
            self._journal.record(kind, reason, None, None, **evidence)


def _reason(fault: Finding) -> str:
    return f"{printable(fault.evidence)[:500]}; action: {fault.action}"


def may_act_on(key: GpuKey, layout: GpuLayout) -> bool:
    """Every model that a quarantine affects must allow it. A taint affects all models on the node."""
    near = [use for use in layout.uses if use.node == key.node]
    touched = [use.model for use in near if key in use.gpus or use.model.kind == "kubernetes"]
    return all(model.may_act for model in touched) and any(model.may_act for model in layout.models)


def _placements(layout: GpuLayout) -> list[ModelPlacement]:
    """Kubernetes models are left out: pods can move to another node, and eviction keeps the last."""
    return [
        ModelPlacement(
            model.pool.model,
            [use.gpus for use in layout.uses if use.model is model and use.replica.state not in _LOST],
            model.provider.gpus_each,
        )
        for model in layout.models
        if model.kind != "kubernetes"
    ]
