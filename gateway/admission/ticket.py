"""One request's claim on a model's capacity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fleet.replica import Replica, Work
from gateway.errors import Refusal
from model_units.cost import CostModel

if TYPE_CHECKING:
    from gateway.admission.lane import Lane

INTERACTIVE, STANDARD, BATCH = -1, 0, 1
RANKS = {"interactive": INTERACTIVE, "standard": STANDARD, "batch": BATCH}
CLASS_NAMES = {rank: name for name, rank in RANKS.items()}


def _nobody_waits() -> None:
    pass


def _always() -> bool:
    return True


@dataclass(slots=True, eq=False)
class Ticket:
    # What it asks for.
    prompt_tokens: int
    output_tokens: float  # expected, for each sequence
    sequences: int = 1
    prompts: int = 1  # among which the prompt tokens and the sequences are divided
    streaming: bool = True
    rank: int = STANDARD
    tenant: str = ""
    weight: float = 1.0
    prefix: Sequence[int] = ()  # hashes of the prompt's ever longer beginnings
    prefix_bytes: Sequence[int] = ()  # the length of each
    tokens_a_byte: float = 1.0
    session: int | None = None
    version: str | None = None  # an answer that has begun can go on only within its version
    avoid: Replica | None = None  # taken only when no other replica is ready

    notify: Callable[[], None] = _nobody_waits
    """Called when a ticket that had to wait is placed or refused, or when a running one loses its place."""
    can_pause: Callable[[], bool] = _always
    """Whether a running batch request could give up its slot now and still end whole."""

    # What admission has made of it.
    kv_tokens: int = 0
    units: float = 0.0
    prefill_units: float = 0.0  # the part of them that reads its prompt
    arrived_units: float = 0.0  # as the demand figures have it
    cached_tokens: float = 0.0
    was_first_in_line: bool = False  # no other prompt should have been ahead of it on its replica
    prefill_mark: float = 0.0  # its lane's running total of prefill, its own included
    promised: bool = False  # it was admitted as likely to meet the latency target
    queued_at: float = 0.0
    waited_s: float = 0.0
    deadline: float = 0.0  # for a request that is between replicas
    lane: "Lane | None" = None
    work: Work | None = None
    refusal: Refusal | None = None

    def __post_init__(self) -> None:
        self.kv_tokens = int(self.prompt_tokens + self.output_tokens * self.sequences)

    def detach(self) -> None:
        """Lets go of its request, which refers back to it, so that no collection is needed to free them."""
        self.notify, self.can_pause, self.refusal = _nobody_waits, _always, None

    def prefill(self, cost: CostModel, cached_tokens: float = 0.0) -> float:
        return cost.prefill(self.prompt_tokens, cached_tokens, self.prompts)

    def price(self, cost: CostModel) -> float:
        """Sets its units, for what is now thought to be cached. Never call it on one that is in a queue."""
        self.prefill_units = cost.prefill(self.prompt_tokens, self.cached_tokens, self.prompts)
        decode = self.sequences * cost.decode(self.prompt_tokens / self.prompts, self.output_tokens)
        self.units = self.prefill_units + decode
        return self.units

    def used_units(self, cost: CostModel, prompt: int, output: float, cached: float | None = None) -> float:
        """From the tokens that the replica counted. Few replicas say how many were cached."""
        cached = min(prompt, self.cached_tokens if cached is None else cached)
        decode = self.sequences * cost.decode(prompt / self.prompts, output / self.sequences)
        return cost.prefill(prompt, cached, self.prompts) + decode
