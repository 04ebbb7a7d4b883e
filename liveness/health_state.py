"""The probes that were sent to one replica's process, and their results."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from fleet.known_answer import KnownAnswers
from fleet.replica import Replica, Work
from liveness.detection.silence import Silence
from liveness.probes.progress import Progress, engines_that_rose, fewest_generated

NEVER = -math.inf
_FRESH_SCRAPE_S = 10.0
_SAME_LIFE_S = 2.0  # between two signs of life, more than this is a silence, and not time spent working
# This many generated tokens may be only an earlier gateway's probes, sent before kernels were compiled.
_FIRST_PROBES_TOKENS = 8


def hides_ranks(replica: Replica) -> bool:
    """It has several data-parallel ranks, and a request cannot name one."""
    return replica.traits.dp_ranks > 1 and not replica.traits.takes_dp_rank


class ProbeOutcome(Enum):
    ANSWERED = auto()
    REJECTED = auto()  # a 4xx, or an untrusted certificate: the gateway's config is at fault
    FAILED = auto()  # a 5xx, or a broken reply
    SILENT = auto()  # it took the connection and said nothing in time
    REFUSED = auto()  # nothing listens on its port
    UNREACHABLE = auto()  # no connection was made, which may be the gateway's own network


@dataclass(slots=True)
class ProbeTimer:
    """When one kind of probe was last sent. At most one of a kind is in flight."""

    in_flight: bool = False
    sent_at: float = NEVER

    def due(self, every_s: float, now: float) -> bool:
        return not self.in_flight and now - self.sent_at >= every_s


@dataclass(slots=True)
class AnswerCheck:
    """The results of one process's known-answer checks."""

    passed: KnownAnswers | None = None
    latest: KnownAnswers | None = None
    fault: str | None = None
    failures: int = 0  # in a row
    taken_at: float = NEVER
    took_s: float = 0.0
    tried_at: float = NEVER

    def start(self, now: float) -> None:
        self.tried_at = now

    def record(self, answers: KnownAnswers, fault: str | None, now: float) -> None:
        self.latest, self.fault, self.taken_at = answers, fault, self.tried_at
        # The quickest check is kept, since the others include waiting for clients' work.
        self.took_s = min(self.took_s or math.inf, now - self.tried_at)
        self.failures = self.failures + 1 if fault else 0
        if not fault:
            self.passed = answers


@dataclass(slots=True, eq=False)
class HealthState:
    """Each group of fields is written by the one file that its comment names. A test checks that."""

    started_at: float  # of the process that this describes

    # probes/schedule.py. Probes, checks and surveys take turns in the one reserved slot.
    slot: ProbeTimer = field(default_factory=ProbeTimer)
    ping: ProbeTimer = field(default_factory=ProbeTimer)
    scrape: ProbeTimer = field(default_factory=ProbeTimer)
    rank_probes: dict[int, ProbeTimer] = field(default_factory=lambda: defaultdict(ProbeTimer))

    # This file, in the `record_` methods.
    outcome: ProbeOutcome | None = None  # of the last request in the slot
    detail: str = ""
    proven_at: float = NEVER  # when the last probe to be answered was sent
    rejected_at: float = NEVER
    ping_outcome: ProbeOutcome | None = None
    healthy_since: float = math.inf  # /health has said 200 from then on
    heard_at: float = NEVER  # any reply at all, which shows that the network works
    progress: Progress = field(default_factory=dict)
    progress_at: float = NEVER
    unscraped_s: float = 0.0  # for how long it has been seen to work since then
    noted_life_at: float = NEVER  # up to which that is counted
    rescraped_at: float = NEVER  # when its metrics came back, after too long a time without them

    # probes/prober.py.
    slot_pause_s: float = 0.0  # how long the probe may hold the engine up for another reason
    compiling: bool = False  # it has answered nothing since the first request for logprobs

    # probes/surveyor.py.
    slot_tokens: int = 0  # of the survey's prompt, when it is long enough to need an allowance
    unprobeable: bool = False  # it lists the model, and refuses every kind of probe
    weights: str = ""  # what the replica says it has loaded
    surveys: int = 0
    survey_at: float = NEVER  # when its traits are next to be measured

    # detection/silence_tracking.py.
    silence: Silence | None = None
    early_allowance: tuple[float, float] = (
        NEVER,
        0.0,
    )  # the last evidence of life, and the allowance earned since
    unread: dict[Work, float] = field(default_factory=dict)  # on named ranks, and when each was last seen
    held_up: tuple[float, float] = (NEVER, 0.0)  # the end and the length of its API loop's last block
    parked_at: float = NEVER  # when it was last drained and empty, and so not probed
    cut_off_at: float = NEVER  # when the gateway last could reach no replica

    # monitor.py.
    check: AnswerCheck = field(default_factory=AnswerCheck)
    must_pass_check: bool = False  # it may not serve until it has passed a known-answer check
    drained_for: str | None = None  # the cause, when liveness itself began the drain
    rejection_reported: bool = False
    released: bool = False  # from a drain, with its model loaded: loading cannot explain a silence

    # restart/restarter.py.
    restart_error: str | None = None  # why the provider could not restart it
    reported: frozenset[str] = frozenset()  # the alerts that have been journalled since it was last healthy

    def life_at(self, replica: Replica) -> float:
        """One rank of several can hang while the others' tokens flow, so the quietest counts."""
        return replica.life_of(self.quietest_rank(replica))

    def quietest_rank(self, replica: Replica) -> int | None:
        """None where there is one rank, or nothing tells them apart."""
        if replica.traits.takes_dp_rank or self.judges_by_counters(replica):
            return min(range(replica.traits.dp_ranks), key=replica.life_of)
        return None

    def judges_by_counters(self, replica: Replica) -> bool:
        """The replica chooses the rank for each probe itself, so only its metrics show which one answered.

        While it works and gives no metrics, any rank's life has to count for all.
        """
        return hides_ranks(replica) and self.progress_at > NEVER and self.unscraped_s < _FRESH_SCRAPE_S

    @property
    def probe_unanswered(self) -> bool:
        return self.slot.in_flight or self.outcome not in (None, ProbeOutcome.ANSWERED, ProbeOutcome.REJECTED)

    def warmed_up(self, now: float) -> bool:
        """Its own counters show that it has served, so a slow first answer cannot explain a silence."""
        fresh = now - self.progress_at < _FRESH_SCRAPE_S
        return fresh and not self.compiling and fewest_generated(self.progress) > _FIRST_PROBES_TOKENS

    def record_probe(
        self,
        replica: Replica,
        outcome: ProbeOutcome,
        now: float,
        detail: str = "",
        dp_rank: int | None = None,
    ) -> None:
        self.outcome, self.detail = outcome, detail
        if outcome is ProbeOutcome.ANSWERED:
            replica.saw_life(now, dp_rank)
            self.heard_at = now
            self.proven_at = self.slot.sent_at
        elif outcome is ProbeOutcome.REJECTED:
            self.rejected_at = self.heard_at = now
        elif outcome is ProbeOutcome.REFUSED:
            # The next process on this port may have other weights.
            self.check.passed = self.check.latest = None
            replica.traits.known_answers = ()
            self.check.taken_at, self.healthy_since = NEVER, math.inf

    def record_ping(self, outcome: ProbeOutcome, now: float) -> None:
        self.ping_outcome = outcome
        self.healthy_since = min(self.healthy_since, now) if outcome is ProbeOutcome.ANSWERED else math.inf
        if outcome not in (ProbeOutcome.SILENT, ProbeOutcome.UNREACHABLE):
            self.heard_at = now
            if self.silence:
                self.silence.unblock(now)
        elif self.silence:
            self.silence.block(self.ping.sent_at)

    def record_scrape(self, replica: Replica, progress: Progress, now: float) -> None:
        """Only successful scrapes are recorded: a lost one is no evidence either way."""
        several = replica.traits.dp_ranks > 1
        # Against an older page, a rise may be only the work that was done before a hang.
        watched_from = now - _FRESH_SCRAPE_S
        if self.silence and not self.judges_by_counters(replica):
            watched_from = max(watched_from, self.silence.since) if several else self.silence.since
        if self.progress_at >= watched_from:
            for dp_rank in engines_that_rose(self.progress, progress):
                replica.saw_life(now, dp_rank if several else None)
        elif hides_ranks(replica):
            self._resume_watching_ranks(replica, progress, now)
        self.progress, self.progress_at = progress, now
        self.unscraped_s, self.noted_life_at = 0.0, replica.last_life

    def record_life(self, replica: Replica) -> None:
        if replica.last_life > self.noted_life_at:
            self.unscraped_s += min(replica.last_life - self.noted_life_at, _SAME_LIFE_S)
            self.noted_life_at = replica.last_life

    def start_watching_ranks(self, replica: Replica) -> None:
        """Until now, what the replica showed counted for all of its ranks."""
        for dp_rank in range(replica.traits.dp_ranks):
            replica.saw_life(replica.last_life, dp_rank)

    def _resume_watching_ranks(self, replica: Replica, progress: Progress, now: float) -> None:
        """A rank that has not moved is excused the time for which it was not judged, and no more."""
        unjudged_s, last_life = 0.0, replica.last_life
        if not self.judges_by_counters(replica):
            unjudged_s, self.rescraped_at = now - self.progress_at, now
        rose = engines_that_rose(self.progress, progress)
        for dp_rank in range(replica.traits.dp_ranks):
            life_at = last_life if dp_rank in rose else replica.life_of(dp_rank) + unjudged_s
            replica.saw_life(min(life_at, last_life), dp_rank)
