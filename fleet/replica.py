"""One replica: its state, the work that it holds, and what has been learned about it.

Every time here is on the monotonic clock, or on a simulation's.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from fleet.adapters import ReplicaAdapters
from fleet.flags import HEALTH_FLAGS, AfterDrain, Flag, FlagDetail
from fleet.traits import Pace, Traits


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    SUSPECT = "suspect"
    RESTARTING = "restarting"
    DRAINING = "draining"
    ASLEEP = "asleep"
    QUARANTINED = "quarantined"
    DOWN = "down"


_OUT = {State.RESTARTING, State.QUARANTINED, State.DOWN}

TRANSITIONS: dict[State, set[State]] = {
    State.STARTING: {State.READY} | _OUT,
    State.READY: _OUT,
    State.SUSPECT: {State.READY} | _OUT,
    State.DRAINING: {State.STARTING, State.ASLEEP} | _OUT,
    State.ASLEEP: {State.STARTING} | _OUT,
    State.DOWN: {State.READY, State.STARTING} | _OUT,
    State.RESTARTING: {State.STARTING} | _OUT,
    State.QUARANTINED: {State.STARTING, State.RESTARTING},
}
"""The phases that a replica may enter from each state. Suspect and draining come from flags instead."""


@dataclass(frozen=True, slots=True)
class PodPlacement:
    pod: str
    node: str | None
    gpus: tuple[str, ...]


class Work:
    """One request on one replica. The gateway writes it; liveness reads it."""

    def __init__(
        self,
        prompt_tokens: int,
        sequences: int,
        units: float,
        sent_at: float,
        first_token_at: float | None = None,
    ) -> None:
        self.prompt_tokens, self.sequences, self.units = prompt_tokens, sequences, units
        self.sent_at, self.first_token_at = sent_at, first_token_at
        self.dp_rank: int | None = None  # the one that it was sent to, where one can be named


@dataclass(slots=True, eq=False)
class Replica:
    """Each group of fields has one owner, which alone writes it. A gateway that follows another's health
    checks copies that gateway's values in the owner's place.
    """

    # Which process it is. The owner is its provider.
    id: str
    url: str  # empty while it waits for a machine
    version: str
    started_at: float
    node: str | None = None
    gpus: tuple[str, ...] = ()
    gpu_type: str = ""  # one of `gpus.types`, where its provider chose it
    capacity: float = 1.0  # the speed of each of its ranks, against what the model's costs describe
    max_num_seqs: int | None = None  # where it differs from the model's
    restarts: int = 0
    exit: str | None = None  # how its process ended, once it has
    workers: tuple[PodPlacement, ...] = ()  # its other pods, where it is a group of them

    # Its state. The owner is `Pool`.
    phase: State = State.STARTING  # of its process
    flags: dict[Flag, FlagDetail] = field(default_factory=dict)  # oldest first
    ready_at: float | None = None  # when this start first served
    # `Pool` derives these from the phase and the flags.
    state: State = State.STARTING
    reason: str = "starting"
    since: float = 0.0
    after_drain: AfterDrain = AfterDrain.STAY
    evacuate: bool = False  # draining, and its answers should move now instead of finishing there

    # This gateway's requests on it. The owner is the gateway's `ReplicaLoad`.
    work: dict[Work, None] = field(default_factory=dict)  # an ordered set, oldest first
    inflight: int = 0  # sequences
    units: float = 0.0

    # The owner is the gateway's `OutlierDetector`.
    failures: int = 0  # lately

    # The owner is `gateway.adapters`.
    adapters: ReplicaAdapters = field(default_factory=ReplicaAdapters)

    # Other gateways' requests on it. The owner is `tidegate.peers`.
    inflight_elsewhere: int = 0
    units_elsewhere: float = 0.0
    open_elsewhere: bool = False  # another gateway may yet send it work

    # What has been seen of it. Whoever sees something reports it, through the methods below.
    last_life: float = 0.0  # of any of its ranks
    rank_life: dict[int, float] = field(default_factory=dict)  # by data-parallel rank, where it has several
    odd_output_at: float | None = None  # when an answer last looked degenerate
    pace: Pace = field(default_factory=Pace)

    # What health checks have found. The owner is liveness.
    traits: Traits = field(default_factory=Traits)
    weight: float = 1.0  # under 1 while it is slower than its peers
    vouched_at: float = 0.0  # when the last known-answer check that it passed began
    answers_wrongly: bool = False  # it failed its last known-answer check
    api_blocked: bool = False  # silent, and /health is too: a heavy request may be the cause

    def saw_life(self, at: float, dp_rank: int | None = None) -> None:
        if at > self.last_life:
            self.last_life = at
        if dp_rank is not None and at > self.rank_life.get(dp_rank, 0.0):
            self.rank_life[dp_rank] = at

    def life_of(self, dp_rank: int | None) -> float:
        return self.last_life if dp_rank is None else self.rank_life.get(dp_rank, 0.0)

    def serves_on(self, dp_rank: int) -> bool:
        """It is ready, or is suspect only because other ranks of it are silent."""
        if self.state is State.READY:
            return True
        hung = self.flags.get(Flag.HUNG) if self.state is State.SUSPECT and len(self.flags) == 1 else None
        return hung is not None and dp_rank in hung.spared_ranks

    def saw_odd_output(self, at: float) -> None:
        """Liveness then checks its answers to known prompts."""
        self.odd_output_at = at

    def forget_process(self) -> None:
        """A new process has taken its place, so what was seen of the old one no longer holds."""
        self.exit = self.odd_output_at = None
        self.traits, self.pace, self.weight, self.api_blocked = Traits(), Pace(), 1.0, False
        self.answers_wrongly, self.rank_life = False, {}

    @property
    def healthy(self) -> bool:
        """Ready, or out of rotation only because it is ejected."""
        ejected_only = self.state is State.SUSPECT and HEALTH_FLAGS.isdisjoint(self.flags)
        return self.state is State.READY or ejected_only

    @property
    def drains(self) -> list[Flag]:
        """The flags that drain it. The last one decides what follows the drain."""
        return [flag for flag, detail in self.flags.items() if detail.after_drain]

    @property
    def failed_health_check(self) -> bool:
        return Flag.HUNG in self.flags or Flag.WRONG_ANSWERS in self.flags

    @property
    def idle(self) -> bool:
        return self.inflight == 0 and self.inflight_elsewhere == 0

    @property
    def empty(self) -> bool:
        """Idle, on news that is fresh enough to end it by."""
        return self.idle and not self.open_elsewhere
