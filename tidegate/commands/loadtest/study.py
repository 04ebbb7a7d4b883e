"""`tidegate loadtest study`: admission and routing on a virtual clock."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import click

from loadtests.studies import cases
from model_units.profile import ProfileError, load_profile, shipped_profiles
from model_units.traces import RequestTrace, TraceError
from tidegate.commands.loadtest.terminal import print_table
from tidegate.json_output import echo_json, json_option
from tidegate.option_types import FILE
from tidegate.planning.logs import read_pooled

_GENERATED = {
    "batch": cases.batch,
    "tenants": cases.tenants,
    "shedding": cases.shedding,
    "adapters": cases.many_adapters,
    "prefill": cases.prefill_splits,
}
_HEADINGS = {
    "p50_s": "First token p50",
    "p95_s": "First token p95",
    "p99_s": "p99",
    "gap_p50_s": "Between tokens p50",
    "gap_p99_s": "p99",
    "gap_p999_s": "p99.9",
    "rare_worst_s": "Rare adapters, worst",
    "baseline_p95_s": "Least requests: p95",
    "baseline_p99_s": "p99",
    "baseline_rare_worst_s": "Rare adapters, worst",
    "p95_ratio": "Ratio at p95",
    "cached": "Prompts cached",
    "wait_p99_s": "Interactive wait p99",
    "first_token_p99_s": "First token p99",
    "busy": "Slots busy",
    "of_units": "Share of units",
    "of_alone": "Of its rate alone",
    "goodput": "Goodput",
    "on_time": "Admitted and on time",
    "refusal_p50_s": "Refused after, p50",
    "modest_on_time": "Other tenant on time",
}


@click.command(context_settings={"show_default": True})
@click.argument("name", type=click.Choice(["routing", *_GENERATED]))
@click.option("--trace", type=FILE, help="Of requests, for `routing`.")
@click.option("--profile", "names", multiple=True, help="A name or a file.  [default: each shipped one]")
@click.option("--seeds", type=click.IntRange(1, 1000), default=2, help="Each figure is the worst of these.")
@json_option
def study(name: str, trace: Path | None, names: Sequence[str], seeds: int, as_json: bool) -> None:
    """Run the gateway's admission and routing code over simulated engines, on a virtual clock.

    `routing` plays a trace through Tidegate and two other policies. `batch`, `tenants` and
    `shedding` flood the fleet with batch work, from one tenant, and under a latency target.
    `adapters` routes 200 LoRA adapters, and `prefill` compares separate prefill replicas with mixed ones.

    \b
    Examples:
      tidegate loadtest study routing --trace requests.jsonl --profile llama.json
      tidegate loadtest study shedding --seeds 5
    """
    if (trace is None) == (name == "routing"):
        raise click.UsageError("`routing` needs a --trace, and the other studies take none")
    try:
        profiles = [load_profile(each) for each in names or shipped_profiles()]
        cases_of = (
            _GENERATED[name] if trace is None else functools.partial(cases.policies, read_requests(trace))
        )
    except (ProfileError, TraceError) as error:
        raise click.ClickException(str(error)) from None
    rows: list[cases.Row] = []
    for profile in profiles:
        for case, run in cases_of(profile):
            figures = cases.worst([run(seed) for seed in range(1, seeds + 1)])
            rows.append({"profile": profile.name, "case": case, **figures})
            click.echo(
                f"{profile.name}, {case}: {', '.join(_cell(key, figures) for key in figures)}", err=True
            )
    if as_json:
        echo_json({"rows": rows})
        return
    keys = [key for key in _HEADINGS if any(key in row for row in rows)]
    cells = [[str(row["profile"]), str(row["case"]), *(_cell(key, row) for key in keys)] for row in rows]
    print_table(["Profile", "Case", *(_HEADINGS[key] for key in keys)], cells, words=2)


def read_requests(path: Path) -> RequestTrace:
    trace = read_pooled(path)
    if not isinstance(trace, RequestTrace):
        raise TraceError(f"{path} holds rates, and routing needs a trace with a row for each request")
    return trace


def seconds(time_s: float) -> str:
    return "never" if time_s == math.inf else f"{time_s:.2f} s"


def _cell(key: str, row: cases.Row) -> str:
    if key not in row:
        return ""
    if key.startswith("gap_"):
        return f"{1000 * float(row[key]):.0f} ms"
    if key.endswith("_ratio"):
        return f"{row[key]:.2f}"
    return seconds(float(row[key])) if key.endswith("_s") else f"{row[key]:.1%}"
