"""What a gateway's clients got in one scenario."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from loadtests.load.answer_checks import exact_flaw
from loadtests.load.reply import ReceivedResponse

COLUMNS = (
    "Gateway",
    "Fault",
    "On the replica",
    "Whole",
    "Lost",
    "Lost silently",
    "Longest pause",
    "New: lost",
    "Late: to the replica",
)


@dataclass(frozen=True, slots=True)
class DrillScore:
    gateway: str
    fault: str
    on_replica: int  # sequences on the faulty replica when the fault struck
    whole: int  # of the answers then in flight, on any replica
    lost: int
    lost_silently: int  # those of the lost for which an SDK would have raised nothing
    longest_pause_s: float | None  # in a whole answer
    new_sent: int  # after the fault
    new_lost: int
    late_sent: int  # those of the new that were sent after the grace period
    late_to_replica: int | None  # None when the replica is dead
    flaws: dict[str, int]
    examples: dict[str, str]

    def cells(self) -> list[str]:
        return [
            self.gateway,
            self.fault,
            *(f"{count:,}" for count in (self.on_replica, self.whole, self.lost, self.lost_silently)),
            "-" if self.longest_pause_s is None else f"{self.longest_pause_s:.2f} s",
            f"{self.new_lost} of {self.new_sent}",
            "-" if self.late_to_replica is None else f"{self.late_to_replica} of {self.late_sent}",
        ]


@dataclass(frozen=True, slots=True)
class DrillObservation:
    fault_at: float
    on_replica: int
    in_flight: list[ReceivedResponse]
    early: list[ReceivedResponse]
    late: list[ReceivedResponse]
    late_to_replica: int | None


def score(gateway: str, fault: str, seen: DrillObservation) -> DrillScore:
    """Checks every answer token by token. It takes a while, so it waits until all have ended."""
    judged = [(reply, exact_flaw(reply)) for reply in seen.in_flight]
    lost = [flaw for _, flaw in judged if flaw]
    new_lost = [flaw for flaw in map(exact_flaw, seen.early + seen.late) if flaw]
    pauses = [
        later - earlier
        for reply, flaw in judged
        if not flaw and reply.token_times
        for earlier, later in pairwise([*reply.token_times, reply.ended_at])
        if later > seen.fault_at
    ]
    return DrillScore(
        gateway=gateway,
        fault=fault,
        on_replica=seen.on_replica,
        whole=len(judged) - len(lost),
        lost=len(lost),
        lost_silently=sum(flaw.silent for flaw in lost),
        longest_pause_s=max(pauses, default=None),
        new_sent=len(seen.early) + len(seen.late),
        new_lost=len(new_lost),
        late_sent=len(seen.late),
        late_to_replica=seen.late_to_replica,
        flaws=dict(Counter(flaw.kind for flaw in lost + new_lost)),
        examples={flaw.kind: flaw.detail for flaw in new_lost + lost},
    )
