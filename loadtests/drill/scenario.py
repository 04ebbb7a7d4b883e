"""One scenario: fill the fleet with answers, break its busiest replica, and keep sending requests."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from time import monotonic

from loadtests.drill.plan import DrillPlan
from loadtests.drill.replicas import ReplicaProcess
from loadtests.drill.scoring import DrillObservation
from loadtests.drill.shapes import (
    ASKED_FOR_GARBAGE,
    CANCEL,
    MODEL,
    NO_FAULT,
    POISONED,
    PREFILL,
    RANK,
    RESTART,
    TARGETS,
)
from loadtests.engine import ASK_FOR_GARBAGE, POISON, Fault
from loadtests.gateways import StartError
from loadtests.load.bodies import chat_body, prompt, request_of_kind
from loadtests.load.client import LoadClient
from loadtests.load.reply import ReceivedResponse

_STARTED_PER_S = 200
_SETTLING_S = 1.5  # so that the last answer to start has some tokens to continue from
_NEW_TOKENS = 10
_LEAVES_WITHIN_S = 0.3  # longer than a prefill and its transfer take
_RELEASE_S = 5.0  # what a gateway is given to free the last pinned blocks
_LATE = "(A late request.)"  # in the prompt, which every gateway passes on


async def wait_until_used(
    client: LoadClient, replicas: Sequence[ReplicaProcess], plan: DrillPlan, within_s: float
) -> int:
    """Asks until every replica has had a request, or the time is up. Returns how many have."""
    rng, deadline = random.Random(), monotonic() + within_s
    marker = f"({rng.getrandbits(64)})"
    while True:
        texts = [f"{prompt(plan.shape.input_tokens, rng)} {marker}" for _ in range(4 * len(replicas))]
        bodies = [chat_body(MODEL, text, 3) for text in texts]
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
    scenario: str, client: LoadClient, replicas: Sequence[ReplicaProcess], plan: DrillPlan
) -> DrillObservation:
    rng, request = random.Random(scenario), ASK_FOR_GARBAGE if scenario == ASKED_FOR_GARBAGE else ""
    fault, target = TARGETS.get(scenario, (scenario, None))
    decoding, prefilling = replicas[: plan.replicas], replicas[plan.replicas :]
    # The others are sent just before the fault, so that it finds them between the two roles.
    begun = plan.answers - plan.answers // 3 if prefilling else plan.answers
    remote_before = sum(await _figures(decoding, "remote_prefills"))
    async with asyncio.TaskGroup() as group:
        in_flight = await _fill(group, client, plan, rng, request, range(begun))
        await _settle(decoding, plan, begun)
        remote_at_fault = await _figures(decoding, "remote_prefills")
        in_flight += await _fill(group, client, plan, rng, request, range(begun, plan.answers))
        prefiller = await _busiest(prefilling, by_rank=False) if prefilling else None
        victim, rank, load = (
            prefiller if prefiller and target == PREFILL else await _busiest(decoding, target == RANK)
        )
        fault_at = monotonic()
        group.create_task(_strike(fault, victim, rank, client, plan))
        early = await _keep_asking(group, client, plan, rng, fault_at + plan.grace_s, "")
        late = await _keep_asking(group, client, plan, rng, monotonic() + plan.watch_s, _LATE)
    status = await victim.status(_LATE) if fault != POISONED else None
    struck = None if fault in (NO_FAULT, ASKED_FOR_GARBAGE, CANCEL, POISONED) else victim
    healthy = [replica for replica in replicas if replica is not struck and await replica.status()]
    return DrillObservation(
        fault_at,
        load,
        # One that ended whole before the fault was never at risk, and is no credit to the gateway.
        [reply for reply in _results(in_flight) if reply.ended_at > fault_at or reply.error],
        _results(early),
        _results(late),
        (status["marked"] if rank is None else status["marked_by_rank"][rank]) if status else None,
        [replica.url for replica in healthy],
        # A replica that has died no longer has its count.
        sum(map(max, remote_at_fault, await _figures(decoding, "remote_prefills"))) - remote_before,
        await _left_pinned([replica for replica in prefilling if replica in healthy]),
    )


async def _busiest(
    replicas: Sequence[ReplicaProcess], by_rank: bool
) -> tuple[ReplicaProcess, int | None, int]:
    """The replica, its rank if one is wanted, and its running sequences. It waits a moment for some."""
    deadline = monotonic() + _SETTLING_S
    while True:
        loads: list[tuple[ReplicaProcess, int | None, int]] = []
        for replica, status in zip(
            replicas, await asyncio.gather(*(one.status() for one in replicas)), strict=True
        ):
            running = status["running_by_rank"] if status else [0]
            loads += (
                [(replica, *load) for load in enumerate(running)]
                if by_rank
                else [(replica, None, sum(running))]
            )
        if (busiest := max(loads, key=itemgetter(2)))[2] or monotonic() > deadline:
            return busiest
        await asyncio.sleep(0.01)


async def _strike(
    fault: str, victim: ReplicaProcess, rank: int | None, client: LoadClient, plan: DrillPlan
) -> None:
    if fault in (Fault.KILL, RESTART):
        await victim.kill()
        if fault == RESTART:
            await victim.start()
    elif fault == POISONED:
        await client.ask(chat_body(MODEL, POISON, _NEW_TOKENS))
    elif fault == CANCEL:
        await asyncio.gather(*(_ask_and_leave(client, plan, number) for number in range(plan.answers)))
    elif fault not in (NO_FAULT, ASKED_FOR_GARBAGE):
        await victim.inject(fault, rank)


async def _ask_and_leave(client: LoadClient, plan: DrillPlan, number: int) -> None:
    rng = random.Random(number)
    await asyncio.sleep(rng.uniform(0, plan.grace_s))
    body = chat_body(
        rng.choice(plan.shape.models), prompt(plan.shape.input_tokens, rng), 100 * plan.token_rate
    )
    with suppress(TimeoutError):
        await asyncio.wait_for(client.ask(body), rng.uniform(0, _LEAVES_WITHIN_S))


async def _left_pinned(replicas: Sequence[ReplicaProcess]) -> int:
    deadline = monotonic() + _RELEASE_S
    while (pinned := sum(await _figures(replicas, "pinned"))) and monotonic() < deadline:
        await asyncio.sleep(0.1)
    return pinned + sum(await _figures(replicas, "expired_leases"))


async def _fill(
    group: asyncio.TaskGroup,
    client: LoadClient,
    plan: DrillPlan,
    rng: random.Random,
    request: str,
    numbers: range,
) -> list[asyncio.Task[ReceivedResponse]]:
    tokens = round(plan.token_rate * (plan.answers / _STARTED_PER_S + _SETTLING_S + plan.answer_s))
    tasks, started_at = [], monotonic()
    for number in numbers:
        kind = plan.kinds[number % len(plan.kinds)]
        text, models = f"{prompt(plan.shape.input_tokens, rng)}. {request}", plan.shape.models
        path, body = request_of_kind(kind, models[number % len(models)], text, tokens)
        tasks.append(group.create_task(client.ask(body, path)))
        await asyncio.sleep(max(0.0, started_at + (number - numbers.start) / _STARTED_PER_S - monotonic()))
    return tasks


async def _settle(replicas: Sequence[ReplicaProcess], plan: DrillPlan, answers: int) -> None:
    deadline = monotonic() + plan.answer_s / 2  # a slow gateway may still be passing them on
    while sum(await _figures(replicas, "running")) < answers and monotonic() < deadline:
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
        text, models = f"{prompt(plan.shape.input_tokens, rng)}. {marker}", plan.shape.models
        body = chat_body(models[number % len(models)], text, _NEW_TOKENS)
        tasks.append(group.create_task(client.ask(body)))
        await asyncio.sleep(start + (number + 1) / plan.new_per_s - monotonic())
    await asyncio.sleep(max(0.0, until - monotonic()))
    return tasks


async def _figures(replicas: Sequence[ReplicaProcess], name: str, marker: str = "") -> list[int]:
    statuses = await asyncio.gather(*(replica.status(marker) for replica in replicas))
    return [status[name] if status else 0 for status in statuses]


def _results(tasks: list[asyncio.Task[ReceivedResponse]]) -> list[ReceivedResponse]:
    return [task.result() for task in tasks]
