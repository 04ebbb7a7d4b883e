import asyncio

from loadtests.engine import SimulatedReplica
from loadtests.load.arrivals import Arrival
from loadtests.load.bodies import chat_body
from loadtests.load.client import Client
from loadtests.load.generator import send_load
from loadtests.load.tally import Tally
from loadtests.load.wholeness import exact_flaw
from tests.fleet.waiting import until


async def test_requests_go_out_when_due_although_none_has_been_answered():
    async with asyncio.timeout(30), SimulatedReplica(speed=10) as replica, Client(replica.url) as client:
        replica.inject("hang")
        tally, arrivals = Tally(1, 1), [Arrival(n / 1000, 5, 5) for n in range(150)]
        body = chat_body("sim", "Hello", 5)
        sending = asyncio.create_task(send_load(client, arrivals, lambda _: body, exact_flaw, tally))
        await until(lambda: replica.generations == 150)
        replica.heal()
        await sending
    assert tally.figures(1)["whole"] == 150
