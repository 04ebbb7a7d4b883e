"""The files that commands write."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Call it before work that takes minutes."""
    taken = {os.path.realpath(path) for path in inputs}
    for path in outputs:
        if (real := os.path.realpath(path)) in taken:
            raise click.UsageError(
                f"{path} would be overwritten: the inputs and outputs must be different files"
            )
        taken.add(real)
        if os.path.lexists(path):
            if not os.access(path, os.W_OK):
                raise click.ClickException(f"cannot write {path}: name another file")
        elif not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.ClickException(f"cannot write {path}: {path.parent} is not a writable directory")


def write_output(path: Path, pieces: Iterable[str]) -> None:
    """All or nothing where that can be: a gateway may be about to read the profile that this replaces."""
    draft = path.with_name(f".{path.name}.{os.getpid()}") if _is_replaceable(path) else path
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
        if draft != path:
            draft.replace(path)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft != path:
            draft.unlink(missing_ok=True)


def _is_replaceable(path: Path) -> bool:
    """A link or a device, such as /dev/stdout, must stay what it is."""
    plain = not path.is_symlink() and (path.is_file() or not path.exists())
    return plain and os.access(path.parent, os.W_OK)
