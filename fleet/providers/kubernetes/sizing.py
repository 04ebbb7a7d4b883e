"""What count to ask of a workload, and which pod its controller would then remove. No I/O."""

from collections.abc import Sequence

from fleet.providers.kubernetes.objects import Pod, Workload
from fleet.providers.settings import WorkloadKind

_LOWEST_COST = -(2**31)
_PHASES = {"Pending": 0, "Unknown": 1}


def grown(asked: int, live: int, more: int) -> int:
    """The count that gives `more` pods than are live now.

    Pods that were asked for and are not there yet (a quota, an eviction, a StatefulSet that starts
    one at a time) are among the `more`, so that asking again does not make the count run away.
    """
    return max(asked, min(live, asked) + more)


def removable(live: Sequence[Pod], workload: Workload, kind: WorkloadKind) -> list[Pod]:
    if kind != "Deployment":
        highest = sorted(live, key=lambda pod: pod.ordinal)[-1:]
        # A group above the count is a rolling update's surge, which a lower count would not remove.
        return [pod for pod in highest if kind == "StatefulSet" or pod.ordinal < workload.replicas]
    # In a rollout a lower count is shared among ReplicaSets, and surplus pods are going already.
    rolling = workload.rolling and not workload.paused
    unsettled = rolling or len({pod.version for pod in live}) > 1 or len(live) > workload.replicas
    return [] if unsettled else list(live)


def surge(live: Sequence[Pod], workload: Workload) -> int:
    """The pods beyond the count that a rollout has added. Those of a workload that shrinks do not count."""
    return max(0, len(live) - workload.replicas) if len({pod.version for pod in live}) > 1 else 0


def lowest_cost(live: Sequence[Pod]) -> int:
    """Under every other, including one that an interrupted shrink left behind."""
    return max(_LOWEST_COST, min([0, *(pod.deletion_cost for pod in live)]) - 1)


def goes_first(pod: Pod, cost: int, live: Sequence[Pod]) -> bool:
    """Whether a ReplicaSet that shrinks by one is sure to pick `pod`, given that deletion cost."""

    def rank(each: Pod, cost: int) -> tuple[bool, int, bool, int]:
        return each.node is not None, _PHASES.get(each.phase, 2), each.ready, cost

    return all(rank(pod, cost) < rank(other, other.deletion_cost) for other in live if other.uid != pod.uid)
