"""`tidegate loadtest`, and its subcommands."""

import click

from tidegate.commands.loadtest import bench, drill, routers, run, soak, study, takeover


class _RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["run", *args]
        return super().parse_args(ctx, args)


@click.group("loadtest", cls=_RunByDefault, subcommand_metavar="URL [OPTIONS] | COMMAND [ARGS]...")
def command() -> None:
    """Put load on an OpenAI-compatible URL, or drill, benchmark or soak a gateway.

    `tidegate loadtest URL` is short for `tidegate loadtest run URL`, whose --help has the options.

    \b
    Examples:
      tidegate loadtest http://127.0.0.1:8080 --rate 20 --duration 1m
      tidegate loadtest drill --fault kill --fault hang
    """


for _subcommand in (
    run.run,
    drill.drill,
    bench.bench,
    routers.routers,
    soak.soak,
    study.study,
    takeover.takeover,
):
    command.add_command(_subcommand)
