"""The `tidegate` command. Each subcommand is imported only when it is run, so that small ones start fast."""

import importlib
import pkgutil

import click

from gateway.compiled import hot_path
from tidegate import commands


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(
            f"{commands.__name__}.{cmd_name.replace('-', '_')}"
        ).command
        return command


@click.group("tidegate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tidegate", message=f"%(package)s %(version)s, hot path {hot_path()}")
def main() -> None:
    """A reliability gateway for LLM inference on vLLM.

    \b
    Examples:
      tidegate demo
      tidegate serve --upstream http://127.0.0.1:8000
      tidegate status
    """
