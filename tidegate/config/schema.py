"""Every key of the config file."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, cast

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from autoscaler.gpu_types import replica_types
from autoscaler.settings import GpuBudgetSettings
from fleet.gpus.replica_type import ReplicaType
from fleet.gpus.settings import GpuHealthSettings
from fleet.providers.command.ports import DEFAULT_PORTS, PortRange
from fleet.settings import Duration, Settings, Size
from gateway.settings import (
    MAX_FALLBACKS,
    BatchSettings,
    CorsSettings,
    LimitSettings,
    Name,
    ResponseSettings,
    StreamSettings,
    TenantSettings,
    fallback_order,
    read_secret,
)
from model_units.profile import load_profile
from tidegate.config.gpu_use import check_gpu_use
from tidegate.config.model import ModelSettings, pool_name
from tidegate.problems.settings import WebhookSettings
from tidegate.tls import TlsSettings


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"{value!r} is not an address: write HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]"), int(port))


Listen = Annotated[
    Address,
    BeforeValidator(_address),
    Field(validate_default=True),
    WithJsonSchema({"type": "string", "format": "address"}),
]


class LogSettings(Settings):
    format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal, and JSON lines elsewhere."""
    requests: Literal["failed", "all"] = "failed"
    """Which requests get a line: those that failed or moved, or every one."""


class GatewaysSettings(Settings):
    selector: str = Field(min_length=1)
    """The labels of the gateways' pods in this namespace, such as `app=tidegate`."""
    name: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)] = "tidegate"
    """The name of the Lease that elects the leader, and of the ConfigMap that outlives it."""
    listen: Listen = cast(Address, "0.0.0.0:8082")
    """The address for the other gateways. All must use the same port."""
    secret_env: str | None = None
    """The environment variable that holds the secret by which gateways know each other."""
    secret_file: Path | None = None
    """A file that holds that secret, in place of `secret_env`."""

    def secret(self) -> str:
        return read_secret("secret", self.secret_env, self.secret_file) or ""

    @model_validator(mode="after")
    def _has_a_secret(self) -> Self:
        if len(self.secret()) < 16:
            raise ValueError("set `secret_env` or `secret_file` to a secret of 16 characters or more")
        return self


@dataclass(frozen=True, slots=True)
class Caller:
    """Someone who uses the admin API."""

    name: str  # of their token, or their address where no token is set
    read_only: bool


class AdminTokenSettings(Settings):
    token_env: str | None = None
    """The environment variable that holds the token."""
    token_file: Path | None = None
    """A file that holds the token, in place of `token_env`."""
    read_only: bool = False
    """It may see everything and run what-if replays, and may give no order."""

    def token(self) -> str:
        return read_secret("token", self.token_env, self.token_file) or ""

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if not self.token():
            raise ValueError("set `token_env` or `token_file`")
        return self


class Config(Settings):
    listen: Listen = cast(Address, "127.0.0.1:8080")
    """The address for clients."""
    admin_listen: Listen = cast(Address, "127.0.0.1:8081")
    """The address for operators: the console, the admin API and `/metrics`."""
    tls: TlsSettings | None = None
    """Serves both ports over TLS, and encrypts traffic between gateways. Changed files are taken at once."""
    cors: CorsSettings = CorsSettings()
    """Which sites' pages may call the client port."""
    state_dir: Path = Path(".tidegate")
    """Holds the state file and replicas' logs. Every path here is relative to the working directory."""
    replica_ports: PortRange = Field(default=cast(range, DEFAULT_PORTS), validate_default=True)
    """The ports for `command` replicas, as `FIRST-LAST`. Keep them out of the kernel's ephemeral range."""
    models: dict[Name, ModelSettings] = Field(min_length=1)
    """By the name that clients send."""
    tenants: dict[Name, TenantSettings] = Field(default_factory=dict)
    """Who may call, by name. With none, no key is asked for."""
    allow_anonymous_clients: bool = False
    """Serve beyond loopback with no tenants, or let a reload remove the last. Anyone may then call."""
    admin_token_env: str | None = None
    """The environment variable that holds the token for the admin API."""
    admin_token_file: Path | None = None
    """A file that holds that token, in place of `admin_token_env`."""
    admin_tokens: dict[Name, AdminTokenSettings] = Field(default_factory=dict)
    """More tokens for the admin API, by the name that their orders record. The one above is `admin`."""
    allow_anonymous_admin: bool = False
    """Serve the admin port beyond loopback with no token, or let a reload remove the last token."""
    gpus: GpuBudgetSettings = GpuBudgetSettings()
    """The GPUs that all models share."""
    gpu_health: GpuHealthSettings = GpuHealthSettings()
    """Where the GPU agents are, and how many GPUs their verdicts may take out."""
    gateways: GatewaysSettings | None = None
    """On Kubernetes: makes the gateways that have these settings act as one."""
    webhook: WebhookSettings | None = None
    """Where to post each problem when it opens and when it closes."""
    responses: ResponseSettings = ResponseSettings()
    """Stored responses, for `previous_response_id` and `background`."""
    streams: StreamSettings = StreamSettings()
    """Streams that ask to be resumable."""
    batches: BatchSettings | None = None
    """Turns on `/v1/files` and `/v1/batches`."""
    limits: LimitSettings = LimitSettings()
    """Bounds on what one client or replica can make the gateway hold."""
    drain_timeout_s: Duration = 120.0
    """How long answers may go on after SIGTERM."""
    retention_s: Duration = Field(default=30 * 86400.0, gt=0)
    """How long events, usage and demand history are kept."""
    retention_size_bytes: Size = 512 * 2**20
    """The size of the state file past which its oldest records go sooner."""
    log: LogSettings = LogSettings()
    """The gateway's own log, on standard error."""

    def pools(self) -> dict[str, ModelSettings]:
        """The settings of each set of replicas, by its name. Prefill replicas are a set of their own."""
        return {
            pool_name(name, role): settings
            for name, model in self.models.items()
            for role, settings in model.by_role(name).items()
        }

    def replica_types(self, name: str) -> list[ReplicaType]:
        """The types of GPU that meet a model's targets, or none where GPUs have no types."""
        model = self.models.get(name) or self.pools()[name]
        if not model.profiles:
            return []
        profiles = {gpu_type: load_profile(profile) for gpu_type, profile in model.profiles.items()}
        return replica_types(
            load_profile(model.profile),
            profiles,
            self.gpus,
            model.on_time_target(),
            model.engine_max_num_seqs,
        )

    def callers_by_token(self) -> dict[str, Caller]:
        first = read_secret("admin_token", self.admin_token_env, self.admin_token_file)
        callers = {first: Caller("admin", read_only=False)} if first else {}
        for name, settings in self.admin_tokens.items():
            caller = Caller(name, settings.read_only)
            if (owner := callers.setdefault(settings.token(), caller)) is not caller:
                raise ValueError(f"the admin tokens {owner.name!r} and {name!r} are the same")
        return callers

    @model_validator(mode="after")
    def _is_not_open_by_accident(self) -> Self:
        if not (self.listen.is_loopback or self.tenants or self.allow_anonymous_clients):
            raise ValueError(
                f"listen is {self.listen}, which other machines can reach, and no key is asked for: "
                "add `tenants`, or set `allow_anonymous_clients: true`"
            )
        if not (self.callers_by_token() or self.admin_listen.is_loopback or self.allow_anonymous_admin):
            raise ValueError(
                f"admin_listen is {self.admin_listen}, which other machines can reach, and it has no token: "
                "set `admin_token_env`, or `allow_anonymous_admin: true`"
            )
        return self

    @model_validator(mode="after")
    def _replicas_can_be_shared(self) -> Self:
        for name, model in self.pools().items():
            if self.gateways and model.replicas and model.replicas.command:
                raise ValueError(
                    f"models.{name}.replicas.command runs on one machine, so it does not go with `gateways`: "
                    "use `tidegate serve --workers N`"
                )
        return self

    @model_validator(mode="after")
    def _models_fit_the_gpus(self) -> Self:
        for name, model in self.pools().items():
            try:
                if model.replicas:
                    check_gpu_use(model.replicas, model.profiles, model.scale, self.gpus)
                    self.replica_types(name)
            except ValueError as error:
                raise ValueError(f"models.{name}: {error}") from None
        return self

    @model_validator(mode="after")
    def _each_name_means_one_model(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            if "prefill" in model.by_role(name) and (taken := pool_name(name, "prefill")) in owners:
                raise ValueError(f"models.{taken} has the name of the prefill replicas of {name!r}")
        for name, model in self.models.items():
            for alias in model.aliases:
                if owners.setdefault(alias, name) != name:
                    raise ValueError(
                        f"models.{name}.aliases has {alias!r}, which already names {owners[alias]!r}"
                    )
        for name, model in self.models.items():
            for adapter in model.adapters:
                if adapter in owners or adapter == model.served_name:
                    raise ValueError(
                        f"models.{name}.adapters has {adapter!r}, which is already a name of "
                        f"{owners.get(adapter, name)!r}"
                    )
                owners[adapter] = name
        return self

    @model_validator(mode="after")
    def _fallbacks_end(self) -> Self:
        for name, model in self.models.items():
            if unknown := set(model.fallback) - self.models.keys():
                raise ValueError(
                    f"models.{name}.fallback names {min(unknown)!r}, which is not under `models`"
                )
        for name in self.models:
            order = fallback_order(name, lambda other: self.models[other].fallback)
            if name in order:
                raise ValueError(f"models.{name}.fallback leads back to {name!r}: remove that cycle")
            if len(order) > MAX_FALLBACKS:
                raise ValueError(
                    f"models.{name}.fallback leads to over {MAX_FALLBACKS} models, with their own fallbacks"
                )
        return self

    @model_validator(mode="after")
    def _tenants_make_sense(self) -> Self:
        owners: dict[str, str] = {}
        names = {*self.models, *(adapter for model in self.models.values() for adapter in model.adapters)}
        for name, tenant in self.tenants.items():
            if unknown := set(tenant.models or ()) - names:
                raise ValueError(
                    f"tenants.{name}.models names {min(unknown)!r}, which is not under `models` or `adapters`"
                )
            for key in tenant.keys:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"tenants {owners[key]!r} and {name!r} have the same key")
        return self
