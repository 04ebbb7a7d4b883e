"""Reads InfiniBand and RoCE ports from sysfs, or from a copy of it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys/class/infiniband")

_COUNTERS = (
    "counters/link_downed",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/port_xmit_data",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/local_ack_timeout_err",
)
_RATE = re.compile(r"(\d{1,5}(?:\.\d+)?) Gb")


@dataclass(frozen=True, slots=True)
class Port:
    name: str  # such as `mlx5_0/1`
    up: bool | None
    state: str
    rate_gbps: float | None
    kind: str  # ports of one kind should run at one rate
    counters: dict[str, int]


def read_ports(root: Path, ignore: Sequence[str]) -> list[Port]:
    def read(path: str) -> str:
        try:
            with open(f"{root}/{path}", "rb", buffering=0) as file:  # noqa: PTH123 - a third of Path's cost
                return file.read(256).decode("utf-8-sig", errors="replace").strip()
        except OSError:
            return ""

    folders = [str(path.relative_to(root)) for path in root.glob("*/ports/*")]
    return ports_from(folders, read, ignore)


def ports_from(folders: Iterable[str], read: Callable[[str], str], ignore: Sequence[str]) -> list[Port]:
    """Each folder ends in `DEVICE/ports/NUMBER`. An ignored port is not read: that can flood the log."""
    ports = []
    for folder in sorted(folders):
        device_folder, _, number = folder.rsplit("/", 2)
        device = device_folder.rpartition("/")[2]
        if device in ignore or f"{device}/{number}" in ignore:
            continue
        state, physical = read(f"{folder}/state"), read(f"{folder}/phys_state")
        up = None
        if re.match(r"\d: ", state):
            up = state[0] == "4" and physical[:1] in ("5", "")
        rate = _RATE.match(read(f"{folder}/rate"))
        texts = {path.rpartition("/")[2]: read(f"{folder}/{path}") for path in _COUNTERS}
        ports.append(
            Port(
                f"{device}/{number}",
                up,
                ", ".join(filter(None, [state[3:], physical[3:]])),
                float(rate[1]) if rate else None,
                f"{read(f'{folder}/link_layer')} {read(f'{device_folder}/board_id')}",
                {name: int(text) for name, text in texts.items() if text.isdecimal()},
            )
        )
    return ports
