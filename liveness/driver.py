"""Runs one model's health monitor on the real clock, with real probes and the model's provider."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable

from fleet.background_tasks import BackgroundTasks
from fleet.endpoint import cached_tls
from fleet.pool import Pool
from fleet.provider import Provider, ProviderError
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from liveness.detection.diagnosis import RestartCause
from liveness.health_state import HealthState
from liveness.monitor import STALL_S, TICK_S, UNWATCHED, HealthMonitor
from liveness.probes.prober import Prober
from liveness.probes.schedule import ProbeKind
from liveness.restart.restarter import KillOrder
from liveness.settings import LivenessSettings

log = logging.getLogger(__name__)

_AUTOPSY_TIMEOUT_S = 8.0


class LivenessDriver:
    def __init__(self, pool: Pool, provider: Provider, settings: LivenessSettings, store: StateStore) -> None:
        self.on_restart: list[Callable[[Replica, str], None]] = []
        """Called with the replica and the cause before each kill, one that ends in quarantine included."""
        self._pool, self._provider = pool, provider
        self._monitor = HealthMonitor(
            pool, settings, store, self, provider.manages, lambda now: now + time.time() - time.monotonic()
        )
        self._probers: dict[Replica, Prober] = {}
        self._probing: dict[Replica, BackgroundTasks] = {}
        self._killing: dict[Replica, asyncio.Task[str | None]] = {}
        self._hurried: set[Replica] = set()  # an operator wants these back, so they wait for nothing
        self._ticked_at: float | None = None

    @property
    def settings(self) -> LivenessSettings:
        return self._monitor.settings

    @settings.setter
    def settings(self, settings: LivenessSettings) -> None:
        self._monitor.settings = settings

    async def run(self) -> None:
        """Watches the pool until it is cancelled."""
        self._pool.watchers.append(self._on_replica_change)
        try:
            while True:
                now = self._ticked_at = self._now()
                try:
                    self._monitor.tick(now)
                except Exception:
                    log.exception("A round of liveness checks failed")
                await asyncio.sleep(min(TICK_S, self.settings.max_silence_s / 10))
        finally:
            self._ticked_at = None
            self._pool.watchers.remove(self._on_replica_change)
            tasks = [*self._killing.values(), *(task for tasks in self._probing.values() for task in tasks)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def restart(self, replica: Replica, reason: str) -> None:
        """Kills it now, and returns once its successor is starting. Raises ProviderError if it cannot."""
        if not self._provider.manages:
            raise ProviderError(f"Tidegate did not start {replica.id}, so it cannot restart it")
        if not self._pool.leading:
            raise ProviderError("only the leading gateway restarts replicas")
        under_way = replica in self._killing and replica.phase is State.RESTARTING
        if not under_way and not self._monitor.restart(replica, reason, time.monotonic()):
            raise ProviderError(f"{replica.id} has left the pool")
        self._hurried.add(replica)
        self._killing[replica].add_done_callback(lambda _: self._hurried.discard(replica))
        if failure := await asyncio.shield(self._killing[replica]):
            raise ProviderError(failure)

    def release(self, replica: Replica) -> None:
        """Lifts a quarantine or a drain."""
        self._monitor.release(replica, time.monotonic())

    def findings(self, replica: Replica, now: float) -> dict[str, str]:
        return self._monitor.findings(replica, now)

    def probe_now(self, replica: Replica) -> None:
        """Probes a replica that another gateway suspects."""
        self._monitor.probe_now(replica, time.monotonic())

    def send_probe(self, replica: Replica, health: HealthState, kind: ProbeKind, dp_rank: int | None) -> None:
        prober = self._probers.get(replica)
        if prober is None or prober.health is not health:
            prober = self._probers[replica] = Prober(self._pool, replica, health, self._tls)
        task = self._probing.setdefault(replica, BackgroundTasks()).start(
            self._run_probe(replica, prober, kind, dp_rank)
        )
        # Here, because a task that is cancelled before its first step runs no `finally`.
        task.add_done_callback(lambda _: self._on_probe_done(replica, health, kind, dp_rank, task))

    def kill(self, replica: Replica, order: KillOrder) -> None:
        for hook in self.on_restart:
            try:
                hook(replica, str(order.cause))
            except Exception:
                log.exception("A restart hook failed")
        task = asyncio.create_task(self._kill(replica, order, self._killing.get(replica)))
        self._killing[replica] = task
        task.add_done_callback(lambda _: self._killing.get(replica) is task and self._killing.pop(replica))

    def _tls(self) -> ssl.SSLContext:
        return cached_tls(self._pool.endpoint)

    def _now(self) -> float:
        """The time, once any stall of this process since the last tick has been allowed for."""
        now = time.monotonic()
        if self._ticked_at is not None and now - self._ticked_at > TICK_S + STALL_S:
            self._monitor.stalled(now - self._ticked_at - TICK_S, now)
            self._ticked_at = now
        return now

    def _on_replica_change(self, replica: Replica) -> None:
        self._monitor.on_replica_change(replica)
        gone = self._pool.replicas.get(replica.id) is not replica
        if gone or replica.exit or replica.state in UNWATCHED:
            self._probers.pop(replica, None)
            for task in self._probing.pop(replica, ()):
                task.cancel()
        asyncio.get_running_loop().call_soon(self._review, replica)

    def _review(self, replica: Replica) -> None:
        if self._ticked_at is not None:
            self._monitor.review(replica, self._now())

    async def _run_probe(
        self, replica: Replica, prober: Prober, kind: ProbeKind, dp_rank: int | None
    ) -> None:
        match kind:
            case ProbeKind.PROBE:
                await prober.probe(dp_rank, will_check=self.settings.check_answers_every_s > 0)
            case ProbeKind.RANK_PROBE:
                await prober.probe_rank(dp_rank)
            case ProbeKind.SURVEY:
                await prober.survey()
            case ProbeKind.PING:
                await prober.ping()
            case ProbeKind.SCRAPE:
                await prober.scrape()
            case ProbeKind.CHECK:
                if answers := await prober.check():
                    self._monitor.record_answers(replica, prober.health, answers, time.monotonic())

    def _on_probe_done(
        self,
        replica: Replica,
        health: HealthState,
        kind: ProbeKind,
        dp_rank: int | None,
        task: asyncio.Task[None],
    ) -> None:
        kind.end(health, dp_rank)
        if task.cancelled():
            return
        if error := task.exception():
            log.error("Probing %s failed", replica.id, exc_info=error)
        elif kind is not ProbeKind.RANK_PROBE:  # a review for each of many ranks would add up
            self._review(replica)

    async def _kill(
        self, replica: Replica, order: KillOrder, earlier: asyncio.Task[str | None] | None
    ) -> str | None:
        """Returns why it failed, if it did."""
        if earlier:
            await earlier
        try:
            if order.cause is not RestartCause.OPERATOR:
                await self._autopsy(replica, order)
            if order.remove:
                await self._provider.remove(replica, order.reason)
                return None
            await self._provider.kill(replica)
            revive_at = time.monotonic() + order.backoff_s
            waits = order.cause is not RestartCause.OPERATOR and not order.quarantine
            while (
                waits and replica not in self._hurried and (self._pool.paused or time.monotonic() < revive_at)
            ):
                await asyncio.sleep(TICK_S)
            if not order.quarantine and replica.state is not State.QUARANTINED:
                await self._provider.revive(replica, f"restarted ({order.reason})")
        except Exception as error:
            if not isinstance(error, ProviderError):
                log.exception("Restarting %s failed", replica.id)
            why = f"it could not be restarted: {error}"
            self._monitor.restart_failed(replica, why, time.monotonic())
            return why
        return None

    async def _autopsy(self, replica: Replica, order: KillOrder) -> None:
        """Journals the replica's log tail and stacks. A failure here does not stop the kill."""
        try:
            async with asyncio.timeout(_AUTOPSY_TIMEOUT_S):
                found = await self._provider.autopsy(replica)
        except Exception as error:
            found = {"error": str(error) or "it took too long"}
        if found:
            found = {"cause": str(order.cause), **found}
            reason = "saved what it left before the kill"
            self._pool.journal.record("autopsy", reason, self._pool.model, replica.id, **found)
