"""Running totals for one model. Plain numbers, because a metrics library's locks cost more than a relay."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final, Protocol

from msgspec import Struct

BUCKETS_S: Final = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0)

# How a request ended. The gateway's own refusals and failures are counted by their codes.
OK: Final = "ok"
CLIENT_ERROR: Final = "client_error"
CLIENT_LEFT: Final = "client_left"
REPLICA_ERROR: Final = "replica_error"
DEFERRED: Final = "deferred"  # a line of a batch found no room, and will be sent again
# Any other outcome is a failure, so that a new kind of error cannot go uncounted.
CLIENTS_OWN: Final = (
    CLIENT_ERROR, CLIENT_LEFT, DEFERRED, "quota_exceeded", "rate_limit_exceeded", "poison_request",
    "slow_client",
)  # fmt: skip


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    total_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.total_s += seconds


@dataclass(slots=True)
class ModelStats:
    requests: dict[tuple[int, str], int] = field(default_factory=lambda: defaultdict(int))  # by rank, outcome
    moves: Counter[str] = field(default_factory=Counter)  # by cause
    rescued: int = 0  # ended whole, though a replica failed them
    lost: int = 0  # a replica failed them, and they ended in an error
    remote_prefills: Counter[str] = field(default_factory=Counter)  # by outcome
    overflowed: int = 0
    fell_back: int = 0  # passed to another model, whose totals count how they ended
    first_token: Histogram = field(default_factory=Histogram)
    queue_wait: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)


class RequestReport(Struct, frozen=True, gc=False):
    """One request that has ended, for logs and traces. It holds none of its text."""

    request_id: str
    traceparent: str | None
    route: str
    model: str
    tenant: str
    priority: str
    outcome: str
    replica: str | None
    moves: int
    input_tokens: int
    output_tokens: int
    units: float
    queued_s: float
    first_token_s: float | None
    duration_s: float


class RequestObserver(Protocol):
    def wants(self, troubled: bool) -> bool:
        """Asked first, since a report costs too much to make for nobody. Trouble is a failure or a move."""

    def observe(self, report: RequestReport) -> None: ...
