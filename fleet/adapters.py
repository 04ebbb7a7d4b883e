"""The LoRA adapters of one replica."""

from dataclasses import dataclass, field

# vLLM's engine does nothing else while it reads an adapter, which it may first have to download.
LOAD_WITHIN_S = 120.0


@dataclass(slots=True)
class ReplicaAdapters:
    """Each is by the adapter's name."""

    paths: dict[str, str] = field(default_factory=dict)  # of those that it has loaded
    listed: bool = False  # this process has said which it has
    # Names that more replicas of its version have from another path.
    conflicting: frozenset[str] = frozenset()
    failures: dict[str, str] = field(default_factory=dict)  # why a load has lately failed
    loading: int = 0  # this gateway's calls to load one
    loading_elsewhere: bool = False
