from contextlib import AsyncExitStack

import httpx
import pytest

from loadtests.engine import SimulatedReplica


@pytest.fixture
async def serve():
    """Starts a replica with some options, and returns it with a client."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            replica = await stack.enter_async_context(SimulatedReplica(speed=20, **options))
            # Loading certificates would take longer than most of these tests.
            http = httpx.AsyncClient(base_url=replica.url, timeout=20, verify=False, trust_env=False)
            return replica, await stack.enter_async_context(http)

        yield start
