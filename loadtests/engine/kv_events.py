"""Publishes what enters and leaves one rank's prefix cache, in the frames of vLLM's ZmqEventPublisher."""

import asyncio
import time
from collections import deque

import msgspec
import zmq

from loadtests.engine.options import Options
from loadtests.engine.prompts import Json
from model_units.block_pool import PoolEviction, PoolInsertion

_ANY_PORT = "tcp://*:0"
_DEFAULTS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": _ANY_PORT,
    "replay_endpoint": _ANY_PORT,
    "buffer_steps": 10_000,
    "hwm": 100_000,
    "max_queue_size": 100_000,
    "topic": "",
}
_MOST_BUFFERED_BYTES = 32 * 2**20  # vLLM has no such bound
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


class SimulatedEventPublisher:
    def __init__(self, options: Options, rank: int, host: str, block_tokens: int) -> None:
        self.config: Json = {**_DEFAULTS, **options.kv_events_config}  # as /kv_event_sources gives it
        self.dropping = False
        self._rank, self._host, self._block_tokens = rank, host, block_tokens
        self._topic, self._sequence = self.config["topic"].encode(), 0
        self._buffer: deque[tuple[int, bytes]] = deque()
        self._buffered_bytes = 0
        self._lora_ids: dict[str, int] = {}
        self._loop = asyncio.get_running_loop()
        self._sockets: list[zmq.Socket[bytes]] = []
        try:
            self._publisher = self._bind(zmq.PUB, "endpoint")
            if self.config["replay_endpoint"]:
                replay = self._bind(zmq.ROUTER, "replay_endpoint")
                self._loop.add_reader(replay.fileno(), self._replay, replay)
                self._replay(replay)
        except zmq.ZMQError as error:
            self.close()
            raise OSError(f"KV events: {error}") from error

    def publish(self, changes: list[PoolInsertion | PoolEviction]) -> None:
        self._send([self._event(change) for change in changes])

    def publish_cleared(self) -> None:
        self._send([{"type": "AllBlocksCleared"}])

    def close(self) -> None:
        while self._sockets:
            socket = self._sockets.pop()
            self._loop.remove_reader(socket.fileno())
            socket.close(linger=0)

    def _bind(self, kind: int, name: str) -> "zmq.Socket[bytes]":
        """`*` is the replica's own address. As in vLLM, a fixed port is raised by the rank."""
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        self._sockets.append(socket)
        socket.set_hwm(self.config["hwm"])
        socket.set(zmq.IPV6, ":" in self._host)
        address = f"tcp://[{self._host}]" if ":" in self._host else f"tcp://{self._host}"
        if port := int(self.config[name].removeprefix("tcp://*:")):
            socket.bind(f"{address}:{port + self._rank}")
            self.config[name] = f"tcp://*:{port + self._rank}"
        else:
            socket.bind(f"{address}:0")
            self.config[name] = socket.get_string(zmq.LAST_ENDPOINT)
        return socket

    def _event(self, change: PoolInsertion | PoolEviction) -> Json:
        if isinstance(change, PoolEviction):
            return {"type": "BlockRemoved", "block_hashes": [change.block], "medium": "GPU", "group_idx": 0}
        generation, choice = change.owner
        blocks, first, size = change.blocks, change.first, self._block_tokens
        name = generation.params.adapter.name if generation.params.adapter else None
        extra_keys = [(name,) if name else None] * (len(blocks) - first)
        if (salt := generation.params.body.get("cache_salt")) and not first:
            extra_keys[0] = (*(extra_keys[0] or ()), salt)
        return {
            "type": "BlockStored",
            "block_hashes": blocks[first:],
            "parent_block_hash": blocks[first - 1] if first else None,
            "token_ids": choice.prompt[first * size : len(blocks) * size],
            "block_size": size,
            "lora_id": self._lora_ids.setdefault(name, len(self._lora_ids) + 1) if name else None,
            "medium": "GPU",
            "lora_name": name,
            "extra_keys": extra_keys,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _send(self, events: list[Json]) -> None:
        payload = msgspec.msgpack.encode([time.time(), events, self._rank])
        if not self.dropping:
            self._publisher.send_multipart((self._topic, self._sequence.to_bytes(8, "big"), payload))
        self._buffer.append((self._sequence, payload))
        self._buffered_bytes += len(payload)
        self._sequence += 1
        while len(self._buffer) > self.config["buffer_steps"] or self._buffered_bytes > _MOST_BUFFERED_BYTES:
            self._buffered_bytes -= len(self._buffer.popleft()[1])

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        """ZeroMQ signals its descriptor once for any number of messages, so this reads them all."""
        while socket.poll(0):
            frames = socket.recv_multipart()
            if len(frames) != 3:
                continue
            client, start = frames[0], int.from_bytes(frames[2], "big")
            for sequence, payload in self._buffer:
                if sequence >= start:
                    socket.send_multipart((client, b"", self._topic, sequence.to_bytes(8, "big"), payload))
            socket.send_multipart((client, b"", b"", _END_OF_REPLAY, b""))
