"""Finds what there is to check, in a config, a running gateway or a list of URLs, and checks it."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.provider import ProviderError
from fleet.providers import dns
from fleet.providers.kubernetes.cluster import Cluster, ClusterError
from fleet.providers.kubernetes.objects import Workload, serving_container, workloads_path
from fleet.providers.settings import KubernetesSettings, UrlSettings
from fleet.replica import State
from tidegate.config.model import ModelSettings, pool_name
from tidegate.config.schema import Config
from tidegate.doctor.finding import Check, Result
from tidegate.doctor.kubelet import judge_probes, judge_worker_probes
from tidegate.doctor.replica_checks import check_replica
from tidegate.doctor.replica_client import ReplicaClient
from tidegate.doctor.slots import judge_command
from tidegate.doctor.vllm_flags import judge_vllm_flags

ModelStatuses = Mapping[str, Any]
"""The `models` of a gateway's /api/status."""

_NOT_SERVING = (State.STARTING, State.RESTARTING, State.ASLEEP)


@dataclass(frozen=True, slots=True)
class TargetFindings:
    model: str | None
    subject: str
    findings: list[Check]


async def check_urls(
    urls: Sequence[str], key: str | None, limit: int, fill: bool
) -> AsyncIterator[TargetFindings]:
    async for checked in _check_each(
        None, [ReplicaClient(url, Endpoint("", api_key=key), limit) for url in urls], fill
    ):
        yield checked


async def check_gateway(models: ModelStatuses, key: str | None, fill: bool) -> AsyncIterator[TargetFindings]:
    for name, model in models.items():
        if any(replica["node"] for replica in model["replicas"]):
            evidence, remedy = "a gateway does not tell its pods' probes", "Run this with --config."
            yield TargetFindings(name, "its workload", [Check("kubelet", Result.UNKNOWN, evidence, remedy)])
        clients = _clients(model, Endpoint("", api_key=key))
        if model["scale"] and not clients:
            remedy = "Run this again when `tidegate status` shows one ready."
            yield TargetFindings(
                name, "its replicas", [Check("probe", Result.UNKNOWN, "none is running", remedy)]
            )
        async for checked in _check_each(name, clients, fill):
            yield checked


async def check_config(config: Config, running: ModelStatuses, fill: bool) -> AsyncIterator[TargetFindings]:
    """Only a running gateway knows where the replicas of a command or a workload are."""
    split = {
        pool_name(name, role)
        for name, model in config.models.items()
        if len(roles := model.by_role(name)) > 1
        for role in roles
    }
    for name, settings in config.pools().items():
        if (replicas := settings.replicas) is None:
            continue
        endpoint = settings.endpoint(name, settings.engine)
        entries, look_ups = await _look_up(replicas.urls or ())
        clients = [
            ReplicaClient(entry.url, endpoint, entry.max_num_seqs or settings.max_num_seqs)
            for entry in entries
        ]
        if not replicas.urls and name in running:
            clients = [replace(client, command_is_known=True) for client in _clients(running[name], endpoint)]
        if findings := [*await _check_settings(settings), *look_ups]:
            yield TargetFindings(name, "its config", findings)
        clients = [
            replace(client, loads_adapters=any(settings.adapters.values()), transfers_kv=name in split)
            for client in clients
        ]
        async for checked in _check_each(name, clients, fill):
            yield checked


async def _look_up(urls: Sequence[UrlSettings]) -> tuple[list[UrlSettings], list[Check]]:
    """An entry for each replica, and a finding for each DNS name."""
    entries, findings = {entry.url: entry for entry in urls if not entry.dns}, []
    for entry in (entry for entry in urls if entry.dns):
        look_up = dns.start_look_up(host := dns.host_of(entry))
        try:
            addresses = await dns.finish_look_up(host, look_up)
        except ProviderError as error:
            look_up.cancel()
            remedy = "Check the name, and run this where the gateway runs."
            findings.append(Check("dns", Result.PROBLEM, str(error), remedy))
            continue
        findings.append(Check("dns", Result.OK, f"{host} stands for {', '.join(addresses)}"))
        for found in dns.at_addresses(entry, addresses):
            entries.setdefault(found.url, found)
    return list(entries.values()), findings


async def _check_settings(settings: ModelSettings) -> list[Check]:
    replicas, findings = settings.replicas, []
    if not settings.continuation.enabled:
        evidence = "`continuation.enabled` is false, so a stream that is cut ends in an error"
        findings.append(Check("continuation", Result.WARNING, evidence, "Take that key out."))
    if replicas and replicas.command:
        findings += _check_command(replicas.command, settings)
    if replicas and replicas.kubernetes:
        findings += await _check_workload(replicas.kubernetes, settings)
    return findings


async def _check_workload(named: KubernetesSettings, settings: ModelSettings) -> list[Check]:
    try:
        workload = await _read_workload(named)
    except ProviderError as error:
        if isinstance(error, ClusterError) and error.status == 404:
            evidence = f"the cluster does not know the kind {named.kind}"
            return [Check("workload", Result.PROBLEM, evidence, "Install its definition and controller.")]
        remedy = "Check the workload's name, and that KUBECONFIG's account may list it."
        return [Check("kubelet", Result.UNKNOWN, str(error), remedy)]
    if workload.unsupported:
        return [Check("workload", Result.PROBLEM, workload.unsupported, "Create it again without that.")]
    container = serving_container(workload.template["spec"], named.port)
    command = [*container.get("command", ()), *container.get("args", ())]
    findings = [*_check_command(command, settings), *judge_probes(container)]
    if workload.group_size > 1:
        findings += judge_worker_probes(serving_container(workload.worker_template["spec"], named.port))
    return findings


def _check_command(command: Sequence[str], settings: ModelSettings) -> list[Check]:
    findings = judge_command(command, settings.max_num_seqs)
    return findings + judge_vllm_flags(command) if settings.engine == "vllm" else findings


async def _read_workload(named: KubernetesSettings) -> Workload:
    """Lists the workload, because the gateway's service account may list workloads but not get one."""
    cluster = await Cluster.connect(Journal())
    name, path = named.name, workloads_path(named, named.namespace or cluster.namespace)
    try:
        found = (await cluster.get(path, fieldSelector=f"metadata.name={name}"))["items"]
    finally:
        cluster.close()
    if not found:
        raise ProviderError(f"there is no {name} in {path}")
    return Workload.of(found[0])


def _clients(model: ModelStatuses, endpoint: Endpoint) -> list[ReplicaClient]:
    return [
        ReplicaClient(replica["url"], endpoint, replica["slots"] // replica.get("dp_ranks", 1) + 1)
        for replica in model["replicas"]
        if replica["url"] and replica["state"] not in _NOT_SERVING
    ]


async def _check_each(
    model: str | None, clients: Iterable[ReplicaClient], fill: bool
) -> AsyncIterator[TargetFindings]:
    """One at a time, so that a fleet never has more than one replica filled."""
    for client in clients:
        yield TargetFindings(model, client.url, await check_replica(client, fill))
