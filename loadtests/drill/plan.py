"""A drill's sizes."""

import math
from dataclasses import dataclass

from loadtests.drill.shapes import PLAIN, DeploymentShape

_SLOTS = 255  # of a replica's 256, where the gateway keeps one for its probes


@dataclass(frozen=True, slots=True)
class DrillPlan:
    answers: int = 60  # in flight when the fault strikes
    replicas: int = 3  # that decode
    kinds: tuple[str, ...] = ("chat",)
    token_rate: int = 20  # for each answer; prefills take what Llama 8B takes on an H200
    shape: DeploymentShape = PLAIN
    answer_s: float = 8.0  # about how long the first answer still runs after the fault
    grace_s: float = 10.0  # what a gateway is given to stop using the faulty replica
    watch_s: float = 10.0  # for how long new requests are sent after that
    new_per_s: float = 5.0
    patience_s: float = 45.0  # a client gives up after this long without a token

    @property
    def processes(self) -> int:
        return self.replicas + self.shape.prefill_replicas

    @property
    def replica_flags(self) -> list[str]:
        return [*self.shape.replica_flags, "--token-rate", str(self.token_rate)]


def replicas_for(answers: int, kinds: tuple[str, ...] = ("chat",)) -> int:
    """Enough that the others have room for the faulty one's answers."""
    sequences = answers + answers * kinds.count("n") // len(kinds)
    return max(3, 1 + math.ceil(sequences / _SLOTS))
