"""Follows the running models and the journal, and answers for their service levels."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from autoscaler.driver import Autoscaler
from fleet.journal import Event, Journal
from fleet.replica import State
from fleet.store import Store
from tidegate.served_model import ServedModel
from tidegate.slo import readings
from tidegate.slo.figures import Figures, figures, incident_totals, restart_totals
from tidegate.slo.incidents import Chronicle, restart_cause
from tidegate.slo.ledger import Ledger
from tidegate.slo.period import Period, Totals, combine

_TICK_S = 2.0
_ROLL_UP_EVERY_S = 3600.0
_EVENTS_RECALLED = 10_000
_NEWS_WITHIN_S = 2.0


@dataclass(slots=True)
class _Account:
    served: ServedModel
    ledger: Ledger
    read_at: float  # seconds since the epoch
    counters: Totals = field(default_factory=dict)  # as they were then
    news: Totals = field(default_factory=dict)  # from the journal since then
    rolled_up_at: float = float("-inf")


class Recorder:
    def __init__(
        self, store: Store, journal: Journal, models: Mapping[str, ServedModel], autoscaler: Autoscaler
    ) -> None:
        self._store, self._journal, self._models, self._autoscaler = store, journal, models, autoscaler
        self._accounts: dict[str, _Account] = {}
        self.chronicle = Chronicle()

    async def open(self) -> None:
        """Recalls earlier gateways' incidents. Call it before any model is added."""
        for event in await self._store.events(limit=_EVENTS_RECALLED):
            self.chronicle.read(event)
        self.chronicle.interrupt()
        self._journal.readers.append(self.read)

    async def run(self) -> None:
        try:
            # Apart, so that a disk that hangs does not stop the readings.
            await asyncio.gather(self._keep_reading(), self._keep_rolling_up())
        finally:
            self._tick()
            for account in self._accounts.values():
                account.ledger.write_minute()

    def read(self, event: Event) -> None:
        incident = self.chronicle.read(event)
        if event.model is None or event.model not in self._models:
            return
        news = [incident_totals(incident)] if incident else []
        if cause := restart_cause(event):
            news.append(restart_totals(cause))
        if news:
            account = self._account(event.model)
            account.news = combine((account.news, *news))

    async def periods(self, model: str, since: float) -> list[Period]:
        return await self._account(model).ledger.periods(since, time.time())

    async def figures(self, model: str, since: float) -> Figures:
        account = self._account(model)
        parts = [period.totals for period in await self.periods(model, since)]
        unread = self._unread(account, time.time())
        month = combine((account.ledger.month, unread))
        totals = await asyncio.to_thread(combine, [*parts, unread])
        return figures(totals, month, account.served.settings.availability)

    def month(self, model: str) -> Figures:
        account = self._account(model)
        month = combine((account.ledger.month, self._unread(account, time.time())))
        return figures(month, month, account.served.settings.availability)

    async def _keep_reading(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_TICK_S - time.time() % _TICK_S + 0.01)  # one reading in each chart step

    async def _keep_rolling_up(self) -> None:
        while True:
            for account in list(self._accounts.values()):
                if time.monotonic() - account.rolled_up_at >= _ROLL_UP_EVERY_S:
                    account.rolled_up_at = time.monotonic()
                    await account.ledger.roll_up(time.time())
            await asyncio.sleep(_TICK_S)

    def _tick(self) -> None:
        self._end_unheard_incidents(time.time())
        for name in self._accounts.keys() - self._models.keys():
            self._accounts.pop(name).ledger.write_minute()
        for name in self._models:
            account, now = self._account(name), time.time()
            account.ledger.add(Period(account.read_at, self._unread(account, now)))
            account.read_at, account.counters, account.news = now, _counters(account.served), {}

    def _end_unheard_incidents(self, now: float) -> None:
        """The event that ends one can be lost between gateways, and a model that is taken away has none."""
        self.chronicle.stop_awaiting(now)
        for (model, name), incident in self.chronicle.unfinished.items():
            if (served := self._models.get(model)) is None:
                self.read(Event(now, "removed", "its model has left the config", model, name))
            elif (replica := served.pool.replicas.get(name)) and replica.state is State.READY:
                ready_at = now - (time.monotonic() - replica.since)
                if incident.events[0].time < ready_at < now - _NEWS_WITHIN_S:
                    self.read(Event(ready_at, State.READY, replica.reason, model, name))

    def _account(self, model: str) -> _Account:
        account, served = self._accounts.get(model), self._models[model]
        if account is None:
            now = time.time()
            account = self._accounts[model] = _Account(served, Ledger(self._store, model, now), now)
        elif account.served is not served:  # a reload took it away, and the next brought it back
            account.served, account.counters = served, {}
        return account

    def _unread(self, account: _Account, now: float) -> Totals:
        served, before = account.served, account.counters
        running = served.provider is not None and self._models.get(served.name) is served
        scale = self._autoscaler.status(served.name) if running else None
        gpus_each = (served.provider.gpus_each if served.provider else None) or 1
        totals = readings.levels(served, scale, gpus_each, max(0.0, now - account.read_at))
        totals |= {key: value - before.get(key, 0) for key, value in _counters(served).items()}
        return {key: round(value, 4) for key, value in (totals | account.news).items() if value}


def _counters(served: ServedModel) -> Totals:
    return combine((readings.counters(served.model), served.counters_elsewhere))
