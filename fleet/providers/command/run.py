"""One start of a replica, as the gateway sees it: a warden and the processes under it."""

import asyncio
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from fleet.provider import ProviderError
from fleet.providers.command import family, warden
from fleet.providers.command.home import Home

PATIENCE_S = 10.0  # between SIGTERM and SIGKILL, for a replica that is not hung
_WARDENS_PATIENCE_S = 5.0
_GIVE_UP_AFTER_S = 60.0
_DUMP_TIMEOUT_S = 4.0
_DUMP_CHARS = 6000
_DUMPED_PROCESSES = 10


def find_program(name: str, path: str | None) -> str | None:
    """Also looks beside Tidegate, whose virtual environment may not be on the PATH."""
    return shutil.which(name, path=path) or shutil.which(name, path=Path(sys.executable).parent)


class Run:
    def __init__(self, home: Home, pid: int, mark: str, child: subprocess.Popen[bytes] | None = None) -> None:
        self.home, self.pid, self.mark = home, pid, mark
        self._child = child
        self._warden: psutil.Process | None = None
        with suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(pid)
            self._warden = process if child or family.bears(process, mark) else None

    @classmethod
    def start(
        cls,
        home: Home,
        command: Sequence[str],
        env: Mapping[str, str],
        grace_s: float,
        patience_s: float = _WARDENS_PATIENCE_S,
    ) -> Self:
        """Blocks. `patience_s` is the warden's, between SIGTERM and SIGKILL."""
        mark = secrets.token_hex(16)
        # vLLM renames its processes, which erases their environment unless SPT_NOENV is set.
        marked = {family.MARK: mark, "SPT_NOENV": "1"}
        order = {"command": command, "env": {**env, **marked}, "grace_s": grace_s, "patience_s": patience_s}
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", warden.__name__, home.path],
            env=os.environ | marked,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert child.stdin
        with suppress(BrokenPipeError), child.stdin:  # a warden that died is noticed like any exit
            child.stdin.write(json.dumps(order).encode())
        return cls(home, child.pid, mark, child)

    def exit(self) -> str | None:
        """How it ended, or None while it runs. Blocks."""
        guarded = self._warden_lives()
        return self.home.exit() or (None if guarded else "lost its warden")

    def _warden_lives(self) -> bool:
        if self._child:
            return self._child.poll() is None
        return self._warden is not None and family.alive(self._warden)

    def _processes(self) -> list[psutil.Process]:
        return [process for process in family.members(self.pid, self.mark) if process != self._warden]

    async def end(self, patience_s: float) -> None:
        """Asks, waits `patience_s`, then kills. Returns when every process is gone."""
        began = time.monotonic()
        known: set[psutil.Process] = set()
        while await asyncio.to_thread(self._press, known, time.monotonic() - began >= patience_s):
            if time.monotonic() - began > patience_s + _GIVE_UP_AFTER_S:
                left = sorted(process.pid for process in known if family.alive(process)) or [self.pid]
                raise ProviderError(
                    f"processes {left} outlived SIGKILL by {_GIVE_UP_AFTER_S:g} s: they are likely stuck "
                    "in the GPU driver, so their GPUs stay out of use"
                )
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self.home.forget)

    def _press(self, known: set[psutil.Process], kill: bool) -> bool:
        """Signals what is left, and returns whether anything is."""
        guarded = self._warden_lives()
        new = set(self._processes()) - known
        known |= new
        left = list(filter(family.alive, known))
        if kill:
            family.send(left, signal.SIGKILL)
        else:
            family.send(new, signal.SIGTERM, signal.SIGCONT)
        if self._warden:
            family.send([self._warden], signal.SIGCONT)  # it must run to reap them
        return guarded or bool(left)

    async def autopsy(self) -> dict[str, object]:
        findings, pids, py_spy = await asyncio.to_thread(self._examine)
        if py_spy and pids:
            dumps = await asyncio.gather(*(_stack_dump(py_spy, pid) for pid in pids))
            findings["stacks"] = "\n".join(dumps)
        return findings

    def _examine(self) -> tuple[dict[str, object], list[int], str | None]:
        described = {}
        for process in self._processes():
            with suppress(psutil.Error):
                described[process.pid] = f"{process.pid} {process.name()}: {process.status()}"
        findings: dict[str, object] = {
            "log": str(self.home.log),
            "log_tail": self.home.log_tail(),
            "processes": list(described.values()),
        }
        return findings, list(described)[:_DUMPED_PROCESSES], find_program("py-spy", None)


async def _stack_dump(py_spy: str, pid: int) -> str:
    def dump() -> str:
        # Without --nonblocking it would wait to pause a process that may never run again.
        command = [py_spy, "dump", "--nonblocking", "--pid", str(pid)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_DUMP_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"Process {pid}: no stack dump ({type(error).__name__})"
        # Its first line repeats the command, which may hold a key.
        stacks = done.stdout.decode(errors="replace").partition("\nPython v")[2].partition("\n")[2]
        return f"Process {pid}:\n{stacks or done.stderr.decode(errors='replace')}"[:_DUMP_CHARS]

    return await asyncio.to_thread(dump)
