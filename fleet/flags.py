"""The reasons for a replica to be out of rotation."""

from dataclasses import dataclass
from enum import StrEnum


class Flag(StrEnum):
    """One reason for a replica to be out of rotation. Clearing one leaves the others in force."""

    # These make it suspect. Liveness clears the first three, on proof that it works.
    HUNG = "hung"
    WRONG_ANSWERS = "wrong_answers"
    ERRORS = "errors"  # requests failed on it, so the gateway asks for a probe
    EJECTED = "ejected"  # it keeps failing, so this gateway holds it out for a time

    # These drain it. Whoever set one clears it, or else a person does.
    OPERATOR = "operator"
    OPERATOR_RESTART = "operator_restart"
    SCALE_DOWN = "scale_down"
    GPU_FAULT = "gpu_fault"
    RESTART = "restart"
    TERMINATING = "terminating"  # its pod is being deleted, or it has left the config


HEALTH_FLAGS = frozenset({Flag.HUNG, Flag.WRONG_ANSWERS, Flag.ERRORS})


class AfterDrain(StrEnum):
    """What happens to a draining replica once it is empty, and so who is waiting for that."""

    STAY = "stay"  # an operator, or the platform, took it out
    REMOVE = "remove"  # the autoscaler
    SLEEP = "sleep"  # the autoscaler
    RESTART = "restart"  # liveness


@dataclass(frozen=True, slots=True)
class FlagDetail:
    reason: str
    after_drain: AfterDrain | None = None  # only for the flags that drain
    evacuate: bool = False
    spared_ranks: tuple[int, ...] = ()  # only for `HUNG`: the data-parallel ranks that still serve
