"""Runs a load test of any kind as the one job of this process."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

from fleet.file_limit import raise_file_limit


def run_until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """Whether it ran to its end. A signal cancels it, so that it stops what it has started."""

    async def main() -> bool:
        task = asyncio.create_task(work)
        for signum in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(signum, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    raise_file_limit()
    gc.freeze()  # a full collection would show up as a pause in every stream
    return uvloop.run(main())
