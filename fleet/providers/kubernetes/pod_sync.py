"""Keeps a pool's replica records in step with a list of pods. No I/O."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fleet.flags import AfterDrain, Flag
from fleet.pool import Pool
from fleet.providers.kubernetes import groups
from fleet.providers.kubernetes.objects import Pod
from fleet.replica import PodPlacement, Replica, State

_RUNNING = (State.STARTING, State.READY, State.SUSPECT)


class PodSync:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._replicas: dict[str, Replica] = {}  # by pod UID
        self._pods: dict[Replica, Pod] = {}  # as last seen
        self._ending: dict[str, tuple[str, bool]] = {}  # by pod UID: why, and whether it gets a successor
        self._replacements: deque[tuple[str, int]] = deque(maxlen=64)  # a reason and a restart count
        self._gpus: dict[str, dict[str, tuple[str, ...]]] = {}  # by node, then by pod UID

    def pod_of(self, replica: Replica) -> Pod | None:
        return self._pods.get(replica)

    def replicas_of(self, pods: Iterable[Pod]) -> list[Replica]:
        return [self._replicas[pod.uid] for pod in pods if pod.uid in self._replicas]

    def expect_end(self, pod: Pod, reason: str, replaced: bool) -> None:
        """Tidegate is ending this pod, so its record goes as soon as its deletion is seen."""
        self._ending[pod.uid] = reason, replaced

    def forget_end(self, pod: Pod) -> None:
        self._ending.pop(pod.uid, None)

    def assign_gpus(self, node: str, gpus: Mapping[str, Sequence[str]]) -> None:
        self._gpus[node] = {uid: tuple(ids) for uid, ids in gpus.items()}
        for replica, pod in self._pods.items():
            self._place(replica, pod)

    def follow(self, pods: Iterable[Pod], why_new: str, now: float) -> None:
        current = {pod.uid: pod for pod in pods if not pod.finished}
        by_age = sorted(current.values(), key=lambda pod: (pod.live, pod.started))
        holders = {pod.url: pod.uid for pod in by_age if pod.url}
        for uid, replica in list(self._replicas.items()):
            if reason := self._why_gone(replica, current.get(uid), holders):
                self._drop(uid, reason, now)
        for pod in current.values():
            if known := self._replicas.get(pod.uid):
                self._update(known, pod if known.url else _once_complete(pod), now)
            elif pod.live and holders.get(pod.url, pod.uid) == pod.uid:
                self._add(_once_complete(pod), why_new, now)

    def _why_gone(self, replica: Replica, pod: Pod | None, holders: Mapping[str, str]) -> str | None:
        if pod is None:
            return "its pod has ended"
        if holders.get(pod.url, pod.uid) != pod.uid:
            return "its address is now another pod's"
        # A pod on a lost node terminates for ever, so nothing waits for the end of that.
        if pod.terminating and (pod.uid in self._ending or replica.empty or pod.url != replica.url):
            return "its pod is terminating"
        return None

    def _drop(self, uid: str, reason: str, now: float) -> None:
        replica = self._replicas.pop(uid)
        del self._pods[replica]
        reason, replaced = self._ending.pop(uid, (reason, False))
        if replaced:
            self._replacements.append((f"takes the place of {replica.id}", replica.restarts + 1))
        self._pool.remove(replica, reason, now)

    def _add(self, pod: Pod, reason: str, now: float) -> None:
        reason, restarts = self._replacements.popleft() if self._replacements else (reason, pod.restarts)
        replica = Replica(pod.name, pod.url, pod.version, now, restarts=restarts)
        self._place(replica, pod)
        replica.max_num_seqs = pod.max_num_seqs and min(pod.max_num_seqs, self._pool.max_num_seqs)
        self._replicas[pod.uid], self._pods[replica] = replica, pod
        self._pool.add(replica, reason)

    def _update(self, replica: Replica, pod: Pod, now: float) -> None:
        before, self._pods[replica] = self._pods[replica], pod
        self._place(replica, pod)
        if pod.terminating:
            if not before.terminating or replica.state in (State.STARTING, State.READY):
                reason = "its pod is terminating"
                self._pool.drain(replica, Flag.TERMINATING, AfterDrain.STAY, reason, now, evacuate=True)
        elif pod.group_size > 1 and replica.ready_at is not None:
            self._watch_group(replica, before, pod, now)
        elif pod.url and not replica.url and replica.state is not State.DOWN:
            self._pool.locate(replica, pod.url, f"its pod is running on {pod.node}", now)
        elif pod.exit or (replica.url and not pod.url):
            replica.url = pod.url
            # `Replica.exit` stays unset, or the pod would be deleted and a crash loop would escape
            # the kubelet's back-off.
            if replica.state in _RUNNING and pod != before:
                reason = (
                    f"its container {pod.exit or 'lost its address'}, and the kubelet will start it again"
                )
                self._pool.move(replica, State.DOWN, reason, now)
        elif pod.url and (before.exit or pod.restarts > before.restarts or pod.url != replica.url):
            self._renew(replica, pod, now)
        elif pod.stuck:
            self._pool.explain_start(replica, f"its pod {pod.stuck}")
        elif why := groups.why_incomplete(pod):
            self._pool.explain_start(replica, why)
        elif groups.why_incomplete(before):
            self._pool.explain_start(replica, "its workers are running")

    def _watch_group(self, replica: Replica, before: Pod, pod: Pod, now: float) -> None:
        """A new process cannot join an engine that has served, so liveness is to restart the whole group."""
        known, leaving = replica.exit, replica.after_drain is AfterDrain.RESTART and replica.evacuate
        if leaving or replica.state is State.RESTARTING:
            return
        if not known and (name := groups.deleted_worker(before, pod)):
            reason = f"its worker {name} was deleted"
            self._pool.drain(replica, Flag.TERMINATING, AfterDrain.RESTART, reason, now, evacuate=True)
            return
        incomplete = groups.why_incomplete(pod)
        replica.exit = (
            known or groups.ended_process(before, pod) or (incomplete and f"cannot serve: {incomplete}")
        )
        if not replica.exit or (known and self._pool.following):
            return
        if replica.state in (*_RUNNING, State.ASLEEP):
            self._pool.move(replica, State.DOWN, f"its process {replica.exit}", now)
        elif not known:  # somebody took it out, so it is not restarted until they are done
            self._pool.evacuate(replica, f"its process {replica.exit}", now)

    def _renew(self, replica: Replica, pod: Pod, now: float) -> None:
        if replica.state in (State.DRAINING, State.RESTARTING, State.QUARANTINED):
            # Somebody took it out, and the kubelet does not overrule that.
            self._pool.readdress(replica, pod.url)
            return
        if replica.state is not State.DOWN:
            self._pool.move(replica, State.DOWN, "its container ended", now)
        self._pool.renew(replica, pod.url, "the kubelet started its container again", now)

    def _place(self, replica: Replica, pod: Pod) -> None:
        replica.node, replica.gpus = pod.node, self._gpus_of(pod)
        replica.workers = tuple(
            PodPlacement(each.name, each.node, self._gpus_of(each)) for each in pod.workers
        )

    def _gpus_of(self, pod: Pod) -> tuple[str, ...]:
        return self._gpus.get(pod.node or "", {}).get(pod.uid, ())


def _once_complete(pod: Pod) -> Pod:
    """A group has no address until all its workers run, so it gets no probe and no request before that."""
    return replace(pod, url="") if groups.why_incomplete(pod) else pod
