"""Imposes and lifts quarantines. It does no I/O: it reads reports, and writes facts and the journal."""

from collections.abc import Set

from fleet.gpus.layout import Layout
from fleet.gpus.records import GpuKey, Quarantine, Records
from fleet.gpus.rules import Footprint, why_spared
from fleet.gpus.settings import HERE
from fleet.journal import Journal
from fleet.replica import State
from gpu_health.policy import Policy
from gpu_health.text import printable
from gpu_health.verdict import Finding, Gpu, Report

_LOST = (State.QUARANTINED, State.DOWN)


class Quarantiner:
    def __init__(self, records: Records, journal: Journal, share: float) -> None:
        self._records, self._journal, self.share = records, journal, share
        self._said: dict[GpuKey, str] = {}

    def review(
        self, node: str, report: Report, agent_time: float, layout: Layout, free: Set[GpuKey], now: float
    ) -> None:
        quarantines = self._records.quarantines()
        for key, gpu in list(layout.on(node).items()):
            faults, quarantine = self._faults(key, gpu, report), quarantines.get(key)
            if quarantine is None and faults:
                self.condemn(key, Quarantine(gpu, _reason(faults[0]), now, agent_time), layout, free)
            elif quarantine is None:
                self._said.pop(key, None)
            elif not faults and (gpu.cleared_at or 0) > quarantine.agent_time and _may_act(key, layout):
                self.lift(
                    key, gpu.cleared_at or 0, "it passed a test under load, or was released at its node"
                )

    def review_test(self, report: Report, layout: Layout, free: Set[GpuKey], now: float) -> None:
        """A preflight reads the whole kernel log, and knows nothing of what its agent has seen cleared."""
        cleared = {key: gpu.cleared_at or -1 for key, gpu in layout.on(HERE).items()}
        layout.learn(HERE, report)
        for key, gpu in list(layout.on(HERE).items()):
            if faults := [f for f in self._faults(key, gpu, report) if (f.time or 0) > cleared.get(key, -1)]:
                self.condemn(key, Quarantine(gpu, _reason(faults[0]), now, now), layout, free)

    def _faults(self, key: GpuKey, gpu: Gpu, report: Report) -> list[Finding]:
        """A dead InfiniBand port is none of them: a replica stays on one node."""
        faults = Policy.SERVING.faults(report, gpu.name) if report.findings else []
        return [fault for fault in faults if (fault.time or 0) > self._records.pardoned_until(key)]

    def condemn(self, key: GpuKey, quarantine: Quarantine, layout: Layout, free: Set[GpuKey]) -> None:
        out = self._records.quarantines().keys()
        if key in out or not any(model.pool.leading for model in layout.models):
            return
        subject = f"GPU {key.name} of {key.node}"
        if not _may_act(key, layout):
            self._say_once(key, "would_quarantine", f"{subject} would be quarantined: {quarantine.reason}")
        elif why := why_spared(key, out, layout.fleet, free, _footprints(layout), self.share):
            reason = f"{subject} stays in use, because {why}. It is faulty: {quarantine.reason}"
            self._say_once(key, "alert", reason, alert="gpu_quarantine_capped")
        else:
            self._records.impose(key, quarantine)
            self._say_once(
                key, "alert", f"{subject} is quarantined: {quarantine.reason}", alert="gpu_quarantined"
            )

    def lift(self, key: GpuKey, agent_time: float, why: str) -> None:
        self._records.lift(key, agent_time)
        self._said.pop(key, None)
        self._journal.record(
            "gpu", f"GPU {key.name} of {key.node} is back: {why}", node=key.node, gpu=key.name
        )

    def _say_once(self, key: GpuKey, kind: str, reason: str, alert: str | None = None) -> None:
        if self._said.get(key) != (topic := alert or kind):
            self._said[key] = topic
            evidence = {"node": key.node, "gpu": key.name} | ({"alert": alert} if alert else {})
            self._journal.record(kind, reason, None, None, **evidence)


def _reason(fault: Finding) -> str:
    return f"{printable(fault.evidence)[:500]}; action: {fault.action}"


def _may_act(key: GpuKey, layout: Layout) -> bool:
    """Every model that it would touch must allow it. A taint touches all that are on the node."""
    near = [seat for seat in layout.seats if seat.node == key.node]
    touched = [seat.model for seat in near if key in seat.gpus or seat.model.kind == "kubernetes"]
    return all(model.may_act for model in touched) and any(model.may_act for model in layout.models)


def _footprints(layout: Layout) -> list[Footprint]:
    """A pod can be replaced on another node, so on Kubernetes it is the drain that spares the last one."""
    return [
        Footprint(
            model.pool.model,
            [seat.gpus for seat in layout.seats if seat.model is model and seat.replica.state not in _LOST],
            model.provider.gpus_each,
        )
        for model in layout.models
        if model.kind != "kubernetes"
    ]
