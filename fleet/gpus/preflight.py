"""Runs `gpu preflight` on this machine."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence

from gpu_health.child import importing_us
from gpu_health.document import parse
from gpu_health.verdict import BadInput, Report, unreadable

_DEADLINE_S = 300  # longer than its own, which tell a hung GPU from a slow start
_EXIT_WITHIN_S = 5  # a process that is stuck in the driver outlives SIGKILL


async def run_preflight(gpus: Sequence[str]) -> Report:
    """Unknown, and never an error, when it gives no result."""
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-P", "-m", "gpu_health", "preflight", "--json", "--gpus", ",".join(gpus)],
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env=importing_us({"MLFLOW_RUN_ID": ""}),
    )
    try:
        async with asyncio.timeout(_DEADLINE_S):
            return parse((await process.communicate())[0])
    except (TimeoutError, BadInput):
        return Report((unreadable("preflight", "the preflight gave no result"),))
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # its own children end with it
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WITHIN_S):
                await process.wait()
