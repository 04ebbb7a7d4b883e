"""Ends what an earlier gateway left of models that are no longer served, so that their GPUs are free."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fleet.journal import Journal
from fleet.provider import ProviderError
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.command.home import REPLICAS, Home, Record, homes_in, slug
from fleet.providers.command.run import PATIENCE_S, Run


async def end_unwanted(
    state_dir: Path, wanted_models: Collection[str], gpus: GpuAllocator, journal: Journal
) -> None:
    """One that will not end keeps its GPUs, and does not keep the gateway from starting."""

    async def end(home: Home, record: Record) -> None:
        run = await asyncio.to_thread(Run, home, record.warden_pid, record.mark)
        try:
            await run.end(PATIENCE_S)
        except ProviderError as error:
            name = f"{home.path.parent.name}-{home.path.name}"
            gpus.claim(name, record.gpus)
            reason = f"Could not end {name}, whose model has left the config: {error}"
            journal.record("alert", reason, alert="replica_process")

    with suppress(OSError):
        left = await asyncio.to_thread(_left_in, state_dir / REPLICAS, set(map(slug, wanted_models)))
        await asyncio.gather(*(end(home, record) for home, record in left))


def _left_in(directory: Path, wanted: set[str]) -> list[tuple[Home, Record]]:
    homes = [home for path in directory.glob("*") if path.name not in wanted for home in homes_in(path)]
    return [(home, record) for home in homes if (record := home.record())]
