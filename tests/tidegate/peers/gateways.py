"""Whole gateways on real sockets, in one process, with the lead handed out by the test."""

import socket
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import httpx

from fleet.replica import State
from loadtests.engine import SimulatedReplica
from loadtests.load.bodies import chat_body
from loadtests.load.client import LoadClient
from loadtests.load.steady import SteadyTraffic
from tests.fleet.waiting import until
from tidegate.admin.api import make_app
from tidegate.config.file import make_config
from tidegate.service import Service


@dataclass
class FakeLocalPeer:
    name: str
    leading: bool
    link: socket.socket = field(default_factory=lambda: socket.create_server(("127.0.0.1", 0)))
    secret, copies_leader, addresses = b"the secret", False, ("its own",)
    first = single = False

    def of_another_generation(self, name):
        return False

    async def open(self, mesh):
        self.mesh, self.address = mesh, self.link.getsockname()
        await mesh.open(self.link)
        mesh.list(self.others)

    async def run(self):
        pass

    async def close(self):
        pass


class Gateway:
    def __init__(self, document, local):
        self.document, self.local, self.service = (
            document,
            local,
            Service(make_config(document), local),
        )
        self._clients = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._clients.getsockname()[1]}"
        self.admin = httpx.AsyncClient(
            transport=httpx.ASGITransport(make_app(self.service)), base_url="http://localhost"
        )

    async def open(self):
        await self.service.prepare()
        await self.service.start()
        await self.service.gateway.listener.open(self._clients)
        self.pool = self.service.models["sim"].pool

    async def close(self):
        await self.service.gateway.listener.drain(0)
        await self.service.close(keep_replicas=False)

    def replica(self, simulated):
        return self.pool.replicas[simulated.url.removeprefix("http://")]

    def sees_idle_replicas(self):
        """Whether it has a slot on every replica, and expects none to be working or reading a prompt."""
        loads, now = self.service.gateway.models["sim"].admission.router.all_loads(), time.monotonic()
        return all(
            load.open and load.prefill_until <= now and not load.replica.units_elsewhere for load in loads
        )

    async def report(self):
        return (await self.admin.get("/api/report")).json()

    def traffic(self, streams):
        return SteadyTraffic(self.url, "sim", streams, output_tokens=30)

    async def ask(self, text, **more):
        async with LoadClient(self.url, more.pop("headers", None), patience_s=60) as client:
            reply = await client.ask(chat_body("sim", text, 4) | more)
        assert (reply.status, reply.error) == (200, None)
        return reply.headers["x-tidegate-replica"]


class Site:
    def __init__(self, directory, replicas, settings):
        self.directory, self.replicas, self.settings = directory, replicas, settings
        self.gateways, self._count, self.config = [], 0, {}

    async def add(self, leading=False, copies_leader=False):
        self._count += 1
        local = FakeLocalPeer(f"gateway-{self._count}", leading)
        local.copies_leader = copies_leader
        local.others = {each.local.name: each.local.address for each in self.gateways}
        model = {"replicas": {"urls": [replica.url for replica in self.replicas]}, **self.settings}
        document = {"models": {"sim": model}, "state_dir": self.directory / local.name, **self.config}
        gateway = Gateway(document, local)
        await gateway.open()
        self.gateways.append(gateway)
        return gateway

    async def remove(self, gateway):
        self.gateways.remove(gateway)
        await gateway.close()

    async def heard_from(self, gateway):
        membership = gateway.service.peers.membership
        sequence = membership.sequence
        await until(lambda: membership.acked_by_all() > sequence)

    async def agree(self, replica, state):
        await until(lambda: all(each.replica(replica).state is state for each in self.gateways))


@asynccontextmanager
async def open_site(directory, gateways=3, replicas=2, max_num_seqs=8, config=None, **settings):
    async with AsyncExitStack() as stack:
        engines = [SimulatedReplica(max_num_seqs=max_num_seqs) for _ in range(replicas)]
        site = Site(directory, engines, {"max_num_seqs": max_num_seqs, **settings})
        site.config = config or {}
        for engine in engines:
            await stack.enter_async_context(engine)
        try:
            for number in range(gateways):
                await site.add(leading=number == 0)
            for engine in engines:
                await site.agree(engine, State.READY)
            await until(lambda: all(len(each.service.peers.others) == gateways - 1 for each in site.gateways))
            yield site
        finally:
            for gateway in list(site.gateways):
                await site.remove(gateway)
