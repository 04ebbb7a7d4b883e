"""What has been learned of a replica's process: what it can do, and how fast."""

from dataclasses import dataclass

from fleet.known_answer import KnownAnswer


@dataclass(slots=True)
class Traits:
    """What liveness has learned by asking the replica. None is unknown."""

    prefill_tokens_per_s: float | None = None
    kv_tokens: int | None = None  # of one data-parallel rank
    max_model_len: int | None = None
    model_root: str | None = None  # this and the next are from its entry in /v1/models
    model_parent: str | None = None
    pools: bool = False  # its model gives embeddings or scores, and generates nothing
    returns_token_ids: bool = False  # in a stream
    has_token_routes: bool = False  # render, generate and derender, which `--enable-scale-out` adds
    accepts_priority: bool = True
    refused_fields: tuple[str, ...] = ()  # of those that the gateway adds to a streamed request
    known_answers: tuple[KnownAnswer, ...] = ()  # in the last check that it passed, if it generates
    caches_prefixes: bool = True
    has_nixl: bool = False  # its metrics show vLLM's NixlConnector
    max_loras: int | None = None
    dp_ranks: int = 1
    takes_dp_rank: bool = False  # it has several, and runs a request on the one that a header names


@dataclass(slots=True)
class Pace:
    """Running totals over finished streams. Their ratio compares replicas at equal batch and context."""

    observed_s: float = 0.0
    expected_s: float = 0.0
    streams: int = 0

    def add(self, observed_s: float, expected_s: float, streams: int = 1) -> None:
        self.observed_s += observed_s
        self.expected_s += expected_s
        self.streams += streams
