"""The checks of what a replica needs only for `adapters`, or for prefill apart from decode."""

from model_units.metrics_page import NIXL_METRIC, read_max_loras
from tidegate.doctor.finding import Check, Result
from tidegate.doctor.replica_client import ReplicaClient


async def check_optional_features(client: ReplicaClient) -> list[Check]:
    """Call it after a probe, since vLLM shows its LoRA metric only once it has run a request."""
    if not (client.loads_adapters or client.transfers_kv):
        return []
    page = (await client.get("/metrics")).body
    findings = [await _adapters(client, page)] if client.loads_adapters else []
    return findings + ([_connector(page)] if client.transfers_kv else [])


async def _adapters(client: ReplicaClient, page: bytes) -> Check:
    if (await client.post("/v1/load_lora_adapter", {})).status == 404:  # else it refuses the empty request
        remedy = "Start it with `--enable-lora` and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        return Check("adapters", Result.PROBLEM, "it has no route that loads adapters", remedy)
    if limit := read_max_loras(page):
        return Check("adapters", Result.OK, f"it loads adapters, and runs {limit} at once")
    return Check("adapters", _missing(page), "its metrics show no LoRA", "Start it with `--enable-lora`.")


def _connector(page: bytes) -> Check:
    if NIXL_METRIC in page:
        return Check("kv_transfer", Result.OK, "it runs NixlConnector")
    remedy = "Give it a `--kv-transfer-config` with NixlConnector."
    return Check("kv_transfer", _missing(page), "its metrics show no NixlConnector", remedy)


def _missing(page: bytes) -> Result:
    return Result.PROBLEM if b"vllm:" in page else Result.UNKNOWN
