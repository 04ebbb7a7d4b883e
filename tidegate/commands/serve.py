"""`tidegate serve`."""

import functools
from pathlib import Path
from typing import Any

import click

from fleet.provider import ProviderError
from fleet.store import StateInUse
from tidegate import process
from tidegate.config import quick
from tidegate.config.file import ConfigError, load_config, make_config
from tidegate.config.model import DEFAULT_MAX_NUM_SEQS
from tidegate.launch import ServeOptions
from tidegate.replica_key import API_KEY_ENV, replica_key
from tidegate.takeover.channel import TakeoverError
from tidegate.workers import supervisor


@click.command("serve")
@click.argument("words", nargs=-1, metavar="[MODEL [-- VLLM_FLAGS...]]")
@click.option("--config", "path", type=click.Path(path_type=Path), metavar="FILE", help="The config file.")
@click.option("--upstream", "upstreams", multiple=True, metavar="URL...", help="Replicas that are running.")
@click.option(
    "--max-num-seqs", type=click.IntRange(1), help="With --upstream or MODEL: each replica's limit."
)
@click.option(
    "--max-replicas", type=click.IntRange(1), help="With MODEL: scale with demand, up to this many."
)
@click.option("--listen", metavar="HOST:PORT", help="For clients.  [default: 127.0.0.1:8080]")
@click.option("--admin-listen", metavar="HOST:PORT", help="For operators.  [default: 127.0.0.1:8081]")
@click.option(
    "--state-dir", metavar="DIR", help="For the state file and replicas' logs.  [default: .tidegate]"
)
@click.option(
    "--workers", type=click.IntRange(1, 256), default=1, help="Processes that serve clients.  [default: 1]"
)
@click.option(
    "--takeover", is_flag=True, help="Take the ports and state from the gateway that runs on this state_dir."
)
@click.option("--detach", is_flag=True, help="Run in the background, and return once it is serving.")
def command(
    words: tuple[str, ...],
    path: Path | None,
    upstreams: tuple[str, ...],
    max_num_seqs: int | None,
    max_replicas: int | None,
    workers: int,
    takeover: bool,
    detach: bool,
    **given: str | None,
) -> None:
    """Run the gateway.

    SIGTERM lets answers finish, then ends the replicas that Tidegate started. SIGUSR2 does the same but
    leaves them for the next gateway. SIGHUP, or a change to the file, reloads the config.

    To upgrade with no refused connection, start the new gateway with --takeover. The old one finishes its
    answers and exits. If the new one cannot start, the old one serves on.

    \b
    Examples:
      tidegate serve --upstream http://10.0.0.5:8000 http://10.0.0.6:8000
      tidegate serve Qwen/Qwen3-8B --max-replicas 4 -- --max-model-len 8192
      tidegate serve --config tidegate.yaml --workers 4
      tidegate serve --config tidegate.yaml --takeover --detach
    """
    overrides = {key: value for key, value in given.items() if value is not None}
    if bool(path) == bool(upstreams or words):
        raise click.UsageError("Give one of --config FILE, --upstream URL and MODEL.")
    if (path and max_num_seqs) or (max_replicas and (path or upstreams)):
        raise click.UsageError("--max-replicas goes with MODEL, and --max-num-seqs with MODEL or --upstream.")
    read = functools.partial(load_config, path, overrides) if path else None
    options = ServeOptions(path, read, workers, takeover)
    try:
        if read:
            config = read()
        else:
            models = _quick_models(words, upstreams, max_num_seqs, max_replicas)
            config = make_config({"models": models, **overrides})
        if detach:
            options.readiness.detach()
        (process.serve if workers == 1 else supervisor.serve)(config, options)
    except TakeoverError as error:
        raise click.ClickException(f"could not take over: {error}") from None
    except (ConfigError, ProviderError, StateInUse) as error:
        raise click.ClickException(str(error)) from None


def _quick_models(
    words: tuple[str, ...], upstreams: tuple[str, ...], max_num_seqs: int | None, max_replicas: int | None
) -> dict[str, Any]:
    api_key = replica_key()
    settings: dict[str, Any] = {"api_key_env": API_KEY_ENV} if api_key else {}
    if upstreams:
        models = quick.upstream_models([*upstreams, *words], api_key)
        settings |= {"max_num_seqs": max_num_seqs} if max_num_seqs else {}
    else:
        # vLLM's own default depends on the GPU, and the probe's slot depends on knowing it.
        limit = ["--max-num-seqs", str(max_num_seqs or DEFAULT_MAX_NUM_SEQS)]
        models = quick.vllm_model(words[0], [*limit, *words[1:]])
        settings["scale"] = {"max": max_replicas}
    return {name: model | settings for name, model in models.items()}
