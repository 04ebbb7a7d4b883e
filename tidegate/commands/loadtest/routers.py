"""`tidegate loadtest routers`: one trace through Tidegate and through other routers, over sockets."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from loadtests import gateways
from loadtests.routers.comparison import SETUPS, TARGET_RATIO, RouterResult, RouterVerdict, measure, verdicts
from loadtests.routers.traffic import chats_of
from loadtests.running import run_until_signalled
from model_units.profile import DEFAULT_PROFILE, ProfileError, load_profile
from model_units.traces import TraceError
from tidegate.commands.loadtest.options import echo_skipped, peers_dir_option
from tidegate.commands.loadtest.study import read_requests, seconds
from tidegate.commands.loadtest.terminal import print_table
from tidegate.json_output import echo_json, json_option
from tidegate.option_types import FILE

_COLUMNS = ("Router", "First token p50", "p95", "p99", "Prompts cached", "Errors", "Sent late, p99")
_OUTCOMES = {
    True: "met",
    False: "missed",
    None: "unknown, as a run was sent late or lost over 5% of its requests",
}


@click.command(context_settings={"show_default": True})
@click.option("--trace", type=FILE, required=True, help="Of requests, best with their prefix blocks.")
@click.option("--router", "names", type=click.Choice(list(SETUPS)), multiple=True, help="[default: each]")
@click.option("--requests", type=click.IntRange(8, 20_000), default=1800, help="From the trace's start.")
@click.option("--profile", "profile_name", default=DEFAULT_PROFILE, help="A name or a file.")
@click.option("--seed", type=click.IntRange(0), default=1, metavar="N", help="Of the arrivals' noise.")
@peers_dir_option
@json_option
def routers(
    trace: Path,
    names: Sequence[str],
    requests: int,
    profile_name: str,
    seed: int,
    peers_dir: Path | None,
    as_json: bool,
) -> None:
    """Play a trace through Tidegate, sglang-router and vllm-router, and compare first tokens.

    Each gets 8 fresh simulated replicas at 80% load, and takes some minutes. Exits 1 unless
    Tidegate's p95 is at most half of the best rival's, where both were run.

    \b
    Examples:
      tidegate loadtest routers --trace mooncake-conversation.jsonl
      tidegate loadtest routers --trace requests.jsonl --router tidegate --router vllm-router
    """
    try:
        profile = load_profile(profile_name)
        chats = chats_of(read_requests(trace), profile, requests, seed)
    except (ProfileError, TraceError) as error:
        raise click.ClickException(str(error)) from None
    peers, names = peers_dir or gateways.PEERS_DIR, list(dict.fromkeys(names or SETUPS))
    skipped = [name for name in names if not gateways.installed(SETUPS[name].gateway, peers)]
    results: list[RouterResult] = []

    async def measure_each() -> None:
        for name in [name for name in names if name not in skipped]:
            click.echo(
                f"Sending {len(chats):,} requests through {name}, for {chats[-1].at_s:.0f} s", err=True
            )
            results.append(await measure(name, chats, profile, peers))

    try:
        finished = run_until_signalled(measure_each())
    except gateways.StartError as error:
        raise click.ClickException(str(error)) from None
    finally:
        _show(results, judged := verdicts(results), skipped, as_json)
    if not finished:
        raise click.ClickException("interrupted: the figures are partial")
    if skipped or not all(verdict.met for verdict in judged):
        raise click.ClickException("the target is not shown to be met")


def _show(
    results: Sequence[RouterResult], judged: Sequence[RouterVerdict], skipped: Sequence[str], as_json: bool
) -> None:
    if as_json:
        echo_json({"rows": [*map(asdict, results)], "verdicts": [*map(asdict, judged)], "skipped": skipped})
        return
    rows = [
        (
            one.name,
            *map(seconds, (one.p50_s, one.p95_s, one.p99_s)),
            f"{one.cached:.1%}",
            f"{one.errors:,} of {one.requests:,}",
            seconds(one.lateness_p99_s),
        )
        for one in results
    ]
    print_table(_COLUMNS, rows, words=1)
    for verdict in judged:
        click.echo(
            f"The p95 of {verdict.name} is {verdict.p95_ratio:.2f} times that of {verdict.rival}. "
            f"The target of {TARGET_RATIO} is {_OUTCOMES[verdict.met]}."
        )
    echo_skipped(skipped)
