"""One scenario: fill the fleet with answers, break its busiest replica, and keep sending requests."""

import asyncio
import random
from collections.abc import Sequence
from itertools import cycle
from time import monotonic

from loadtests.drill.plan import ASKED_FOR_GARBAGE, MODEL, NO_FAULT, POISONED, DrillPlan
from loadtests.drill.replicas import ReplicaProcess
from loadtests.drill.scoring import DrillObservation
from loadtests.engine import ASK_FOR_GARBAGE, POISON, Fault
from loadtests.gateways import StartError
from loadtests.load.bodies import chat_body, prompt, request_of_kind
from loadtests.load.client import LoadClient
from loadtests.load.reply import ReceivedResponse

_STARTED_PER_S = 200
_SETTLING_S = 1.5  # so that the last answer to start has some tokens to continue from
_NEW_TOKENS = 10
_LATE = "(A late request.)"  # in the prompt, which every gateway passes on


async def wait_until_used(client: LoadClient, replicas: Sequence[ReplicaProcess], within_s: float) -> int:
    """Asks until every replica has had a request, or the time is up. Returns how many have."""
    rng, deadline = random.Random(), monotonic() + within_s
    marker = f"({rng.getrandbits(64)})"
    while True:
        bodies = [chat_body(MODEL, f"{prompt(30, rng)} {marker}", 3) for _ in range(4 * len(replicas))]
        replies = await asyncio.gather(*map(client.ask, bodies))
        used = sum(bool(count) for count in await _figures(replicas, "marked", marker))
        if used == len(replicas) or (monotonic() > deadline and used > 1):
            return used
        if monotonic() > deadline:
            answer = next((f"{reply.error}: {reply.detail}" for reply in replies if reply.error), "answers")
            raise StartError(
                f"{client.url} gave {answer}, and used {used} of the drill's replicas. "
                f"Point it, for the model {MODEL!r}, at {' '.join(replica.url for replica in replicas)}"
            )
        await asyncio.sleep(0.5)


async def observe(
    fault: str, client: LoadClient, replicas: Sequence[ReplicaProcess], plan: DrillPlan
) -> DrillObservation:
    rng, request = random.Random(fault), ASK_FOR_GARBAGE if fault == ASKED_FOR_GARBAGE else ""
    async with asyncio.TaskGroup() as group:
        in_flight = await _fill(group, client, plan, rng, request)
        await _settle(replicas, plan)
        loads = await _figures(replicas, "running")
        victim, fault_at = replicas[loads.index(max(loads))], monotonic()
        if fault == Fault.KILL:
            await victim.kill()
        elif fault == POISONED:
            group.create_task(client.ask(chat_body(MODEL, POISON, _NEW_TOKENS)))
        elif fault not in (NO_FAULT, ASKED_FOR_GARBAGE):
            await victim.inject(fault)
        early = await _keep_asking(group, client, plan, rng, fault_at + plan.grace_s, "")
        late = await _keep_asking(group, client, plan, rng, monotonic() + plan.watch_s, _LATE)
    status = await victim.status(_LATE)
    return DrillObservation(
        fault_at,
        max(loads),
        # One that ended whole before the fault was never at risk, and is no credit to the gateway.
        [reply for reply in _results(in_flight) if reply.ended_at > fault_at or reply.error],
        _results(early),
        _results(late),
        status["marked"] if status and fault != POISONED else None,
    )


async def _fill(
    group: asyncio.TaskGroup, client: LoadClient, plan: DrillPlan, rng: random.Random, request: str
) -> list[asyncio.Task[ReceivedResponse]]:
    tokens = round(plan.token_rate * (plan.answers / _STARTED_PER_S + _SETTLING_S + plan.answer_s))
    tasks, started_at = [], monotonic()
    for number, kind in zip(range(plan.answers), cycle(plan.kinds)):
        path, body = request_of_kind(kind, MODEL, f"{prompt(plan.input_tokens, rng)}. {request}", tokens)
        tasks.append(group.create_task(client.ask(body, path)))
        await asyncio.sleep(max(0.0, started_at + number / _STARTED_PER_S - monotonic()))
    return tasks


async def _settle(replicas: Sequence[ReplicaProcess], plan: DrillPlan) -> None:
    deadline = monotonic() + plan.answer_s / 2  # a slow gateway may still be passing them on
    while sum(await _figures(replicas, "running")) < plan.answers and monotonic() < deadline:
        await asyncio.sleep(0.1)
    await asyncio.sleep(_SETTLING_S)


async def _keep_asking(
    group: asyncio.TaskGroup,
    client: LoadClient,
    plan: DrillPlan,
    rng: random.Random,
    until: float,
    marker: str,
) -> list[asyncio.Task[ReceivedResponse]]:
    tasks, start = [], monotonic()
    for number in range(round((until - start) * plan.new_per_s)):
        body = chat_body(MODEL, f"{prompt(plan.input_tokens, rng)}. {marker}", _NEW_TOKENS)
        tasks.append(group.create_task(client.ask(body)))
        await asyncio.sleep(start + (number + 1) / plan.new_per_s - monotonic())
    await asyncio.sleep(max(0.0, until - monotonic()))
    return tasks


async def _figures(replicas: Sequence[ReplicaProcess], name: str, marker: str = "") -> list[int]:
    statuses = await asyncio.gather(*(replica.status(marker) for replica in replicas))
    return [status[name] if status else 0 for status in statuses]


def _results(tasks: list[asyncio.Task[ReceivedResponse]]) -> list[ReceivedResponse]:
    return [task.result() for task in tasks]
