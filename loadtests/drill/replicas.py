"""Simulated replicas as processes of their own, so that a kill is a real one."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

import httpx

from loadtests.gateways import StartError


class ReplicaProcess:
    def __init__(self, port: int, flags: Sequence[str], http: httpx.AsyncClient) -> None:
        self._port, self._flags, self._http = port, flags, http
        self._process: asyncio.subprocess.Process | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    async def start(self) -> None:
        command = [sys.executable, "-m", "loadtests.engine", "--port", str(self._port), *self._flags]
        self._process = await asyncio.create_subprocess_exec(
            *command,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
        )
        assert self._process.stdout
        line = (await self._process.stdout.readline()).decode().strip()
        if "is listening on" not in line:
            raise StartError(f"A simulated replica did not start: {line}")
        self._port = int(line.rpartition(":")[2])

    async def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    async def inject(self, fault: str, rank: int | None = None) -> None:
        order = {"fault": fault, "engine": rank}
        (await self._http.post(f"{self.url}/sim/fault", json=order)).raise_for_status()

    async def status(self, marker: str = "") -> dict[str, Any] | None:
        """Its load, and how many recent requests held the marker. None when it is dead."""
        try:
            return dict((await self._http.post(f"{self.url}/sim/status", json={"marker": marker})).json())
        except httpx.TransportError:
            return None


@contextlib.asynccontextmanager
async def replica_processes(
    count: int, flags: Sequence[str] = (), first_port: int = 0
) -> AsyncIterator[list[ReplicaProcess]]:
    """They listen on consecutive ports from `first_port`, or on free ones."""
    ports = range(first_port, first_port + count) if first_port else [0] * count
    async with httpx.AsyncClient(timeout=30, headers={"connection": "close"}, trust_env=False) as http:
        replicas = [ReplicaProcess(port, flags, http) for port in ports]
        try:
            for replica in replicas:
                await replica.start()
            yield replicas
        finally:
            for replica in replicas:
                await replica.kill()
