"""Prefill on one replica and decode on another, as with vLLM's NixlConnector.

The prefill rank pins a prompt's blocks under a lease, and the decode rank reads them, which ends the lease.
The read is a POST to the prefill replica's own port, on loopback only. It carries a digest of the prompt and
the weights in place of the blocks. Nothing in vLLM checks what was read, so blocks of another prompt, of
other weights, or whose lease has ended give a wrong answer and no error.
"""

import asyncio
import ipaddress
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from loadtests.engine.answers import ChoiceState
from loadtests.engine.generation import Generation
from loadtests.engine.options import Options
from loadtests.engine.params import Params
from loadtests.engine.prompts import Json
from model_units.batching import Job

READ_PATH = "/sim/kv_read"


class KvTransferError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class _BlockLease:
    job: Job
    digest: int
    expiry: asyncio.TimerHandle


def asked(body: Json, flag: str, options: Options) -> Json | None:
    """The request's `kv_transfer_params`, if they have this flag. Without a connector they are ignored."""
    given = body.get("kv_transfer_params")
    return given if options.kv_connector and isinstance(given, dict) and given.get(flag) else None


def digest_of(params: Params, choice: ChoiceState, weights: int = 0) -> int:
    """The same in every process, as it hashes only numbers."""
    return hash(
        (tuple(choice.prompt), tuple(params.adapter.path.encode() if params.adapter else ()), weights)
    )


class PinnedPrompts:
    """The prefill side of one rank."""

    def __init__(self, options: Options, unpin: Callable[[Job], None]) -> None:
        self.engine_id = str(uuid.uuid4())
        self.expired = 0  # leases that nobody ended in time
        self._options, self._unpin = options, unpin
        self._leases: dict[str, _BlockLease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def lease(self, job: Job, generation: Generation, choice: ChoiceState, block_tokens: int) -> Json:
        """Returns the `kv_transfer_params` for the decode replica."""
        request_id = f"{generation.wire.id}-{choice.index}"
        expiry = asyncio.get_running_loop().call_later(self._options.kv_lease_s, self._expire, request_id)
        digest = digest_of(generation.params, choice, choice.model.weights)
        self._leases[request_id] = _BlockLease(job, digest, expiry)
        host, port = generation.connection.transport.get_extra_info("sockname")[:2]
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[*range(1, (job.prompt_tokens - 1) // block_tokens + 2)]],
            "remote_engine_id": self.engine_id,
            "remote_request_id": request_id,
            "remote_host": host,
            "remote_port": port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": job.prompt_tokens + choice.count - 1,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": job.cached_tokens,
        }

    def release(self, request_id: str) -> int | None:
        """Returns the digest of the blocks, or None if their lease had ended."""
        if not (lease := self._leases.pop(request_id, None)):
            return None
        lease.expiry.cancel()
        self._unpin(lease.job)
        return lease.digest

    def close(self) -> None:
        while self._leases:
            self._leases.popitem()[1].expiry.cancel()

    def _expire(self, request_id: str) -> None:
        self.expired += 1
        self.release(request_id)


async def read(source: Json, transfer_s: float) -> int | None:
    """The decode side. It ends the lease, and returns what `release` gave. Like vLLM, it has no timeout."""
    try:
        host, port = source["remote_host"], source["remote_port"]
        if not ipaddress.ip_address(host).is_loopback:
            raise KvTransferError
        wanted = {name: source[name] for name in ("remote_engine_id", "remote_request_id")}
        answer = await _post(host, port, msgspec.json.encode(wanted | {"transfer_s": transfer_s}))
        return msgspec.json.decode(answer, type=dict[str, int | None])["digest"]
    except (OSError, LookupError, TypeError, ValueError, OverflowError, msgspec.DecodeError) as error:
        raise KvTransferError from error


async def _post(host: str, port: int, body: bytes) -> bytes:
    reader, writer = await asyncio.open_connection(host, port)
    try:
        head = f"POST {READ_PATH} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        return (await reader.read()).partition(b"\r\n\r\n")[2]
    finally:
        writer.close()
