"""Which probe to send to a replica next. One that is producing tokens gets almost none."""

from enum import Enum, auto

from fleet.replica import Replica, State
from liveness.detection.silence_tracking import quiet_s
from liveness.health_state import HealthState, ProbeOutcome, ProbeTimer, hides_ranks
from liveness.settings import LivenessSettings

PROBE_TIMEOUT_S = 10.0
GET_TIMEOUT_S = 2.0  # for /health and /metrics
ENGINES_SCRAPE_S = 2.0  # between scrapes of a replica whose ranks cannot be named

_LONGEST_PROBE_S = 150.0
_LEAST_GAP_S = 0.05
_RETRY_S = 1.0
_EAGER_RETRY_S = 0.2
_EAGER_FOR_S = 5.0
_REJECTED_RETRY_S = 5.0
# Odd output is often what a client asked for, so it triggers checks no more often than this.
_RECHECK_S = 3.0
# Routine checks take at most one part in this many of a replica's time, however slow the replica is.
_CHECK_SHARE = 2000


class ProbeKind(Enum):
    PROBE = auto()
    CHECK = auto()  # known answers
    SURVEY = auto()  # traits, and the speed of a prefill
    PING = auto()  # /health, which only tells a blocked API loop from a hung engine
    SCRAPE = auto()
    RANK_PROBE = auto()  # to one data-parallel rank, beside the others. It shows only that this rank lives

    def begin(self, health: HealthState, now: float, dp_rank: int | None = None) -> None:
        timer = self._timer(health, dp_rank)
        timer.in_flight, timer.sent_at = True, now
        if self is ProbeKind.CHECK:
            health.check.start(now)

    def end(self, health: HealthState, dp_rank: int | None = None) -> None:
        self._timer(health, dp_rank).in_flight = False

    def _timer(self, health: HealthState, dp_rank: int | None) -> ProbeTimer:
        if self is ProbeKind.RANK_PROBE:
            return health.rank_probes[dp_rank or 0]
        if self is ProbeKind.PING:
            return health.ping
        return health.scrape if self is ProbeKind.SCRAPE else health.slot


def probe_timeout_s(health: HealthState) -> float:
    """The timeout includes the prefill allowance, or every probe during a long step would time out."""
    return PROBE_TIMEOUT_S + (min(health.silence.allowance_s, _LONGEST_PROBE_S) if health.silence else 0.0)


def due_probes(
    replica: Replica, health: HealthState, settings: LivenessSettings, now: float
) -> list[tuple[ProbeKind, int | None]]:
    """Each with the rank to send it to, where that is to be chosen."""
    due: list[tuple[ProbeKind, int | None]] = []
    traits, probed = replica.traits, None
    if not health.slot.in_flight and (kind := _for_the_slot(replica, health, settings, now)):
        probed = health.quietest_rank(replica) if kind is ProbeKind.PROBE and traits.takes_dp_rank else None
        due.append((kind, probed))
    if traits.takes_dp_rank:
        quiet = _ranks_to_probe(replica, health, settings, now)
        due += [(ProbeKind.RANK_PROBE, dp_rank) for dp_rank in quiet if dp_rank != probed]
    silence = health.silence
    # Nearly every probe is answered at once. The other sources are for when it is not.
    overdue = (
        silence is not None
        and now - silence.noticed_at >= settings.max_silence_s / 10
        and health.outcome not in (ProbeOutcome.REFUSED, ProbeOutcome.REJECTED)
    )
    if overdue and health.ping.due(_RETRY_S, now):
        due.append((ProbeKind.PING, None))
    scrape_every_s = min(_RETRY_S, settings.max_silence_s / 6) if overdue else ENGINES_SCRAPE_S
    if (overdue or hides_ranks(replica)) and health.scrape.due(scrape_every_s, now):
        due.append((ProbeKind.SCRAPE, None))
    return due


def each_rank(replica: Replica) -> list[int | None]:
    """The rank to name in each request, for a check of all ranks but those that have hung while others serve.

    Where none can be named, as many requests at once reach them all, since servers pick the least busy.
    """
    dp_ranks = range(replica.traits.dp_ranks)
    if not replica.traits.takes_dp_rank:
        return [None for _ in dp_ranks]
    return [dp_rank for dp_rank in dp_ranks if replica.serves_on(dp_rank)] or [*dp_ranks]


def _ranks_to_probe(
    replica: Replica, health: HealthState, settings: LivenessSettings, now: float
) -> list[int]:
    """All at once: in turn, the last of many idle ranks would be silent for too long."""
    if health.outcome in (ProbeOutcome.REFUSED, ProbeOutcome.REJECTED):
        return []
    quiet_since = now - quiet_s(replica, settings)
    if not replica.healthy:  # only newer evidence brings it back
        quiet_since = max(quiet_since, replica.since)
    return [
        dp_rank
        for dp_rank in range(replica.traits.dp_ranks)
        if replica.life_of(dp_rank) <= quiet_since
        and health.rank_probes[dp_rank].due(min(_RETRY_S, settings.max_silence_s / 5), now)
    ]


def _for_the_slot(
    replica: Replica, health: HealthState, settings: LivenessSettings, now: float
) -> ProbeKind | None:
    working = health.outcome in (None, ProbeOutcome.ANSWERED)
    needs_check = health.check.fault or (health.must_pass_check and health.outcome is ProbeOutcome.ANSWERED)
    if needs_check and working:
        at_once = health.check.failures == 1 and health.check.taken_at >= health.check.tried_at
        return ProbeKind.CHECK if at_once or now - health.check.tried_at >= _RECHECK_S else None
    if _serves_while_suspect(replica) and _check_is_due(replica, health, settings, now):
        return ProbeKind.CHECK
    if health.silence or health.outcome is None:
        fresh = replica.state is not State.DOWN and health.slot.sent_at < replica.since
        gap_s = _LEAST_GAP_S if working else _retry_s(replica, health, now)
        if health.judges_by_counters(replica):  # other ranks answer in place of a hung one
            gap_s = max(gap_s, min(_RETRY_S, settings.max_silence_s / 10))
        due = fresh or health.slot.due(gap_s, now)
        return ProbeKind.PROBE if due else None
    if not replica.healthy or health.outcome is ProbeOutcome.REJECTED:
        return None
    if _check_is_due(replica, health, settings, now):
        return ProbeKind.CHECK
    return ProbeKind.SURVEY if now >= health.survey_at else None


def _serves_while_suspect(replica: Replica) -> bool:
    return replica.state is State.SUSPECT and any(map(replica.serves_on, range(replica.traits.dp_ranks)))


def _retry_s(replica: Replica, health: HealthState, now: float) -> float:
    if health.outcome is ProbeOutcome.REJECTED:
        return _REJECTED_RETRY_S
    return _EAGER_RETRY_S if now - replica.since < _EAGER_FOR_S else _RETRY_S


def _check_is_due(replica: Replica, health: HealthState, settings: LivenessSettings, now: float) -> bool:
    check = health.check
    if not settings.check_answers_every_s or now - check.tried_at < _RECHECK_S:
        return False
    if replica.odd_output_at is not None and replica.odd_output_at > check.taken_at:
        return True
    return now - check.taken_at >= max(settings.check_answers_every_s, _CHECK_SHARE * check.took_s)
