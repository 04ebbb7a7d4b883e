"""Takes replicas out of rotation for the errors that requests meet on them.

There are two steps. A broken connection, or a run of errors, makes a replica suspect until it answers a
probe. A replica that keeps failing is also ejected, for longer each time. Only confirmed failures count
toward that, so that a client whose requests fail everywhere ejects nothing.
"""

import math
from dataclasses import dataclass

from fleet.flags import Flag
from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.routing.router import Router

_ERRORS_TO_SUSPECT = 3
_MAX_EJECTED_SHARE = 0.5
_BASE_EJECTION_S = 5.0
_MOST_FAILURES_COUNTED = 8  # so the longest ejection is 320 s
_FORGIVEN_AFTER_S = 60.0  # each such time in rotation takes one failure off the count
_STOPPED = (State.DOWN, State.RESTARTING, State.QUARANTINED)


@dataclass(slots=True, eq=False)
class ReplicaFailure:
    """One time that a replica failed, or seemed to."""

    replica: Replica
    requests: frozenset[Reservation]  # those that it held when the first of them noticed
    had_other_gateways_requests: bool
    confirmed: bool = False  # it stopped, or another replica answered a request that it had failed
    stopped: bool = False
    false_alarm: bool = False  # it came back without having stopped


class OutlierDetector:
    def __init__(self, pool: Pool, router: Router) -> None:
        self._pool, self._router = pool, router
        self._errors: dict[ReplicaLoad, tuple[int, float]] = {}  # how many in a row, and when the last was
        self._failures: dict[Replica, ReplicaFailure] = {}
        self._healthy_since: dict[Replica, float] = {}  # of those that have failures counted
        pool.watchers.append(self._replica_changed)

    def record_success(self, load: ReplicaLoad) -> None:
        if self._errors:
            self._errors.pop(load, None)

    def record_error(self, load: ReplicaLoad, now: float) -> ReplicaFailure | None:
        """One 5xx may be the request's doing. Those of several requests in a row are the replica's."""
        count, last_at = self._errors.pop(load, (0, now))
        count = 1 if load.first_token_at > last_at else count + 1  # a stream that began is a success too
        if count >= _ERRORS_TO_SUSPECT and load.replica.healthy and self._may_take_out(load.replica):
            return self.record_failure(
                load.replica, f"it answered {count} requests in a row with errors", now
            )
        if load.replica in self._router.loads:
            self._errors[load] = count, now
        return None

    def record_failure(self, replica: Replica, reason: str, now: float) -> ReplicaFailure:
        """It may be dead, so no cap applies. A replica that is not dead is back after one probe."""
        failure = self.current_failure(replica)
        if replica.state is not State.SUSPECT or replica.healthy:
            evidence = {"cause": "exit", "silent_s": 0.0, "inflight": replica.inflight}
            self._pool.suspect(replica, Flag.ERRORS, reason, now, **evidence)
        return failure

    def current_failure(self, replica: Replica) -> ReplicaFailure:
        """The replica's present one, which begins now if there is none."""
        failure = self._failures.get(replica)
        if failure is None:
            held = [each for load in self._router.loads.get(replica, ()) for each in load.reservations]
            failure = ReplicaFailure(replica, frozenset(held), replica.inflight_elsewhere > 0)
        if replica in self._router.loads:
            self._failures[replica] = failure
        return failure

    def confirm(self, failure: ReplicaFailure, now: float) -> None:
        replica = failure.replica
        if failure.confirmed or replica not in self._router.loads:
            return
        failure.confirmed = True
        before, replica.failures = replica.failures, min(replica.failures + 1, _MOST_FAILURES_COUNTED)
        self._healthy_since[replica] = now
        if replica.failures < 2:
            return
        reason = f"it keeps failing ({replica.failures} times lately)"
        if Flag.EJECTED in replica.flags or self._may_take_out(replica):
            reason += f", so it is held out until it has been healthy for {_ejection_s(replica):.0f} s"
            self._pool.eject(replica, reason, now)
        elif replica.failures == before:
            return
        else:
            reason += ", but too few others are ready for it to be held out"
        self._pool.journal.record("alert", reason, self._pool.model, replica.id, alert="replica_flapping")

    def tick(self, now: float) -> None:
        for replica in sorted(self._healthy_since, key=lambda replica: replica.failures):
            healthy_s = now - self._healthy_since[replica]
            if not replica.healthy:
                self._healthy_since[replica] = now
            elif Flag.EJECTED in replica.flags:
                if reason := self._why_return(replica, healthy_s):
                    self._healthy_since[replica] = now
                    self._pool.clear(replica, Flag.EJECTED, reason, now)
            elif healthy_s >= _FORGIVEN_AFTER_S:
                replica.failures -= 1
                self._healthy_since[replica] = now
                if not replica.failures:
                    del self._healthy_since[replica]

    def _why_return(self, replica: Replica, healthy_s: float) -> str | None:
        """An unsteady replica is better than none, and better than a queue."""
        demand = self._pool.demand
        if healthy_s >= _ejection_s(replica):
            return f"it has been healthy for {healthy_s:.0f} s"
        if not self._router.ready:
            return "no other replica is ready"
        if healthy_s >= _BASE_EJECTION_S and demand.queued > demand.queued_batch:
            return "requests are waiting for room"
        return None

    def _may_take_out(self, replica: Replica) -> bool:
        others = [other for other in self._pool.replicas.values() if other is not replica]
        out = sum(Flag.EJECTED in other.flags or Flag.ERRORS in other.flags for other in others)
        ready = sum(other.state is State.READY for other in others)
        return ready > 0 and out < math.ceil((1 + out + ready) * _MAX_EJECTED_SHARE)

    def _replica_changed(self, replica: Replica) -> None:
        failure = self._failures.get(replica)
        if replica not in self._router.loads:
            self._forget(replica)
        elif replica.healthy or replica.state is State.STARTING:
            if failure is not None:
                failure.false_alarm = not failure.stopped
                del self._failures[replica]
        elif replica.state is State.SUSPECT or (replica.state is State.DOWN and replica.ready_at is not None):
            failure = self.current_failure(replica)
        if failure is not None and replica.state in _STOPPED:
            failure.stopped = True
            self.confirm(failure, replica.since)

    def _forget(self, replica: Replica) -> None:
        self._failures.pop(replica, None)
        self._errors = {load: run for load, run in self._errors.items() if load.replica is not replica}
        self._healthy_since.pop(replica, None)


def _ejection_s(replica: Replica) -> float:
    return _BASE_EJECTION_S * 2.0 ** (replica.failures - 2)
