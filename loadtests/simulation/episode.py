"""A stretch of one fleet's life, in which every kind of fault starts at random and they may overlap."""

import functools

from fleet.endpoint import Role
from fleet.journal import Event
from fleet.replica import State
from liveness.monitor import STALL_S
from liveness.restart.restarter import KillOrder
from liveness.settings import LivenessSettings
from loadtests.simulation.clients import SimulatedClients
from loadtests.simulation.counts import OURS, SimulationCounts
from loadtests.simulation.kubelet_probes import PERIOD_S, KubeletProbes
from loadtests.simulation.machine import HARDWARE, MAX_LORAS, START_UP_S, RankLayout, SimulatedMachine
from loadtests.simulation.pool import SimulatedPool
from loadtests.simulation.requests import SimulatedProxy
from loadtests.simulation.shapes import Shape
from loadtests.simulation.simulator import Simulator
from model_units.batching import Job

HOUR_S = 3600.0
_KILL_WITHIN_S = 240.0

# Shares of the slots, and how often each comes. Idle ranks are the ones that need probes.
_LOADS = {0.0: 1, 0.1: 1, 0.5: 16, 0.7: 16, 0.9: 6}
_LOADS_OF_RANKS = {0.0: 1, 0.1: 2, 0.5: 4, 0.7: 2, 0.9: 1}
_WHOLE_PROCESS_HANGS = 0.2
_ONE_RANK_HANGS = 0.75  # of the others
_HANGS_IN_A_TRANSFER = 0.5  # of a prefill replica's
_MOST_HANGS_AN_HOUR = 4  # in one fleet. More would meet the limits on restarts, which are not under test.
_KILL_TAKES_S = 2.0


class Episode:
    def __init__(
        self, seed: int, shape: Shape, number: int, settings: LivenessSettings, hangs_an_hour: float
    ) -> None:
        """`hangs_an_hour` is for each rank."""
        self._name = f"seed {seed}, {shape.name} episode {number}"
        self._shape, self._hangs_an_hour = shape, hangs_an_hour
        self.sim = sim = Simulator(self._name)
        self.counts = SimulationCounts()
        draw = sim.random.choice
        hardware, dp_ranks = draw(HARDWARE), draw(shape.dp_ranks)
        self._layout = layout = RankLayout(
            dp_ranks, dp_ranks > 1 and draw(shape.takes_dp_rank), shape.lockstep
        )
        adapters = [f"adapter-{n}" for n in range(shape.adapters)]
        sizes: dict[Role, int] = {"decode": draw(shape.replicas), "prefill": draw(shape.prefill_replicas)}
        self.pools = pools = {
            role: SimulatedPool(sim, role, size, hardware, layout, adapters, settings, self._kill)
            for role, size in sizes.items()
            if size
        }
        self.machines = {m.replica.id: m for pool in pools.values() for m in pool.machines.values()}
        self._kubelets = {m: KubeletProbes(sim, m, self.counts) for m in self.machines.values()}
        proxy = SimulatedProxy(sim, pools["decode"], pools.get("prefill"), self.counts)
        proxy.before_fetch = self._before_fetch
        self.clients = SimulatedClients(proxy, draw(shape.pooling))
        self._hangs: dict[SimulatedMachine, tuple[bool, float]] = {}  # for `Simulator.watched_s`, and then
        self._hung_at: list[float] = []
        self._hangs_at_next_fetch: set[SimulatedMachine] = set()
        self._bypassed: set[SimulatedMachine] = set()
        self._ends_at = shape.replica_hours * HOUR_S / len(self.machines)
        for pool in pools.values():
            pool.pool.journal.readers.append(self._read)

    def run(self) -> SimulationCounts:
        sim, dp_ranks = self.sim, self._layout.dp_ranks
        self._shift_load()
        self._every_period()
        # Episodes with ranks are short, so their troubles come more often.
        hour_s = HOUR_S if dp_ranks == 1 else HOUR_S / 2
        sim.now_and_then(hour_s / 4, self._shift_load)
        sim.now_and_then(HOUR_S, lambda: self.clients.overload(sim.random.uniform(20, 100)))
        sim.now_and_then(HOUR_S / 2, self._lose_scrapes)
        sim.now_and_then(hour_s, lambda: self._stall_gateway(2 * 100 ** sim.random.random()))
        sim.now_and_then(4 * hour_s, lambda: self._cut_network(sim.random.uniform(5, 300)))
        for machine in self.machines.values():
            sim.now_and_then(2 * hour_s, functools.partial(self._block_api, machine))
            if self._shape.adapters:
                sim.now_and_then(2 * hour_s, functools.partial(self._bypass_gateway, machine))
            if self._hangs_an_hour:
                gap_s = HOUR_S / self._hangs_an_hour / dp_ranks
                sim.now_and_then(gap_s, functools.partial(self._plan_hang, machine))
        sim.run_until(self._ends_at)
        # No hang begins after the end, and those under way get their full time to be detected.
        while any(self._watched_s(machine) <= _KILL_WITHIN_S for machine in self._hangs):
            sim.run_until(sim.now + PERIOD_S)
        for machine in self.machines.values():
            self._count_life(machine)
        return self.counts

    def hang(
        self, machine: SimulatedMachine, dp_rank: int | None = None, whole_process: bool = False
    ) -> None:
        self.counts.hangs += 1
        self._hung_at.append(self.sim.now)
        machine.hang(dp_rank, whole_process)
        # Where no rank can be named, only the metrics can show that one has hung while the others work.
        needs_metrics = not (self._layout.takes_dp_rank or all(rank.hung for rank in machine.ranks))
        self._hangs[machine] = needs_metrics, self.sim.watched_s(needs_metrics)

    def hang_at_next_fetch(self, prefill: SimulatedMachine) -> None:
        self._hangs_at_next_fetch.add(prefill)

    def _stall_gateway(self, seconds: float) -> None:
        if not (self.sim.stalled or self.sim.cut_off):
            self.counts.troubles["gateway_stalls"] += 1
            self._touch_all()
            self.sim.set_outage("stalled", True)
            self.sim.after(seconds, self._resume, seconds)

    def _cut_network(self, seconds: float) -> None:
        if not (self.sim.stalled or self.sim.cut_off):
            self.counts.troubles["network_cuts"] += 1
            self._touch_all()
            self.sim.set_outage("cut_off", True)
            self._touch_all()
            self.sim.after(seconds, self._reconnect)

    def _resume(self, seconds: float) -> None:
        """In the worst order: timers fire, and every replica is judged, before any socket is read."""
        for pool in self.pools.values():
            if seconds > STALL_S:
                pool.liveness_io.monitor.stalled(seconds, self.sim.now)
            pool.liveness_io.monitor.tick(self.sim.now)
        self.sim.resume()
        for machine in self.machines.values():
            machine.flush()

    def _reconnect(self) -> None:
        self.sim.set_outage("cut_off", False)
        for machine in self.machines.values():
            machine.flush()

    def _touch_all(self) -> None:
        for pool in self.pools.values():
            for replica in pool.machines:
                pool.read_streams(replica)
                pool.changed(replica)

    def _shift_load(self) -> None:
        loads = _LOADS if self._layout.dp_ranks == 1 else _LOADS_OF_RANKS
        self.clients.set_load(*self.sim.random.choices(list(loads), list(loads.values())))

    def _every_period(self) -> None:
        for kubelet_probes in self._kubelets.values():
            kubelet_probes.probe()
        self.sim.after(PERIOD_S, self._every_period)

    def _lose_scrapes(self) -> None:
        if not self.sim.scrapes_lost:
            self.counts.troubles["scrape_outages"] += 1
            self.sim.set_outage("scrapes_lost", True)
            self.sim.after(self.sim.random.uniform(30, 600), self.sim.set_outage, "scrapes_lost", False)

    def _block_api(self, machine: SimulatedMachine) -> None:
        if machine.listening and not machine.blocked and machine.hung_at is None:
            self.counts.troubles["blocked_api_loops"] += 1
            seconds = self.sim.random.uniform(2, 60)
            machine.block_api(seconds)
            self.sim.after(seconds, self._kubelets[machine].api_unblocked)

    def _bypass_gateway(self, machine: SimulatedMachine) -> None:
        """Clients that the gateway cannot see take a rank's adapter slots as those come free."""
        if machine.listening and machine not in self._bypassed:
            self.counts.troubles["gateway_bypasses"] += 1
            self._bypassed.add(machine)
            seconds = self.sim.random.uniform(60, 600)
            for number in range(MAX_LORAS):
                job = Job(100, 1_000_000, adapter=f"outside-{number}")
                machine.submit(job, 0, remote=False)
                self.sim.after(seconds, machine.abort, job)
            self.sim.after(seconds, self._bypassed.remove, machine)

    def _plan_hang(self, machine: SimulatedMachine) -> None:
        rng, prefill = self.sim.random, self.pools.get("prefill")
        if prefill and machine.replica in prefill.machines and rng.random() < _HANGS_IN_A_TRANSFER:
            self.hang_at_next_fetch(machine)
        elif not machine.blocked and rng.random() < _WHOLE_PROCESS_HANGS:
            self._maybe_hang(machine, None, whole_process=True)
        else:
            self._maybe_hang(
                machine, rng.randrange(len(machine.ranks)) if rng.random() < _ONE_RANK_HANGS else None
            )

    def _before_fetch(self, machine: SimulatedMachine, dp_rank: int | None) -> None:
        if machine in self._hangs_at_next_fetch:
            self._hangs_at_next_fetch.remove(machine)
            self._maybe_hang(machine, dp_rank)

    def _maybe_hang(
        self, machine: SimulatedMachine, dp_rank: int | None, whole_process: bool = False
    ) -> None:
        sim = self.sim
        serving = machine.replica.ready_at is not None and machine.listening and machine.hung_at is None
        is_rare = sum(sim.now - at < HOUR_S for at in self._hung_at) < _MOST_HANGS_AN_HOUR
        if serving and is_rare and not (sim.stalled or sim.cut_off) and sim.now < self._ends_at:
            self.hang(machine, dp_rank, whole_process)

    def _kill(self, pool: SimulatedPool, machine: SimulatedMachine, order: KillOrder) -> None:
        if machine.hung_at is None:
            self.counts.false_kills[OURS] += 1
            self._mistake(f"killed healthy {machine.replica.id}: {order.reason}")
        self._count_life(machine)
        machine.boot(loading_s=float("inf"))
        if machine.replica.state is State.RESTARTING:
            self.sim.after(_KILL_TAKES_S + order.backoff_s, self.sim.in_gateway, self._revive, pool, machine)

    def _revive(self, pool: SimulatedPool, machine: SimulatedMachine) -> None:
        machine.boot(START_UP_S)
        pool.pool.renew(machine.replica, "", "restarted", self.sim.now)

    def _count_life(self, machine: SimulatedMachine) -> None:
        """A process is ending, or the episode is."""
        self.counts.healthy_s += max(0.0, (machine.hung_at or self.sim.now) - machine.listens_at)
        if machine.hung_at is not None:
            self._kubelets[machine].hang_ended()
            self.counts.kill_delays_s.append(delay_s := self._watched_s(machine))
            del self._hangs[machine]
            if delay_s > _KILL_WITHIN_S:
                self.counts.misses[OURS] += 1
                self._mistake(f"left {machine.replica.id} hung for {delay_s:.0f} s")

    def _watched_s(self, machine: SimulatedMachine) -> float:
        needs_metrics, began_at = self._hangs[machine]
        return self.sim.watched_s(needs_metrics) - began_at

    def _read(self, event: Event) -> None:
        if event.kind == State.SUSPECT:
            machine = self.machines[event.replica or ""]
            works = machine.hung_at is None and self.sim.now > machine.loads_adapter_until
            self.counts.needless_suspicions += works and machine.reachable

    def _mistake(self, what: str) -> None:
        self.counts.mistakes.append(f"{self._name}, at {self.sim.now:.0f} s: {what}")
