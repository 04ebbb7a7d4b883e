"""One gateway checks the replicas' health. This copies their states from it on the others. No I/O."""

from collections.abc import Mapping

from fleet.flags import AfterDrain, Flag, FlagDetail
from fleet.pool import Pool
from fleet.replica import Replica, State
from tidegate.peers.membership import Peer
from tidegate.peers.messages import ReplicaStatus

_CATCH_UP_S = 1.0  # for the health checker to see what this gateway saw first
_IN_TRANSIT_S = 0.5  # tokens that left a replica before it broke arrive within this time
_IN_SERVICE = (State.READY, State.STARTING)
_DRAIN_FLAGS = {
    AfterDrain.STAY: Flag.OPERATOR,
    AfterDrain.REMOVE: Flag.SCALE_DOWN,
    AfterDrain.SLEEP: Flag.SCALE_DOWN,
    AfterDrain.RESTART: Flag.RESTART,
}


def status_of(replica: Replica) -> ReplicaStatus:
    return ReplicaStatus(*(getattr(replica, field) for field in ReplicaStatus.__struct_fields__))


def _phase_and_flags(status: ReplicaStatus) -> tuple[State, dict[Flag, FlagDetail]]:
    """From a gateway that sends only a state, the likeliest phase and flag behind that state."""
    if status.phase is not None:
        return status.phase, _without_ejection(status.flags)
    if status.state is State.SUSPECT:
        return State.READY, {Flag.HUNG: FlagDetail(status.reason)}
    if status.state is State.DRAINING:
        drain = FlagDetail(status.reason, status.after_drain, status.evacuate)
        return State.READY if status.ready_at else State.STARTING, {_DRAIN_FLAGS[status.after_drain]: drain}
    return status.state, {}


def _without_ejection(flags: dict[Flag, FlagDetail]) -> dict[Flag, FlagDetail]:
    return flags and {flag: detail for flag, detail in flags.items() if flag is not Flag.EJECTED}


class StatusFollower:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._copying = False
        self._seen_first: dict[Replica, None] = {}  # replicas whose state this gateway changed itself
        self._vouched: dict[Replica, float] = {}  # on the health checker's clock

    def on_replica_change(self, replica: Replica) -> None:
        """The pool calls it after each change of a replica."""
        self._seen_first.pop(replica, None)
        if self._pool.replicas.get(replica.id) is not replica:
            self._vouched.pop(replica, None)
        elif self._pool.following and not self._copying and replica.state is not State.STARTING:
            self._seen_first[replica] = None

    def copy(self, statuses: Mapping[str, ReplicaStatus], sender: Peer, now: float) -> None:
        self._copying = True
        for name, status in statuses.items():
            if (replica := self._pool.replicas.get(name)) and replica.url == status.url:
                self._copy_health(replica, status, sender)
                (phase, flags), draining = _phase_and_flags(status), status.state is State.DRAINING
                ours = replica.phase, _without_ejection(replica.flags), replica.state is State.DRAINING
                if ours != (phase, flags, draining) and not self._has_newer_evidence(
                    replica, phase, flags, now
                ):
                    self._pool.copy(replica, phase, flags, draining, status.reason, now)
        self._copying = False

    def take_over(self, now: float) -> None:
        """The last leader may have gone between ordering a restart and carrying it out."""
        for replica in self._pool.in_state(State.RESTARTING):
            reason = "the leader that was restarting it has gone"
            flags = replica.flags | {Flag.HUNG: FlagDetail(reason)}
            self._pool.copy(replica, State.READY, flags, False, reason, now)

    def _copy_health(self, replica: Replica, status: ReplicaStatus, sender: Peer) -> None:
        replica.weight, replica.api_blocked = status.weight, status.api_blocked
        replica.ready_at = status.ready_at and sender.to_local_time(status.ready_at)
        ranks_changed = replica.traits.dp_ranks != status.traits.dp_ranks
        replica.traits, replica.restarts = status.traits, status.restarts
        if ranks_changed:
            self._pool.notify(replica)
        replica.answers_wrongly = status.answers_wrongly
        if status.vouched_at != self._vouched.get(replica, 0.0):
            self._vouched[replica] = status.vouched_at
            replica.vouched_at = max(replica.vouched_at, sender.to_local_time(status.vouched_at))

    def _has_newer_evidence(
        self, replica: Replica, phase: State, flags: dict[Flag, FlagDetail], now: float
    ) -> bool:
        """This gateway may see a broken connection or a pod's deletion before the health checker does."""
        if replica not in self._seen_first or flags or phase not in _IN_SERVICE:
            return False
        if replica.state is State.SUSPECT and not replica.healthy:
            return phase is State.READY and replica.last_life < replica.since + _IN_TRANSIT_S
        return now - replica.since < _CATCH_UP_S
