"""The command line, with vLLM's names. It uses argparse, to start in a fraction of a second."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from loadtests.engine.faults import Fault
from loadtests.engine.options import FEATURES, PROFILES

_Config = TypeVar("_Config")
_Endpoint = Annotated[str, msgspec.Meta(pattern=r"^tcp://\*:\d{1,5}$")]
_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _NixlFlag(msgspec.Struct):
    kv_lease_duration: Annotated[float, msgspec.Meta(gt=0)] = 30.0


class _KvTransferFlag(msgspec.Struct):
    kv_connector: Literal["NixlConnector"]
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"
    kv_connector_extra_config: _NixlFlag = msgspec.field(default_factory=_NixlFlag)


class _KvEventsFlag(msgspec.Struct):
    enable_kv_cache_events: bool = False
    endpoint: _Endpoint = "tcp://*:5557"
    replay_endpoint: _Endpoint | None = None
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    topic: str = ""


def _within(low: float, high: float, kind: type[float] = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:g} to {high:g}")
        return kind(text)

    return number


def _json(kind: type[_Config]) -> Callable[[str], _Config]:
    def config(text: str) -> _Config:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return config


def _lora_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError("must be NAME=PATH")
    return name, path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m loadtests.engine",
        description="A simulated vLLM replica. It runs no model.",
        epilog=f"""To make it fail, POST {{"fault": NAME}} to /sim/fault: {", ".join(Fault)}, or null.""",
        argument_default=argparse.SUPPRESS,
    )
    add, count, positive = parser.add_argument, _within(1, 1e12, int), _within(1e-6, 1e9)
    add("--port", type=_within(0, 65535, int), required=True, help="0 picks a free one")
    add("--host", help="default: 127.0.0.1")
    add("--model", "--served-model-name", help="default: sim")
    add("--max-num-seqs", type=count, help="default: 256")
    add("--max-model-len", type=count)
    add("--kv-tokens", type=count, help="the size of the KV cache")
    ranks = _within(1, 1024, int)
    add("--engines", "--data-parallel-size", type=ranks, help="data-parallel ranks")
    add("--data-parallel-size-local", type=ranks, help="under hybrid balancing, the ranks of this server")
    add(
        "--data-parallel-start-rank",
        dest="first_rank",
        type=_within(0, 1023, int),
        help="and the first of them",
    )
    add("--data-parallel-hybrid-lb", action="store_true", help="implied by the two flags above")
    add("--runner", choices=["generate", "pooling"], help="a pooling model has only /v1/embeddings")
    add("--enable-lora", action="store_true", help="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 adds the load routes")
    add("--max-loras", type=count, help="the most adapters in a batch; default: 1")
    add("--lora-modules", nargs="+", type=_lora_module, metavar="NAME=PATH")
    add("--kv-transfer-config", type=_json(_KvTransferFlag), metavar="JSON", help="for NixlConnector")
    add("--kv-events-config", type=_json(_KvEventsFlag), metavar="JSON", help="tcp://*:0 picks a free port")
    add(
        "--profile",
        choices=PROFILES,
        default="8b",
        help="step times of Llama 8B on an H200, or 70B on 4 H100s",
    )
    add("--speed", type=positive, help="how many times as fast as the profile")
    add("--token-rate", type=positive, help="tokens a second for each answer, whatever the batch")
    add("--scheduling-policy", choices=["priority", "fcfs"])
    add("--startup", dest="startup_s", type=_within(0, 1e9), help="seconds for which it refuses connections")
    add("--keep-alive", dest="keep_alive_s", type=positive, help="seconds until an idle connection is closed")
    add("--enable-per-request-metrics", action="store_true", help="time each whole answer, as vLLM does")
    add("--api-key")
    add("--without", action="append", choices=FEATURES, help="lack a feature, as an older vLLM does")
    return parser


def read_flags(argv: list[str] | None = None) -> dict[str, Any]:
    """Returns the keywords of a `SimulatedReplica`."""
    arguments = vars(_parser().parse_args(argv))
    arguments["timing"] = PROFILES[arguments.pop("profile")]
    if rate := arguments.pop("token_rate", None):
        steps = {"step_base_s": 1 / rate, "step_sequence_s": 0, "step_context_token_s": 0}
        arguments["timing"] = dataclasses.replace(arguments["timing"], **steps)
    arguments.pop("data_parallel_hybrid_lb", None)
    if local := arguments.pop("data_parallel_size_local", None):
        arguments["engines"] = local
    arguments["pooling"] = arguments.pop("runner", None) == "pooling"
    arguments["max_loras"] = arguments.get("max_loras", 1) if arguments.pop("enable_lora", False) else 0
    arguments["lora_modules"] = dict(arguments.get("lora_modules", ()))
    runtime_lora = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
    arguments["runtime_lora"] = runtime_lora.strip().lower() in ("1", "true")
    if transfer := arguments.pop("kv_transfer_config", None):
        arguments["kv_connector"] = True
        arguments["kv_load_failure_policy"] = transfer.kv_load_failure_policy
        arguments["kv_lease_s"] = transfer.kv_connector_extra_config.kv_lease_duration
    if events := arguments.pop("kv_events_config", None):
        arguments["kv_events"] = events.enable_kv_cache_events
        arguments["kv_events_config"] = msgspec.structs.asdict(events)
    return arguments
