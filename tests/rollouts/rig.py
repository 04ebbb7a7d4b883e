"""A gateway over two versions of a simulated model, and clients that keep it busy."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

import httpx

from fleet.replica import State
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until
from tests.tidegate.whole_gateway import gateway_for
from tidegate.config.file import make_config

_numbers = itertools.count()


class FlakyReplica(SimulatedReplica):
    """Fails a share of the clients' chats with a 500, evenly spaced. It passes probes and known questions."""

    failing = _owed = 0.0

    def _generate(self, request, connection):
        self._owed += self.failing if b"Question" in request.raw else 0
        if self._owed >= 1:
            self._owed -= 1
            connection.respond(500, {"error": {"message": "a fault"}})
        else:
            super()._generate(request, connection)


def clients_requests(server):
    return sum(b"Question" in request.raw for request in server.received)


def model_of(old, new, **rollout):
    urls = [each.url for each in old] + [{"url": each.url, "version": "2"} for each in new]
    return {
        "replicas": {"urls": urls},
        "rollout": {"steps": [0.25, 0.5, 1], "hold": 0, "false_alarm_rate": 1e-5} | rollout,
    }


@contextlib.asynccontextmanager
async def servers(count, **options):
    async with contextlib.AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(FlakyReplica(**{"speed": 100} | options)) for _ in range(count)
        ]


@contextlib.asynccontextmanager
async def rolling_out(state_dir, old, new, **rollout):
    async with (
        gateway_for(state_dir, {"sim": model_of(old, new, **rollout)}) as gateway,
        httpx.AsyncClient(base_url=gateway.url, trust_env=False, timeout=60, verify=False) as gateway.http,
    ):
        gateway.pool = gateway.service.models["sim"].pool
        yield gateway


async def relist(gateway, old, new, **rollout):
    await gateway.service.configure(
        make_config(gateway.document | {"models": {"sim": model_of(old, new, **rollout)}})
    )
    await until(lambda: len(gateway.pool.in_state(State.READY)) == len(old) + len(new))


async def reaches(gateway, state=None, step=None):
    def reached():
        rollout = gateway.pool.versions.rollout
        return rollout and state in (None, rollout.state) and step in (None, rollout.step)

    await until(reached, 100)
    return gateway.pool.versions.rollout


def user(text):
    return {"role": "user", "content": text}


async def ask(http, messages=None, stream=False, headers=None):
    """The version that answered, and the text. The answer must be whole."""
    messages = messages or [user(f"Question {next(_numbers)}, in about 6 tokens")]
    body = {"model": "sim", "messages": messages, "stream": stream, "max_tokens": 100}
    response = await http.post("/v1/chat/completions", json=body, headers=headers)
    assert response.status_code == 200, response.text
    if stream:
        *events, done = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        assert (done, choices[-1]["finish_reason"]) == ("[DONE]", "stop")
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
    else:
        text = response.json()["choices"][0]["message"]["content"]
    return response.headers.get("x-tidegate-version"), text


@contextlib.asynccontextmanager
async def load(http, clients=4):
    """Counts the answers by version. One that is lost fails the test."""
    answered, stop = Counter(), asyncio.Event()

    async def client(stream):
        while not stop.is_set():
            version, _ = await ask(http, stream=stream)
            answered[version] += 1
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as group:
        for number in range(clients):
            group.create_task(client(stream=number % 2 == 0))
        try:
            yield answered
        finally:
            stop.set()
