"""Which replicas to take back, wake, start or drain, to bring a pool to a size."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from fleet.replica import AfterDrain, Replica, State

# A shrink gives up first what serves least. A restarting replica is liveness's until it is back.
_SHED_FIRST = {State.DOWN: 0, State.STARTING: 1, State.SUSPECT: 2}


@dataclass(frozen=True, slots=True)
class Roster:
    """A pool's replicas, by what they are to the autoscaler."""

    ready: list[Replica]
    coming: list[Replica]  # starting, or in liveness's care and expected back
    leaving: list[Replica]  # drained by the autoscaler, which can take them back
    asleep: list[Replica]
    withheld: list[Replica]  # out of service for someone else's reason, or already being ended

    @classmethod
    def of(cls, replicas: Iterable[Replica], busy: Iterable[Replica] = ()) -> "Roster":
        """`busy` are being ended or put to sleep, which cannot be undone halfway."""
        roster, untouchable = cls([], [], [], [], []), set(busy)
        for replica in replicas:
            if replica in untouchable:
                roster.withheld.append(replica)
            elif replica.state is State.READY:  # nearly all are, and a large fleet is sorted often
                roster.ready.append(replica)
            elif replica.state is State.DRAINING and replica.after_drain is not AfterDrain.RESTART:
                (roster.withheld if replica.after_drain is AfterDrain.STAY else roster.leaving).append(
                    replica
                )
            elif replica.state is State.QUARANTINED:
                roster.withheld.append(replica)
            elif replica.state is State.ASLEEP:
                roster.asleep.append(replica)
            else:
                roster.coming.append(replica)
        return roster

    @property
    def active(self) -> int:
        return len(self.ready) + len(self.coming)

    @property
    def total(self) -> int:
        return self.active + len(self.leaving) + len(self.asleep) + len(self.withheld)


@dataclass(frozen=True, slots=True)
class Plan:
    take_back: tuple[Replica, ...] = ()
    wake: tuple[Replica, ...] = ()
    start: int = 0
    drain: tuple[Replica, ...] = ()
    short: int = 0  # replicas that are wanted and have no room


def plan(roster: Roster, target: int, room: int, removable: Container[Replica]) -> Plan:
    """Grows by the quickest means first. `room` is how many new replicas may start."""
    missing = target - roster.active
    if missing < 0:
        return Plan(drain=_to_shed(roster, target, removable))
    take_back = sorted(roster.leaving, key=lambda replica: -replica.inflight)[:missing]
    wake = roster.asleep[: missing - len(take_back)]
    new = missing - len(take_back) - len(wake)
    start = max(0, min(new, room))
    return Plan(tuple(take_back), tuple(wake), start, short=new - start)


def _to_shed(roster: Roster, target: int, removable: Container[Replica]) -> tuple[Replica, ...]:
    idle = sorted(
        (replica for replica in roster.coming if replica.state in _SHED_FIRST and replica in removable),
        key=lambda replica: (_SHED_FIRST[replica.state], -replica.started_at),
    )
    serving = sorted(
        (replica for replica in roster.ready if replica in removable),
        key=lambda replica: (
            replica.weight,
            replica.inflight + replica.inflight_elsewhere,
            -replica.started_at,
        ),
    )
    return (*idle[: roster.active - target], *serving[: max(0, len(roster.ready) - target)])
