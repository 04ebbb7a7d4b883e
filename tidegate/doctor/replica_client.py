"""Sends the doctor's requests to one running replica."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from fleet.endpoint import Endpoint, cached_tls
from liveness.probes.client import ProbeReply, send_request
from liveness.probes.routes import error_message

_TIMEOUT_S = 60.0


def describe(reply: ProbeReply) -> str:
    return f"{reply.detail} {error_message(reply.json())}".rstrip()


@dataclass(frozen=True, slots=True)
class ReplicaClient:
    url: str
    endpoint: Endpoint  # with no `served_name`, it is the first model that the replica lists
    max_num_seqs: int  # what Tidegate takes its limit to be
    takes_priority: bool = True
    command_is_known: bool = False
    loads_adapters: bool = False  # the config needs it to, and so for the next
    transfers_kv: bool = False

    async def get(self, path: str) -> ProbeReply:
        return await send_request(self.url + path, self.endpoint.headers(), None, self._tls, _TIMEOUT_S)

    async def post(
        self, path: str, body: Mapping[str, object], headers: Mapping[str, str] | None = None
    ) -> ProbeReply:
        """Cancelling it closes the connection, which frees the engine's slot."""
        body = {"model": self.endpoint.served_name, "max_tokens": 1, "temperature": 0, **body}
        headers = {**self.endpoint.headers(), **(headers or {})}
        return await send_request(self.url + path, headers, body, self._tls, _TIMEOUT_S)

    def _tls(self) -> ssl.SSLContext:
        return cached_tls(self.endpoint)
