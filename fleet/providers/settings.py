"""A model's `replicas:` section: addresses, a command or a Kubernetes workload."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fleet.endpoint import Role
from fleet.providers.command.registry.references import aliases_in
from fleet.settings import Duration, Settings

Kind = Literal["urls", "command", "kubernetes"]
WorkloadKind = Literal["Deployment", "StatefulSet", "LeaderWorkerSet"]

_DNS_NAME = re.compile(r"(?=.{1,254}$)(?![\d.]+$)[\w-]{1,63}(\.[\w-]{1,63})*\.?")
_ONLY_WITH: dict[str, Kind] = {
    "version": "urls",
    "env": "command",
    "gpus": "command",
    "grace_s": "command",
    "preload": "command",
    "registry_poll_s": "command",
}


def _word(value: object) -> object:
    """YAML reads `4` as a number and a bare `{port}` as a mapping, but people mean the text."""
    for placeholder in ("port", "gpus"):
        if value == {placeholder: None}:
            return f"{{{placeholder}}}"
    if isinstance(value, bool):
        raise ValueError(f"YAML read this as {str(value).lower()}: put it in quotes")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it holds a NUL character")
    return str(value) if isinstance(value, int | float) else value


def _base_url(url: str) -> str:
    url = url.strip()
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("a replica's URL is shown in status and logs: give its key in the model's config")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a replica's address: write it like http://127.0.0.1:8000")
    if "?" in url or "#" in url or " " in url or not (url.isascii() and url.isprintable()):
        raise ValueError(f"{url!r} is not a base URL: write it in ASCII, with no space, query or fragment")
    # OpenAI clients are given the address with /v1, so people paste that.
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def replica_id(address: str) -> str:
    """The name of a listed replica, from its URL with or without the scheme."""
    return _base_url(address if "://" in address else f"http://{address.strip()}").partition("://")[2]


def or_its_url(section: type[Settings]) -> BeforeValidator:
    """Lets a section that needs only its `url` be written as that alone."""
    return BeforeValidator(
        lambda value: {"url": value} if isinstance(value, str) else value,
        json_schema_input_type=str | section,
    )


Word = Annotated[str, BeforeValidator(_word, json_schema_input_type=str | float)]
Version = Annotated[Word, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


class UrlSettings(Settings):
    url: Annotated[str, AfterValidator(_base_url)]
    """The replica's address, such as `http://10.0.0.5:8000`."""
    capacity: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """Its speed, against the replica that the model's costs describe."""
    max_num_seqs: int | None = Field(default=None, ge=1)
    """Its own limit on sequences, where that differs from the model's."""
    version: Version | None = None
    """Its own version, where that differs from `replicas.version`."""
    role: Role = "decode"
    """`prefill` makes it one of the replicas that only read long prompts, for the others to decode."""
    dns: bool = False
    """Its host is a DNS name, and each address of that name is a replica with these settings."""
    dns_poll_s: Duration = Field(default=5.0, ge=0.1, le=3600)
    """With `dns`: the time between look-ups."""

    @model_validator(mode="after")
    def _can_be_looked_up(self) -> Self:
        parts = urlsplit(self.url)
        if not self.dns and self.dns_poll_s != type(self).model_fields["dns_poll_s"].default:
            raise ValueError("`dns_poll` goes only with `dns: true`")
        if self.dns and not _DNS_NAME.fullmatch(parts.hostname or ""):
            raise ValueError(f"`dns` needs a DNS name, and {parts.hostname} is not one")
        if self.dns and parts.scheme == "https":
            raise ValueError(
                "`dns` cannot go with https: each replica is called by its address, "
                "which a certificate for the name does not cover"
            )
        return self


Url = Annotated[UrlSettings, or_its_url(UrlSettings)]


class KubernetesSettings(Settings):
    namespace: Name | None = None
    """The workload's namespace. By default, the gateway's own."""
    deployment: Name | None = None
    """The Deployment whose pods are the replicas."""
    statefulset: Name | None = None
    """The StatefulSet whose pods are the replicas, in place of `deployment`."""
    leaderworkerset: Name | None = None
    """The LeaderWorkerSet whose groups of pods are the replicas, in place of `deployment`."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port that each pod serves on, or each group's leader."""

    @property
    def kind(self) -> WorkloadKind:
        return "Deployment" if self.deployment else "StatefulSet" if self.statefulset else "LeaderWorkerSet"

    @property
    def name(self) -> str:
        return self.deployment or self.statefulset or self.leaderworkerset or ""

    @model_validator(mode="after")
    def _names_one_workload(self) -> Self:
        if [self.deployment, self.statefulset, self.leaderworkerset].count(None) != 2:
            raise ValueError("give exactly one of `deployment`, `statefulset` and `leaderworkerset`")
        return self


class ReplicasSettings(Settings):
    """Exactly one of `urls`, `command` and `kubernetes`."""

    urls: list[Url] | None = Field(default=None, min_length=1)
    """Replicas that something else runs: an address each, or a mapping with `url` and other settings."""
    version: Word = "1"
    """With `urls`: change it when the weights change. Answers continue only within one version."""

    command: list[Word] | None = Field(default=None, min_length=1)
    """Starts one replica on this machine, with no shell. `{port}` stands for the port to serve on."""
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Word] = Field(default_factory=dict, repr=False)
    """With `command`: variables to add to the gateway's own environment. `{port}` works here too."""
    gpus: int | None = Field(default=None, ge=0)
    """With `command`: GPUs for each replica. By default, what its parallel-size flags need, or 1."""
    preload: bool = False
    """With `command`: run `vllm preload` beside each replica, so that a restart does not load the weights."""
    grace_s: Duration = 60.0
    """With `command`: how long replicas outlive a gateway, for the next one to adopt them."""
    registry_poll_s: Duration = Field(default=30.0, gt=0)
    """With `models:/NAME@ALIAS` in `command` or `env`: how often to ask MLflow where the alias points."""

    kubernetes: KubernetesSettings | None = None
    """A Deployment, StatefulSet or LeaderWorkerSet that already exists."""

    @property
    def kind(self) -> Kind:
        return "urls" if self.urls else "command" if self.command else "kubernetes"

    @field_validator("command", mode="before")
    @classmethod
    def _is_a_list(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError('write the command as a list, such as [vllm, serve, MODEL, --port, "{port}"]')
        return command

    @field_validator("urls")
    @classmethod
    def _has_no_repeat(cls, urls: list[UrlSettings] | None) -> list[UrlSettings] | None:
        seen = set()
        for entry in urls or ():
            if (address := replica_id(entry.url)) in seen:
                raise ValueError(f"{entry.url} is listed twice")
            seen.add(address)
        return urls

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.urls, self.command, self.kubernetes)) != 1:
            raise ValueError("give exactly one of `urls`, `command` and `kubernetes`")
        for name, kind in _ONLY_WITH.items():
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            if kind != self.kind and getattr(self, name) != default:
                raise ValueError(f"`{name.removesuffix('_s')}` goes only with `{kind}`")
        if self.command and not any("{port}" in word for word in (*self.command, *self.env.values())):
            raise ValueError('the command needs "{port}", such as [vllm, serve, MODEL, --port, "{port}"]')
        aliases_in([*(self.command or ()), *self.env.values()])
        return self
