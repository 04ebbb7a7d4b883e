"""The served name, engine and credentials with which to call one model's replicas."""

import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Engine = Literal["vllm", "sglang"]
Role = Literal["decode", "prefill"]  # a replica that decodes can also read prompts

# vLLM runs the lowest number first. Clients' classes are -1, 0 and 1, so none outranks a probe.
PROBE_PRIORITY = -100


@dataclass(frozen=True, slots=True)
class Endpoint:
    served_name: str
    engine: Engine = "vllm"
    api_key: str | None = field(default=None, repr=False)
    ca_file: Path | None = None

    def priority(self, priority: int) -> int:
        """The engine's own number for a priority, of which the lowest goes first."""
        return -priority if self.engine == "sglang" else priority

    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.ca_file)


cached_tls = functools.lru_cache(maxsize=64)(Endpoint.tls)
"""For calls that each open a connection: loading certificates is slow."""
