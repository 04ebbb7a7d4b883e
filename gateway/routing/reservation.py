"""One request's reservation of capacity, and the sum of the reservations on one replica."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from fleet.replica import Replica, State, Work
from gateway.errors import GatewayError
from gateway.kv_events.keys import PromptBlocks
from model_units.cost import CostModel

INTERACTIVE: Final = -1
STANDARD: Final = 0
BATCH: Final = 1
PRIORITIES: Final = {"interactive": INTERACTIVE, "standard": STANDARD, "batch": BATCH}
CLASS_NAMES: Final = {priority: name for name, priority in PRIORITIES.items()}

WARM_UP_S: Final = 30.0
_COLD_SPEED: Final = 0.25
# Others' decoding slows a prefill. With no first token to correct for that, the error would add up.
_UNSEEN_MARGIN: Final = 1.1
_BATCH_FREE_SHARE: Final = 16  # batch leaves one slot in this many, and at least one
_NEAR_ITS_END_S: Final = 1.0
_PREFILL_MARGIN: Final = 4
_UNMEASURED_TOKENS_PER_S: Final = 100.0
_MOST_IDLE_ADAPTERS: Final = 64

_serials = itertools.count()


def _nobody_waits() -> None:
    pass


def _always() -> bool:
    return True


class Reservation:
    def __init__(
        self,
        prompt_tokens: int,
        output_tokens: float,  # expected, for each sequence
        sequences: int = 1,
        prompts: int = 1,  # among which the prompt tokens and the sequences are divided
        streaming: bool = True,
        priority: int = STANDARD,
        tenant: str = "",
        weight: float = 1.0,
        prefix: Sequence[int] = (),  # hashes of the prompt's ever longer beginnings
        prefix_bytes: Sequence[int] = (),  # the length of each
        tokens_a_byte: float = 1.0,
        session: int | None = None,
    ) -> None:
        self.serial = next(_serials)
        self.prompt_tokens, self.output_tokens = prompt_tokens, output_tokens
        self.sequences, self.prompts, self.streaming = sequences, prompts, streaming
        self.kv_tokens = int(prompt_tokens + output_tokens * sequences)
        self.priority, self.tenant, self.weight = priority, tenant, weight
        self.prefix, self.prefix_bytes, self.tokens_a_byte = prefix, prefix_bytes, tokens_a_byte
        self.session = session

        # Its request sets these.
        self.version: str | None = None  # an answer that has begun can go on only within its version
        self.adapter: str | None = None  # the name of its LoRA adapter
        self.adapter_path: str | None = None  # the weights that the name must stand for, once that matters
        self.loads_adapter = False  # a replica that lacks the adapter can be told to load it
        self.deferred = False  # it is a line of a batch, which is not counted as demand
        self.on_new = False  # in a rollout, its conversation belongs to the new version
        self.preferred: ReplicaLoad | None = None  # its first place, if that has room at once
        self.shared_step_units = 0.0  # of its prefill, which it saves if it is read with the prompt before it
        self.blocks: PromptBlocks | None = None  # of its prompt, if it was tokenized for the KV events
        self.accepts: Callable[[Replica], bool] | None = None  # asked only of prefill replicas
        self.avoid: Replica | None = None  # taken only when no other replica is ready
        # Called when its wait ends in a place or a refusal, or when it loses its place while running.
        self.notify: Callable[[], None] = _nobody_waits
        # Whether a running batch request could give up its slot now and still end whole.
        self.can_pause: Callable[[], bool] = _always
        self.first_token_due_s = 0.0  # from its arrival: the model's target, and its own prefill's allowance
        self.first_token_due_at = 0.0
        self.awaits_verdict = False  # it is yet to be counted as on time or late

        # These are of its latest replica.
        self.sent_at = 0.0
        self.first_token_at = 0.0  # as seen in a stream, reported by the replica or estimated; 0 if none is
        self.tokenless_at = 0.0  # the last time at which it is known to have had no first token
        self.first_token_knowable = True

        # Admission sets these.
        self.units = 0.0
        self.prefill_units = 0.0  # the part of them that reads its prompt
        self.remote_units = 0.0  # of its prefill, which a prefill replica does in this one's place
        self.arrived_units = 0.0  # as the demand figures have it
        self.cached_tokens = 0.0
        self.was_first_in_line = False  # no other prompt should have been ahead of it on its replica
        self.prefill_mark = 0.0  # its replica's running total of prefill, its own included
        self.promised = False  # it was admitted as likely to meet the latency target
        self.queued_at = self.waited_s = 0.0
        self.deadline = 0.0  # for a request that is between replicas
        self.load: ReplicaLoad | None = None
        self.work: Work | None = None
        self.refusal: GatewayError | None = None

    def limit_to(self, context_tokens: int) -> None:
        """No sequence can be longer than the model's context, whatever the estimates say."""
        self.prompt_tokens = min(self.prompt_tokens, context_tokens * self.prompts)
        self.output_tokens = min(self.output_tokens, context_tokens - self.prompt_tokens / self.prompts)
        self.kv_tokens = int(self.prompt_tokens + self.output_tokens * self.sequences)

    def is_no_smaller_than(self, other: "Reservation") -> bool:
        """Whether it can fit only where the other can."""
        same_adapter = other.adapter is None or other.adapter == self.adapter
        return same_adapter and self.sequences >= other.sequences and self.kv_tokens >= other.kv_tokens

    def first_token_of_whole(self, ended_at: float) -> float:
        """For an answer that did not stream. Its end stands in if that cannot be far off. 0 is unknown."""
        if self.first_token_at:
            return min(self.first_token_at, ended_at)
        return ended_at if ended_at - self.tokenless_at <= _NEAR_ITS_END_S else 0.0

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


@dataclass(slots=True, eq=False)
class ReplicaLoad:
    """What this gateway has sent to one replica, or to one of its data-parallel ranks if it has several."""

    replica: Replica
    dp_rank: int = 0
    inflight: int = 0  # sequences
    units: float = 0.0
    inflight_elsewhere: int = 0  # other gateways'
    units_elsewhere: float = 0.0
    slots: int = 0  # this gateway's share
    kv_share: float = 1.0
    open: bool = False  # ready, with a free slot
    reservations: dict[Reservation, None] = field(default_factory=dict)  # an ordered set, oldest first
    kv_tokens: int = 0
    first_token_at: float = 0.0  # of the stream that began last
    last_token_at: float = 0.0
    reports_timing: bool = False  # its last whole response said how long the answer's decoding took
    broke_at: float = 0.0  # in a rollout, when a failure that ends all its answers was last counted
    prefill_until: float = 0.0  # when the prompts sent so far should all have been read

    # LoRA adapters.
    adapters: dict[str, int] = field(default_factory=dict)  # the requests that each has here
    adapters_elsewhere: frozenset[str] = frozenset()  # those of other gateways' requests
    idle_adapters: list[str] = field(default_factory=list)  # those that ran here lately, newest first
    draining_adapter: str | None = None  # it gets no new requests here, to free its adapter slot
    draining_elsewhere: frozenset[str] = frozenset()

    # Running totals, from which a stream's mean batch and context follow.
    sequence_seconds: float = 0.0
    kv_token_seconds: float = 0.0
    prefill_units: float = 0.0
    totalled_at: float = 0.0

    @property
    def picked_rank(self) -> int | None:
        """None where the replica has one rank, or chooses among them itself."""
        return self.dp_rank if self.replica.traits.takes_dp_rank else None

    @property
    def last_life(self) -> float:
        return self.replica.life_of(self.picked_rank)

    @property
    def finishes_requests(self) -> bool:
        """Whether a request that has a place here should stay."""
        replica = self.replica
        drains_slowly = replica.state is State.DRAINING and not replica.evacuate
        return drains_slowly or replica.healthy or replica.serves_on(self.dp_rank)

    def speed(self, now: float) -> float:
        """A new replica has cold caches and kernels to compile, so it starts at a fraction."""
        replica = self.replica
        speed = replica.capacity * replica.weight
        age_s = now - (replica.ready_at or 0.0)
        if age_s < WARM_UP_S:
            speed *= _COLD_SPEED + (1 - _COLD_SPEED) * age_s / WARM_UP_S
        return speed

    def longest_prefill_s(self, tokens: int) -> float:
        """With a wide margin."""
        return (
            _PREFILL_MARGIN * tokens / (self.replica.traits.prefill_tokens_per_s or _UNMEASURED_TOKENS_PER_S)
        )

    def batch_in_the_way(self, reservation: Reservation, victims: list[Reservation]) -> list[Reservation]:
        """Adds to `victims` the youngest batch requests that make room for it. Gives none if that cannot."""
        sequences = self.inflight - sum([other.sequences for other in victims])
        kv_tokens = self.kv_tokens - sum([other.kv_tokens for other in victims])
        if victims and self.fits_beside(sequences, kv_tokens, reservation):
            return victims
        for other in reversed(self.reservations):
            if other.priority == BATCH and other not in victims and other.can_pause():
                victims.append(other)
                sequences -= other.sequences
                kv_tokens -= other.kv_tokens
                if self.fits_beside(sequences, kv_tokens, reservation):
                    return victims
        return []

    def fits_beside(self, sequences: int, kv_tokens: int, reservation: Reservation) -> bool:
        slots = self.slots
        if not sequences:  # however wide or long it is, it can run alone
            others = self.inflight_elsewhere
            if others and reservation.sequences > slots:
                return 0 < (others + reservation.sequences) * self.kv_share <= slots
            return slots > 0
        if reservation.priority == BATCH:
            slots -= max(1, slots // _BATCH_FREE_SHARE)
        if sequences + reservation.sequences > slots:
            return False
        room = self.replica.traits.kv_tokens
        return room is None or kv_tokens + reservation.kv_tokens <= room * self.kv_share

    def reserve(self, reservation: Reservation, now: float) -> None:
        self.total(now)
        replica, prefill_units = self.replica, reservation.prefill_units
        work = Work(reservation.prompt_tokens, reservation.sequences, reservation.units, now)
        reservation.load, reservation.work, work.dp_rank = self, work, self.picked_rank
        reservation.sent_at = reservation.tokenless_at = now
        reservation.first_token_at, reservation.first_token_knowable = 0.0, True
        self.reservations[reservation] = replica.work[work] = None
        replica.inflight += work.sequences
        replica.units += work.units
        self.inflight += work.sequences
        self.units += work.units
        self.kv_tokens += reservation.kv_tokens
        if (adapter := reservation.adapter) is not None:
            self.adapters[adapter] = self.adapters.get(adapter, 0) + 1
        reservation.was_first_in_line = first = self.prefill_until <= now
        if not first:
            prefill_units = max(0.0, prefill_units - reservation.shared_step_units)
        reservation.prefill_mark = self.prefill_units = self.prefill_units + prefill_units
        reading_s = prefill_units / replica.capacity * (1.0 if reservation.streaming else _UNSEEN_MARGIN)
        self.prefill_until = (now if first else self.prefill_until) + reading_s

    def prefilled(self, reservation: Reservation, now: float, just_now: bool) -> None:
        """Prompts are read in order, so only later ones are left. This keeps errors from adding up."""
        until = now + (self.prefill_units - reservation.prefill_mark) / self.replica.capacity
        if just_now or until < self.prefill_until:
            self.prefill_until = until

    def add_prefill(self, reservation: Reservation, units: float, now: float) -> None:
        """Its prompt takes that much more of this replica's time, or less."""
        assert reservation.work is not None
        reservation.work.units += units
        self.units += units
        self.replica.units += units
        reservation.prefill_mark = self.prefill_units = self.prefill_units + units
        self.prefill_until = max(self.prefill_until, now) + units / self.replica.capacity

    def release(self, reservation: Reservation, now: float) -> None:
        self.total(now)
        replica, work = self.replica, reservation.work
        assert work is not None
        reservation.load = reservation.work = None
        del self.reservations[reservation], replica.work[work]
        replica.inflight -= work.sequences
        replica.units -= work.units
        self.inflight -= work.sequences
        self.units -= work.units
        self.kv_tokens -= reservation.kv_tokens
        if reservation.adapter is not None:
            self._release_adapter(reservation.adapter)
        if not self.reservations:
            self.units = self.prefill_until = 0.0  # no rounding or misjudged prefill outlives the work
            if not replica.inflight:
                replica.units = 0.0

    def total(self, now: float) -> None:
        elapsed_s, self.totalled_at = now - self.totalled_at, now
        self.sequence_seconds += self.inflight * elapsed_s
        self.kv_token_seconds += self.kv_tokens * elapsed_s

    def active_adapters(self) -> set[str]:
        return self.adapters.keys() | self.adapters_elsewhere

    def _release_adapter(self, adapter: str) -> None:
        self.adapters[adapter] -= 1
        if not self.adapters[adapter]:
            del self.adapters[adapter]
            others = [other for other in self.idle_adapters if other != adapter]
            self.idle_adapters = [adapter, *others[:_MOST_IDLE_ADAPTERS]]
