"""The new gateway's side of a takeover."""

import asyncio
import json
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from fleet.store import StateInUse, lock_state_dir
from tidegate.config.schema import Config
from tidegate.service import Service
from tidegate.takeover.channel import TakeoverChannel, TakeoverError
from tidegate.takeover.messages import PROTOCOL, Go, Hello, Offer, Ready, Serving
from tidegate.takeover.sockets import GatewaySockets, socket_path

_OFFER_WITHIN_S = 45.0  # longer than the predecessor waits for its own actions to end


class Successor:
    def __init__(self, channel: TakeoverChannel, offer: Offer, sockets: GatewaySockets) -> None:
        self.channel, self.offer, self.sockets = channel, offer, sockets

    async def take_over(self, service: Service) -> None:
        """Call it once the service is prepared. When it returns, this gateway leads and must serve."""
        assert service.peers
        go = asyncio.create_task(asyncio.to_thread(self.channel.receive, Go))
        joined = asyncio.create_task(service.peers.heard_by_all())
        try:
            await asyncio.wait((go, joined), return_when=asyncio.FIRST_COMPLETED)
            with suppress(TakeoverError):  # what the predecessor sent before it closed says why
                self.channel.send(Ready())
            store = json.loads((await go).store)
            if self.channel.sock.fileno() < 0:
                raise TakeoverError("it was stopped")
            with suppress(TakeoverError):  # after `Go`, a predecessor closes only by exiting
                self.channel.send(Serving())
        except BaseException:
            self.channel.close()
            raise
        finally:
            joined.cancel()
            go.cancel()
        service.take_over(store, self.offer.pid)


def ask_for_takeover(config: Config) -> Successor | None:
    """Gets the running gateway's sockets, or gives None if no gateway runs on `state_dir`. It blocks."""
    if (sock := _connect(config.state_dir)) is None:
        return None
    channel = TakeoverChannel(sock, "the running gateway")
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        sock.settimeout(_OFFER_WITHIN_S)
        commands = [name for name, each in config.pools().items() if each.replicas and each.replicas.command]
        channel.send(Hello(PROTOCOL, os.getpid(), str(config.listen), str(config.admin_listen), commands))
        offer = channel.receive(Offer)
        descriptors = [(role, channel.receive_descriptor()) for role in offer.descriptors]
        sock.settimeout(None)
        on_failure.pop_all()
    return Successor(channel, offer, GatewaySockets.of_descriptors(descriptors))


def _connect(state_dir: Path) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_OFFER_WITHIN_S)
    try:
        with socket_path(state_dir) as path:
            sock.connect(path)
    except OSError as error:
        sock.close()
        _require_unused(state_dir, error)
        return None
    return sock


def _require_unused(state_dir: Path, error: OSError) -> None:
    try:
        if (lock := lock_state_dir(state_dir)) is not None:
            os.close(lock)
    except StateInUse:
        if isinstance(error, PermissionError):
            raise TakeoverError(
                f"the gateway on {state_dir} runs as another user: run this as that user"
            ) from None
        raise TakeoverError(
            f"the gateway on {state_dir} offers no takeover: its release has none, or its log says why. "
            "Send it SIGUSR2, which keeps its replicas, and start this one when it has exited"
        ) from None
