"""What a reload may not change."""

from tidegate.config.file import ConfigError
from tidegate.config.model import ModelSettings
from tidegate.config.schema import Config

_FIXED_AT_START = (
    "listen",
    "admin_listen",
    "tls",
    "state_dir",
    "gateways",
    "retention_s",
    "retention_size_bytes",
)


def require_reloadable(running: Config, config: Config) -> None:
    for name in _FIXED_AT_START:
        if getattr(config, name) != getattr(running, name):
            raise ConfigError(f"{Config.model_fields[name].alias} can change only with a restart")
    if _data_dirs(config) != _data_dirs(running):
        raise ConfigError("responses.dir and batches.dir can change only with a restart")
    if config.gpus.lend != running.gpus.lend:
        raise ConfigError("gpus.lend can change only with a restart")
    if gpu_ids(config) != gpu_ids(running):
        raise ConfigError("the names and ids of gpus.types can change only with a restart")
    pools, running_pools = config.pools(), running.pools()
    for name in pools.keys() & running_pools.keys():
        if _platform(pools[name]) != _platform(running_pools[name]):
            raise ConfigError(f"models.{name}.replicas can move to another platform only with a restart")
        before = running_pools[name].adapters
        for adapter, path in pools[name].adapters.items():
            if path and before.get(adapter) not in (None, path):
                raise ConfigError(
                    f"models.{name}.adapters.{adapter} has a new path, and replicas keep the weights "
                    "that they have loaded: give the new ones a new name"
                )


def gpu_ids(config: Config) -> dict[str, tuple[str, ...]]:
    return {name: one.ids for name, one in config.gpus.types.items()}


def _data_dirs(config: Config) -> object:
    return config.responses.dir, config.batches and config.batches.dir


def _platform(settings: ModelSettings) -> object:
    return settings.replicas and (settings.replicas.kind, settings.replicas.kubernetes)
