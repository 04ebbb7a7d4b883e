"""One request's failures: what they say about its replicas, and whether it may be what crashes them."""

from fleet.replica import State
from gateway.proxy.outliers import OutlierDetector, ReplicaFailure
from gateway.proxy.result import AttemptResult, Ending, Progress
from gateway.routing.reservation import ReplicaLoad, Reservation

_SILENT_S = 2.0
_REPLICA_FAULTS = {
    Ending.UNREACHABLE: "it could not be reached",
    Ending.BROKEN: "a connection to it broke",
    Ending.ENGINE_ERROR: "its engine reported an error",
    Ending.FLOODED: "it was cut off",
}


class FailureHistory:
    def __init__(self, outliers: OutlierDetector, reservation: Reservation) -> None:
        self._outliers, self._reservation = outliers, reservation
        self._failures: list[ReplicaFailure] = []
        self._crashes: list[ReplicaFailure] = []
        self._long_answers: list[ReplicaFailure] = []  # where it was cut off at a limit, after streaming well
        self._error_counted = False
        self._excused_by_prefill = False

    @property
    def crashes(self) -> list[ReplicaFailure]:
        """The deaths and hangs that this request may have caused."""
        return [crash for crash in self._crashes if not crash.false_alarm]

    @property
    def is_sole_suspect(self) -> bool:
        """No other request was there at each of those crashes. Other gateways' cannot be told apart."""
        crashes = self.crashes
        if all(crash.had_other_gateways_requests for crash in crashes):
            return False
        return frozenset.intersection(*(crash.requests for crash in crashes)) == {self._reservation}

    def record(self, result: AttemptResult, load: ReplicaLoad, now: float) -> None:
        ending = result.ending
        if ending is Ending.TAKEN_OUT:
            self.record_silence(load, result.progress, now)
        elif ending in _REPLICA_FAULTS and not self._repeats_false_alarm(ending, load):
            reason = f"{_REPLICA_FAULTS[ending]}: {result.detail}"
            self._failures.append(failure := self._outliers.record_failure(load.replica, reason, now))
            if ending in (Ending.BROKEN, Ending.ENGINE_ERROR):
                self._record_crash(failure, result.progress)
            elif ending is Ending.FLOODED and result.progress is Progress.STREAMED:
                self._long_answers.append(failure)
        elif _is_server_error(result) and not self._error_counted:
            self._error_counted = True  # or one request's retries would take a replica out
            if errors := self._outliers.record_error(load, now):
                self._failures.append(errors)

    def record_silence(self, load: ReplicaLoad, progress: Progress, now: float) -> None:
        """A replica that has fallen silent may have been hung by any request that it holds."""
        if now - load.last_life > _SILENT_S and not load.replica.healthy:
            self._record_crash(self._outliers.current_failure(load.replica), progress)

    def answered_by(self, load: ReplicaLoad, now: float) -> None:
        """The request can be answered, so the other replicas that failed it were at fault.

        That does not follow for a long answer, of which this replica has only the rest to send.
        """
        for failure in self._failures:
            if failure.replica is not load.replica and failure not in self._long_answers:
                self._outliers.confirm(failure, now)

    def _repeats_false_alarm(self, ending: Ending, load: ReplicaLoad) -> bool:
        """The replica passed a probe after failing this request, so the request is the likelier cause."""
        again = any(failure.replica is load.replica and failure.false_alarm for failure in self._failures)
        return again and ending is not Ending.UNREACHABLE

    def _record_crash(self, failure: ReplicaFailure, progress: Progress) -> None:
        """A request that crashes replicas does so at the same point each time.

        So one that has got further since the last crash did not cause that one. Passing the prefill is
        weaker evidence than new tokens, since a crash may come later in an answer, and is accepted once.
        """
        drained = failure.replica.state is State.DRAINING
        if drained or failure in self._crashes or self._reservation not in failure.requests:
            return
        if progress is Progress.STREAMED:
            self._crashes.clear()
        elif progress is Progress.PREFILLED and self.crashes and not self._excused_by_prefill:
            self._excused_by_prefill = True
            self._crashes.clear()
        self._crashes.append(failure)


def _is_server_error(result: AttemptResult) -> bool:
    """A 429 or a 503 says only that the replica is full."""
    return result.ending is Ending.ERROR and result.status not in (429, 503)
