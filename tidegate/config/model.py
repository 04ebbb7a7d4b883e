"""One entry of the config file's `models`."""

from typing import Self, get_args

from pydantic import Field, model_validator

from autoscaler.settings import GpuTypeName, ScaleSettings
from fleet.endpoint import Engine, Role
from fleet.providers.command import flags
from fleet.providers.settings import ReplicasSettings
from gateway.settings import KvTransferSettings, QueueSettings, ServingSettings
from liveness.settings import LivenessSettings
from model_units.profile import DEFAULT_PROFILE, load_profile
from rollouts.settings import RolloutSettings

DEFAULT_MAX_NUM_SEQS = 256


def pool_name(model: str, role: Role) -> str:
    """The name under which a role's replicas are shown, scaled and given orders."""
    return model if role == "decode" else f"{model}:{role}"


class PrefillSettings(KvTransferSettings):
    replicas: ReplicasSettings | None = None
    """What runs them, unless they are among the model's `urls`, with `role: prefill`."""
    scale: ScaleSettings = ScaleSettings()
    """How many there are."""
    max_num_seqs: int | None = Field(default=None, ge=1)
    """Their own limit on sequences, where it differs from the model's."""
    profile: str | None = None
    """Their costs, where those differ from the model's."""


class ModelSettings(ServingSettings):
    replicas: ReplicasSettings | None = None
    """What runs the model. Only a model with `hosted` may leave it out."""
    max_num_seqs: int = Field(default=DEFAULT_MAX_NUM_SEQS, ge=1)
    """Each replica's own limit on sequences. A `--max-num-seqs` in its command is used instead."""
    max_loras: int = Field(default=1, ge=1)
    """The adapters that a replica runs at once, for one whose command and metrics do not tell."""
    engine: Engine = "vllm"
    """What the replicas run. SGLang orders priorities the other way, and has other metrics."""
    profile: str = DEFAULT_PROFILE
    """The model's costs: a file that `tidegate calibrate` wrote, or the name of a shipped profile."""
    profiles: dict[GpuTypeName, str] = Field(default_factory=dict)
    """With `gpus.types`: its profile on each type that it may run on. The first is the default `profile`."""
    availability: float = Field(default=0.999, gt=0, lt=1)
    """The share of requests that should be answered, over 30 days. It sets the error budget."""
    scale: ScaleSettings = ScaleSettings()
    """How many replicas there are."""
    liveness: LivenessSettings = LivenessSettings()
    """When a replica is taken out, and when it is restarted."""
    prefill: PrefillSettings = PrefillSettings()
    """Replicas that read long prompts for the others, which decode."""
    rollout: RolloutSettings | None = None
    """Moves traffic to a new version in steps, and back if its answers are worse."""

    @property
    def engine_max_num_seqs(self) -> int:
        command = self.replicas.command if self.replicas else None
        return flags.max_num_seqs(command or ()) or self.max_num_seqs

    @property
    def engine_max_loras(self) -> int:
        command = self.replicas.command if self.replicas else None
        return flags.max_loras(command or ()) or self.max_loras

    def by_role(self, name: str) -> "dict[Role, ModelSettings]":
        """The settings of its decode replicas, and of its prefill replicas if it has any."""
        decode, prefill = self.replicas, self.prefill.replicas
        if decode is not None and self.lists_both_roles:
            decode, prefill = (_only(decode, role) for role in get_args(Role))
        if prefill is None:
            return {"decode": self}
        own: dict[str, object] = {
            "replicas": prefill,
            "served_name": self.served_name or name,
            "scale": self.prefill.scale,
            "max_num_seqs": self.prefill.max_num_seqs or self.max_num_seqs,
            "profile": self.prefill.profile or self.profile,
            "queue": QueueSettings(),
            "latency": self.latency.model_copy(update={"first_token_s": self.on_time_target().first_token_s}),
            "prefill": PrefillSettings(),
            "aliases": [],
            "fallback": [],
            "hosted": None,
            "rollout": None,
            **({"profiles": {}, "cost": None} if self.prefill.profile else {}),
        }
        return {
            "decode": self.model_copy(update={"replicas": decode}),
            "prefill": self.model_copy(update=own),
        }

    @property
    def lists_both_roles(self) -> bool:
        return any(entry.role == "prefill" for entry in (self.replicas and self.replicas.urls) or ())

    @property
    def has_only_urls(self) -> bool:
        return all(replicas is None or replicas.urls for replicas in (self.replicas, self.prefill.replicas))

    @model_validator(mode="after")
    def _has_roles_that_go_together(self) -> Self:
        listed = (self.replicas and self.replicas.urls) or []
        if not (self.lists_both_roles or self.prefill.replicas):
            if self.prefill != PrefillSettings():
                raise ValueError("`prefill` needs its own `replicas`, or `urls` with `role: prefill`")
            return self
        if self.lists_both_roles and self.prefill.replicas:
            raise ValueError("give `prefill.replicas` or `urls` with `role: prefill`, not both")
        if self.replicas is None or (listed and all(entry.role == "prefill" for entry in listed)):
            raise ValueError("prefill replicas need others that decode: list some under `replicas`")
        if self.prefill.replicas and _places(self.replicas) & _places(self.prefill.replicas):
            raise ValueError("`replicas` and `prefill.replicas` name the same replicas: each has one role")
        if self.engine != "vllm":
            raise ValueError("prefill apart from decode needs replicas that run vLLM")
        if self.rollout and not self.has_only_urls:
            raise ValueError("`rollout` cannot match the versions of `replicas` and `prefill.replicas`")
        if self.prefill.profile:
            load_profile(self.prefill.profile)
        return self

    @model_validator(mode="before")
    @classmethod
    def _costs_default_to_the_first_type(cls, fields: object) -> object:
        if isinstance(fields, dict) and isinstance(profiles := fields.get("profiles"), dict) and profiles:
            return {"profile": next(iter(profiles.values())), **fields}
        return fields

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if self.replicas is None and self.hosted is None:
            raise ValueError("say what serves it, such as `replicas: {urls: [http://127.0.0.1:8000]}`")
        if self.rollout and self.replicas is None:
            raise ValueError("`rollout` needs `replicas`: a hosted provider has no versions to compare")
        if self.rollout and self.replicas and (owner := self.replicas.kubernetes) and not owner.deployment:
            raise ValueError(f"`rollout` needs a `deployment`: a {owner.kind} cannot be paused or undone")
        if self.adapters and (self.replicas is None or self.engine != "vllm"):
            raise ValueError("`adapters` needs `replicas` that run vLLM")
        if self.hosted and self.replicas and not self.hosted.when:
            raise ValueError("say when requests may go to the provider, such as `hosted.when: [down]`")
        load_profile(self.profile)
        self.endpoint("")
        if self.hosted:
            self.hosted.endpoint("")
        return self


def _only(replicas: ReplicasSettings, role: Role) -> ReplicasSettings:
    return replicas.model_copy(
        update={"urls": [entry for entry in replicas.urls or () if entry.role == role]}
    )


def _places(replicas: ReplicasSettings) -> set[object]:
    if workload := replicas.kubernetes:
        return {(workload.namespace, workload.kind, workload.name)}
    return {entry.url for entry in replicas.urls or ()}
