"""Scenarios one after another, against a gateway that the drill starts or one that is running."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from loadtests.drill.ejections import ejections
from loadtests.drill.plan import DrillPlan
from loadtests.drill.replicas import replica_processes
from loadtests.drill.scenario import observe, wait_until_used
from loadtests.drill.scoring import DrillScore, score
from loadtests.drill.shapes import MODEL
from loadtests.gateways import OURS, PEERS_DIR, running_gateway
from loadtests.load.client import LoadClient

_FIRST_USE_S = 20.0
_OPERATOR_S = 120.0  # to start the gateway, and for it to take back a replica that has failed


async def drill_fresh(gateway: str, fault: str, plan: DrillPlan, peers_dir: Path = PEERS_DIR) -> DrillScore:
    """Starts a new gateway and new replicas, so that no earlier fault affects the result."""
    async with replica_processes(plan.processes, plan.replica_flags) as replicas:
        urls = [replica.url for replica in replicas]
        config = plan.shape.config(urls) if plan.shape.needs_config else None
        async with (
            running_gateway(gateway, [] if config else urls, MODEL, peers_dir, config) as running,
            LoadClient(running.url, running.headers, plan.patience_s) as client,
        ):
            await wait_until_used(client, replicas, plan, _FIRST_USE_S)
            seen = await observe(fault, client, replicas, plan)
            ejected = await ejections(running.second_url) if gateway == OURS else None
    return score(gateway, fault, seen, plan.shape, ejected)


async def drill_running(
    client: LoadClient, faults: Sequence[str], plan: DrillPlan, first_port: int, say: Callable[[str], None]
) -> AsyncIterator[DrillScore]:
    """The replicas start anew on the same ports for each fault."""
    for fault in faults:
        async with replica_processes(plan.processes, plan.replica_flags, first_port) as replicas:
            urls = [replica.url for replica in replicas]
            say(f"{fault}: waiting for {client.url} to serve the model {MODEL!r} from {' '.join(urls)}")
            if plan.shape.needs_config:
                say(f"For Tidegate, that is: {json.dumps(plan.shape.config(urls))}")
            if (used := await wait_until_used(client, replicas, plan, _OPERATOR_S)) < len(replicas):
                say(f"It uses only {used} of them. Going on with those.")
            seen = await observe(fault, client, replicas, plan)
        yield score(client.url, fault, seen, plan.shape)
