"""Finds what there is to check, in a config, a running gateway or a list of URLs, and checks it."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.provider import ProviderError
from fleet.providers.kubernetes.cluster import Cluster, Json
from fleet.providers.kubernetes.objects import serving_container
from fleet.providers.settings import KubernetesSettings
from fleet.replica import State
from tidegate.config.schema import Config, ModelSettings
from tidegate.doctor.finding import Finding, Result
from tidegate.doctor.kubelet import judge_probes
from tidegate.doctor.live import examine
from tidegate.doctor.patient import Patient
from tidegate.doctor.slots import judge_command

Running = Mapping[str, Any]
"""The `models` of a gateway's /api/status."""

_NOT_SERVING = (State.STARTING, State.RESTARTING, State.ASLEEP)


@dataclass(frozen=True, slots=True)
class Checked:
    model: str | None
    subject: str
    findings: list[Finding]


async def of_urls(urls: Sequence[str], key: str | None, limit: int, fill: bool) -> AsyncIterator[Checked]:
    async for checked in _visit(None, [Patient(url, Endpoint("", api_key=key), limit) for url in urls], fill):
        yield checked


async def of_gateway(models: Running, key: str | None, fill: bool) -> AsyncIterator[Checked]:
    for name, model in models.items():
        if any(replica["node"] for replica in model["replicas"]):
            evidence, remedy = "a gateway does not tell its pods' probes", "Run this with --config."
            yield Checked(name, "its workload", [Finding("kubelet", Result.UNKNOWN, evidence, remedy)])
        patients = _patients(model, Endpoint("", api_key=key))
        if model["scale"] and not patients:
            remedy = "Run this again when `tidegate status` shows one ready."
            yield Checked(name, "its replicas", [Finding("probe", Result.UNKNOWN, "none is running", remedy)])
        async for checked in _visit(name, patients, fill):
            yield checked


async def of_config(config: Config, running: Running, fill: bool) -> AsyncIterator[Checked]:
    """Only a running gateway knows where the replicas of a command or a workload are."""
    for name, settings in config.models.items():
        if (replicas := settings.replicas) is None:
            continue
        endpoint = settings.endpoint(name, settings.engine)
        patients = [
            Patient(entry.url, endpoint, entry.max_num_seqs or settings.max_num_seqs)
            for entry in replicas.urls or ()
        ]
        if not patients and name in running:
            patients = _patients(running[name], endpoint)
        if findings := await _as_configured(settings):
            yield Checked(name, "its config", findings)
        async for checked in _visit(name, patients, fill):
            yield checked


async def _as_configured(settings: ModelSettings) -> list[Finding]:
    replicas, findings = settings.replicas, []
    if not settings.continuation.enabled:
        evidence = "`continuation.enabled` is false, so a stream that is cut ends in an error"
        findings.append(Finding("continuation", Result.WARNING, evidence, "Take that key out."))
    if replicas and replicas.command:
        findings += judge_command(replicas.command, settings.max_num_seqs)
    if replicas and replicas.kubernetes:
        try:
            container = await _container(replicas.kubernetes)
        except ProviderError as error:
            remedy = "Check the workload's name, and that KUBECONFIG's account may list it."
            return [*findings, Finding("kubelet", Result.UNKNOWN, str(error), remedy)]
        command = [*container.get("command", ()), *container.get("args", ())]
        findings += [*judge_command(command, settings.max_num_seqs), *judge_probes(container)]
    return findings


async def _container(workload: KubernetesSettings) -> Json:
    """By a list, which is all that the gateway's own account may do."""
    cluster = await Cluster.connect(Journal())
    kind = "statefulsets" if workload.statefulset else "deployments"
    name = workload.statefulset or workload.deployment
    path = f"/apis/apps/v1/namespaces/{workload.namespace or cluster.namespace}/{kind}"
    try:
        found = (await cluster.get(path, fieldSelector=f"metadata.name={name}"))["items"]
    finally:
        cluster.close()
    if not found:
        raise ProviderError(f"there is no {name} in {path}")
    return serving_container(found[0]["spec"]["template"]["spec"], workload.port)


def _patients(model: Running, endpoint: Endpoint) -> list[Patient]:
    return [
        Patient(replica["url"], endpoint, replica["slots"] + 1)
        for replica in model["replicas"]
        if replica["url"] and replica["state"] not in _NOT_SERVING
    ]


async def _visit(model: str | None, patients: Iterable[Patient], fill: bool) -> AsyncIterator[Checked]:
    """One at a time, so that a fleet never has more than one replica filled."""
    for patient in patients:
        yield Checked(model, patient.url, await examine(patient, fill))
