"""Runs one model's rollouts. Every gateway counts its answers, and the one that checks health decides."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from fleet.answer_record import AnswerRecord
from fleet.flags import Flag
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from fleet.versions import Rollout, RolloutState, Versions
from rollouts import decisions
from rollouts.calls import CallVersion, NoReplicaFree
from rollouts.collector import AnswerCollector
from rollouts.comparison import Comparison
from rollouts.decisions import VersionView
from rollouts.questions import check_version
from rollouts.record import VersionRecord
from rollouts.scoring import score
from rollouts.sequential import FaultCount
from rollouts.settings import RolloutSettings
from rollouts.tally import Totals

log = logging.getLogger(__name__)

_REVIEW_EVERY_S, _IDLE_REVIEW_EVERY_S = 0.1, 0.5
_GRADING_CPU_SHARE = 0.1
_SCORE_EVERY_S = 2.0
_MOST_SCORED_IN_A_STEP = 50
_OLD_STARTS_WITHIN_S = 120.0

PersonsDecision = Callable[[Versions, VersionView, str | None, str | None, float], Versions]


class RolloutUpdate(Struct):
    """What a gateway tells the others in each heartbeat."""

    versions: Versions
    started_at: float = 0.0  # of the rollout that the rest is about
    totals: dict[str, float] = {}
    conversations: list[tuple[int, bool]] = []  # placed since the last heartbeat


class RolloutDriver:
    def __init__(
        self, pool: Pool, store: StateStore, call: CallVersion, on_change: Callable[[], None]
    ) -> None:
        """`on_change` has routing follow `pool.versions`."""
        self.settings: RolloutSettings | None = None
        self.decides = True  # of several gateways, only the one that checks health does
        self.record = VersionRecord(pool, store, on_change)
        self._pool, self._call, self._on_change = pool, call, on_change
        self._listed: str | None = None
        self._configured = asyncio.Event()
        self._collector: AnswerCollector | None = None
        self._counted: Totals = {}  # of this gateway's totals, what has been weighed
        self._from_peers: defaultdict[str, float] = defaultdict(float)
        self._comparison = Comparison()
        self._comparison_of: Rollout | None = None  # the record that it was last read from or written to
        self._checking: asyncio.Task[None] | None = None
        self._serving: set[Replica] = set()
        self._reviewed_at = time.monotonic()
        pool.watchers.append(self._note_crash)

    def configure(self, settings: RolloutSettings | None, listed: str | None) -> None:
        """`listed` is `replicas.version`, for `urls`. Without `rollout`, every version serves."""
        self.settings, self._listed, self._pool.rolls_out = settings, listed, settings is not None
        self.record.sync_with_store()
        if settings is None:
            self._configured.clear()
            self.record.write(Versions(self._pool.versions.revision))
            self._follow_rollout()
        else:
            self._configured.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            while await self._configured.wait():
                spent_s = 0.0
                try:
                    if self._collector:
                        spent_s = await self._collector.grade()
                    self.review()
                except Exception:  # the shares stay as they are
                    log.exception("Reviewing the rollout of %s failed", self._pool.model)
                every_s = _REVIEW_EVERY_S if self._collector else _IDLE_REVIEW_EVERY_S
                await asyncio.sleep(max(every_s, spent_s / _GRADING_CPU_SHARE))
        finally:
            self._stop_checking()
            if self._pool.versions.running:
                self.record.save()

    def take_role(self, decides: bool) -> None:
        if decides != self.decides:
            self.decides = decides
            self.review()

    def take(self, record: AnswerRecord) -> None:
        if self._collector:
            self._collector.take(record)

    def review(self) -> None:
        if self.settings is None:
            return
        pool, now, clock = self._pool, time.time(), time.monotonic()
        elapsed_s, self._reviewed_at = clock - self._reviewed_at, clock
        self.record.sync_with_store()
        self._on_change()  # a replica's version may have changed
        if self.decides:
            self._decide(decisions.follow_fleet(pool.versions, self._view(), now))
        self._follow_rollout()
        more = self._take_totals()
        if not self.decides or (rollout := pool.versions.running) is None:
            self._stop_checking()
            return
        comparison, ready = self._evidence(rollout), [each.version for each in pool.in_state(State.READY)]
        comparison.add(more, rollout.share)
        comparison.crashes.old_replica_s += elapsed_s * ready.count(rollout.old)
        comparison.crashes.new_replica_s += elapsed_s * ready.count(rollout.new)
        versions = decisions.judge(pool.versions, comparison, self.settings, self._view(), now)
        assert versions.rollout is not None
        comparison.restart_at_step_or_recheck(rollout, versions.rollout)
        if versions.rollout.step != rollout.step:
            self._stop_checking()
        self._comparison_of = replace(versions.rollout, evidence=to_builtins(comparison))
        self._decide(replace(versions, rollout=self._comparison_of))
        self._follow_rollout()
        if (running := versions.running) and self._checking is None:
            self._checking = asyncio.create_task(self._check(running, self.settings))

    def obey(self, decision: PersonsDecision, by: str | None, why: str | None) -> Rollout:
        """Takes `decisions.promote` or `decisions.undo`. Raises `RolloutRefused`."""
        self.review()
        self._decide(decision(self._pool.versions, self._view(), by, why, time.time()))
        self._follow_rollout()
        assert self._pool.versions.rollout is not None
        return self._pool.versions.rollout

    def update(self, conversations: list[tuple[int, bool]]) -> RolloutUpdate:
        if (collector := self._collector) is None:
            return RolloutUpdate(self._pool.versions)
        return RolloutUpdate(
            self._pool.versions, collector.started_at, dict(collector.tally.totals), conversations
        )

    def apply(self, before: RolloutUpdate | None, update: RolloutUpdate) -> None:
        """Takes another gateway's heartbeat. Only what it counted since its last one is added."""
        if self.settings is None:
            return
        self.record.adopt(update.versions)
        self._follow_rollout()
        if before and self._collector and update.started_at == self._collector.started_at:
            earlier = before.totals if before.started_at == update.started_at else {}
            for key, total in update.totals.items():
                self._from_peers[key] += total - earlier.get(key, 0.0)

    def _view(self) -> VersionView:
        pool = self._pool
        staying = [each for each in pool.replicas.values() if Flag.TERMINATING not in each.flags]
        return VersionView(
            Counter(each.version for each in staying),
            {each.version for each in pool.in_state(State.READY)},
            self._listed,
            pool.target_version,
            pool.failed_versions,
            pool.paused,
        )

    def _decide(self, versions: Versions) -> None:
        before, rollout = self._pool.versions.rollout, versions.rollout
        self.record.write(versions)
        if rollout is None or self.settings is None or (before and _stage(before) == _stage(rollout)):
            return
        journal, model = self._pool.journal, self._pool.model
        evidence = {
            "state": str(rollout.state),
            "from": rollout.old,
            "to": rollout.new,
            "share": rollout.share,
        }
        journal.record("rollout", rollout.reason, model, None, **evidence)
        if rollout.state is RolloutState.ROLLED_BACK and rollout.new in versions.rejected and not rollout.by:
            rows = [asdict(row) for row in Comparison.of(rollout).rows(self.settings, rollout.step)]
            reason = f"rolled back to version {rollout.old}: {rollout.reason}"
            journal.record(
                "alert", reason, model, None, alert="rolled_back", comparison=to_builtins(rows), **evidence
            )

    def _follow_rollout(self) -> None:
        rollout = self._pool.versions.running
        if (rollout and rollout.started_at) != (self._collector and self._collector.started_at):
            self._collector, self._counted = AnswerCollector(rollout) if rollout else None, {}
            self._from_peers.clear()
            self._serving = set(self._pool.in_state(State.READY)) if rollout else set()
            self._stop_checking()

    def _take_totals(self) -> Totals:
        more, self._from_peers = self._from_peers, defaultdict(float)
        totals = dict(self._collector.tally.totals) if self._collector else {}
        for key, total in totals.items():
            more[key] += total - self._counted.get(key, 0.0)
        self._counted = totals
        return more

    def _evidence(self, rollout: Rollout) -> Comparison:
        """A gateway that has just started, or taken the lead, goes on from the record."""
        if rollout != self._comparison_of:
            self._comparison, self._comparison_of = Comparison.of(rollout), rollout
        return self._comparison

    def _note_crash(self, replica: Replica) -> None:
        pool, rollout = self._pool, self._pool.versions.running
        if rollout is None or replica.state is State.READY:
            self._serving |= {replica} if rollout else set()
            return
        present = pool.replicas.get(replica.id) is replica and not replica.drains
        crashed = replica.failed_health_check or replica.phase is State.DOWN
        if replica in self._serving and present and crashed and self.decides:
            crashes = self._evidence(rollout).crashes
            if replica.version == rollout.new:
                crashes.new, crashes.last_at = crashes.new + 1, time.time()
            elif replica.version == rollout.old:
                crashes.old += 1
        if crashed or replica.state is not State.SUSPECT:
            self._serving.discard(replica)

    def _stop_checking(self) -> None:
        if self._checking is not None:
            self._checking.cancel()
            self._checking = None

    async def _check(self, rollout: Rollout, settings: RolloutSettings) -> None:
        """One step's calls to the replicas."""
        try:
            if rollout.step == 0:
                await self._ask_questions(rollout, settings)
            elif settings.same_weights and self._collector:
                await self._score_samples(rollout, self._collector)
        except Exception:
            log.exception("Checking version %s of %s failed", rollout.new, self._pool.model)
            await asyncio.sleep(_SCORE_EVERY_S)
            self._checking = None

    async def _ask_questions(self, rollout: Rollout, settings: RolloutSettings) -> None:
        while self._comparison.checks is None:
            ready, now = self._view().ready, time.monotonic()
            old_is_coming = rollout.old not in ready and any(
                each.version == rollout.old and now - each.since < _OLD_STARTS_WITHIN_S
                for each in self._pool.in_state(State.STARTING, State.SUSPECT)
            )
            if rollout.new in ready and not old_is_coming:
                with suppress(NoReplicaFree):
                    old = rollout.old if rollout.old in ready else None
                    checks = await check_version(self._call, old, rollout.new, settings)
                    self._comparison.checks = checks
            await asyncio.sleep(_REVIEW_EVERY_S)

    async def _score_samples(self, rollout: Rollout, collector: AnswerCollector) -> None:
        scored = 0
        while scored < _MOST_SCORED_IN_A_STEP:
            collector.wants_sample = True
            while collector.sample is None:
                await asyncio.sleep(_REVIEW_EVERY_S)
            sample, collector.sample = collector.sample, None
            with suppress(NoReplicaFree):
                if scores := await score(self._call, rollout.old, rollout.new, sample, batch=True):
                    self._comparison.scored.add(FaultCount(1, scores.differ))
                scored += 1
            del sample
            await asyncio.sleep(_SCORE_EVERY_S)


def _stage(rollout: Rollout) -> tuple[object, ...]:
    return rollout.started_at, rollout.state, rollout.step, rollout.rechecking
