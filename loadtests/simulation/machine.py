"""The true state of one simulated replica, which the gateway can only infer."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from fleet.replica import Replica
from loadtests.simulation.simulator import Simulator
from model_units.batching import Batcher, Job
from model_units.timing import LLAMA_8B_H200, LLAMA_70B_4XH100, Timing

MAX_NUM_SEQS = 8
MAX_LORAS = 4
START_UP_S = 90.0
# Ranks in lockstep are made to wait only for a step that is long enough to matter to liveness.
_LONG_STEP_S = 0.5
_INFLIGHT = operator.attrgetter("inflight")


@dataclass(frozen=True, slots=True)
class Hardware:
    timing: Timing
    longest_prompt: int
    step_tokens: int
    kv_tokens: int


# The third is a small model on two CPU cores, which reads a whole prompt in one step of up to a minute.
HARDWARE = (
    Hardware(LLAMA_8B_H200, 128_000, 8192, 1_000_000),
    Hardware(LLAMA_70B_4XH100, 250_000, 8192, 600_000),
    Hardware(Timing(0.05, 2.7e-3, 7e-8, 0.08, 0.01, 1e-6), 16_000, 16_384, 60_000),
)


@dataclass(frozen=True, slots=True)
class RankLayout:
    dp_ranks: int = 1
    takes_dp_rank: bool = False
    lockstep: bool = False


@dataclass(slots=True, eq=False)
class SimulatedRank:
    engine: Batcher
    hung: bool = False
    inflight: int = 0  # as the API server counts
    wake_at: float = math.inf
    held: dict[Job, None] = field(default_factory=dict)  # came while it was idle and could not step


class SimulatedMachine:
    """An API server and its ranks. A job's `owner` is called when its answer has left the API server."""

    def __init__(
        self,
        sim: Simulator,
        replica: Replica,
        hardware: Hardware,
        layout: RankLayout,
        changed: Callable[[], None],
        read_streams: Callable[[], object],
    ) -> None:
        self.replica, self.hardware, self.layout = replica, hardware, layout
        self._sim, self._changed, self._read_streams = sim, changed, read_streams
        self.boot(loading_s=0.0)

    def boot(self, loading_s: float) -> None:
        self.ranks = [SimulatedRank(self._new_engine()) for _ in range(self.layout.dp_ranks)]
        self.rank_of: dict[Job, SimulatedRank] = {}  # until the job ends
        self.listens_at = self._sim.now + loading_s
        self.hung_at: float | None = None  # any of its ranks
        self.blocked = False  # its API loop
        self.loads_adapter_until = 0.0
        self._held_until = 0.0  # no rank ends a step before then
        self._inbound: dict[Job, tuple[bool, Callable[[], None]]] = {}  # not read yet
        self._outbound: list[Job] = []
        self._turn = 0

    @property
    def listening(self) -> bool:
        return self._sim.now >= self.listens_at

    @property
    def reachable(self) -> bool:
        return not (self.blocked or self._sim.cut_off or self._sim.stalled)

    @property
    def steps_freely(self) -> bool:
        """Nothing but decoding lies ahead, so a token comes at once."""
        for rank in self.ranks:
            if rank.hung or rank.engine.queue or rank.engine.prefilling:
                return False
        return self._sim.now >= self._held_until

    def submit(self, job: Job, dp_rank: int | None = None, remote: bool = True) -> None:
        self._receive(job, remote, lambda: self._start(job, dp_rank))

    def load_adapter(self, call: Job, seconds: float) -> None:
        """As in vLLM, each engine does nothing else meanwhile, and the call waits for all of them."""
        self._receive(call, True, functools.partial(self._load_adapter, call, seconds))

    def abort(self, job: Job) -> None:
        job.owner = None
        self._inbound.pop(job, None)
        if rank := self.rank_of.get(job):
            self._catch_up(rank)
        if rank := self.rank_of.pop(job, None):
            rank.inflight -= 1
            rank.held.pop(job, None)
            if not rank.hung:
                rank.engine.abort(job)
                self._plan(rank)

    def catch_up(self) -> None:
        for rank in self.ranks:
            self._catch_up(rank)

    def flush(self) -> None:
        """Lets through whatever a blocked loop or a cut network held back."""
        if self.blocked:
            return
        if self._inbound:
            waiting, self._inbound = self._inbound, {}
            for job, (remote, handle) in waiting.items():
                self._receive(job, remote, handle)
        done, self._outbound = self._outbound, []
        for job in done:
            if job.owner and not job.owner():
                self._outbound.append(job)
        self._changed()

    def hang(self, dp_rank: int | None = None, whole_process: bool = False) -> None:
        """One rank, or all. Ranks in lockstep wait for each other, so those can only hang together."""
        self._read_streams()
        self.hung_at = self._sim.now
        for rank in self.ranks if dp_rank is None or self.layout.lockstep else [self.ranks[dp_rank]]:
            rank.hung = True
        self.blocked |= whole_process
        self._changed()

    def block_api(self, seconds: float) -> None:
        self._read_streams()
        self.blocked = True
        self._changed()
        self._sim.after(seconds, self._unblock, self.ranks)

    def _new_engine(self) -> Batcher:
        hardware = self.hardware
        return Batcher(
            hardware.timing,
            MAX_NUM_SEQS,
            hardware.kv_tokens,
            step_tokens=hardware.step_tokens,
            max_loras=MAX_LORAS,
        )

    def _unblock(self, ranks: list[SimulatedRank]) -> None:
        if ranks is self.ranks:
            self.blocked = False
            self.flush()

    def _receive(self, job: Job, remote: bool, handle: Callable[[], None]) -> None:
        if self.blocked or (remote and self._sim.cut_off):
            self._inbound[job] = remote, handle
        else:
            handle()

    def _start(self, job: Job, dp_rank: int | None) -> None:
        rank = self.rank_of[job] = self._least_busy() if dp_rank is None else self.ranks[dp_rank]
        rank.inflight += 1
        if self._sim.now < self._held_until and rank.engine.step_ends_at == math.inf:
            rank.held[job] = None
        elif not rank.hung:
            rank.engine.submit(job, self._sim.now)
            self._plan(rank)

    def _least_busy(self) -> SimulatedRank:
        """As vLLM chooses: each search starts one rank later than the last, which settles ties."""
        ranks = self.ranks
        self._turn = turn = (self._turn + 1) % len(ranks)
        return min(ranks[turn:] + ranks[:turn], key=_INFLIGHT)

    def _load_adapter(self, call: Job, seconds: float) -> None:
        self._read_streams()
        steps_end_at = [rank.engine.step_ends_at for rank in self.ranks if rank.engine.running]
        self.loads_adapter_until = until = max(self._sim.now, self._held_until, *steps_end_at) + seconds
        self._hold(until)
        self._sim.at(until, self._answer_load, call, self.ranks)
        self._changed()

    def _answer_load(self, call: Job, ranks: list[SimulatedRank]) -> None:
        if ranks is self.ranks and self.hung_at is None:
            self._outbound.append(call)
            self.flush()

    def _hold(self, until: float) -> None:
        self.catch_up()
        self._end_hold()
        self._held_until = max(self._held_until, until)
        for rank in self.ranks:
            rank.engine.stall(until)
        self._sim.at(until, self._end_hold)

    def _end_hold(self) -> None:
        if self._sim.now >= self._held_until:
            waking = [rank for rank in self.ranks if rank.held and not rank.hung]
            for rank in waking:
                for job in rank.held:
                    rank.engine.submit(job, self._sim.now)
                rank.held.clear()
            for rank in waking:
                self._plan(rank)

    def _catch_up(self, rank: SimulatedRank) -> None:
        if not rank.hung and rank.engine.step_ends_at <= self._sim.now and self._advance(rank):
            self._sim.after(0, self.flush)

    def _advance(self, rank: SimulatedRank) -> bool:
        finished = rank.engine.advance(self._sim.now)
        for job in finished:
            rank.inflight -= self.rank_of.pop(job, None) is not None
        self._outbound += finished
        return bool(finished)

    def _plan(self, rank: SimulatedRank) -> None:
        engine, now = rank.engine, self._sim.now
        holds_others = self.layout.lockstep and engine.prefilling
        if holds_others and engine.step_ends_at > max(self._held_until, now + _LONG_STEP_S):
            self._hold(engine.step_ends_at)
        if (time := engine.next_event_at()) < rank.wake_at:
            rank.wake_at = time
            self._sim.at(time, self._wake, rank, time)

    def _wake(self, rank: SimulatedRank, time: float) -> None:
        if time == rank.wake_at and not rank.hung and rank in self.ranks:
            rank.wake_at = math.inf
            self._advance(rank)
            self._plan(rank)
            self.flush()
