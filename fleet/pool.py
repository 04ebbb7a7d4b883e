"""One model's replicas. Every change of state goes through here, so each is journalled and seen.

Callers decide and then await, so a stale decision is normal: a change that the replica's present state
forbids returns False, and is not an error.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from fleet.demand import Demand
from fleet.endpoint import Endpoint, Role
from fleet.flags import HEALTH_FLAGS, AfterDrain, Flag, FlagDetail
from fleet.journal import Journal
from fleet.replica import TRANSITIONS, Replica, State
from fleet.versions import Versions
from model_units.on_time import OnTimeTarget

RUNNING = (State.READY, State.SUSPECT, State.DRAINING)
_MOOT_ONCE_STOPPED = (AfterDrain.RESTART, AfterDrain.SLEEP)


@dataclass(eq=False)
class Pool:
    model: str
    endpoint: Endpoint
    journal: Journal
    max_num_seqs: int = 256
    max_loras: int = 1  # for a replica that does not tell its own
    role: Role = "decode"  # a model's prefill replicas are a pool of their own
    replicas: dict[str, Replica] = field(default_factory=dict)
    demand: Demand = field(default_factory=Demand)
    demand_elsewhere: Demand = field(default_factory=Demand)  # the other gateways' sum
    on_time: OnTimeTarget = field(default_factory=OnTimeTarget)
    desired: int = 0
    paused: bool = False  # decisions are journalled and nothing is touched
    leading: bool = True  # of several gateways, only the leader changes the fleet
    following: bool = False  # another gateway judges the replicas and journals them, and this one copies
    watchers: list[Callable[[Replica], None]] = field(default_factory=list)
    """Called, without awaiting, after a replica is added, removed or changes state, and on `notify`."""

    # The owner is `rollouts`.
    rolls_out: bool = False  # the config has `rollout`
    versions: Versions = field(default_factory=Versions)
    # The owner is the provider.
    target_version: str | None = None  # what the config or the platform now asks for, where that is one
    failed_versions: dict[str, str] = field(default_factory=dict)  # why each did not come up
    platform_surge: int | None = None  # replicas that a platform adds while it replaces a version by itself
    # The owner is the autoscaler.
    next_version: str | None = None  # of the replicas that it starts, while there are several versions

    def slots(self, replica: Replica | None = None) -> int:
        """The sequences that clients may hold on one rank of a replica: all but one, which is the probe's."""
        return max(1, ((replica and replica.max_num_seqs) or self.max_num_seqs) - 1)

    def in_state(self, *states: State) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.state in states]

    def add(self, replica: Replica, reason: str) -> None:
        replica.reason, replica.since = reason, replica.started_at
        self.replicas[replica.id] = replica
        self._announce(replica, replica.state, reason)

    def remove(self, replica: Replica, reason: str, now: float) -> None:
        if self._has(replica):
            del self.replicas[replica.id]
            replica.phase = replica.state = State.DOWN
            replica.reason, replica.since, replica.evacuate = reason, now, False
            self._announce(replica, "removed", reason)

    def move(self, replica: Replica, phase: State, reason: str, now: float, **evidence: object) -> bool:
        """Changes the phase of a replica's process, which ends what was known of its health."""
        if not self._has(replica) or phase not in TRANSITIONS[replica.state]:
            return False
        stopped = phase not in (State.STARTING, State.READY)
        replica.phase = phase
        replica.flags = {
            flag: detail
            for flag, detail in replica.flags.items()
            if flag not in HEALTH_FLAGS and not (stopped and detail.after_drain in _MOOT_ONCE_STOPPED)
        }
        if phase is State.READY and replica.ready_at is None:
            replica.ready_at = now
        _derive_state(replica, reason, draining=False)
        replica.since = now
        self._announce(replica, replica.state, replica.reason, **evidence)
        return True

    def suspect(self, replica: Replica, flag: Flag, reason: str, now: float, **evidence: object) -> bool:
        """Sets one of the health flags. Only evidence of life from now on can clear it."""
        if not self._has(replica) or replica.state not in RUNNING or flag in replica.flags:
            return False
        was_healthy, evacuated = replica.healthy, replica.evacuate
        replica.flags[flag] = FlagDetail(reason)
        _derive_state(replica, reason, replica.state is State.DRAINING)
        if was_healthy:
            replica.since = now
        if was_healthy or replica.evacuate != evacuated:
            replica.reason = reason
            self._announce(replica, replica.state, reason, **evidence)
        return True

    def spare_ranks(self, replica: Replica, dp_ranks: tuple[int, ...]) -> None:
        """Keeps these ranks of a hung replica in rotation."""
        hung = replica.flags.get(Flag.HUNG)
        if hung is not None and hung.spared_ranks != dp_ranks:
            replica.flags[Flag.HUNG] = replace(hung, spared_ranks=dp_ranks)
            self.notify(replica)

    def notify(self, replica: Replica) -> None:
        """Tells the watchers of a change that is not one of state, such as in its number of ranks."""
        for watcher in self.watchers:
            watcher(replica)

    def eject(self, replica: Replica, reason: str, now: float) -> None:
        """Keeps it out of this gateway's rotation, through restarts too, until the flag is cleared."""
        if self._has(replica):
            replica.flags[Flag.EJECTED] = FlagDetail(reason)
            self._update(replica, reason, now)

    def drain(
        self, replica: Replica, flag: Flag, then: AfterDrain, reason: str, now: float, evacuate: bool = False
    ) -> bool:
        """Stops new traffic. On a replica that is draining already, this plan comes before the earlier."""
        if not self._has(replica) or replica.state is State.QUARANTINED:
            return False
        if replica.state is not State.DRAINING:
            replica.since = now
        replica.flags.pop(flag, None)
        replica.flags[flag] = FlagDetail(reason, then, evacuate)
        _derive_state(replica, reason, draining=True)
        self._announce(replica, State.DRAINING, reason)
        return True

    def evacuate(self, replica: Replica, reason: str, now: float) -> None:
        """Has a draining replica's answers move now. The drain stays whose it was."""
        if replica.state is State.DRAINING:
            self.drain(replica, replica.drains[-1], replica.after_drain, reason, now, evacuate=True)

    def clear(self, replica: Replica, flag: Flag, reason: str, now: float) -> None:
        if self._has(replica) and replica.flags.pop(flag, None) is not None:
            self._update(replica, reason, now)

    def end_drains(self, replica: Replica, flags: Iterable[Flag], reason: str, now: float) -> None:
        """A replica is not probed while it is drained, so it must pass a probe before it serves again."""
        if self._has(replica):
            for flag in flags:
                replica.flags.pop(flag, None)
            if replica.state is State.DRAINING and replica.phase is State.READY and not replica.drains:
                self.move(replica, State.STARTING, reason, now)
            else:
                self._update(replica, reason, now)

    def copy(
        self,
        replica: Replica,
        phase: State,
        flags: Mapping[Flag, FlagDetail],
        draining: bool,
        reason: str,
        now: float,
    ) -> None:
        """Takes another gateway's view, whatever steps were missed. An ejection is each gateway's own."""
        ejection = replica.flags.get(Flag.EJECTED)
        replica.phase, replica.flags = phase, dict(flags) | ({Flag.EJECTED: ejection} if ejection else {})
        _derive_state(replica, reason, draining)
        replica.since = now
        self._announce(replica, replica.state, replica.reason)

    def locate(self, replica: Replica, url: str, reason: str, now: float) -> None:
        """A replica that was waiting for a machine has an address at last, so its loading begins now."""
        replica.url = url
        if replica.state is State.STARTING:
            replica.reason, replica.since = reason, now
            self._announce(replica, State.STARTING, reason)

    def explain_start(self, replica: Replica, reason: str) -> None:
        """Shows what holds up a replica that is starting. It is not journalled."""
        if replica.state is State.STARTING:
            replica.reason = reason

    def readdress(self, replica: Replica, url: str) -> None:
        """The platform restarted a replica that is out of service. It stays out, and has to load again."""
        replica.url, replica.ready_at = url, None

    def renew(self, replica: Replica, url: str, reason: str, now: float) -> None:
        """A new process has taken the replica's place."""
        replica.url, replica.started_at = url, now
        replica.restarts += 1
        replica.ready_at = None
        replica.forget_process()
        self.move(replica, State.STARTING, reason, now)

    def _has(self, replica: Replica) -> bool:
        return self.replicas.get(replica.id) is replica

    def _update(self, replica: Replica, reason: str, now: float) -> None:
        """Announces a change of flags, if it changes the state or what follows a drain."""
        before, old_reason = (replica.state, replica.after_drain, replica.evacuate), replica.reason
        _derive_state(replica, reason, replica.state is State.DRAINING)
        if (replica.state, replica.after_drain, replica.evacuate) != before:
            replica.since = now
            self._announce(replica, replica.state, replica.reason)
        elif replica.state is replica.phase:
            replica.reason = old_reason

    def _announce(self, replica: Replica, kind: str, reason: str, **evidence: object) -> None:
        if not self.following:
            self.journal.record(str(kind), reason, model=self.model, replica=replica.id, **evidence)
        self.notify(replica)


def _derive_state(replica: Replica, reason: str, draining: bool) -> None:
    """A process that is not serving shows its phase, unless it was drained in that phase (`draining`).

    A replica that its flags keep out shows the newest flag's reason, and any other shows `reason`.
    """
    details = list(replica.flags.values())
    drains = [detail for detail in details if detail.after_drain]
    if ordered_restart := replica.flags.get(Flag.OPERATOR_RESTART):
        drains.append(ordered_restart)  # no later drain postpones it
    serving = replica.phase is State.READY
    if drains and (serving or draining):
        replica.state, replica.reason = State.DRAINING, drains[-1].reason
    elif details and serving:
        replica.state, replica.reason = State.SUSPECT, details[-1].reason
    else:
        replica.state, replica.reason = replica.phase, reason
    replica.after_drain = (drains and drains[-1].after_drain) or AfterDrain.STAY
    hurried = replica.failed_health_check or any(detail.evacuate for detail in drains)
    replica.evacuate = replica.state is State.DRAINING and hurried
