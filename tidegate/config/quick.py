"""The models of `tidegate serve` when it is given no config file."""

import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from fleet.providers.settings import UrlSettings
from tidegate.config.file import ConfigError
from tidegate.config.vllm_flags import newer_flags
from tidegate.replica_key import API_KEY_ENV

_NOTICE_EVERY_S = 10.0


def vllm_model(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """A model that Tidegate runs itself, with the flags that it needs. The user's come last, and win."""
    beside_us = Path(sys.executable).with_name("vllm")
    program = "vllm" if shutil.which("vllm") else str(beside_us) if beside_us.exists() else None
    if program is None:
        raise ConfigError(
            "vllm is not installed here: run `pip install vllm`, or give a running one as --upstream URL"
        )
    if any(
        argument.partition("=")[0] in ("--port", "--host", "--served-model-name") for argument in arguments
    ):
        raise ConfigError(
            "Tidegate sets vLLM's --host, --port and name itself: use --listen, or a config file"
        )
    command = [program, "serve", name, "--host", "127.0.0.1", "--port", "{port}"]
    flags = newer_flags(Path(shutil.which(program) or program).absolute())
    if flags is None:
        print(
            "Could not tell which flags this vLLM has. If it is 0.30 or later, "
            "add `-- --enable-scale-out --shutdown-timeout 120`, so that cut answers stay whole.",
            file=sys.stderr,
        )
    command += [
        "--scheduling-policy",
        "priority",
        "--enable-prompt-tokens-details",
        *(flags or ()),
        *arguments,
    ]
    return {name: {"replicas": {"command": command}}}


def upstream_models(urls: Sequence[str], api_key: str | None) -> dict[str, Any]:
    """Asks each upstream what it serves, and waits until one of them can say."""
    try:
        bases = list(dict.fromkeys(UrlSettings(url=url).url for url in urls))
    except ValueError:
        raise ConfigError("write each --upstream like http://127.0.0.1:8000") from None
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    noticed_at = float("-inf")
    with httpx.Client(headers=headers, timeout=5, trust_env=False) as client:
        while not any((served := {url: _served_at(client, url) for url in bases}).values()):
            if time.monotonic() - noticed_at > _NOTICE_EVERY_S:
                noticed_at = time.monotonic()
                print(f"Waiting for {', '.join(bases)} to answer. Ctrl-C stops.", file=sys.stderr)
            time.sleep(0.5)
    if len({tuple(names) for names in served.values() if names}) > 1 and not all(served.values()):
        raise ConfigError("the upstreams serve different models, and one does not answer: use a config file")
    cards = {name: card for listed in served.values() for name, card in listed.items()}
    models: dict[str, Any] = {}
    first_names: dict[tuple[str, ...], str] = {}  # by the weights and their replicas
    for name, card in cards.items():
        # One that is still loading is taken to be like the others.
        replicas = [url for url in bases if name in (served[url] or cards)]
        first = first_names.setdefault((str(card.get("root") or name), *replicas), name)
        if first != name:
            models[first].setdefault("aliases", []).append(name)
        else:
            engine = {"engine": "sglang"} if card.get("owned_by") == "sglang" else {}
            models[name] = {"replicas": {"urls": replicas}} | engine
    return models


def _served_at(client: httpx.Client, url: str) -> dict[str, dict[str, Any]]:
    """Each model's card, by its name. Empty while the server does not answer."""
    try:
        response = client.get(f"{url}/v1/models")
    except httpx.HTTPError:
        return {}
    if response.status_code in (401, 403):
        raise ConfigError(f"{url} wants an API key: put it in the environment variable {API_KEY_ENV}")
    if response.is_server_error:
        return {}
    try:
        cards = {str(card["id"]): card for card in response.json()["data"]}
        # vLLM's LoRA adapters belong to their base model, and are discovered as the gateway runs.
        return {name: c for name, c in cards.items() if not c.get("parent") or c.get("owned_by") == "sglang"}
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{url}/v1/models does not list models as vLLM does: check the address") from None
