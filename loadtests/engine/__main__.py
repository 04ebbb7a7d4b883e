"""Runs one simulated replica as a process. It uses argparse, to start in a fraction of a second."""

import argparse
import asyncio
import dataclasses
import gc
import os
import signal
import sys
from typing import Any

import uvloop

from fleet.file_limit import raise_file_limit
from loadtests.engine.faults import Fault
from loadtests.engine.options import FEATURES, PROFILES
from loadtests.engine.replica import SimulatedReplica


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above zero")
    return float(text)


def _count(text: str) -> int:
    return int(_positive(str(int(text))))


def _arguments() -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        "python -m loadtests.engine",
        description="A simulated vLLM replica. It runs no model.",
        epilog=f"""To make it fail, POST {{"fault": NAME}} to /sim/fault: {", ".join(Fault)}, or null.""",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--port", type=int, required=True, help="0 picks a free one")
    add("--host", help="default: 127.0.0.1")
    add("--model", "--served-model-name", help="default: sim")
    add("--max-num-seqs", type=_count, help="default: 256")
    add("--max-model-len", type=_count)
    add("--kv-tokens", type=_count, help="the size of the KV cache")
    add("--engines", type=_count, help="data-parallel ranks")
    add(
        "--profile",
        choices=PROFILES,
        default="8b",
        help="step times of Llama 8B on an H200, or 70B on 4 H100s",
    )
    add("--speed", type=_positive, help="how many times as fast as the profile")
    add("--token-rate", type=_positive, help="tokens a second for each answer, whatever the batch")
    add("--long-prefill-token-threshold", dest="chunk_tokens", type=_count)
    add("--scheduling-policy", choices=["priority", "fcfs"])
    add("--startup", dest="startup_s", type=float, help="seconds for which the port refuses connections")
    add("--wake", dest="wake_s", type=float, help="seconds that /wake_up takes")
    add(
        "--keep-alive", dest="keep_alive_s", type=_positive, help="seconds until an idle connection is closed"
    )
    add("--api-key")
    add("--reasoning", action="store_true", help="think before every chat answer")
    add("--weights", type=int, help="another number gives other answers")
    add("--without", action="append", choices=FEATURES, help="lack a feature, as an older vLLM does")
    arguments = vars(parser.parse_args())
    arguments["timing"] = PROFILES[arguments.pop("profile")]
    if rate := arguments.pop("token_rate", None):
        steps = {"step_base_s": 1 / rate, "step_sequence_s": 0, "step_context_token_s": 0}
        arguments["timing"] = dataclasses.replace(arguments["timing"], **steps)
    return arguments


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
        await asyncio.sleep(0.01)


def main() -> None:
    replica = SimulatedReplica(**_arguments())
    raise_file_limit()
    gc.freeze()
    try:
        uvloop.run(_serve(replica))
    except OSError as error:
        sys.exit(f"Cannot listen on {replica.url}: {error}")


if __name__ == "__main__":
    main()
