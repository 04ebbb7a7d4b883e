"""Starts, adopts, watches and ends one model's replicas on this machine."""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from fleet.pool import Pool
from fleet.provider import ProviderError
from fleet.providers.command import flags
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.command.home import REPLICAS, Home, Record, homes_in, prune, slug
from fleet.providers.command.ports import pick_port
from fleet.providers.command.run import PATIENCE_S, Run, find_program
from fleet.providers.settings import ReplicasSettings
from fleet.replica import Replica, State

Preflight = Callable[[tuple[str, ...]], Awaitable[None]]
"""Tests GPUs before a replica starts on them, and bars in the allocator those that fail."""

_WATCH_EVERY_S = 0.2


@dataclass(eq=False)
class _Seat:
    """A replica's place on this machine, which lasts through its restarts."""

    replica: Replica
    home: Home
    run: Run | None = None
    preflight: asyncio.Task[None] | None = None
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)  # while its processes start or end


class CommandProvider:
    """Assign to `settings` on a reload: replicas that start from then on use the new command."""

    manages = True

    def __init__(
        self,
        pool: Pool,
        settings: ReplicasSettings,
        state_dir: Path,
        gpus: GpuAllocator,
        preflight: Preflight | None = None,
    ) -> None:
        self.settings = settings
        self._pool, self._gpus, self._preflight = pool, gpus, preflight
        self._name = slug(pool.model)
        self._directory = state_dir.absolute() / REPLICAS / self._name
        self._seats: dict[Replica, _Seat] = {}
        self._last_number = 0
        self._watcher: asyncio.Task[None] | None = None

    @property
    def version(self) -> str:
        """That of a replica started now. An adopted one keeps the version that it started with."""
        return flags.version(self._command, self.settings.env)

    @property
    def gpus_each(self) -> int:
        return flags.gpus_needed(self._command) if self.settings.gpus is None else self.settings.gpus

    @property
    def _command(self) -> list[str]:
        return self.settings.command or []

    async def open(self) -> None:
        await self._program()
        for home in await asyncio.to_thread(homes_in, self._directory):
            await self._adopt(home)
        self._watcher = asyncio.create_task(self._watch())

    def room(self) -> int | None:
        return self._gpus.room(self.gpus_each)

    def removable(self) -> list[Replica]:
        return list(self._seats)

    async def add(self, count: int, reason: str) -> None:
        for _ in range(count):
            name, port = f"{self._name}-{self._last_number + 1}", pick_port()
            replica = Replica(name, _url(port), self.version, time.monotonic())
            self._equip(replica)
            self._last_number += 1
            seat = self._seats[replica] = _Seat(replica, Home(self._directory / str(self._last_number)))
            self._pool.add(replica, reason)
            await self._launch(seat)

    async def remove(self, replica: Replica, reason: str) -> None:
        if seat := self._seats.get(replica):
            await self._end(seat, PATIENCE_S)
            self._vacate(seat)
        self._pool.remove(replica, reason, time.monotonic())
        await asyncio.to_thread(prune, self._directory, {seat.home.path for seat in self._seats.values()})

    async def autopsy(self, replica: Replica) -> dict[str, object]:
        seat = self._seats.get(replica)
        return await seat.run.autopsy() if seat and seat.run else {}

    async def kill(self, replica: Replica) -> None:
        if seat := self._seats.get(replica):
            await self._end(seat, patience_s=0)

    async def revive(self, replica: Replica, reason: str) -> None:
        await self.kill(replica)
        if (seat := self._seats.get(replica)) is None:
            raise ProviderError(f"{replica.id} has been removed")
        self._equip(replica)
        seat.run = None
        self._pool.renew(replica, _url(pick_port()), reason, time.monotonic())
        await self._launch(seat)

    async def close(self, keep_replicas: bool) -> None:
        if self._watcher:
            self._watcher.cancel()
        await asyncio.gather(*(self._leave(seat, keep_replicas) for seat in list(self._seats.values())))

    async def _leave(self, seat: _Seat, keep: bool) -> None:
        try:
            if not keep:
                await self.remove(seat.replica, "the gateway is stopping")
        except ProviderError as error:
            self._alert(f"Could not end it: {error}", seat.replica)
        if seat.preflight:
            seat.preflight.cancel()
        async with seat.busy:
            seat.home.disown()

    def _vacate(self, seat: _Seat) -> None:
        self._seats.pop(seat.replica, None)
        self._gpus.release(seat.replica.id)
        seat.home.disown()

    async def _adopt(self, home: Home) -> None:
        if (record := await asyncio.to_thread(home.record)) is None:
            return
        name = f"{self._name}-{home.path.name}"
        run = await asyncio.to_thread(Run, home, record.warden_pid, record.mark)
        self._gpus.claim(name, record.gpus)
        self._last_number = max(self._last_number, int(home.path.name))
        if await asyncio.to_thread(lambda: home.own() and run.exit() is None):
            replica = Replica(name, _url(record.port), record.version, time.monotonic(), gpus=record.gpus)
            replica.max_num_seqs, replica.restarts = record.max_num_seqs, record.restarts
            self._seats[replica] = _Seat(replica, home, run)
            older = "" if record.version == self.version else ", with the command that it had"
            self._pool.add(replica, f"adopted from an earlier gateway{older}")
            return
        home.disown()
        try:
            await run.end(patience_s=0)
            self._gpus.release(name)
        except ProviderError as error:
            self._alert(f"Could not end {name}, which an earlier gateway left: {error}")

    def _equip(self, replica: Replica) -> None:
        try:
            replica.gpus = self._gpus.take(replica.id, self.gpus_each)
        except ProviderError as error:
            raise ProviderError(f"no room for a replica: {error}") from None
        replica.version = self.version
        limit = flags.max_num_seqs(self._command)
        replica.max_num_seqs = limit and min(limit, self._pool.max_num_seqs)

    async def _launch(self, seat: _Seat) -> None:
        if self._preflight and seat.replica.gpus:  # it can take half a minute, so nobody waits for it
            seat.preflight = asyncio.create_task(self._start_after_preflight(seat, self._preflight))
        else:
            await asyncio.shield(self._start(seat))

    async def _start_after_preflight(self, seat: _Seat, preflight: Preflight) -> None:
        replica = seat.replica
        tested: tuple[str, ...] = ()
        while replica.gpus != tested:
            try:
                await preflight(tested := replica.gpus)
            except Exception as error:  # an unknown result blocks nothing
                self._alert(f"The GPU preflight gave no result, so it starts untested: {error!r}", replica)
            try:
                self._equip(replica)
            except ProviderError as error:
                self._exited(replica, f"could not be started after the GPU preflight: {error}")
                return
        await asyncio.shield(self._start(seat))

    async def _start(self, seat: _Seat) -> None:
        async with seat.busy:
            if seat.replica.exit or seat.replica not in self._seats:
                return  # it was ended before it began
            try:
                command = [await self._program(), *self._command[1:]]
                await self._furnish(seat)
                seat.run = await asyncio.to_thread(self._spawn, seat, command)
            except (OSError, ProviderError) as error:
                self._exited(seat.replica, f"could not be started: {error}")

    async def _program(self) -> str:
        program = await asyncio.to_thread(find_program, self._command[0], self.settings.env.get("PATH"))
        if program is None:
            raise ProviderError(
                f"the replicas' program {self._command[0]!r} was not found, or is not executable: "
                "install it, or give its full path in `command`"
            )
        return program

    async def _furnish(self, seat: _Seat) -> None:
        try:
            await asyncio.to_thread(seat.home.own)
            await asyncio.to_thread(seat.home.clear)
        except OSError as error:
            seat.home.disown()
            seat.home = Home(Path(await asyncio.to_thread(tempfile.mkdtemp, prefix="tidegate-")))
            await asyncio.to_thread(seat.home.own)
            self._alert(f"Its log is in {seat.home.path}, and it cannot be adopted: {error}", seat.replica)

    def _spawn(self, seat: _Seat, command: list[str]) -> Run:
        replica = seat.replica
        port = replica.url.rpartition(":")[2]
        own = {name: value.replace("{port}", port) for name, value in self.settings.env.items()}
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **own, **self._gpus.env(replica.gpus)}
        run = Run.start(
            seat.home, [word.replace("{port}", port) for word in command], env, self.settings.grace_s
        )
        seat.home.save(
            Record(
                run.pid,
                run.mark,
                int(port),
                replica.version,
                replica.gpus,
                replica.max_num_seqs,
                replica.restarts,
            )
        )
        return run

    async def _end(self, seat: _Seat, patience_s: float) -> None:
        if seat.preflight:
            seat.preflight.cancel()
        async with seat.busy:
            if seat.run:
                await seat.run.end(patience_s)
            seat.replica.exit = seat.replica.exit or "was ended by Tidegate"

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_EVERY_S)
            runs = {run: seat for seat in self._seats.values() if (run := seat.run) and not seat.replica.exit}
            for run, how in await asyncio.to_thread(_exits, list(runs)):
                seat = runs[run]
                if seat.run is run and not seat.busy.locked() and not seat.replica.exit:
                    self._exited(seat.replica, how)

    def _exited(self, replica: Replica, how: str) -> None:
        replica.exit = how
        log = str(self._seats[replica].home.log)
        self._pool.move(replica, State.DOWN, f"its process {how}", time.monotonic(), log=log)

    def _alert(self, reason: str, replica: Replica | None = None) -> None:
        self._pool.journal.record(
            "alert",
            reason,
            model=self._pool.model,
            replica=replica.id if replica else None,
            alert="replica_process",
        )


def _exits(runs: list[Run]) -> list[tuple[Run, str]]:
    return [(run, how) for run in runs if (how := run.exit())]


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"
