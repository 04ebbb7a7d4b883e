"""`tidegate plan`: from logs to GPUs, money and latency."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import click
from rich.console import Console
from rich.table import Column, Table

from autoscaler.settings import GpuBudgetSettings
from model_units.profile import ProfileError
from model_units.traces import TraceError
from model_units.traces.trace import EARLIEST_DATE_S
from model_units.traces.traffic import listed
from tidegate.config.schema import Config
from tidegate.json_output import echo_json, json_option
from tidegate.option_types import FILE
from tidegate.output_files import check_outputs, write_output
from tidegate.planning import options
from tidegate.planning.capacity_plan import (
    EVERY_MODEL,
    MOST_MODELS,
    CapacityPlan,
    PlanAssumptions,
    make_plan,
    pools_of,
)
from tidegate.planning.current_fleet import check_have
from tidegate.planning.logs import LogReader, LogSource, recorded_demands
from tidegate.planning.workload import gather, on_calendar
from tidegate.reports import plan_report
from tidegate.terminal import printable

_Value = TypeVar("_Value")


def _by_name(flag: str, name: str, metavar: str, value_type: Any, help: str) -> Callable[[_Value], _Value]:
    """An option that may be repeated as NAME=VALUE, and that arrives as a mapping."""
    convert = click.types.convert_type(value_type)

    def mapping(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
        pairs = [text.rpartition("=") for text in given]
        values = {key: convert(value, option, context) for key, _, value in pairs}
        if len(values) < len(pairs):
            raise click.BadParameter("it is given twice for the same name")
        return values

    option: Any = click.option(flag, name, multiple=True, metavar=metavar, callback=mapping, help=help)
    return option  # type: ignore[no-any-return]


def price(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError("it must be a number of zero or more")
    return value


@click.command("plan", context_settings={"show_default": True})
@click.argument("sources", metavar="[MODEL=]LOG...", nargs=-1, type=LogSource.parse)
@click.option("--config", "config_path", type=FILE, help="The models, their scale settings and the GPUs.")
@click.option("--admin", metavar="URL", help="Take each model's recorded demand from this gateway.")
@_by_name(
    "--have", "have", "[NAME=]N", options.REPLICAS, "Your fleet today: GPUs, MODEL=REPLICAS or TYPE=GPUS."
)
@click.option("--price", type=price, help="Of one GPU for an hour, in place of gpus.price.")
@_by_name(
    "--profile",
    "profiles",
    "[MODEL=]PROFILE",
    str,
    f"A shipped profile, or a file from calibrate.  [default: the config's, or {options.DEFAULT_PROFILE}]",
)
@_by_name(
    "--cold-start", "cold_start_s", "[MODEL=]TIME", options.duration, "To start a replica.  [default: 120s]"
)
@_by_name("--wake", "wake_s", "[MODEL=]TIME", options.duration, "To wake one that sleeps.  [default: 10s]")
@_by_name(
    "--peak-replicas", "peaks", "[MODEL=]N", options.REPLICAS, "Scale the traffic so that its peak needs N."
)
@_by_name(
    "--target",
    "targets",
    "[MODEL=]SHARE",
    options.share,
    "The share on time to judge and tune by.  [default: scale.on_time]",
)
@click.option(
    "--start",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="DATE",
    help="Move the traffic to begin on this day, to try a schedule that has dates.",
)
@_by_name("--rename", "renames", "LOGGED=MODEL", str, "Count a model of the logs as this one of the config.")
@options.log_options
@options.timezone_option
@click.option(
    "--tune", "tuned", is_flag=True, help="Propose schedules, and the cheapest settings that meet the target."
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the arrivals' noise.")
@click.option("--report", type=FILE, help="The HTML report.  [default: plan.html, or none with --json]")
@json_option
def command(
    sources: tuple[LogSource, ...],
    config_path: Path | None,
    admin: str | None,
    have: dict[str, int],
    price: float | None,
    profiles: dict[str, str],
    cold_start_s: dict[str, float],
    wake_s: dict[str, float],
    peaks: dict[str, int],
    targets: dict[str, float],
    start: datetime | None,
    renames: dict[str, str],
    zone: ZoneInfo,
    tuned: bool,
    seed: int,
    report: Path | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Replay your logs for several models on one GPU budget, and report GPUs, money and latency.

    A LOG is LiteLLM's spend logs, JSON lines with a usage object, Tidegate's own log, any table, the
    address of a Prometheus that scrapes vLLM, or a saved answer of one. Write MODEL=LOG for one that
    names no model. It is a simulation, and needs no GPU.

    \b
    Examples:
      tidegate plan spend-logs.csv --config tidegate.yaml --have 32 --price 2.50
      tidegate plan http://prometheus:9090 --last 14d --config tidegate.yaml --tune
      tidegate plan chat=chat.csv --columns time=Began,input=In,output=Out --json
    """
    if bool(sources) == bool(admin) or (admin and not config_path):
        raise click.UsageError("give one LOG or more, or both --admin and --config")
    if start and not (start.year < 2100 and start.timestamp() > EARLIEST_DATE_S + 86400):
        raise click.BadParameter("it must be from 2002 to 2099", param_hint="--start")
    report = report or (None if as_json else Path("plan.html"))
    inputs = [config_path, *(source.path for source in sources), *map(Path, profiles.values())]
    check_outputs([report] if report else [], filter(None, inputs))
    config = options.config_of(config_path)
    budget = _budget(config, price, profiles)
    given = PlanAssumptions(budget, profiles, cold_start_s, wake_s, peaks, targets, have, zone, seed, tuned)
    try:
        with Console(stderr=True).status("Reading the logs") as progress:
            (reader := LogReader(**reading)).check(sources)
            logs = recorded_demands(admin) if admin else [(one.title, reader.read(one)) for one in sources]
            workload = on_calendar(gather(logs, config, renames), start and start.date(), zone)
            _check_names(given, pools_of(workload, config))
            progress.update("Replaying, and then tuning" if tuned else "Replaying")
            plan = make_plan(workload, config, given)
    except (TraceError, ProfileError) as error:
        raise click.ClickException(printable(str(error))) from None
    if as_json:
        echo_json(plan_report.as_json(plan))
    else:
        _show(plan)
    if report:
        write_output(report, [plan_report.as_html(", ".join(workload.traces), plan)])
        click.echo(f"The report is in {report}.", err=True)


def _budget(config: Config | None, price: float | None, profiles: Mapping[str, str]) -> GpuBudgetSettings:
    """Idle GPUs that a config lends are counted as not in use."""
    budget = config.gpus if config else GpuBudgetSettings()
    if budget.types and (price is not None or profiles):
        raise click.UsageError(
            "with gpus.types, the config has the prices and profiles: leave out --price and --profile"
        )
    return budget.model_copy(update={"lend": (), "price": budget.price if price is None else price})


def _check_names(given: PlanAssumptions, models: list[str]) -> None:
    if len(models) > MOST_MODELS:
        raise click.ClickException(
            f"a plan takes {MOST_MODELS} models at most: name those that you serve in --config"
        )
    by_flag: dict[str, Mapping[str, object]] = {
        "--profile": given.profiles,
        "--cold-start": given.cold_start_s,
        "--wake": given.wake_s,
        "--peak-replicas": given.peak_replicas,
        "--target": given.targets,
    }
    for flag, values in by_flag.items():
        if unknown := values.keys() - {EVERY_MODEL, *models}:
            raise click.BadParameter(f"{min(unknown)!r} is not among {listed(models)}", param_hint=flag)
    try:
        check_have(given.have, models, given.budget)
    except ValueError as error:
        raise click.BadParameter(printable(str(error)), param_hint="--have") from None


def _show(plan: CapacityPlan) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for section in plan_report.sections(plan):
        console.print(printable(section.title), style="bold")
        if section.rows:
            first, *others = section.header
            columns = [Column(first), *(Column(name, justify="right") for name in others)]
            table = Table(*columns, box=None, pad_edge=False, header_style="dim")
            for row in section.rows:
                table.add_row(*map(printable, row))
            # A narrow terminal wraps the lines, which is better than figures that are cut short.
            width = console.measure(table, options=console.options.update_width(10_000)).maximum
            Console(markup=False, emoji=False, highlight=False, width=width).print(table)
        for sentence in section.sentences:
            console.print(printable(sentence))
        console.print(f"\n{section.config}\n" if section.config else "", soft_wrap=True)
