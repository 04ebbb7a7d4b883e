import asyncio

import psutil

from fleet.gpus.preflight import run_preflight
from tests.fleet.waiting import until


async def test_a_cancelled_preflight_has_left_its_gpus_when_it_returns(tmp_path, monkeypatch):
    pid = tmp_path / "pid"
    hang = f"import os, time\nprint(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True)\ntime.sleep(60)"
    (tmp_path / "sitecustomize.py").write_text(hang)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def outlives_it():
        try:
            await run_preflight(["0"])
        except asyncio.CancelledError:
            return psutil.pid_exists(int(pid.read_text()))

    task = asyncio.create_task(outlives_it())
    await until(lambda: pid.exists() and pid.read_text())
    task.cancel()
    assert await task is False
