"""Events as vLLM writes them, and a publisher of them on real sockets."""

import asyncio
import itertools
from pathlib import Path

import msgspec
import zmq

from gateway.kv_events.events import read_batch
from gateway.kv_events.keys import block_keys, root_key
from gateway.kv_events.subscriber import EventSource
from tests.fleet.waiting import until

SIZE = 4
CLEARED = {"type": "AllBlocksCleared"}
# From vLLM 0.32: a prompt, a longer one that begins with it, it under adapter `a`, and it with salt `salty`.
CAPTURED = [bytes.fromhex(line) for line in Path(__file__).with_name("vllm-0.32-batches.txt").open()]

_times = itertools.count()


def prompt(name, blocks):
    return [1000 * name + at for at in range(blocks * SIZE)]


def hashes(tokens, owner=None):
    return [hash((owner, *tokens[:end])) % 2**64 for end in range(SIZE, len(tokens) + 1, SIZE)]


def stored(tokens, first=0, **fields):
    blocks = hashes(tokens)
    return {
        "type": "BlockStored",
        "block_hashes": blocks[first:],
        "parent_block_hash": blocks[first - 1] if first else None,
        "token_ids": tokens[first * SIZE :],
        "block_size": SIZE,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * (len(blocks) - first),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    } | fields


def removed(tokens, first=0, **fields):
    return {
        "type": "BlockRemoved",
        "block_hashes": hashes(tokens)[first:],
        "medium": "GPU",
        "group_idx": 0,
    } | fields


def batch(*events):
    return msgspec.msgpack.encode([float(next(_times)), events, 0])


def feed(index, *events):
    for event in read_batch(batch(*events)):
        list(index.apply(event))


def held(index, tokens):
    return index.held_blocks(block_keys(root_key(None), tokens, SIZE, None, ()))


class Publisher:
    """XPUB in place of vLLM's PUB, so that a test can wait until it has a subscriber."""

    def __init__(self, replay=True, buffer_steps=10_000):
        self.batches, self.buffer_steps = [], buffer_steps
        self.drops_from_replay = set()  # sequence numbers, each dropped once. -1 is the end marker
        self._has_replay, self.source = replay, None

    async def __aenter__(self):
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        self.socket, self._router = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self.socket.xpub_verbose = True  # or a new subscriber is not announced while the last one lingers
        ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in (self.socket, self._router)]
        self.source = EventSource("127.0.0.1", ports[0], ports[1] if self._has_replay else None)
        self._replaying = asyncio.create_task(self._replay())
        return self

    async def __aexit__(self, *_):
        self.close()

    def close(self):
        self._replaying.cancel()
        self._context.destroy()

    async def subscribed(self):
        await until(lambda: self.socket.poll(0) and self.socket.recv() == b"\x01")

    async def unsubscribed(self):
        await until(lambda: self.socket.poll(0) and self.socket.recv() == b"\x00")

    def send(self, *events, dropped=False, payload=None):
        self.batches.append(payload or batch(*events))
        if not dropped:
            self.socket.send_multipart([b"", (len(self.batches) - 1).to_bytes(8), self.batches[-1]])

    async def _replay(self):
        while True:
            await until(lambda: self._router.poll(0), timeout_s=120)
            client, _, start = self._router.recv_multipart()
            first = max(int.from_bytes(start), len(self.batches) - self.buffer_steps)
            for number, payload in (*list(enumerate(self.batches))[first:], (-1, b"")):
                if number not in self.drops_from_replay:
                    self._router.send_multipart([client, b"", b"", number.to_bytes(8, signed=True), payload])
                self.drops_from_replay.discard(number)
