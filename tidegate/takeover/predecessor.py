"""The running gateway's side of a takeover."""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from fleet.background_tasks import BackgroundTasks
from tidegate.logs import log
from tidegate.service import Service
from tidegate.takeover.channel import TakeoverChannel, TakeoverError
from tidegate.takeover.messages import PROTOCOL, Go, Hello, Offer, Ready, Serving
from tidegate.takeover.sockets import GatewaySockets
from tidegate.workers.worker_peer import WorkerPeer

_HELLO_WITHIN_S = 10.0
_SUSPEND_WITHIN_S = 30.0
_READY_WITHIN_S = 60.0
_ANNOUNCE_WITHIN_S = 5.0
_ACCEPT_RETRY_S = 1.0
_SHUTTING_DOWN = "the running gateway is shutting down: start this one when it has exited"


class TakeoverStage(Enum):
    NONE = auto()
    COMMITTING = auto()  # the successor may lead at any moment, so this gateway must not
    DONE = auto()


class Predecessor:
    def __init__(
        self,
        service: Service,
        sockets: GatewaySockets,
        local: WorkerPeer,
        on_stage: Callable[[TakeoverStage], None],
    ) -> None:
        self._service, self._sockets, self._local, self._on_stage = service, sockets, local, on_stage
        self._stage, self._generation = TakeoverStage.NONE, local.generation
        self._tasks = BackgroundTasks()
        self._attempt: asyncio.Task[object] | None = None
        self._successor_pid = 0
        self._stopping = self._closed = False

    async def run(self) -> None:
        """Answers successors, until it is cancelled."""
        self._watch_for_successors()
        try:
            await asyncio.Event().wait()
        finally:
            self._closed = True
            self._watch_for_successors()
            for task in self._tasks:
                task.cancel()

    def stop_offering(self) -> bool:
        """For a gateway that is to stop. Says whether a successor has the ports, or is about to."""
        self._stopping = True
        if self._stage is TakeoverStage.NONE and self._attempt:
            self._attempt.cancel()
        return self._stage is not TakeoverStage.NONE

    async def outcome(self) -> None:
        """Waits for the end of the takeover that is under way, if there is one."""
        if self._attempt:
            await asyncio.wait([self._attempt])

    def _watch_for_successors(self) -> None:
        """Once a successor may be serving, the next one must reach that gateway, on the same socket."""
        loop, successors = asyncio.get_running_loop(), self._sockets.successors
        if successors is None or successors.fileno() < 0:
            return
        if self._stage is TakeoverStage.NONE and not self._closed:
            loop.add_reader(successors.fileno(), self._accept, successors)
        else:
            loop.remove_reader(successors.fileno())

    def _accept(self, successors: socket.socket) -> None:
        try:
            sock = successors.accept()[0]
        except BlockingIOError:
            return
        except OSError:  # it is out of descriptors, and the socket stays readable
            loop = asyncio.get_running_loop()
            loop.remove_reader(successors.fileno())
            loop.call_later(_ACCEPT_RETRY_S, self._watch_for_successors)
        else:
            self._tasks.start(self._answer(TakeoverChannel(sock, "the new gateway")))

    async def _answer(self, channel: TakeoverChannel) -> None:
        try:
            async with asyncio.timeout(_HELLO_WITHIN_S):
                hello = await asyncio.to_thread(channel.receive, Hello)
            if why := self._why_refuse(hello):
                channel.refuse(why)
            else:
                await self._attempt_takeover(channel, hello.pid)
        except (TakeoverError, TimeoutError) as error:
            channel.refuse(str(error) or "it took too long")
        except asyncio.CancelledError:
            channel.refuse(_SHUTTING_DOWN if self._stage is TakeoverStage.NONE else self._under_way)
            raise
        finally:
            channel.close()

    @property
    def _under_way(self) -> str:
        return f"process {self._successor_pid} is taking over already"

    def _why_refuse(self, hello: Hello) -> str | None:
        config = self._service.config
        if self._attempt or self._stage is not TakeoverStage.NONE:
            return self._under_way
        if self._stopping:
            return _SHUTTING_DOWN
        if hello.protocol != PROTOCOL:
            return "the running gateway cannot hand over to this release: upgrade with SIGUSR2"
        for key in ("listen", "admin_listen"):
            if (ours := str(getattr(config, key))) != getattr(hello, key):
                return f"the running gateway's `{key}` is {ours}, and that can change only with a restart"
        for name, model in config.pools().items():
            if model.replicas and model.replicas.command and name not in hello.command_models:
                return (
                    f"the running gateway has started replicas for {name}, and this config has no `command` "
                    "for that model: remove the model with a reload first"
                )
        return None

    async def _attempt_takeover(self, channel: TakeoverChannel, pid: int) -> None:
        self._attempt, self._successor_pid = asyncio.current_task(), pid
        try:
            await self._hand_over(channel)
        except Exception as error:
            if not isinstance(error, TakeoverError):
                log.exception("A takeover failed")
            reason = f"process {pid} did not take over, and this gateway serves on: {error}"
            self._service.journal.record("alert", reason, alert="takeover_failed")
            channel.refuse(str(error))
            self._enter(TakeoverStage.NONE)
        finally:
            self._attempt = None
            if self._stage is TakeoverStage.NONE:
                self._service.resume()

    async def _hand_over(self, channel: TakeoverChannel) -> None:
        service = self._service
        try:
            async with asyncio.timeout(_SUSPEND_WITHIN_S):
                await service.suspend()
        except TimeoutError:
            raise TakeoverError(
                f"the running gateway was still ending a replica or a model after {_SUSPEND_WITHIN_S:g} s: "
                "try again later"
            ) from None
        try:
            async with asyncio.timeout(_READY_WITHIN_S):
                await self._offer(channel)
                await asyncio.to_thread(channel.receive, Ready)
                await service.save_for_successor()
        except TimeoutError:
            raise TakeoverError(f"the new gateway was not ready within {_READY_WITHIN_S:g} s") from None
        # From here on there is no time limit: only the end of the connection proves that it will not lead.
        self._enter(TakeoverStage.COMMITTING)
        await asyncio.to_thread(channel.send, Go(json.dumps(service.state_file.store.values)))
        await asyncio.to_thread(channel.receive, Serving)
        try:
            # It closes the connection once it has told systemd, and this process must not exit before that.
            with suppress(TakeoverError, TimeoutError):
                async with asyncio.timeout(_ANNOUNCE_WITHIN_S):
                    await asyncio.to_thread(channel.receive, Serving)
        finally:
            self._enter(TakeoverStage.DONE)

    async def _offer(self, channel: TakeoverChannel) -> None:
        local, peers = self._local, self._service.peers
        assert peers
        self._generation += 1  # a successor that failed may still be running, under the last one
        roles, descriptors = zip(*self._sockets.descriptors(), strict=True)
        addresses = peers.listed | {local.name: local.addresses[local.number - 1]}
        offer = Offer(local.gateway_pid, self._generation, local.secret, addresses, list(roles))
        await asyncio.to_thread(channel.send, offer, descriptors)

    def _enter(self, stage: TakeoverStage) -> None:
        self._stage = stage
        self._watch_for_successors()
        self._on_stage(stage)
