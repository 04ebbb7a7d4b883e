import asyncio
import contextlib
import math
import ssl

import pytest

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.replica import Replica
from liveness.health_state import HealthState
from liveness.probes.prober import Prober
from tests.fleet.waiting import until

TWO_RANKS = b'vllm:prompt_tokens_total{engine="0"} 1\nvllm:prompt_tokens_total{engine="1"} 1\n'


class TwoUnnamedRanks:
    """A server that ignores the rank's header, and a prober of it."""

    def __init__(self):
        self.metrics_status = 200
        self.holds_next: asyncio.Event | None = None  # it drops that request when the event is set
        self.replica = Replica("r", "", "1", 0.0)
        self.prober = Prober(
            Pool("m", Endpoint("m"), Journal()), self.replica, HealthState(0.0), ssl.create_default_context
        )

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            await reader.readexactly(int(head.partition("content-length:")[2] or 0))
            if held := self.holds_next:
                self.holds_next = None
                await held.wait()
            elif "/metrics" in head:
                writer.write(b"HTTP/1.0 %d -\r\n\r\n%s" % (self.metrics_status, TWO_RANKS))
            else:
                writer.write(b'HTTP/1.0 200 -\r\n\r\n{"choices": [{"text": " 8"}]}')


@pytest.fixture
async def ranks():
    ranks = TwoUnnamedRanks()
    async with await asyncio.start_server(ranks.serve, "127.0.0.1", 0) as server:
        ranks.replica.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield ranks


async def test_one_ranks_answer_is_life_when_it_comes_and_not_when_the_other_probe_fails(ranks):
    await ranks.prober.probe()
    before = ranks.replica.last_life
    ranks.holds_next = held = asyncio.Event()
    probing = asyncio.create_task(ranks.prober.probe())
    await until(lambda: ranks.replica.last_life > before)
    answered_at = ranks.replica.last_life
    held.set()
    await probing
    assert ranks.replica.last_life == answered_at


async def test_surveys_go_on_until_the_ranks_are_known(ranks):
    ranks.metrics_status = 500
    await ranks.prober.probe()
    await ranks.prober.survey()
    assert ranks.prober.health.survey_at < math.inf
    ranks.metrics_status = 200
    await ranks.prober.survey()
    assert (ranks.replica.traits.dp_ranks, ranks.prober.health.survey_at) == (2, math.inf)
