"""The parts of the config file that the gateway reads."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fleet.demand import QUEUE_TIMEOUT_S
from fleet.endpoint import Endpoint, Engine
from fleet.settings import Duration, Settings, Size
from model_units.on_time import DEFAULT_FIRST_TOKEN_S, DEFAULT_PREFILL_ALLOWANCE, OnTimeTarget

PriorityClass = Literal["interactive", "standard", "batch"]
# Names go into headers, metrics and logs.
Name = Annotated[
    str,
    Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=256),
    BeforeValidator(lambda name: str(name) if type(name) in (int, float) else name),
]
MAX_ADAPTERS = 10_000
MAX_FALLBACKS = 8


class LimitSettings(Settings):
    body_bytes: Size = 32 * 2**20
    """The largest request body. A larger one gets 413."""
    header_bytes: Size = 64 * 2**10
    """The largest request line and headers together. More gets 431."""
    connections: int = Field(default=50_000, gt=0)
    """Open client connections, or as many as the open-file limit allows. The next gets 503."""
    held_bytes: Size | None = None
    """All request bodies in one process's memory: arriving, queued or running. Past it a request gets 503.

    By default 1GiB, or a quarter of the process's memory limit if that is less. It is never over half.
    Responses that clients have not read may take as much again. Past that the oldest are dropped.
    """
    parse_time_s: Duration = 30.0
    """How long a body of over 1MiB may wait for the parser, and then take to parse. Past it, 503."""
    event_bytes: Size = 16 * 2**20
    """The largest event that a replica may stream."""
    response_bytes: Size = 256 * 2**20
    """The most that a replica may send for one request."""
    slow_client_s: Duration = 60.0
    """How long a client may pause in a request, lag behind 1 kB a second, or leave its answer unread."""
    idle_connection_s: Duration = 620.0
    """How long an unused client connection stays open. Keep it above a load balancer's own time."""
    request_time_s: Duration = 3600.0
    """The longest that one request may take in all."""


class QueueSettings(Settings):
    size: int = Field(default=4096, ge=0)
    """Requests that may wait for a slot."""
    timeout_s: Duration = QUEUE_TIMEOUT_S
    """How long one may wait."""
    start_timeout_s: Duration = 600.0
    """How long one may wait while the model starts from no replicas."""
    target_ttft_s: Duration | None = None
    """A target for the time to first token. With one, requests that would miss it are shed at once."""


class LatencySettings(Settings):
    first_token_s: Annotated[Duration, Field(gt=0)] | None = None
    """How soon a client should have its first token. By default `queue.target_ttft`, or else 2 s."""
    prefill_allowance: float = Field(default=DEFAULT_PREFILL_ALLOWANCE, ge=0, le=100)
    """Each request may also take this many times the profile's prefill of its prompt. 0 allows nothing."""


class ContinuationSettings(Settings):
    enabled: bool = True
    """Whether a stream that has begun continues on another replica when its own fails."""
    wait_s: Duration = 300.0
    """How long an interrupted answer waits for a replica, such as the only one while it restarts."""
    frozen_after_s: Duration = 5.0
    """How long one stream may stand still, on a replica that shows life, before it moves."""


class TenantSettings(Settings):
    keys: list[Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]] = Field(min_length=1)
    """Hashes of the tenant's API keys, as `tidegate key` prints them."""
    models: list[str] | None = None
    """The models and adapters that it may use. By default, all."""
    priority: PriorityClass = "standard"
    """The highest class that it may use. A request for a higher one runs in this one."""
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """Its share of a full fleet, against other tenants' weights, within each class."""
    quota: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Model units a minute. 60 is one replica's whole time."""
    requests_per_minute: int | None = Field(default=None, gt=0, le=10**12)
    """A rate limit on its requests, over all models."""
    tokens_per_minute: int | None = Field(default=None, gt=0, le=10**15)
    """A rate limit on its input and output tokens together, over all models."""


def _origin(given: str) -> str:
    """As a browser sends it."""
    parts = urlsplit(origin := given.strip().lower().removesuffix("/"))
    is_plain = origin.isascii() and origin.isprintable() and not any(mark in origin for mark in " *@")
    if origin != "*" and not (is_plain and parts.hostname and origin == f"{parts.scheme}://{parts.netloc}"):
        raise ValueError(f"{given!r} is not an origin: write it like https://app.example, with no path")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(parts.scheme, ""))


class CorsSettings(Settings):
    origins: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list, max_length=1000)
    """The sites whose pages may call the client port, such as `https://app.example`. `*` is every site."""


class StreamSettings(Settings):
    wait_s: Annotated[Duration, Field(gt=0)] = 30.0
    """How long a resumable answer goes on with nobody reading it. It is then cancelled."""
    keep_s: Duration = 300.0
    """How long its events can be fetched after it has ended."""
    size_bytes: Size | None = None
    """The most that these events may take in one process. By default an eighth of `limits.held`."""


class ResponseSettings(Settings):
    keep_s: Duration = 3600.0
    """How long a response of the Responses API is stored. 0 stores none."""
    dir: Path | None = None
    """A folder for stored responses, with their prompts. Without it they are only in memory."""
    size_bytes: Size | None = None
    """The most that they may take: by default 10GiB of `dir`, or else an eighth of `limits.held`."""


class BatchSettings(Settings):
    dir: Path
    """A folder for uploaded files and for answers. Several gateways must all have the same one."""
    file_size_bytes: Size = 200 * 2**20
    """The largest upload. A larger one gets 413."""
    tenant_size_bytes: Size = 10 * 2**30
    """The size of a tenant's files past which it can upload nothing, and start no batch."""
    keep_s: Annotated[Duration, Field(gt=0)] = 30 * 86400.0
    """How long files and finished batches are kept."""
    slowdown: float = Field(default=0.1, gt=0, le=1000)
    """The share by which batches may delay other requests' first tokens, unless a deadline needs more."""


def read_secret(key: str, variable: str | None, path: Path | None) -> str | None:
    """The value of a pair of settings, `key`_env and `key`_file. No error quotes it."""
    if variable and path:
        raise ValueError(f"give {key}_env or {key}_file, not both")
    if variable:
        source, secret = f"the variable that {key}_env names", os.environ.get(variable, "")
    elif path:
        source = f"{key}_file {path}"
        try:
            secret = path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise ValueError(f"{source} cannot be read: {error.strerror}") from None
    else:
        return None
    secret = secret.strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise ValueError(f"{source} must be set, to one line of ASCII")
    return secret


class AccessSettings(Settings):
    served_name: str | None = None
    """The model's name there, where it is not the one that clients send."""
    api_key_env: str | None = None
    """The environment variable that holds the key to send there."""
    api_key_file: Path | None = None
    """A file that holds that key, in place of `api_key_env`."""
    ca_file: Path | None = None
    """Certificates to trust for https, in place of the system's."""

    def endpoint(self, name: str, engine: Engine = "vllm") -> Endpoint:
        """Reads the key and the certificates. Raises ValueError, with no key in it, if either is unusable."""
        key = read_secret("api_key", self.api_key_env, self.api_key_file)
        endpoint = Endpoint(self.served_name or name, engine, key, self.ca_file)
        try:
            if self.ca_file:
                endpoint.tls()
        except OSError as error:
            raise ValueError(f"ca_file {self.ca_file} cannot be used: {error.strerror or error}") from None
        return endpoint


class HostedSettings(AccessSettings):
    url: str
    """The base URL that the provider gives OpenAI clients, such as `https://api.openai.com/v1`."""
    when: list[Literal["down", "starting", "full"]] = Field(default_factory=list)
    """Beside `replicas`: the states of the model's own fleet in which requests go to the provider."""

    @field_validator("url")
    @classmethod
    def _is_https_or_local(cls, url: str) -> str:
        parts = urlsplit(url)
        is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        plain = url.isascii() and url.isprintable() and " " not in url and not parts.username
        if not (plain and parts.hostname and parts.port != 0 and (parts.scheme == "https" or is_local)):
            raise ValueError(
                "write it like https://api.openai.com/v1: prompts and a key go there, so use https"
            )
        return url


class CostSettings(Settings):
    """Replica-seconds = c + alpha·in + beta·out + gamma·(in·out + out²/2) + delta·in²."""

    c: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For each request."""
    alpha: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For each prompt token."""
    beta: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For each output token."""
    gamma: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For each token that an output token attends to."""
    delta: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For each pair of prompt tokens."""

    @model_validator(mode="after")
    def _prompts_cost_something(self) -> Self:
        if self.c == self.alpha == self.delta == 0:
            raise ValueError("c, alpha and delta are all 0, so a prompt would cost nothing")
        return self


class KvTransferSettings(Settings):
    min_tokens: int = Field(default=2048, ge=1)
    """The uncached prompt tokens from which a request goes to a prefill replica first."""
    kv_lease_s: Duration = Field(default=30.0, gt=0)
    """How long a prefill replica keeps blocks that nobody has fetched: vLLM's `kv_lease_duration`."""


AdapterPath = Annotated[
    str, Field(pattern=r"[^/]", max_length=4096), AfterValidator(lambda path: path.rstrip("/"))
]


class ServingSettings(AccessSettings):
    aliases: list[Name] = Field(default_factory=list, max_length=256)
    """More names that clients may send for this model. They share its slots, queue and tenants' rights."""
    adapters: dict[Name, AdapterPath | None] = Field(default_factory=dict, max_length=MAX_ADAPTERS)
    """LoRA adapters: the name that clients send, and where replicas load it from. `null` if they have it."""
    fallback: list[Name] = Field(default_factory=list, max_length=MAX_FALLBACKS)
    """Other models of this file to try in order, when it has no replica, no room or too short a context."""
    queue: QueueSettings = QueueSettings()
    """Waiting for a slot."""
    latency: LatencySettings = LatencySettings()
    """What "on time" means for this model, in reports, alerts, scaling and replay."""
    continuation: ContinuationSettings = ContinuationSettings()
    """Continuing an answer whose replica has failed."""
    kv_events: bool = True
    """Whether to route on what replicas really have cached, where they [publish KV events](kv-events.md)."""
    cost: CostSettings | None = None
    """Coefficients that replace the profile's. With these, live traffic refines nothing."""
    hosted: HostedSettings | None = None
    """A hosted provider that serves the model, or that takes what its replicas cannot."""

    def on_time_target(self) -> OnTimeTarget:
        first_token_s = self.latency.first_token_s or self.queue.target_ttft_s or DEFAULT_FIRST_TOKEN_S
        return OnTimeTarget(first_token_s, self.latency.prefill_allowance)


def fallback_order(name: str, fallback_of: Callable[[str], Sequence[str]]) -> list[str]:
    """The models to try after this one, each followed by its own fallbacks. In a cycle it includes itself."""
    order: list[str] = []
    pending = list(fallback_of(name))
    while pending and len(order) <= MAX_FALLBACKS:
        if (other := pending.pop(0)) not in order:
            order.append(other)
            pending[:0] = fallback_of(other)
    return order
