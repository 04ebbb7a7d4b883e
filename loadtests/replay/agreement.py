"""Checks replay against the real thing: one slice of a trace through both models and a live gateway.

python -m loadtests.replay.agreement azure-2023-code.csv
"""

import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import click
import httpx
import numpy as np
import uvloop

from autoscaler.settings import ScaleSettings
from fleet.demand import ON_TIME_S
from fleet.file_limit import raise_file_limit
from fleet.providers.command.ports import pick_port
from fleet.settings import parse_duration
from loadtests.load.bodies import chat_body, prompt
from loadtests.load.client import Client
from loadtests.peers import StartError
from loadtests.replay.contest import OURS, enter
from loadtests.replay.scenario import Requests, Scenario, prepare
from loadtests.traces import RequestTrace, TraceError, read_trace
from model_units.profile import load_profile

MODEL = "sim"
GPU_TIME_WITHIN, ON_TIME_WITHIN = 0.05, 0.02
_POLL_S = 0.25
_START_S = 120.0


@dataclass(frozen=True, slots=True)
class Live:
    url: str
    admin: httpx.AsyncClient

    async def model(self) -> Any:
        return (await self.admin.get("/api/status")).json()["models"][MODEL]


@dataclass(frozen=True, slots=True)
class Result:
    replica_s: float
    on_time: float


@contextlib.asynccontextmanager
async def serving(engine_flags: list[str], **model: object) -> AsyncIterator[Live]:
    """`tidegate serve`, with simulated replicas that it starts itself."""
    listen, admin_listen = f"127.0.0.1:{pick_port()}", f"127.0.0.1:{pick_port()}"
    command = [sys.executable, "-m", "loadtests.engine", "--port", "{port}", *engine_flags]
    with tempfile.TemporaryDirectory(prefix="tidegate-") as directory:
        config, log = Path(directory, "config.yaml"), Path(directory, "log")
        models = {MODEL: {"replicas": {"command": command, "gpus": 0}, **model}}
        config.write_text(
            json.dumps(
                {"listen": listen, "admin_listen": admin_listen, "state_dir": directory, "models": models}
            )
        )
        with log.open("wb") as output:
            arguments = "-m", "tidegate", "serve", "--config", config
            gateway = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, stdout=output, stderr=output
            )
        try:
            async with httpx.AsyncClient(
                base_url=f"http://{admin_listen}", timeout=30, trust_env=False
            ) as admin:
                live, deadline = Live(f"http://{listen}", admin), monotonic() + _START_S
                while not await _settled(live):
                    if gateway.returncode is not None or monotonic() > deadline:
                        raise StartError(f"The gateway did not start. Its log:\n{log.read_text()[-2000:]}")
                    await asyncio.sleep(_POLL_S)
                yield live
        finally:
            with contextlib.suppress(ProcessLookupError):
                gateway.terminate()
            await gateway.wait()


async def _settled(live: Live) -> bool:
    try:
        model = await live.model()
    except (httpx.TransportError, KeyError):
        return False
    decided = model["scale"]["demand"] is not None
    return bool(
        decided and [replica["state"] for replica in model["replicas"]] == ["ready"] * model["desired"]
    )


async def run_live(scenario: Scenario, requests: Requests) -> tuple[Result, float]:
    """Also returns the start-up time that the replicas had, a process's own included."""
    flags = ["--profile=70b", f"--max-num-seqs={scenario.slots + 1}", f"--startup={scenario.cold_start_s}"]
    scale = {"min": scenario.least, "max": scenario.most}
    chance, timing = random.Random(0), scenario.profile.timing
    lengths = zip(requests.input_tokens.tolist(), requests.output_tokens.tolist(), strict=True)
    bodies = [chat_body(MODEL, prompt(inputs, chance), max(1, outputs)) for inputs, outputs in lengths]

    async with serving(flags, profile=scenario.profile.name, scale=scale) as live, Client(live.url) as client:
        began = monotonic()

        async def punctual(row: int) -> bool:
            due_at = began + requests.time_s[row]
            await asyncio.sleep(due_at - monotonic())
            reply = await client.ask(bodies[row] | {"ignore_eos": True})
            limit = due_at + timing.prefill_s(requests.input_tokens[row]) + ON_TIME_S
            return bool(not reply.error and reply.token_times and reply.token_times[0] <= limit)

        answers = asyncio.gather(*map(punctual, range(len(bodies))))
        replica_s, startups_s, last = 0.0, [], began
        while last < began + scenario.duration_s:
            await asyncio.sleep(_POLL_S)
            model, now = await live.model(), monotonic()
            replica_s, last = replica_s + len(model["replicas"]) * (now - last), now
            startups_s.append(model["scale"]["startup_s"])
        on_time = float(requests.units[np.array(await answers)].sum() / requests.units.sum())
    return Result(replica_s, on_time), statistics.median(startups_s)


def run_replay(scenario: Scenario) -> Result:
    score = enter(scenario, ScaleSettings(min=scenario.least, max=scenario.most), OURS).score
    return Result(score.gpu_hours * 3600 / scenario.profile.gpus, score.on_time)


def compressed(trace: RequestTrace, start_s: float, length_s: float, speed: float) -> RequestTrace:
    kept = (trace.time_s >= start_s) & (trace.time_s < start_s + length_s)
    if not kept.any():
        raise TraceError("no request falls in that slice")
    time_s = (trace.time_s[kept] - trace.time_s[kept][0]) / speed
    return RequestTrace(time_s, trace.input_tokens[kept], trace.output_tokens[kept])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("trace", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--start", type=parse_duration, default="0s", help="Where in the trace the slice begins.")
@click.option("--length", type=parse_duration, default="15m", help="Of the slice, before it is compressed.")
@click.option("--speed", type=click.FloatRange(0.1, 100), default=3, help="How much it is compressed.")
@click.option("--cold-start", type=parse_duration, default="10s")
@click.option("--max", "most", type=click.IntRange(1, 64), default=6)
def main(trace: Path, start: float, length: float, speed: float, cold_start: float, most: int) -> None:
    try:
        if not isinstance(whole := read_trace(trace), RequestTrace):
            raise TraceError(f"{trace} holds rates, and this needs requests")
        scenario = prepare(
            compressed(whole, start, length, speed), load_profile("llama-70b-4xh100"), cold_start
        )
        scenario = replace(scenario, most=most, first_demand=0)
        assert scenario.requests
        raise_file_limit()
        live, startup_s = uvloop.run(run_live(scenario, scenario.requests))
    except (TraceError, StartError) as error:
        raise click.ClickException(str(error)) from None
    scenario = replace(scenario, cold_start_s=startup_s)
    results = {
        "aggregate": run_replay(scenario.aggregated()),
        "by request": run_replay(scenario),
        "live": live,
    }
    click.echo(
        f"{scenario.arrivals.sum()} requests in {scenario.duration_s} s; replicas start in {startup_s:.1f} s"
    )
    for name, result in results.items():
        click.echo(f"{name:<12}{result.replica_s:7.0f} replica-seconds {result.on_time:7.1%} on time")
    times, shares = (
        [getattr(result, name) for result in results.values()] for name in ("replica_s", "on_time")
    )
    time_gap, share_gap = max(times) / min(times) - 1, max(shares) - min(shares)
    click.echo(f"They differ by {time_gap:.1%} on GPU time, and by {100 * share_gap:.1f} points on time.")
    sys.exit(time_gap > GPU_TIME_WITHIN or share_gap > ON_TIME_WITHIN)


if __name__ == "__main__":
    main()
