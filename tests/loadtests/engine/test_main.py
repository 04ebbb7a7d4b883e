import asyncio
import subprocess
import sys

import httpx
import psutil
import pytest

from loadtests.engine import POISON
from tests.fleet.waiting import until

ENGINE = [sys.executable, "-m", "loadtests.engine", "--port", "0"]


@pytest.fixture
async def process():
    process = await asyncio.create_subprocess_exec(*ENGINE, stdout=asyncio.subprocess.PIPE)
    process.url = (await process.stdout.readline()).split()[-1].decode()
    yield process
    if process.returncode is None:
        process.kill()
    await process.communicate()  # an orphan's end closes the pipe, which must not outlive the loop


async def test_a_poison_request_ends_the_process(process):
    async with httpx.AsyncClient(base_url=process.url) as http:
        assert (await http.post("/v1/completions", json={"prompt": POISON})).status_code == 500
    assert await process.wait() == 1


async def test_an_orphan_outlives_the_process(process):
    async with httpx.AsyncClient(base_url=process.url) as http:
        await http.post("/sim/fault", json={"fault": "orphan"})
    orphan = psutil.Process(int((await process.stdout.readline()).split()[-1]))
    await until(lambda: process.returncode == -9)
    assert orphan.is_running()
    orphan.kill()


@pytest.mark.parametrize("flag", ["--port=99999", "--startup=nan", "--max-num-seqs=0", "--speed=x"])
def test_a_bad_flag_is_named(flag):
    result = subprocess.run([*ENGINE, flag], capture_output=True, text=True, timeout=30)
    assert result.returncode == 2
    assert f"argument {flag.partition('=')[0]}:" in result.stderr
