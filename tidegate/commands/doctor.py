"""`tidegate doctor`."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path

import click
import uvloop

from fleet.file_limit import raise_file_limit
from fleet.providers.settings import UrlSettings
from tidegate.admin_client import AdminClient, GatewayUnreachable, admin_option
from tidegate.config.file import ConfigError, load_config
from tidegate.config.model import DEFAULT_MAX_NUM_SEQS
from tidegate.doctor import targets
from tidegate.doctor.finding import Result
from tidegate.json_output import echo_json, json_option
from tidegate.replica_key import replica_key
from tidegate.terminal import printable

_COLOURS = {Result.OK: "green", Result.WARNING: "yellow", Result.PROBLEM: "red"}


@click.command("doctor")
@click.argument("urls", nargs=-1, metavar="[URL...]")
@click.option("--config", "path", type=click.Path(path_type=Path), metavar="FILE", help="The config file.")
@click.option(
    "--max-num-seqs", type=click.IntRange(1), help="With URLs: the limit to expect.  [default: 256]"
)
@click.option("--no-fill", is_flag=True, help="Send only a few one-token requests to each replica.")
@admin_option
@json_option
def command(
    urls: tuple[str, ...],
    path: Path | None,
    max_num_seqs: int | None,
    no_fill: bool,
    admin: AdminClient,
    as_json: bool,
) -> None:
    """Check replicas for the mistakes that weaken Tidegate, and say how to mend each.

    It checks the URLs, or a config's models, or else a running gateway's replicas. To see its real limit
    and scheduling, it fills each idle replica for a few seconds. A replica with traffic is not filled.

    \b
    Examples:
      tidegate doctor
      tidegate doctor --config tidegate.yaml --json
      tidegate doctor http://10.0.0.5:8000 --max-num-seqs 64
    """
    if (urls and path) or (max_num_seqs and not urls):
        raise click.UsageError("Give URLs or --config, not both. --max-num-seqs goes with URLs.")
    key, fill = replica_key(), not no_fill
    if urls:
        checks = targets.check_urls(
            [_base_url(url) for url in urls], key, max_num_seqs or DEFAULT_MAX_NUM_SEQS, fill
        )
    elif path:
        try:
            checks = targets.check_config(load_config(path), _running(admin), fill)
        except ConfigError as error:
            raise click.ClickException(str(error)) from None
    else:
        checks = targets.check_gateway(admin.get("status")["models"], key, fill)
    raise_file_limit()
    findings = uvloop.run(_gather(checks, quietly=as_json))
    counts = {result: sum(finding["result"] is result for finding in findings) for result in Result}
    if as_json:
        echo_json({"findings": findings})
    else:
        click.echo(
            ", ".join(f"{result}: {count}" for result, count in counts.items() if count) or "No replicas."
        )
    if counts[Result.PROBLEM]:
        raise SystemExit(1)


def _base_url(url: str) -> str:
    try:
        return UrlSettings(url=url).url
    except ValueError:
        raise click.UsageError("Write each URL like http://127.0.0.1:8000.") from None


def _running(admin: AdminClient) -> targets.ModelStatuses:
    try:
        return dict(admin.get("status")["models"])
    except GatewayUnreachable:
        return {}


async def _gather(checks: AsyncIterator[targets.TargetFindings], quietly: bool) -> list[dict[str, object]]:
    findings = []
    async for checked in checks:
        findings += [
            {"model": checked.model, "subject": checked.subject} | asdict(f) for f in checked.findings
        ]
        if not quietly:
            _show(checked)
    return findings


def _show(checked: targets.TargetFindings) -> None:
    click.secho(printable(": ".join(filter(None, (checked.model, checked.subject)))), bold=True)
    for finding in checked.findings:
        result = click.style(f"{finding.result:<8}", fg=_COLOURS.get(finding.result))
        click.echo(f"  {result} {finding.check:<13} {printable(finding.evidence)}")
        if finding.remedy:
            click.echo(f"  {'':<22} {printable(finding.remedy)}")
    click.echo()
