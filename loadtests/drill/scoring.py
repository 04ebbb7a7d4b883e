"""What a gateway's clients got in one scenario."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from loadtests.drill.shapes import PLAIN, DeploymentShape
from loadtests.engine import Options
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
    "Healthy: taken out",
)
PREFILL_COLUMNS = ("Remote prefills", "Left pinned")


@dataclass(frozen=True, slots=True)
class DrillScore:
    gateway: str
    fault: str
    on_replica: int  # sequences on the faulty replica, or rank, when the fault struck
    whole: int  # of the answers then in flight, on any replica
    lost: int
    lost_silently: int  # those of the lost for which an SDK would have raised nothing
    longest_pause_s: float | None  # in a whole stream, or from the fault to its first token
    new_sent: int  # after the fault
    new_lost: int
    late_sent: int  # those of the new that were sent after the grace period
    late_to_replica: int | None  # None when the replica is dead
    flaws: dict[str, int]
    examples: dict[str, str]
    shape: str
    healthy_taken_out: dict[str, str] | None  # URL → the gateway's reason. None when that is not known.
    remote_prefills: int | None  # None without prefill replicas
    left_pinned: int | None

    @property
    def failures(self) -> list[str]:
        found = {
            "answers were lost": self.lost or self.new_lost,
            "healthy replicas were taken out": self.healthy_taken_out,
            "blocks were left pinned": self.left_pinned,
            "no prefill replica was used": self.remote_prefills == 0,
        }
        return [failure for failure, happened in found.items() if happened]

    def cells(self) -> list[str]:
        return [
            self.gateway,
            self.fault,
            *(f"{count:,}" for count in (self.on_replica, self.whole, self.lost, self.lost_silently)),
            "-" if self.longest_pause_s is None else f"{self.longest_pause_s:.2f} s",
            f"{self.new_lost} of {self.new_sent}",
            "-" if self.late_to_replica is None else f"{self.late_to_replica} of {self.late_sent}",
            "-" if self.healthy_taken_out is None else str(len(self.healthy_taken_out)),
            *(f"{count:,}" for count in (self.remote_prefills, self.left_pinned) if count is not None),
        ]


@dataclass(frozen=True, slots=True)
class DrillObservation:
    fault_at: float
    on_replica: int
    in_flight: list[ReceivedResponse]
    early: list[ReceivedResponse]
    late: list[ReceivedResponse]
    late_to_replica: int | None
    healthy: Sequence[str] = ()  # the URLs of the replicas that nothing struck
    remote_prefills: int = 0
    left_pinned: int = 0  # prompts on healthy prefill replicas: pinned at the end, or until their lease ended


def score(
    gateway: str,
    fault: str,
    seen: DrillObservation,
    shape: DeploymentShape = PLAIN,
    ejected: Mapping[str, str] | None = None,
) -> DrillScore:
    """Checks every answer token by token. It takes a while, so it waits until all have ended."""
    weights = Options(lora_modules=shape.adapters)
    judged = [(reply, exact_flaw(reply, weights)) for reply in seen.in_flight]
    lost = [flaw for _, flaw in judged if flaw]
    new_lost = [flaw for flaw in (exact_flaw(reply, weights) for reply in seen.early + seen.late) if flaw]
    pauses = [
        later - earlier
        for reply, flaw in judged
        if not flaw and reply.token_times and reply.body.get("stream")
        for earlier, later in pairwise(
            [min(seen.fault_at, reply.token_times[0]), *reply.token_times, reply.ended_at]
        )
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
        shape=shape.name,
        healthy_taken_out=None
        if ejected is None
        else {url: ejected[url] for url in seen.healthy if url in ejected},
        remote_prefills=seen.remote_prefills if shape.prefill_replicas else None,
        left_pinned=seen.left_pinned if shape.prefill_replicas else None,
    )
