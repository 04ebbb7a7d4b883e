"""Sends each request when it is due, whatever has become of those before it."""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic

from loadtests.engine.prompts import Json
from loadtests.load.arrivals import Arrival
from loadtests.load.client import Client
from loadtests.load.reply import Reply
from loadtests.load.tally import Tally
from loadtests.load.wholeness import Flaw


async def send_load(
    client: Client,
    arrivals: Iterable[Arrival],
    body_of: Callable[[Arrival], Json],
    check: Callable[[Reply], Flaw | None],
    tally: Tally,
) -> None:
    """Returns when every answer has ended."""

    async def ask(body: Json, due_at: float) -> None:
        reply = await client.ask(body, due_at=due_at)
        tally.add(reply, check(reply))

    tally.started_at = monotonic()
    async with asyncio.TaskGroup() as requests:
        for arrival in arrivals:
            body, due_at = body_of(arrival), tally.started_at + arrival.at_s
            while (early_s := due_at - monotonic()) > 0:  # the loop's timers are coarse, and can be early
                await asyncio.sleep(early_s)
            tally.sent += 1
            requests.create_task(ask(body, due_at))
            await asyncio.sleep(0)
