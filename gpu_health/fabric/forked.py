"""Runs a call in a forked process, which can be killed where a hung collective cannot be cancelled."""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

from gpu_health.text import first_line

_FORK = multiprocessing.get_context("fork")


def forked(call: Callable[[], Any]) -> Callable[[float], Any]:
    """Starts `call` in a child. What it returns waits for the result, until a monotonic deadline."""
    ours, theirs = _FORK.Pipe(duplex=False)

    def run() -> None:
        os.dup2(2, 1)  # NCCL and gloo print to standard output, which is the report's
        try:
            theirs.send(call())
        except Exception as error:  # it is the trial's result
            theirs.send({"failure": first_line(error)})

    process = _FORK.Process(target=run)
    process.start()
    theirs.close()

    def result(deadline: float) -> Any:
        try:
            if ours.poll(max(0.0, deadline - time.monotonic())):
                return ours.recv()
            return {"failure": "it did not finish by the deadline"}
        except EOFError:
            return {"failure": "its process crashed"}
        finally:
            ours.close()
            process.kill()
            process.join(5)

    return result
