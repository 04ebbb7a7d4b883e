"""`tidegate loadtest drill`: fault drills against any gateway."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from loadtests import gateways
from loadtests.drill.plan import DrillPlan, replicas_for
from loadtests.drill.runs import drill_fresh, drill_running
from loadtests.drill.scoring import COLUMNS, PREFILL_COLUMNS, DrillScore
from loadtests.drill.shapes import PLAIN, SCENARIOS, SHAPES, DeploymentShape
from loadtests.load.bodies import KINDS
from loadtests.load.client import LoadClient
from loadtests.running import run_until_signalled
from tidegate.commands.loadtest.options import client_for, echo_skipped, peers_dir_option
from tidegate.commands.loadtest.terminal import print_table
from tidegate.json_output import echo_json, json_option


@click.command(context_settings={"show_default": True})
@click.argument("url", required=False)
@click.option(
    "--gateway", "names", type=click.Choice([*gateways.GATEWAYS, "all"]), multiple=True, help="To start."
)
@click.option("--fault", "faults", type=click.Choice(SCENARIOS), multiple=True, help="[default: the shape's]")
@click.option("--shape", type=click.Choice(SHAPES), default=PLAIN.name, help="Of the deployment.")
@click.option("--answers", type=click.IntRange(2, 10_000), default=DrillPlan().answers, help="In flight.")
@click.option("--kind", "kinds", type=click.Choice([*KINDS, "all"]), multiple=True, default=["chat"])
@click.option("--replicas", type=click.IntRange(2, 64), help="[default: 3, or enough to leave room]")
@click.option(
    "--token-rate",
    type=click.IntRange(1, 200),
    default=DrillPlan().token_rate,
    help="Of each answer, a second.",
)
@click.option("--first-port", type=click.IntRange(1, 65000), default=9100, help="Of a URL's replicas.")
@click.option("--api-key", envvar="TIDEGATE_API_KEY", show_envvar=True, help="For the gateway at URL.")
@peers_dir_option
@json_option
def drill(url: str | None, names: Sequence[str], faults: Sequence[str], as_json: bool, **given: Any) -> None:
    """Break a simulated replica in mid-answer, and check every answer token by token.

    It starts Tidegate, or each --gateway, afresh for each fault. Given a URL, it drills the gateway
    there, which you point at the replicas that it lists. A fault takes up to a minute and a half.
    Exits 1 if an answer is lost, a healthy replica is taken out, or KV blocks are left pinned.

    \b
    Examples:
      tidegate loadtest drill --fault kill --fault hang --kind all
      tidegate loadtest drill --shape prefill
      tidegate loadtest drill --gateway all --json
      tidegate loadtest drill http://127.0.0.1:8080 --first-port 9100
    """
    if url and names:
        raise click.UsageError("give the URL of a running gateway, or --gateway to start one, but not both")
    kinds = KINDS if "all" in given["kinds"] else given["kinds"]
    replicas = given["replicas"] or replicas_for(given["answers"], kinds)
    plan = DrillPlan(given["answers"], replicas, kinds, given["token_rate"], SHAPES[given["shape"]])
    peers_dir = given["peers_dir"] or gateways.PEERS_DIR
    names = gateways.GATEWAYS if "all" in names else names or [gateways.OURS]
    _check_shape(plan.shape, names, faults)
    skipped = [name for name in names if not gateways.installed(name, peers_dir)]
    faults, scores = faults or plan.shape.scenarios, list[DrillScore]()

    def keep(score: DrillScore) -> None:
        scores.append(score)
        _say(_progress(score, plan))

    async def drill_url(client: LoadClient) -> None:
        async with client:
            async for score in drill_running(client, faults, plan, given["first_port"], _say):
                keep(score)

    async def drill_each() -> None:
        for name, fault in itertools.product([name for name in names if name not in skipped], faults):
            keep(await drill_fresh(name, fault, plan, peers_dir))

    work = drill_url(client_for(url, (), given["api_key"], plan.patience_s, None)) if url else drill_each()
    try:
        finished = run_until_signalled(work)
    except gateways.StartError as error:
        raise click.ClickException(str(error)) from None
    finally:
        _print_scores(scores, skipped, plan.shape, as_json)
    if not finished:
        raise click.ClickException("interrupted: the figures are partial")
    if failure := _failure(scores):
        raise click.ClickException(failure)


def _check_shape(shape: DeploymentShape, names: Sequence[str], faults: Sequence[str]) -> None:
    if shape.needs_config and set(names) != {gateways.OURS}:
        raise click.UsageError(f"with --shape {shape.name}, start another gateway yourself and give its URL")
    for fault in faults:
        if not shape.allows(fault):
            others = " or ".join(name for name, other in SHAPES.items() if other.allows(fault))
            raise click.UsageError(f"--fault {fault} needs --shape {others}")


def _say(text: str) -> None:
    click.echo(text, err=True)


def _progress(score: DrillScore, plan: DrillPlan) -> str:
    lines = [f"{score.gateway}, {score.fault}: {score.whole} whole, {score.lost + score.new_lost} lost"]
    if early := plan.answers - score.whole - score.lost:
        lines.append(f"  {early} more ended before the fault, and are not counted")
    lines += [f"  {count} {kind}: {score.examples[kind]!r}" for kind, count in score.flaws.items()]
    lines += [f"  took out the healthy {url}: {why}" for url, why in (score.healthy_taken_out or {}).items()]
    return "\n".join(lines)


def _failure(scores: Sequence[DrillScore]) -> str | None:
    faults: dict[str, dict[str, None]] = {}
    for score in scores:
        for failure in score.failures:
            faults.setdefault(failure, {})[score.fault] = None
    if faults:
        return "; ".join(f"{failure} under {', '.join(under)}" for failure, under in faults.items())
    return None if scores else "no gateway was drilled"


def _print_scores(
    scores: Sequence[DrillScore], skipped: Sequence[str], shape: DeploymentShape, as_json: bool
) -> None:
    if as_json:
        echo_json({"scores": [asdict(score) for score in scores], "skipped": skipped})
        return
    if scores:
        columns = COLUMNS + PREFILL_COLUMNS if shape.prefill_replicas else COLUMNS
        print_table(columns, [score.cells() for score in scores], words=2)
    echo_skipped(skipped)
