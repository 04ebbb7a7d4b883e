"""Runs one simulated replica as a process."""

import asyncio
import gc
import os
import signal
import sys

import uvloop

from fleet.file_limit import raise_file_limit
from loadtests.engine.faults import Fault
from loadtests.engine.flags import read_flags
from loadtests.engine.replica import SimulatedReplica


def _die(replica: SimulatedReplica, cause: Fault) -> None:
    for orphan in replica.orphans:
        print(f"Leaving behind process {orphan.pid}")
    print(f"The simulated replica is ending: {cause}", flush=True)
    if cause is Fault.ENGINE_DEATH:
        os._exit(1)
    os.kill(os.getpid(), signal.SIGKILL)


async def _serve(replica: SimulatedReplica) -> None:
    replica.on_exit = lambda cause: _die(replica, cause)
    async with replica:
        ended = asyncio.Event()
        for signum in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(signum, ended.set)
        print(f"A simulated replica of {replica.options.model} is listening on {replica.url}", flush=True)
        await ended.wait()
        replica.inject(Fault.ABORT)
        await asyncio.sleep(0.01)  # lets the last events leave


def main() -> None:
    try:
        replica = SimulatedReplica(**read_flags())
    except ValueError as error:
        sys.exit(f"Cannot start: {error}")
    raise_file_limit()
    gc.freeze()
    try:
        uvloop.run(_serve(replica))
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot listen on {replica.url}: {error}")


if __name__ == "__main__":
    main()
