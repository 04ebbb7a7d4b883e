"""Which versions of a model may serve. `rollouts` decides; routing, providers and the autoscaler follow.

The state store keeps these records and gateways exchange them, so the field names are fixed. Their times are
seconds since the epoch.
"""

from enum import StrEnum
from typing import Any

from msgspec import Struct


class RolloutState(StrEnum):
    RUNNING = "running"
    PROMOTED = "promoted"
    ROLLED_BACK = "rolled_back"


class Rollout(Struct, frozen=True):
    state: RolloutState
    old: str
    new: str
    reason: str
    share: float = 0.0  # of the traffic, for the new version: 0 until it passes its checks, 1 once promoted
    step: int = 0  # counted from 1, and 0 during the checks
    started_at: float = 0.0
    step_at: float = 0.0  # when this step or its recheck began, or the rollout ended
    by: str | None = None  # the person who ended it, if one did
    evidence: Any = None  # JSON values, which only `rollouts` reads
    rechecking: bool = False  # in the step of 100%, the old version gets some traffic, to compare the two


class Versions(Struct, frozen=True):
    revision: float = 0.0  # the time of the last change, which always rises; the highest is the true record
    stable: str | None = None  # None without `rollout` in the config, and until the first replica is known
    rollout: Rollout | None = None  # the latest
    rejected: tuple[str, ...] = ()  # rolled back, and out until a person promotes them
    retired: tuple[str, ...] = ()  # replaced by a promotion, and some of their replicas still exist
    outdated_target: str | None = None  # what the platform still asked for when a person promoted another

    @property
    def running(self) -> Rollout | None:
        rollout = self.rollout
        return rollout if rollout is not None and rollout.state is RolloutState.RUNNING else None

    def shares(self) -> dict[str, float]:
        """The versions that should have replicas, each with the share of the traffic to size it for."""
        if running := self.running:
            share = 1.0 if running.rechecking else running.share  # a recheck resizes neither version
            return {running.old: 1 - share, running.new: share}
        return {} if self.stable is None else {self.stable: 1.0}

    def may_serve(self, version: str) -> bool:
        """Whether a replica of this version may be given a new request."""
        if self.stable is None or version == self.stable:
            return True
        running = self.running
        if running is not None and version == running.new:
            return running.share > 0
        return version in self.retired
