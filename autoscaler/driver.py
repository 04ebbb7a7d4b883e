"""The loop that scales every model, and shares the GPU budget among them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from autoscaler.gpu_budget import share_gpus
from autoscaler.lending.lending_policy import GpuBorrower, LendingPolicy
from autoscaler.model_scaler import ModelScaler, ScaleStatus
from autoscaler.settings import GpuBudgetSettings, ScaleSettings
from autoscaler.sleep import SleepControl, VllmSleepControl
from fleet.gpus.replica_type import UNTYPED, ReplicaType
from fleet.pool import Pool
from fleet.provider import Provider
from fleet.state_store import StateStore

log = logging.getLogger(__name__)

_PASS_S = 0.25  # a request that is held for a model with no replica waits this long before one starts


class Autoscaler:
    """Starts each model's `min` replicas too, so add a model once its provider is open."""

    def __init__(
        self,
        store: StateStore,
        budget: GpuBudgetSettings | None = None,
        clock: Callable[[], float] = time.monotonic,
        epoch: Callable[[], float] = time.time,
    ) -> None:
        self.budget = budget or GpuBudgetSettings()
        self.borrower: GpuBorrower | None = None  # whoever sets it closes it
        self._lending = LendingPolicy()
        self._store, self._clock = store, clock
        self._epoch_offset_s = epoch() - clock()  # fixed, so that a step of the wall clock is not demand
        self._scalers: dict[str, ModelScaler] = {}
        self._failures: set[tuple[str, type]] = set()

    def add(
        self,
        pool: Pool,
        provider: Provider,
        settings: ScaleSettings,
        types: Sequence[ReplicaType] = (),
        sleep: SleepControl | None = None,
    ) -> ModelScaler:
        scaler = ModelScaler(pool, provider, settings, self._store, self._clock, sleep or VllmSleepControl())
        self._scalers[pool.model], scaler.gpus.types = scaler, types
        scaler.share_sleep(self.budget.sleep)
        return scaler

    def update(self, model: str, settings: ScaleSettings, types: Sequence[ReplicaType] = ()) -> None:
        """New settings, with all that has been learned kept."""
        self._scalers[model].policy.settings, self._scalers[model].gpus.types = settings, types

    def remove(self, model: str) -> None:
        """Stops scaling the model. Its replicas are its provider's to end."""
        scaler = self._scalers.pop(model)
        scaler.save(self._clock())
        scaler.actuator.cancel()

    def save(self) -> None:
        """Puts what each model's policy has learned in the state store, for the next leader."""
        for scaler in self._scalers.values():
            scaler.save(self._clock())

    def status(self, model: str) -> ScaleStatus:
        return self._scalers[model].status()

    def may_change_shared(self) -> bool:
        """Whether this gateway may change what models share: it leads, and not everything is paused."""
        return any(scaler.pool.leading and not scaler.pool.paused for scaler in self._scalers.values())

    async def run(self) -> None:
        """Until cancelled."""
        try:
            while True:
                self.step()
                await asyncio.sleep(_PASS_S)
        finally:
            tasks = []
            for scaler in self._scalers.values():
                scaler.save(self._clock())
                tasks += scaler.actuator.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def step(self) -> None:
        now = self._clock()
        for scaler in self._scalers.values():
            with self._isolating_errors(scaler):
                scaler.share_sleep(self.budget.sleep)
                scaler.decide(now, now + self._epoch_offset_s)
        self.resize(now)

    def resize(self, now: float) -> None:
        """Shares the GPUs by the models' latest decisions, and begins to carry those out."""
        scalers, totals = self._scalers, self.budget.totals()
        groups = {model: scaler.actuator.groups() for model, scaler in scalers.items()}
        claims = [scaler.claim(groups[model], now) for model, scaler in scalers.items()]
        shared = _less(
            totals, *(scaler.gpus.stranded(groups[model], now) for model, scaler in scalers.items())
        )
        granted = share_gpus({gpu_type: max(0, gpus) for gpu_type, gpus in shared.items()}, claims)
        held = {model: scaler.gpus.held() for model, scaler in scalers.items()}
        lent = {UNTYPED: self.borrower.gpus_held if self.borrower else 0}
        for claim in sorted(claims, key=lambda claim: (claim.active >= claim.guaranteed, -claim.priority)):
            scaler = scalers[claim.model]
            with self._isolating_errors(scaler):
                free = _less(totals, lent, *held.values())
                scaler.resize(groups[claim.model], claim, granted[claim.model], free, now)
                if not scaler.actuator.settled:
                    held[claim.model] = scaler.gpus.held()

        by_priority = [scalers[claim.model] for claim in sorted(claims, key=lambda claim: -claim.priority)]
        if any(scaler.has_spare_replicas(groups[model]) for model, scaler in scalers.items()):
            spare = _less(shared, *({one.gpu_type: one.gpus} for each in granted.values() for one in each))
            self._evict_unneeded(by_priority, spare)
            self._unblock_sleepers(by_priority)
            self._warm_up(by_priority, spare, _less(totals, lent, *held.values()), now)
        if self.budget.total is not None:
            self._lend(self.budget.total, granted, held, now)

    def _lend(
        self,
        total: int,
        granted: Mapping[str, Sequence[ReplicaType]],
        held: Mapping[str, Mapping[str, int]],
        now: float,
    ) -> None:
        """A job gets no GPU on which a replica sleeps, since it would hold up the wake."""
        if self.borrower is None:
            return
        allocators = {scaler.actuator.allocator for scaler in self._scalers.values()}
        serving = sum(allocator.only_slept_on() for allocator in allocators if allocator) + sum(
            max(sum(one.gpus for one in granted[model]), sum(held[model].values())) for model in granted
        )
        decisions = self._lending.decide(
            self.borrower.demands(), self.borrower.usable(total), serving, self.borrower.gpus_held, now
        )
        if self.may_change_shared():
            self.borrower.resize(decisions)

    def _evict_unneeded(self, by_priority: Sequence[ModelScaler], spare: dict[str, float]) -> None:
        """A replica that sleeps or preloads holds GPUs only while no model has been granted them."""
        for scaler in by_priority:
            asleep = [] if scaler.actuator.sleepers else scaler.actuator.groups().asleep
            for replica in (*asleep, *scaler.preloading):
                for gpu_type, gpus in scaler.gpus.held_by([replica]).items():
                    if gpus <= max(0, spare[gpu_type]):
                        spare[gpu_type] -= gpus
                    elif scaler.may_resize:
                        scaler.actuator.end(replica, "another model needs its GPUs")

    def _unblock_sleepers(self, by_priority: Sequence[ModelScaler]) -> None:
        """Ends preloading replicas that are in the way of a wake."""
        if not all(scaler.actuator.settled for scaler in by_priority):
            return
        for needy in (scaler for scaler in by_priority if scaler.waiting and scaler.actuator.sleepers):
            gpus = {gpu for replica in needy.actuator.groups().asleep for gpu in replica.gpus}
            blocking = [
                (scaler, replica)
                for scaler in by_priority
                for replica in scaler.preloading
                if scaler.may_resize and not gpus.isdisjoint(replica.gpus)
            ]
            blocking.sort(key=lambda pair: -pair[1].started_at)
            for scaler, replica in blocking[: needy.waiting]:
                scaler.actuator.end(replica, f"{needy.pool.model} needs to wake a replica on its GPUs")
            if blocking:
                return

    def _warm_up(
        self,
        by_priority: Sequence[ModelScaler],
        spare: Mapping[str, float],
        free: Mapping[str, float],
        now: float,
    ) -> None:
        """One replica in a pass, and only while nothing else is under way, so that it takes nobody's GPUs."""
        if any(scaler.waiting or not scaler.actuator.settled for scaler in by_priority):
            return
        unclaimed = {gpu_type: min(gpus, free[gpu_type]) for gpu_type, gpus in spare.items()}
        for scaler in sorted(by_priority, key=lambda scaler: len(scaler.pool.replicas)):
            with self._isolating_errors(scaler):
                if scaler.warm_up(unclaimed, now):
                    return

    @contextmanager
    def _isolating_errors(self, scaler: ModelScaler) -> Iterator[None]:
        """Reports a model's failure once, and lets the pass go on with the other models."""
        try:
            yield
        except Exception as error:
            model = scaler.pool.model
            if (model, type(error)) not in self._failures:
                self._failures.add((model, type(error)))
                log.exception("could not scale %s", model)
                scaler.pool.journal.record("alert", f"could not scale: {error}", model, alert="scale_failed")


def _less(totals: Mapping[str, float], *uses: Mapping[str, int]) -> dict[str, float]:
    """The GPUs of each type that are left."""
    left = dict(totals)
    for use in uses:
        for gpu_type, gpus in use.items():
            left[gpu_type] = left.get(gpu_type, 0) - gpus
    return left
