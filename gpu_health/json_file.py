"""Writes a file that another process may read at any moment."""

import json
import os
from pathlib import Path


def write_json(path: Path, value: object) -> None:
    draft = path.with_name(f".{path.stem}.{os.getpid()}")
    with draft.open("w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())  # the next thing to happen to a faulty node is a hard reboot
    draft.replace(path)
