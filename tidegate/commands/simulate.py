"""`tidegate simulate`: try the liveness rules against seeded faults, on a virtual clock."""

from typing import Any

import click
from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from liveness.settings import LivenessSettings
from loadtests.simulation.campaign import report, simulate
from loadtests.simulation.counts import OURS
from loadtests.simulation.episode import HOUR_S
from loadtests.simulation.shapes import SHAPES
from tidegate.json_output import echo_json, json_option

JUDGES = {
    OURS: "Tidegate",
    "health": "/health probe",
    "generation": "Generation probe",
    "priority_generation": "Top-priority generation probe",
}


@click.command("simulate", context_settings={"show_default": True})
@click.option("--hours", type=click.IntRange(1), default=10_000, help="Healthy replica-hours to cover.")
@click.option("--hangs", type=click.IntRange(0), help="True hangs to cover.  [default: one in ten hours]")
@click.option("--hang-after", default=f"{LivenessSettings().hang_after_s:g}s", help="The setting to try.")
@click.option(
    "--shape",
    "shapes",
    type=click.Choice(list(SHAPES)),
    multiple=True,
    metavar="NAME",
    help=f"Only this kind of fleet; repeat for several: {', '.join(SHAPES)}.",
)
@click.option("--seed", default=1, help="The same seed gives the same run.")
@click.option("--jobs", type=click.IntRange(1, 256), default=1, help="Processes to share the work.")
@json_option
def command(
    hours: int,
    hangs: int | None,
    hang_after: str,
    shapes: tuple[str, ...],
    seed: int,
    jobs: int,
    as_json: bool,
) -> None:
    """Count false kills and missed hangs, beside those of the usual probes.

    The real liveness, admission and routing code meets overload, long prefills, blocked API loops,
    lost scrapes, a stalled or cut-off gateway, and true hangs. The fleets have plain replicas, LoRA
    adapters, prefill replicas or data-parallel ranks. Exits 1 if Tidegate makes a mistake.

    \b
    Examples:
      tidegate simulate --hours 200
      tidegate simulate --jobs 8 --json
      tidegate simulate --hours 500 --hang-after 10s
      tidegate simulate --hours 20 --shape lockstep-2-8
    """
    try:
        settings = LivenessSettings.model_validate({"hang_after": hang_after})
    except ValidationError as error:
        raise click.BadParameter("write a time above zero, such as 40s", param_hint="--hang-after") from error
    stderr = Console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("Simulating", total=hours * HOUR_S)
        wanted = hours // 10 if hangs is None else hangs
        by_shape = simulate(
            hours,
            wanted,
            seed,
            settings,
            jobs,
            lambda t: bar.update(task, completed=t.healthy_s),
            [shape for name, shape in SHAPES.items() if name in (shapes or SHAPES)],
        )
    figures = report(by_shape, seed)
    if as_json:
        echo_json(figures)
    else:
        _show(figures)
    if figures["mistakes"]:
        raise SystemExit(1)


def _show(figures: dict[str, Any]) -> None:
    click.echo(
        f"Simulated, with seed {figures['seed']}: {figures['healthy_replica_hours']:,.0f} healthy "
        f"replica-hours, {figures['hangs']:,} hangs and {figures['requests']:,} requests."
    )
    troubles = (f"{count:,} {name.replace('_', ' ')}" for name, count in figures["troubles"].items())
    click.echo(f"Troubles: {', '.join(troubles)}.")
    table = Table("Judge", "False kills", "Missed hangs", box=None)
    for name, title in JUDGES.items():
        table.add_row(title, *_mistakes(figures, name))
    Console().print(table)
    if figures["hangs"]:
        click.echo(
            f"Tidegate killed a hung replica after {figures['median_kill_s']} s at the median, "
            f"and {figures['longest_kill_s']} s at most."
        )
    click.echo(f"It suspected a working replica in plain sight {figures['needless_suspicions']:,} times.")
    table = Table("Tidegate on", "Hours", "Hangs", "False kills", "Missed", "Needless suspicions", box=None)
    for each in figures["shapes"]:
        covered = f"{each['healthy_replica_hours']:,.1f}", f"{each['hangs']:,}"
        table.add_row(each["shape"], *covered, *_mistakes(each, OURS), f"{each['needless_suspicions']:,}")
    Console().print(table)
    for mistake in figures["mistakes"]:
        click.echo(f"Mistake: {mistake}")


def _mistakes(figures: dict[str, Any], judge: str) -> list[str]:
    return [f"{figures['judges'][judge][kind]:,}" for kind in ("false_kills", "missed")]
