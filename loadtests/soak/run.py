"""Checked traffic of every kind, while the fleet is disturbed again and again."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic

import httpx
import psutil

from gateway.routing.reservation import PRIORITIES
from loadtests.gateways import OURS, StartedGateway, running_gateway
from loadtests.load.answer_checks import exact_flaw
from loadtests.load.bodies import KINDS, prompt, request_of_kind
from loadtests.load.client import LoadClient
from loadtests.soak.fleet import DISTURBANCES, KEYS, MODEL, USUAL_SIZE, FleetStuck, SoakFleet, config
from loadtests.soak.result import SoakResult

_CANCELLED_SHARE = 0.15
_PROMPTS = 500  # a fixed set, or the prefix index would still be on its way to its bound at the end
_MEMORY_SAMPLES = 120
_REST_WITHIN_S = 30.0


async def run_soak(result: SoakResult, duration_s: float, rate: float, say: Callable[[str], None]) -> None:
    async with (
        running_gateway(OURS, (), MODEL, config=config(USUAL_SIZE), key=KEYS[0]) as gateway,
        httpx.AsyncClient(timeout=60, headers={"connection": "close"}, trust_env=False) as http,
    ):
        fleet = SoakFleet(gateway, http)
        try:
            await fleet.whole()
            result.held_before = await fleet.held()
            until = monotonic() + duration_s
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_send_traffic(result, gateway, rate, until))
                tasks.create_task(_keep_disturbing(result, fleet, until, say))
                tasks.create_task(_sample_memory(result, gateway, duration_s))
            await _come_to_rest(result, fleet)
        except* (FleetStuck, httpx.HTTPError, psutil.Error) as errors:
            result.troubles += [str(error) or repr(error) for error in errors.exceptions]
        finally:
            await gateway.stop()
        lines = gateway.log.read_text(errors="replace").splitlines()
        result.troubles += [f"it logged {line}" for line in lines if "Traceback" in line][:3]


async def _send_traffic(result: SoakResult, gateway: StartedGateway, rate: float, until: float) -> None:
    rng = random.Random(f"traffic {result.seed}")
    prompts = [prompt(rng.choice((10, 100, 1000)), rng) for _ in range(_PROMPTS)]

    async def ask() -> None:
        path, body = request_of_kind(rng.choice(KINDS), MODEL, rng.choice(prompts), rng.randint(1, 120))
        headers = {
            "authorization": f"Bearer {rng.choice(KEYS)}",
            "x-tidegate-priority": rng.choice(list(PRIORITIES)),
        }
        patience_s = rng.expovariate(2) if rng.random() < _CANCELLED_SHARE else None
        try:
            async with asyncio.timeout(patience_s):
                result.add(exact_flaw(await client.ask(body, path, headers=headers)))
        except TimeoutError:
            result.cancelled += 1

    async with LoadClient(gateway.url) as client, asyncio.TaskGroup() as requests:
        while monotonic() < until:
            requests.create_task(ask())
            await asyncio.sleep(rng.expovariate(rate))


async def _keep_disturbing(
    result: SoakResult, fleet: SoakFleet, until: float, say: Callable[[str], None]
) -> None:
    rng = random.Random(f"faults {result.seed}")
    while True:
        for how in rng.sample(DISTURBANCES, len(DISTURBANCES)):
            await asyncio.sleep(rng.uniform(1, 3))
            if (left_s := until - monotonic()) < 0:
                return
            flawed = sum(result.wrong.values()) + sum(result.failed.values())
            say(f"{left_s:.0f} s left, {result.whole} answers whole and {flawed} not; next: {how}")
            result.disturbances[how] = result.disturbances.get(how, 0) + 1
            await fleet.disturb(how, rng)


async def _sample_memory(result: SoakResult, gateway: StartedGateway, duration_s: float) -> None:
    process = psutil.Process(gateway.pid)
    for _ in range(_MEMORY_SAMPLES):
        await asyncio.sleep(duration_s / _MEMORY_SAMPLES)
        result.memory_mb.append(round(process.memory_info().rss / 1e6, 1))


async def _come_to_rest(result: SoakResult, fleet: SoakFleet) -> None:
    await fleet.resize(USUAL_SIZE)
    deadline = monotonic() + _REST_WITHIN_S
    result.held_after = await fleet.held()
    while result.leaks() and monotonic() < deadline:
        result.held_after = await fleet.held()
