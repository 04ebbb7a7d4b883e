"""What is on record against each GPU. It is kept in the facts, so it outlives a gateway."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from fleet.facts import Facts
from gpu_health.verdict import Gpu

_QUARANTINES, _PARDONS, _STRIKES = "gpus/quarantines", "gpus/pardons", "gpus/strikes"
_STRIKE_LASTS_S = 86400


class GpuKey(NamedTuple):
    node: str
    name: str

    def __str__(self) -> str:
        return f"{self.node}/{self.name}"


@dataclass(frozen=True, slots=True)
class Quarantine:
    gpu: Gpu  # with all its names, so that it is known while its agent is away
    reason: str
    since: float
    agent_time: float  # the same moment on its agent's clock


class Strike(NamedTuple):
    """One restart of a replica, for a cause that a GPU could be behind."""

    at: float
    cause: str
    model: str
    gpus: frozenset[GpuKey]


class Records:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._decoded: tuple[object, dict[GpuKey, Quarantine]] = None, {}

    def quarantines(self) -> dict[GpuKey, Quarantine]:
        if (stored := self._facts.get(_QUARANTINES)) is not self._decoded[0]:
            decoded = {
                _key(key): Quarantine(Gpu(**each["gpu"]), each["reason"], each["since"], each["agent_time"])
                for key, each in (stored or {}).items()
            }
            self._decoded = stored, decoded
        return self._decoded[1]

    def impose(self, key: GpuKey, quarantine: Quarantine) -> None:
        self._facts.put(_QUARANTINES, self._facts.get(_QUARANTINES, {}) | {str(key): asdict(quarantine)})

    def lift(self, key: GpuKey, agent_time: float) -> None:
        """What was found up to `agent_time` no longer counts against it, and nor do its strikes."""
        others = {name: each for name, each in self._facts.get(_QUARANTINES, {}).items() if name != str(key)}
        self._facts.put(_QUARANTINES, others or None)
        self._facts.put(_PARDONS, self._facts.get(_PARDONS, {}) | {str(key): agent_time})
        strikes = [[*rest, gpus] for *rest, gpus in self._facts.get(_STRIKES, []) if str(key) not in gpus]
        self._facts.put(_STRIKES, strikes or None)

    def pardoned_until(self, key: GpuKey) -> float:
        return float(self._facts.get(_PARDONS, {}).get(str(key), -1))

    def strikes(self, now: float) -> list[Strike]:
        return [
            Strike(at, cause, model, frozenset(map(_key, gpus)))
            for at, cause, model, gpus in self._facts.get(_STRIKES, [])
            if now - at < _STRIKE_LASTS_S
        ]

    def strike(self, strike: Strike) -> None:
        strikes = [*self.strikes(strike.at), strike]
        self._facts.put(_STRIKES, [[*rest, sorted(map(str, gpus))] for *rest, gpus in strikes])


def _key(text: str) -> GpuKey:
    node, _, name = text.partition("/")
    return GpuKey(node, name)
