"""The kinds of deployment that a drill can run, and the scenarios of each."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadtests.engine import Fault

MODEL = "sim"

# The scenarios that are not a `Fault` of the simulated replica.
NO_FAULT, POISONED, ASKED_FOR_GARBAGE = "none", "poison", "asked_for_garbage"
RESTART = "restart"  # a kill, and a new process on the same port
CANCEL = "cancel"  # no replica fails, and other clients leave at every stage of their requests

RANK, PREFILL = "rank", "prefill"

# These strike a part of the deployment. Any other fault strikes a whole replica that decodes.
TARGETS: dict[str, tuple[Fault, str]] = {
    "hang_rank": (Fault.HANG, RANK),
    "kill_prefill": (Fault.KILL, PREFILL),
    "hang_prefill": (Fault.HANG, PREFILL),
    "fail_transfer": (Fault.FAIL_TRANSFER, PREFILL),
}

# To a gateway that is given URLs, a kill that leaves an orphan is just a kill. The others need a connector
# or KV events.
_LEFT_OUT = (Fault.ORPHAN, Fault.FAIL_TRANSFER, Fault.DROP_EVENTS)
_ANY_SHAPE = (
    NO_FAULT,
    *(str(fault) for fault in Fault if fault not in _LEFT_OUT),
    POISONED,
    ASKED_FOR_GARBAGE,
)
SCENARIOS = (*_ANY_SHAPE, RESTART, CANCEL, *TARGETS)


@dataclass(frozen=True, slots=True)
class DeploymentShape:
    name: str
    scenarios: tuple[str, ...]  # those that run when none is named
    adapters: Mapping[str, str] = field(default_factory=dict)  # name → path. No replica starts with them.
    max_loras: int = 0
    ranks: int = 1
    prefill_replicas: int = 0
    input_tokens: int = 100

    @property
    def models(self) -> list[str]:
        """The names that clients ask for."""
        return [MODEL, *self.adapters]

    @property
    def needs_config(self) -> bool:
        """Whether a gateway has to be told more than its replicas' URLs."""
        return bool(self.adapters or self.prefill_replicas)

    @property
    def replica_flags(self) -> list[str]:
        flags = ["--model", MODEL]
        if self.max_loras:
            flags += ["--enable-lora", "--max-loras", str(self.max_loras)]
        if self.ranks > 1:  # as on the second node under hybrid balancing, where label and header differ
            flags += [f"--data-parallel-size-local={self.ranks}", f"--data-parallel-start-rank={self.ranks}"]
        if self.prefill_replicas:
            flags += ["--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector"})]
        return flags

    def allows(self, scenario: str) -> bool:
        has = {RANK: self.ranks > 1, PREFILL: self.prefill_replicas > 0}
        return scenario not in TARGETS or has[TARGETS[scenario][1]]

    def config(self, urls: Sequence[str]) -> dict[str, Any]:
        """For Tidegate. The prefill replicas are the last."""
        decoding = len(urls) - self.prefill_replicas
        listed = [*urls[:decoding], *({"url": url, "role": "prefill"} for url in urls[decoding:])]
        lora = {"adapters": dict(self.adapters), "max_loras": self.max_loras} if self.adapters else {}
        return {"models": {MODEL: {"replicas": {"urls": listed}, **lora}}}


PLAIN = DeploymentShape("plain", _ANY_SHAPE)
SHAPES = {
    shape.name: shape
    for shape in (
        PLAIN,
        DeploymentShape(
            "adapters",
            (NO_FAULT, "kill", "hang", RESTART),
            adapters={name: f"/adapters/{name}" for name in ("legal", "sql", "support", "summary")},
            max_loras=2,
        ),
        DeploymentShape("ranks", (NO_FAULT, "hang_rank", "hang", "kill"), ranks=4),
        DeploymentShape(
            "prefill",
            (NO_FAULT, "kill_prefill", "hang_prefill", "fail_transfer", "kill", "hang", CANCEL),
            prefill_replicas=2,
            input_tokens=4000,
        ),
    )
}
