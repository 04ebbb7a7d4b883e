"""A simulated vLLM server, which can be made to fail.

async with SimulatedReplica(max_num_seqs=4, speed=10) as replica:
    ...  # send requests to replica.url
    replica.inject("hang")
"""

import asyncio
import ssl
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from loadtests.engine import fault_effects, kv_transfer, lora, metrics, routes
from loadtests.engine.balancer import EngineBalancer
from loadtests.engine.connection import HttpRequest, HttpSession
from loadtests.engine.core import EngineCore
from loadtests.engine.faults import BLOCKED_S, HEAVY, POISON, Fault
from loadtests.engine.generation import Generation
from loadtests.engine.lookups import LOOKUPS
from loadtests.engine.options import Options
from loadtests.engine.params import ApiError
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import ENGINE_DEAD, Wire

_EXIT_AFTER_DEATH_S = 0.5
_KEPT_REQUESTS, _KEPT_BYTES = 256, 32 * 2**20
_ORPHAN = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]


class SimulatedReplica:
    def __init__(
        self, host: str = "127.0.0.1", port: int = 0, tls: ssl.SSLContext | None = None, **options: Any
    ) -> None:
        """The other keywords are the fields of `Options`."""
        self.host, self.port, self.options, self._tls = host, port, Options(**options), tls
        self.received: deque[HttpRequest] = deque(maxlen=_KEPT_REQUESTS)  # recent POSTs
        self.generations = 0  # requests that reached the engine
        self.most_held = 0  # requests at once, probes aside, since /sim/status was last asked
        self.most_held_by_rank = [0] * self.options.engines
        self.orphans: list[subprocess.Popen[bytes]] = []
        self.on_exit: Callable[[Fault], None] = lambda cause: None
        self.connections: set[HttpSession] = set()
        self._server: asyncio.Server | None = None
        self._starting: asyncio.Task[None] | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._reset()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
        for orphan in self.orphans:
            orphan.kill()
            orphan.wait()
        await asyncio.sleep(0)  # lets the connections close

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self._tls else 'http'}://{host}:{self.port}"

    @property
    def listening(self) -> bool:
        return self._server is not None

    @property
    def running(self) -> int:
        return sum(core.batcher.running for core in self.cores)

    @property
    def waiting(self) -> int:
        return sum(core.waiting for core in self.cores)

    @property
    def pinned(self) -> int:
        """Prompts whose blocks it is keeping for a decode replica."""
        return sum(len(core.pinned) for core in self.cores)

    @property
    def expired_leases(self) -> int:
        return sum(core.pinned.expired for core in self.cores)

    @property
    def remote_prefills(self) -> int:
        return sum(core.remote_prefills for core in self.cores)

    async def start(self) -> None:
        """Refuses connections for the start-up time, then listens."""
        await asyncio.sleep(self.options.startup_s)
        self._reset()
        self._server = await asyncio.get_running_loop().create_server(
            lambda: HttpSession(self._receive, self.connections, self.options.keep_alive_s),
            self.host,
            self.port,
            ssl=self._tls,
            backlog=4096,
        )
        address, self.port = self._server.sockets[0].getsockname()[:2]
        if self.options.kv_events:
            from loadtests.engine.kv_events import SimulatedEventPublisher  # importing zmq slows a start

            for rank, core in enumerate(self.cores, self.options.first_rank):
                core.publisher = SimulatedEventPublisher(
                    self.options, rank, address, core.batcher.block_tokens
                )
                core.batcher.cache.changes = []

    def close(self) -> None:
        for pending in (*self._timers, self._starting):
            if pending:
                pending.cancel()
        if self._server:
            self._server.close()
        self._server = self._starting = None
        for core in self.cores:
            core.close()
        for connection in list(self.connections):
            connection.transport.abort()

    def inject(
        self,
        fault: Fault | str,
        *,
        factor: float = 3.0,
        seconds: float = BLOCKED_S,
        engine: int | None = None,
    ) -> None:
        """An `engine` confines a fault of the engine to that rank."""
        fault = Fault(fault)
        if factor <= 0 or seconds <= 0:
            raise ValueError("the factor and the seconds must be above zero")
        for core in self.cores if engine is None else [self.cores[engine]]:
            fault_effects.apply_to_core(core, fault, factor)
            if fault is Fault.HANG:
                self._frozen_metrics.setdefault(core, list(metrics.samples(core, self.asleep)))
        self.faults.add(fault)
        match fault:
            case Fault.FREEZE_STREAM | Fault.BROKEN_HTTP | Fault.ENDLESS:
                for core in self.cores:
                    for generation in list(core.active):
                        fault_effects.apply_to_response(generation, self.faults)
            case Fault.BLOCK_API:
                self._after(seconds, self._unblock)
            case Fault.ENGINE_DEATH:
                self._after(_EXIT_AFTER_DEATH_S, lambda: self._exit(fault))
            case Fault.ORPHAN:
                self.orphans.append(subprocess.Popen(_ORPHAN))
                self._exit(fault)
            case Fault.KILL:
                self._exit(fault)

    def heal(self) -> None:
        """Ends every fault. A dead replica starts again on the same port, after its start-up time."""
        if self.faults & {Fault.ENGINE_DEATH, Fault.KILL, Fault.ORPHAN}:
            self.close()
            self._starting = asyncio.create_task(self.start())
            return
        self.faults.clear()
        self._frozen_metrics.clear()
        for core in self.cores:
            fault_effects.heal_core(core)
            if not self.asleep:
                core.resume()
        self._unblock()

    def _reset(self) -> None:
        self.cores = [EngineCore(self.options) for _ in range(self.options.engines)]
        self._balancer = EngineBalancer(self.cores)
        self.adapters = lora.at_start(self.options)  # name → path, of those loaded now
        self._serving = replace(self.options, lora_modules=self.adapters)  # requests are read with these
        self.faults: set[Fault] = set()
        self.asleep = False
        self._frozen_metrics: dict[EngineCore, list[metrics.Sample]] = {}
        self._unread: list[tuple[HttpRequest, HttpSession]] = []

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(delay_s, action))

    def _exit(self, cause: Fault) -> None:
        self.on_exit(cause)
        self.close()

    def _unblock(self) -> None:
        self.faults.discard(Fault.BLOCK_API)
        for core in self.cores:
            core.muted = False
            core.tick()
        unread, self._unread = self._unread, []
        for request, connection in unread:
            self._answer(request, connection)

    def _receive(self, request: HttpRequest, connection: HttpSession) -> None:
        is_control = request.path.startswith("/sim/")
        if request.method == "POST" and not is_control:
            self._keep(request)
            if request.path in routes.WIRES and HEAVY.encode() in request.raw:
                self.inject(Fault.BLOCK_API)
        if Fault.BLOCK_API in self.faults and not is_control:
            self._unread.append((request, connection))
        else:
            self._answer(request, connection)

    def _keep(self, request: HttpRequest) -> None:
        if len(request.raw) > _KEPT_BYTES / _KEPT_REQUESTS:  # smaller ones cannot add up to the bound
            while sum(len(kept.raw) for kept in self.received) > _KEPT_BYTES:
                self.received.popleft()
        self.received.append(request)

    def _answer(self, request: HttpRequest, connection: HttpSession) -> None:
        if connection.transport.is_closing():
            return
        wire = routes.WIRES.get(request.path, Wire)
        try:
            if not routes.authorised(request, self.options):
                connection.respond(401, {"error": "Unauthorized"})
            elif not routes.exists(request, self.options):
                connection.respond(404, {"detail": "Not Found"})
            elif request.method == "POST" and request.path in routes.WIRES:
                self._generate(request, connection)
            elif lookup := LOOKUPS.get((request.method, request.path)):
                connection.respond(200, lookup(request, self._serving))
            else:
                self._serve_other_route(request, connection)
        except ApiError as refusal:
            connection.respond(refusal.status, wire.error(refusal.status, refusal.message, refusal.param))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            connection.respond(400, wire.error(400, f"1 validation error: {error}"))

    def _generate(self, request: HttpRequest, connection: HttpSession) -> None:
        if Fault.ENGINE_DEATH in self.faults:
            raise ApiError(ENGINE_DEAD, status=500)
        body, named = routes.json_object(request), self._balancer.named_by(request)
        if source := kv_transfer.asked(body, "do_remote_prefill", self.options):
            if not source.get("remote_block_ids"):  # an assertion in vLLM's scheduler fails
                self.inject(Fault.ENGINE_DEATH)
                raise ApiError(ENGINE_DEAD, status=500)
            named = named or self._balancer.least_loaded()  # one rank reads the blocks for all its choices
        try:
            params = routes.read_generation(request, body, self._serving)
            model = params.adapter.name if params.adapter else self.options.model
            generation = Generation(
                params, routes.WIRES[request.path](params, model), connection, self.options
            )
        except ApiError:
            if source and named:
                named.release_remote_blocks(source)
            raise
        if Fault.RUNAWAY in self.faults:
            params.ignore_eos = True
            for choice in generation.choices:
                choice.limit = sys.maxsize
        if params.stream and Fault.BROKEN_HTTP not in self.faults:
            connection.begin_stream()
        self.generations += 1
        connection.on_lost = generation.drop
        for choices in [generation.choices] if named else [[choice] for choice in generation.choices]:
            core = named or self._balancer.least_loaded()
            core.add(generation, choices)
            request.ranks.add(self.cores.index(core))
        held = [core.held for core in self.cores]
        self.most_held = max(self.most_held, sum(held))
        self.most_held_by_rank = list(map(max, self.most_held_by_rank, held))
        fault_effects.apply_to_response(generation, self.faults)
        if POISON.encode() in request.raw:
            self.inject(Fault.ENGINE_DEATH)

    def _serve_other_route(self, request: HttpRequest, connection: HttpSession) -> None:
        match request.method, request.path:
            case "GET", "/health" | "/ping":
                connection.respond(503 if Fault.ENGINE_DEATH in self.faults else 200)
            case "GET", "/metrics":
                frozen = self._frozen_metrics
                by_engine = [frozen.get(core) or [*metrics.samples(core, self.asleep)] for core in self.cores]
                page = metrics.page(self.options, by_engine) + metrics.lora_info(self.options, self.cores)
                connection.respond(200, page, "text/plain; version=0.0.4; charset=utf-8")
            case "GET", "/kv_event_sources":
                ranks = enumerate(self.cores, self.options.first_rank)
                connection.respond(
                    200, {rank: core.publisher.config for rank, core in ranks if core.publisher}
                )
            case "POST", "/reset_prefix_cache":
                cleared = [core.clear_cache() for core in self.cores]
                connection.respond(200, {"success": all(cleared)})
            case "POST", lora.LOAD if self.options.runtime_lora:
                if self.faults & {Fault.HANG, Fault.SPIN}:  # every rank has to confirm a load
                    self._unread.append((request, connection))
                else:
                    connection.respond(*lora.load(routes.json_object(request), self.adapters, self.options))
            case "POST", lora.UNLOAD if self.options.runtime_lora:
                connection.respond(*lora.unload(routes.json_object(request), self.adapters))
            case "GET", "/is_sleeping":
                connection.respond(200, {"is_sleeping": self.asleep})
            case "POST", "/sleep":
                self._sleep()
                connection.respond(200)
            case "POST", "/wake_up":
                self._wake()
                connection.respond(200)
            case _:
                self._serve_simulators_route(request, connection)

    def _serve_simulators_route(self, request: HttpRequest, connection: HttpSession) -> None:
        match request.method, request.path:
            case "POST", "/sim/fault":
                self._inject_or_heal(routes.json_object(request), connection)
            case "POST", "/sim/status":
                connection.respond(200, self._status(routes.json_object(request).get("marker", "")))
                self.most_held, self.most_held_by_rank = 0, [0] * len(self.cores)
            case "POST", kv_transfer.READ_PATH:
                self._send_blocks(request, connection)
            case _:
                connection.respond(404, {"detail": "Not Found"})

    def _send_blocks(self, request: HttpRequest, connection: HttpSession) -> None:
        wanted = routes.json_object(request)
        core = {core.pinned.engine_id: core for core in self.cores}.get(wanted["remote_engine_id"])
        if core is None or core.fails_transfers:
            raise ApiError("The transfer failed.", status=500)
        if core.stopped and not self.asleep:
            self._unread.append((request, connection))
            return
        request_id = str(wanted["remote_request_id"])
        asyncio.get_running_loop().call_later(
            float(wanted["transfer_s"]),
            lambda: connection.respond(200, {"digest": core.pinned.release(request_id)}),
        )

    def _status(self, marker: str) -> Json:
        """Its load, and how many recent requests held the marker."""
        wanted, ranks = marker.encode(), range(len(self.cores))
        marked = [seen for seen in self.received if seen.path in routes.WIRES and wanted in seen.raw]
        return {
            "running": self.running,
            "running_by_rank": [core.batcher.running for core in self.cores],
            "waiting": self.waiting,
            "most_held": self.most_held,
            "most_held_by_rank": self.most_held_by_rank,
            "pinned": self.pinned,
            "expired_leases": self.expired_leases,
            "remote_prefills": self.remote_prefills,
            "marked": len(marked),
            "marked_by_rank": [sum(rank in seen.ranks for seen in marked) for rank in ranks],
        }

    def _sleep(self) -> None:
        self.asleep = True
        for core in self.cores:
            core.abort_all()
            core.stop()
            core.clear_cache()

    def _wake(self) -> None:
        self.asleep = False
        if not self.faults & {Fault.HANG, Fault.SPIN}:
            for core in self.cores:
                core.resume()

    def _inject_or_heal(self, body: dict[str, Any], connection: HttpSession) -> None:
        """Takes `{"fault": "slow", "factor": 5}`, or a fault of null to heal."""
        fault = body.pop("fault")
        if fault in (Fault.KILL, Fault.ORPHAN):  # answer while that is still possible
            connection.respond(200, {"fault": fault})
            self.inject(fault)
            return
        if fault is None:
            self.heal()
        else:
            self.inject(fault, **body)
        connection.respond(200, {"fault": fault})
