"""The kinds of fleet that are simulated. To liveness, a replica on several nodes is a plain one."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Shape:
    """Each episode draws one value from each tuple."""

    name: str
    replica_hours: float  # of one episode. An hour of many ranks costs far more to simulate.
    replicas: tuple[int, ...] = (1, 2)
    dp_ranks: tuple[int, ...] = (1,)
    takes_dp_rank: tuple[bool, ...] = (True,)  # or else the server chooses the rank
    lockstep: bool = False  # the ranks take each step together, as those of a mixture of experts do
    pooling: tuple[bool, ...] = (False,)  # its requests are prompts only
    adapters: int = 0
    prefill_replicas: tuple[int, ...] = (0,)
    episodes: int = 1  # at each of its turns


_FEW, _MANY, _EITHER = (2, 4, 8), (16, 32), (True, False)
_SOMETIMES = (True, False, False)

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("plain", 8, replicas=(1, 2, 4, 8), episodes=6),
        Shape("adapters", 8, replicas=(8,), adapters=200),
        Shape("prefill", 8, replicas=(1, 2, 4), prefill_replicas=(1, 2)),
        Shape("named-ranks-2-8", 1, dp_ranks=_FEW),
        Shape("unnamed-ranks-2-8", 0.6, dp_ranks=_FEW, takes_dp_rank=(False,), pooling=_SOMETIMES),
        Shape("lockstep-2-8", 0.6, dp_ranks=_FEW, takes_dp_rank=_EITHER, lockstep=True),
        Shape("named-ranks-16-32", 0.2, (1,), _MANY),
        Shape("unnamed-ranks-16-32", 0.2, (1,), _MANY, takes_dp_rank=(False,), pooling=_SOMETIMES),
        Shape("lockstep-16-32", 0.2, (1,), _MANY, takes_dp_rank=_EITHER, lockstep=True),
        Shape("combined", 1, dp_ranks=(2,), adapters=200, prefill_replicas=(1,)),
    )
}
