"""A LeaderWorkerSet's groups: each is a leader pod that serves, and worker pods that do not. No I/O."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from fleet.providers.kubernetes.objects import Pod


def leaders_with_workers(pods: Collection[Pod], owner: str) -> list[Pod]:
    """The pods that `owner` controls, each with its workers. A pod outside a LeaderWorkerSet has none."""
    workers = defaultdict(list)
    for pod in pods:
        if pod.leader:
            workers[pod.leader, pod.version].append(pod)
    return [
        replace(pod, workers=tuple(sorted(own, key=lambda each: each.ordinal)))
        if (own := workers.get((pod.name, pod.version)))
        else pod
        for pod in pods
        if pod.workload == owner and not pod.leader
    ]


def why_incomplete(leader: Pod) -> str | None:
    """Why not all of its workers are running, if so."""
    for worker in leader.workers:
        if trouble := worker.stuck or worker.exit or (not worker.live and "is ending"):
            return f"its worker {worker.name} {trouble}"
    if waiting := next((worker for worker in leader.workers if not worker.started), None):
        return f"its worker {waiting.name} has not started"
    missing = leader.group_size - len(leader.members)
    return f"it lacks {missing} of its group's {leader.group_size} pods" if missing > 0 else None


def deleted_worker(before: Pod, leader: Pod) -> str | None:
    """The name of a worker that someone has deleted or evicted."""
    staying = {worker.uid for worker in leader.workers if not worker.terminating}
    return next((worker.name for worker in before.workers if worker.uid not in staying), None)


def ended_process(before: Pod, leader: Pod) -> str | None:
    """Which member's process has ended and how, in words that follow "its process"."""
    restarts = {member.uid: member.restarts for member in before.members}
    for member in leader.members:
        restarted = member.restarts > restarts.get(member.uid, member.restarts)
        if member.exit or member.finished or restarted:
            return f"in pod {member.name} {member.exit or 'ended'}"
    return None
