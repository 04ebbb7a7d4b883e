"""A few hours of one pool, with every trouble arriving at random and on top of the others."""

import functools

from fleet.endpoint import Endpoint
from fleet.journal import Event, Journal
from fleet.pool import Pool
from fleet.replica import Replica, State
from liveness.monitor import STALL_S
from liveness.recovery import Order
from liveness.settings import LivenessSettings
from loadtests.simulation.clients import Clients
from loadtests.simulation.machine import HARDWARE, MAX_NUM_SEQS, START_UP_S, Machine
from loadtests.simulation.observer import Observer
from loadtests.simulation.rivals import PERIOD_S, Rivals
from loadtests.simulation.tally import OURS, Tally
from loadtests.simulation.world import World

HOUR_S = 3600.0
_EPISODE_REPLICA_HOURS = 8
_KILL_WITHIN_S = 240.0

_POOL_SIZES = (1, 2, 4, 8)
_LOADS = {0.0: 1, 0.1: 1, 0.5: 16, 0.7: 16, 0.9: 6}  # shares of the slots, and how often each comes
_WHOLE_PROCESS_HANGS = 0.2
_KILL_TAKES_S = 2.0


class Episode:
    def __init__(self, seed: int, number: int, settings: LivenessSettings, hangs_an_hour: float) -> None:
        self._name = f"seed {seed}, episode {number}"
        self._hangs_an_hour = hangs_an_hour
        self.world = world = World(self._name)
        self.tally = Tally()
        self.pool = Pool("model", Endpoint("model"), Journal(lambda: world.now), MAX_NUM_SEQS)
        hardware = HARDWARE[number % len(HARDWARE)]
        replicas = [Replica(f"r{n}", "", "1", 0.0) for n in range(_POOL_SIZES[number % len(_POOL_SIZES)])]
        self.machines = machines = {
            replica: Machine(world, replica, hardware, functools.partial(self._changed, replica))
            for replica in replicas
        }
        self._rivals = {replica: Rivals(world, machines[replica], self.tally) for replica in replicas}
        self.clients = Clients(world, self.pool, hardware, machines, self._changed, self.tally)
        self._observer = Observer(world, self.pool, settings, machines, self.clients.hear, self._kill)
        self._blind_before_hang: dict[Replica, float] = {}
        self._ends_at = _EPISODE_REPLICA_HOURS * HOUR_S / len(replicas)
        self.pool.journal.readers.append(self._read)
        for replica in replicas:
            self.pool.add(replica, "started")

    def run(self) -> Tally:
        world = self.world
        self._shift_load()
        self._every_period()
        world.now_and_then(HOUR_S / 4, self._shift_load)
        world.now_and_then(HOUR_S, lambda: self.clients.overload(world.random.uniform(20, 100)))
        world.now_and_then(HOUR_S / 2, self._lose_scrapes)
        world.now_and_then(HOUR_S, lambda: self._stall_gateway(2 * 100 ** world.random.random()))
        world.now_and_then(4 * HOUR_S, lambda: self._cut_network(world.random.uniform(5, 300)))
        for machine in self.machines.values():
            world.now_and_then(2 * HOUR_S, functools.partial(self._block_api, machine))
            if self._hangs_an_hour:
                world.now_and_then(HOUR_S / self._hangs_an_hour, functools.partial(self._maybe_hang, machine))
        world.run_until(self._ends_at)
        # No hang begins after the end, and those under way get all the time that they could be owed.
        while any(self._watched_s(m) <= _KILL_WITHIN_S for m in self.machines.values() if m.hung_at):
            world.run_until(world.now + PERIOD_S)
        for machine in self.machines.values():
            self._count_life(machine)
        return self.tally

    def _stall_gateway(self, seconds: float) -> None:
        if not (self.world.stalled or self.world.cut_off):
            self.tally.troubles["gateway_stalls"] += 1
            self._touch_all()
            self.world.stalled = True
            self.world.after(seconds, self._resume, seconds)

    def _cut_network(self, seconds: float) -> None:
        if not (self.world.stalled or self.world.cut_off):
            self.tally.troubles["network_cuts"] += 1
            self._touch_all()
            self.world.cut_off = True
            self._touch_all()
            self.world.after(seconds, self._reconnect, seconds)

    def hang(self, machine: Machine, whole_process: bool) -> None:
        self.tally.hangs += 1
        self._blind_before_hang[machine.replica] = self.world.blind_s
        machine.hang(whole_process)

    def _resume(self, seconds: float) -> None:
        """In the worst order: timers fire, and every replica is judged, before any socket is read."""
        world, monitor = self.world, self._observer.monitor
        world.blind_s += seconds
        if seconds > STALL_S:
            monitor.stalled(seconds, world.now)
        monitor.tick(world.now)
        world.resume()
        for machine in self.machines.values():
            machine.flush()

    def _reconnect(self, seconds: float) -> None:
        self.world.cut_off = False
        self.world.blind_s += seconds
        for machine in self.machines.values():
            machine.flush()

    def _touch_all(self) -> None:
        for replica in self.machines:
            self._changed(replica)

    def _changed(self, replica: Replica) -> None:
        self._observer.changed(replica)

    def _shift_load(self) -> None:
        self.clients.set_load(*self.world.random.choices(list(_LOADS), list(_LOADS.values())))

    def _every_period(self) -> None:
        for rivals in self._rivals.values():
            rivals.probe()
        self.world.after(PERIOD_S, self._every_period)

    def _lose_scrapes(self) -> None:
        if not self.world.scrapes_lost:
            self.tally.troubles["scrape_outages"] += 1
            self.world.scrapes_lost = True
            self.world.after(self.world.random.uniform(30, 600), setattr, self.world, "scrapes_lost", False)

    def _block_api(self, machine: Machine) -> None:
        if machine.listening and not machine.blocked and machine.hung_at is None:
            self.tally.troubles["blocked_api_loops"] += 1
            seconds = self.world.random.uniform(2, 60)
            machine.block_api(seconds)
            self.world.after(seconds, self._rivals[machine.replica].api_unblocked)

    def _maybe_hang(self, machine: Machine) -> None:
        world = self.world
        serving = machine.replica.ready_at is not None and machine.listening and machine.hung_at is None
        if serving and not (world.stalled or world.cut_off) and world.now < self._ends_at:
            self.hang(machine, not machine.blocked and world.random.random() < _WHOLE_PROCESS_HANGS)

    def _kill(self, replica: Replica, order: Order) -> None:
        machine = self.machines[replica]
        if machine.hung_at is None:
            self.tally.false_kills[OURS] += 1
            self._mistake(f"killed healthy {replica.id}: {order.reason}")
        self._count_life(machine)
        machine.boot(loading_s=float("inf"))
        if replica.state is State.RESTARTING:
            self.world.after(_KILL_TAKES_S + order.backoff_s, self.world.in_gateway, self._revive, machine)

    def _revive(self, machine: Machine) -> None:
        machine.boot(START_UP_S)
        self.pool.renew(machine.replica, "", "restarted", self.world.now)

    def _count_life(self, machine: Machine) -> None:
        """A process is ending, or the episode is."""
        self.tally.healthy_s += max(0.0, (machine.hung_at or self.world.now) - machine.listens_at)
        if machine.hung_at is not None:
            self._rivals[machine.replica].hang_ended()
            self.tally.kill_delays_s.append(delay_s := self._watched_s(machine))
            if delay_s > _KILL_WITHIN_S:
                self.tally.misses[OURS] += 1
                self._mistake(f"left {machine.replica.id} hung for {delay_s:.0f} s")

    def _watched_s(self, machine: Machine) -> float:
        blind_s = self.world.blind_s - self._blind_before_hang[machine.replica]
        return self.world.now - (machine.hung_at or 0.0) - blind_s

    def _read(self, event: Event) -> None:
        if event.kind == State.SUSPECT:
            machine = self.machines[self.pool.replicas[event.replica or ""]]
            self.tally.needless_suspicions += machine.hung_at is None and machine.audible

    def _mistake(self, what: str) -> None:
        self.tally.mistakes.append(f"{self._name}, at {self.world.now:.0f} s: {what}")
