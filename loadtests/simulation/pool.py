"""One pool: the gateway's real state for it, its simulated machines, and the calls between the two."""

import dataclasses
import functools
from collections.abc import Callable

from fleet.adapters import LOAD_WITHIN_S
from fleet.endpoint import Endpoint, Role
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.replica import Replica, Work
from fleet.state_store import StateStore
from gateway.model import Model
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.settings import ServingSettings
from liveness.restart.restarter import KillOrder
from liveness.settings import LivenessSettings
from loadtests.simulation.liveness_io import SimulatedLivenessIO
from loadtests.simulation.machine import MAX_LORAS, MAX_NUM_SEQS, Hardware, RankLayout, SimulatedMachine
from loadtests.simulation.simulator import Simulator
from model_units.batching import Job
from model_units.profile import load_profile


class SimulatedPool:
    def __init__(
        self,
        sim: Simulator,
        role: Role,
        size: int,
        hardware: Hardware,
        layout: RankLayout,
        adapters: list[str],
        settings: LivenessSettings,
        kill: Callable[["SimulatedPool", SimulatedMachine, KillOrder], None],
    ) -> None:
        self._sim, self.hardware, self.layout = sim, hardware, layout
        self.pool = pool = Pool(
            role, Endpoint("model"), Journal(lambda: sim.now), MAX_NUM_SEQS, MAX_LORAS, role
        )
        profile = dataclasses.replace(load_profile("llama-8b-h200"), timing=hardware.timing)
        serving = ServingSettings(adapters={name: f"/adapters/{name}" for name in adapters})
        self.model = Model(pool, serving, profile, StateStore())
        self.admission = self.model.admission
        # The model's other watchers belong to the proxy, and need its event loop and its timer.
        simulated = self.admission, self.model.adapters
        pool.watchers = [each for each in pool.watchers if getattr(each, "__self__", None) in simulated]
        self.machines: dict[Replica, SimulatedMachine] = {}
        for number in range(size):
            replica = Replica(f"{role}-{number}", "", "1", 0.0)
            changed = functools.partial(self.changed, replica)
            read_streams = functools.partial(self.read_streams, replica)
            self.machines[replica] = SimulatedMachine(sim, replica, hardware, layout, changed, read_streams)
        self.liveness_io = SimulatedLivenessIO(
            sim,
            pool,
            settings,
            self.machines,
            self.read_streams,
            lambda replica, order: kill(self, self.machines[replica], order),
        )
        self._streams: dict[Replica, dict[Job, tuple[Work, int | None]]] = {r: {} for r in self.machines}
        self._loads: dict[tuple[Replica, str], list[Callable[[], None]]] = {}  # with those who wait
        for replica in self.machines:
            pool.add(replica, "started")

    def changed(self, replica: Replica) -> None:
        self.liveness_io.changed(replica)

    def send(self, reservation: Reservation, job: Job, answered: Callable[[], None]) -> None:
        """To the place that the reservation has."""
        load, work = reservation.load, reservation.work
        assert load is not None and work is not None
        machine, streams, dp_rank = self.machines[load.replica], self._streams[load.replica], load.picked_rank

        def take_answer() -> bool:
            if machine.reachable:
                streams.pop(job, None)
                load.replica.saw_life(self._sim.now, dp_rank)
                answered()
            return machine.reachable

        job.owner, job.adapter = take_answer, reservation.adapter
        if reservation.streaming:
            streams[job] = work, dp_rank
        machine.submit(job, dp_rank)
        self.changed(load.replica)

    def cancel(self, load: ReplicaLoad, job: Job) -> None:
        self._streams[load.replica].pop(job, None)
        self.machines[load.replica].abort(job)
        self.changed(load.replica)

    def read_streams(self, replica: Replica) -> bool:
        """Takes the tokens that have come by now. Returns whether any stream has begun and still runs."""
        machine, flowing = self.machines[replica], False
        machine.catch_up()
        if machine.reachable:
            for job, (work, dp_rank) in self._streams[replica].items():
                if (rank := machine.rank_of.get(job)) and job in rank.engine.decoding:
                    work.first_token_at, flowing = work.first_token_at or job.first_token_at, True
                    replica.saw_life(rank.engine.last_token_at, dp_rank)
        return flowing

    def load_adapter(self, replica: Replica, name: str, seconds: float, ended: Callable[[], None]) -> None:
        """As `AdapterClient.load` does, callers share one call."""
        waiting = self._loads.setdefault((replica, name), [])
        waiting.append(ended)
        if len(waiting) > 1:
            return
        machine, call = self.machines[replica], Job(0, 0)

        def end() -> None:
            if call.owner:
                machine.abort(call)
                replica.adapters.loading -= 1
                for each in self._loads.pop((replica, name)):
                    each()

        def take_answer() -> bool:
            if machine.reachable:
                replica.adapters.paths[name] = self.model.adapters.names[name] or ""
                end()
            return machine.reachable

        call.owner = take_answer
        replica.adapters.loading += 1
        machine.load_adapter(call, seconds)
        self._sim.after(LOAD_WITHIN_S, self._sim.in_gateway, end)
