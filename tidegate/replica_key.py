"""The API key for replicas that are named on the command line, where no config says what it is."""

import os

import click

API_KEY_ENV = "VLLM_API_KEY"


def replica_key() -> str | None:
    key = os.environ.get(API_KEY_ENV, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise click.ClickException(f"{API_KEY_ENV} must be one line of ASCII.")
    return key or None
