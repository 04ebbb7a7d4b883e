"""`tidegate replay`: what this autoscaler, and others, would do with a trace."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click
from click.core import ParameterSource
from pydantic import ValidationError
from rich.console import Console
from rich.table import Column, Table

from autoscaler.replay.comparison import OURS, POLICIES, PolicyRun, compare_policies
from autoscaler.replay.scenario import ReplayScenario, prepare
from autoscaler.replay.tuning import TuningResult, tune
from autoscaler.settings import ScaleSettings
from model_units.profile import ProfileError, load_profile
from model_units.traces import Trace, TraceError
from model_units.traces.trace import EARLIEST_DATE_S
from model_units.traces.traffic import UNNAMED, listed
from tidegate.config.model import ModelSettings
from tidegate.config.schema import Config
from tidegate.json_output import echo_json, json_option
from tidegate.option_types import FILE
from tidegate.output_files import check_outputs, write_output
from tidegate.planning import options
from tidegate.planning.logs import LogReader, LogSource, recorded_demand
from tidegate.planning.options import REPLICAS, duration, share
from tidegate.planning.workload import gather, on_calendar
from tidegate.reports import replay_report
from tidegate.terminal import printable


@click.command("replay", context_settings={"show_default": True})
@click.argument("trace", type=LogSource, required=False)
@click.option("--admin", metavar="URL", help="Replay this gateway's recorded demand instead of a file.")
@click.option("--model", help="Whose traffic, where the trace, the gateway or the config has several models.")
@click.option(
    "--config",
    "config_path",
    type=FILE,
    help="Take the model's profile, latency target and scale settings from it. Other options override them.",
)
@click.option("--peak-replicas", type=REPLICAS, metavar="N", help="Scale the trace so that its peak needs N.")
@click.option("--cold-start", type=duration, default="120s", help="The time that a replica takes to start.")
@click.option(
    "--profile", default=options.DEFAULT_PROFILE, help="A shipped profile, or a file from calibrate."
)
@click.option("--on-time", type=share, default="0.99", help="The target, as in scale.on_time.")
@click.option("--min", "least", type=click.IntRange(0), default=1, metavar="N", help="As in scale.min.")
@click.option(
    "--max", "most", type=REPLICAS, metavar="N", help="As in scale.max.  [default: 1.25 times the peak]"
)
@click.option("--policy", "policies", type=click.Choice(POLICIES), multiple=True, help="Run only these.")
@click.option("--aggregate", is_flag=True, help="Use the quick aggregate model on a trace of requests too.")
@click.option(
    "--tune", "tuned", is_flag=True, help="Propose schedules, and the cheapest settings that meet --on-time."
)
@options.log_options
@options.timezone_option
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the arrivals' noise.")
@click.option("--timeline", type=FILE, help="Write the table's first fleet over time, as CSV.")
@click.option("--report", type=FILE, help="The HTML report.  [default: replay.html, or none with --json]")
@json_option
def command(
    trace: LogSource | None,
    admin: str | None,
    model: str | None,
    config_path: Path | None,
    peak_replicas: int | None,
    cold_start: float,
    profile: str,
    on_time: float,
    least: int,
    most: int | None,
    policies: tuple[str, ...],
    aggregate: bool,
    tuned: bool,
    zone: ZoneInfo,
    seed: int,
    timeline: Path | None,
    report: Path | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Run the autoscaler over a trace on a virtual clock, beside other autoscalers.

    TRACE is any log that `tidegate plan` reads. Tuning the rivals takes minutes for weeks of traffic;
    --policy tidegate takes seconds.

    \b
    Examples:
      tidegate replay traffic.csv --peak-replicas 32 --cold-start 120s
      tidegate replay spend-logs.csv --config tidegate.yaml --model chat
      tidegate replay --admin http://127.0.0.1:8081 --model my-model --tune
      tidegate replay traffic.csv --policy tidegate --json --timeline fleet.csv
    """
    if (trace is None) == (admin is None) or (admin and not model):
        raise click.UsageError("give a TRACE file, or both --admin and --model")
    report = report or (None if as_json else Path("replay.html"))
    inputs = filter(None, (trace.path if trace else None, config_path))
    check_outputs([path for path in (timeline, report) if path], inputs)
    config = options.config_of(config_path)
    try:
        traffic, configured = _read(LogReader(**reading), trace, admin, model, config, zone)
        chosen = load_profile(configured.profile if configured and not _is_given("profile") else profile)
        if configured:  # one slot is kept for probes
            chosen = replace(chosen, batch=max(1, min(chosen.batch, configured.engine_max_num_seqs - 1)))
        scenario = prepare(traffic, chosen, cold_start, peak_replicas, seed)
    except (TraceError, ProfileError) as error:
        raise click.ClickException(printable(str(error))) from None
    settings = _scale(configured, scenario, least, most, on_time)
    scenario, on_time = replace(scenario, least=settings.min, most=settings.max or 1), settings.on_time
    if configured:
        scenario = replace(
            scenario, target=configured.on_time_target(), queue_timeout_s=configured.queue.timeout_s
        )
    scenario = scenario.aggregated() if aggregate else scenario

    names = [name for name in POLICIES if name in (policies or ((OURS,) if tuned else POLICIES))]
    results: list[PolicyRun] = []
    is_dated = scenario.start_epoch_s >= EARLIEST_DATE_S
    with Console(stderr=True).status(f"Replaying {names[0]}") as progress:
        for result in compare_policies(scenario, settings, names):
            results.append(result)
            left = names[len(results) :]
            progress.update(f"Replaying {left[0]}, {len(results) + 1} of {len(names)}" if left else "Tuning")
        tuning = tune(scenario, settings, zone if is_dated else None) if tuned else None
    if as_json:
        echo_json(replay_report.as_json(scenario, results, tuning))
    else:
        _show(scenario, results, tuning, on_time)
    if timeline:
        write_output(timeline, replay_report.timeline(scenario, results[0]))
    if report:
        title = trace.title if trace else str(model)
        write_output(report, [replay_report.as_html(title, scenario, results, tuning, on_time)])
        click.echo(f"The report is in {report}.", err=True)


def _read(
    reader: LogReader,
    source: LogSource | None,
    admin: str | None,
    model: str | None,
    config: Config | None,
    zone: ZoneInfo,
) -> tuple[Trace, ModelSettings | None]:
    """The traffic of one model, and its settings. What the reading left out or assumed is printed."""
    if config and model and model not in config.models:
        raise TraceError(f"the config has no model {model!r}, only {listed(list(config.models))}")
    reader.check([source] if source else [])
    title = source.title if source else "The gateway's record"
    traffic = reader.read(source) if source else recorded_demand(str(admin), str(model))
    if config is None:
        trace, settings, notes = traffic.of(model), None, traffic.notes
    else:
        renames = {UNNAMED: model} if model and UNNAMED in traffic.models else {}
        workload = on_calendar(gather([(title, traffic)], config, renames), None, zone)
        trace, notes = replace(traffic, models=workload.traces).of(model), workload.notes
        settings = config.models[model or next(iter(workload.traces))]
        if settings.scale.schedules and not workload.is_dated:
            notes.append("The trace has no dates, so the schedules take it to begin on a Monday at 00:00.")
        if settings.scale.sleep or settings.profiles or config.gpus.total:
            notes.append("Only `tidegate plan` replays sleeping, types of GPU and the GPU budget.")
    for note in notes:
        click.echo(printable(note), err=True)
    return trace, settings


def _is_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) is not ParameterSource.DEFAULT


def _scale(
    configured: ModelSettings | None, scenario: ReplayScenario, least: int, most: int | None, on_time: float
) -> ScaleSettings:
    scale = configured.scale if configured else ScaleSettings()
    least = least if _is_given("least") else scale.min
    most = most or scale.max or max(least, scenario.most)
    if least > most:
        raise click.UsageError(f"--min ({least}) is above --max ({most})")
    changes = {"min": least, "max": most, "on_time": on_time if _is_given("on_time") else scale.on_time}
    try:
        return ScaleSettings.model_validate(scale.model_dump() | changes)
    except ValidationError as error:
        raise click.UsageError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _show(
    scenario: ReplayScenario, results: Sequence[PolicyRun], tuning: TuningResult | None, on_time: float
) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    name, *figures, knobs = replay_report.COLUMNS
    columns = [Column(name, no_wrap=True), *(Column(figure, justify="right") for figure in figures)]
    table = Table(*columns, Column(knobs, overflow="fold"), box=None, pad_edge=False)
    for result in results:
        table.add_row(*replay_report.cells(result), style="bold" if result.name == OURS else None)
    console.print(
        replay_report.setting(scenario),
        "",
        table,
        "",
        replay_report.target(scenario, results, on_time),
        sep="\n",
    )
    for policy, meaning in replay_report.policy_rows(results):
        console.print(f"{policy}: {meaning}", style="dim")
    if tuning:
        console.print(f"\n{tuning.verdict()}\n\n{tuning.config()}")
