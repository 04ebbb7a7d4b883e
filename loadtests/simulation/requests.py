"""One request's way through the real admission and placement code, with the steps of `gateway.proxy`."""

import math
from collections.abc import Callable

from fleet.replica import State, Work
from gateway.prefill.placement import reserve_prefill
from gateway.routing.reservation import ReplicaLoad, Reservation
from loadtests.simulation.counts import SimulationCounts
from loadtests.simulation.machine import SimulatedMachine
from loadtests.simulation.pool import SimulatedPool
from loadtests.simulation.simulator import Simulator
from model_units.batching import KV_TRANSFER_TOKENS_PER_S, Job

_MOVE_WITHIN_S = 300.0
_SLOW_LOADS = 0.02  # of adapters, which are downloaded first


class SimulatedProxy:
    """What the requests of one model share."""

    def __init__(
        self, sim: Simulator, decode: SimulatedPool, prefill: SimulatedPool | None, counts: SimulationCounts
    ) -> None:
        self.sim, self.decode, self.prefill, self.counts = sim, decode, prefill, counts
        self.placed: dict[SimulatedRequest, None] = {}
        self.before_fetch: Callable[[SimulatedMachine, int | None], None] = lambda machine, dp_rank: None
        decode.model.prefill = prefill.model if prefill else None

    def require_adapter(
        self, pool: SimulatedPool, load: ReplicaLoad, name: str | None, then: Callable[[bool], None]
    ) -> None:
        """Calls `then` with whether the replica has it."""
        adapters, rng = load.replica.adapters, self.sim.random.random
        if name is None or name in adapters.paths:
            then(True)
            return
        is_slow = rng() < _SLOW_LOADS
        if is_slow:
            self.counts.troubles["slow_adapter_loads"] += 1
        seconds = (5 if is_slow else 0.05) * 20 ** rng()
        pool.load_adapter(load.replica, name, seconds, lambda: then(name in adapters.paths))


class SimulatedRequest:
    def __init__(
        self, proxy: SimulatedProxy, reservation: Reservation, prompt_tokens: int, output_tokens: int
    ) -> None:
        self._proxy, self._sim, self._admission = proxy, proxy.sim, proxy.decode.admission
        self.reservation, self.prompt_tokens, self._output_tokens = reservation, prompt_tokens, output_tokens
        self.load: ReplicaLoad | None = None  # these three are of the place where it is
        self._work: Work | None = None
        self._job: Job | None = None
        self._remote: tuple[Reservation, Job] | None = None  # on a prefill replica, until it is fetched
        self._is_fetching = self._tried_remote_prefill = False
        reservation.notify = lambda: self._sim.after(0, self._sim.in_gateway, self.follow)

    def follow(self) -> None:
        """Goes where its reservation now says that it is."""
        reservation, proxy = self.reservation, self._proxy
        if (work := reservation.work) is not self._work:
            self._leave()
            if load := reservation.load:
                self.load, self._work, proxy.placed[self] = load, work, None
                proxy.require_adapter(
                    proxy.decode, load, reservation.adapter, lambda has: self._begin(work, has)
                )
        if reservation.refusal:
            proxy.counts.refused += 1
            self._admission.settle(reservation, None, self._sim.now)

    def review(self, may_be_blocking: bool) -> None:
        """After a change of its decode replica."""
        reservation, load = self.reservation, self.load
        if load is None or reservation.work is not self._work:
            return
        if load.finishes_requests:
            self._admission.withdraw(reservation)
        elif load.replica.state is not State.SUSPECT or not (self._job or self._is_fetching):
            self._requeue()
        elif not may_be_blocking:
            reservation.avoid = load.replica
            self._admission.relocate(reservation, math.inf, self._sim.now)

    def review_remote_prefill(self) -> None:
        """After a change of a prefill replica."""
        if self._remote and (load := self._remote[0].load) and not load.finishes_requests:
            self._read_prompt_on_decode(self._remote)

    def _begin(self, work: Work | None, has_adapter: bool) -> None:
        reservation, proxy = self.reservation, self._proxy
        if work is None or work is not self._work or work is not reservation.work:
            return
        if not has_adapter:
            self._requeue()
            return
        may_transfer = proxy.prefill and not self._tried_remote_prefill
        place = reserve_prefill(proxy.decode.model, reservation, self._sim.now) if may_transfer else None
        if place is None:
            self._send()
            return
        assert proxy.prefill is not None and place.load is not None
        self._tried_remote_prefill, work.prompt_tokens = True, 0
        self._remote = remote = place, Job(self.prompt_tokens, 1)
        proxy.require_adapter(
            proxy.prefill, place.load, place.adapter, lambda has: self._prefill(remote, has)
        )

    def _prefill(self, remote: tuple[Reservation, Job], has_adapter: bool) -> None:
        if not has_adapter:
            self._read_prompt_on_decode(remote)
        elif remote is self._remote and self._proxy.prefill:
            self._proxy.prefill.send(*remote, lambda: self._fetch(remote))

    def _fetch(self, remote: tuple[Reservation, Job]) -> None:
        """A decode replica waits for good on a rank that has hung, and serves other requests meanwhile."""
        place, prefill, now = remote[0], self._proxy.prefill, self._sim.now
        assert prefill is not None and place.load is not None and place.work is not None
        place.work.first_token_at = now
        prefill.admission.first_token(place, now)
        self._count_prompt_on_decode()
        self._is_fetching = True
        machine = prefill.machines[place.load.replica]
        self._proxy.before_fetch(machine, place.load.picked_rank)
        if machine.ranks[place.load.dp_rank].hung:
            self._proxy.counts.troubles["stuck_transfers"] += 1
        else:
            self._sim.after(self.prompt_tokens / KV_TRANSFER_TOKENS_PER_S, self._fetched, remote)

    def _fetched(self, remote: tuple[Reservation, Job]) -> None:
        if remote is self._remote and self.reservation.work is self._work:
            self._end_remote_prefill(fetched=True)
            self._send(remote_tokens=self.prompt_tokens)

    def _read_prompt_on_decode(self, remote: tuple[Reservation, Job]) -> None:
        if remote is self._remote and self.reservation.work is self._work:
            if not self._is_fetching:
                self._count_prompt_on_decode()
            self._end_remote_prefill(fetched=False)
            self._send()

    def _count_prompt_on_decode(self) -> None:
        if self._work:
            self._work.prompt_tokens, self._work.sent_at = self.reservation.prompt_tokens, self._sim.now

    def _end_remote_prefill(self, fetched: bool) -> None:
        remote, self._remote, self._is_fetching = self._remote, None, False
        if remote and (prefill := self._proxy.prefill) and (load := remote[0].load):
            place, job = remote
            prefill.admission.settle(place, place.units if fetched else None, self._sim.now)
            prefill.cancel(load, job)
            if not fetched:
                self._admission.set_remote_prefill(self.reservation, False, self._sim.now)

    def _send(self, remote_tokens: int = 0) -> None:
        self._job = Job(self.prompt_tokens, self._output_tokens, remote_tokens=remote_tokens)
        self._proxy.decode.send(self.reservation, self._job, self._finish)

    def _finish(self) -> None:
        self._job = None
        self._leave()
        self._admission.settle(self.reservation, self.reservation.units, self._sim.now)

    def _requeue(self) -> None:
        self.reservation.avoid = self.load.replica if self.load else None
        self._leave()
        self._admission.requeue(self.reservation, self._sim.now + _MOVE_WITHIN_S, self._sim.now)

    def _leave(self) -> None:
        self._end_remote_prefill(fetched=False)
        if self.load and self._job:
            self._proxy.decode.cancel(self.load, self._job)
        self._proxy.placed.pop(self, None)
        self.load = self._work = self._job = None
