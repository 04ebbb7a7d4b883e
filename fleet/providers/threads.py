"""Runs a call that may block for long, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from fleet.futures import run_into

T = TypeVar("T")


async def in_thread(call: Callable[[], T]) -> T:
    """A thread of its own, so that a call that hangs holds up neither other calls nor the process's exit."""
    future: Future[T] = Future()
    threading.Thread(target=run_into, args=(future, call), name="provider", daemon=True).start()
    return await asyncio.wrap_future(future)
