"""What a simulation counts."""

from collections import Counter
from dataclasses import dataclass, field, fields

OURS = "tidegate"


@dataclass(slots=True)
class SimulationCounts:
    healthy_s: float = 0.0  # replica-seconds, neither hung nor loading
    hangs: int = 0
    requests: int = 0
    refused: int = 0
    needless_suspicions: int = 0  # of a replica that was not hung, unreachable or loading an adapter
    troubles: Counter[str] = field(default_factory=Counter)
    false_kills: Counter[str] = field(default_factory=Counter)  # by the judge's name
    misses: Counter[str] = field(default_factory=Counter)
    # Less the time for which the gateway could not have seen the hang.
    kill_delays_s: list[float] = field(default_factory=list)
    mistakes: list[str] = field(default_factory=list)  # ours, each with the run that shows it

    def __add__(self, other: "SimulationCounts") -> "SimulationCounts":
        return SimulationCounts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))
