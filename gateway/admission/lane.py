"""This gateway's books for one replica."""

from dataclasses import dataclass, field

from fleet.replica import Replica, Work
from gateway.admission.ticket import BATCH, Ticket

WARM_UP_S = 30.0
_COLD_SPEED = 0.25
# Others' decoding slows a prefill. With no first token to correct for that, the error would add up.
_UNSEEN_MARGIN = 1.1
_BATCH_FREE_SHARE = 16  # batch leaves one slot in this many, and at least one


@dataclass(slots=True, eq=False)
class Lane:
    replica: Replica
    slots: int = 0  # this gateway's share
    kv_share: float = 1.0
    open: bool = False  # ready, with a free slot
    tickets: dict[Ticket, None] = field(default_factory=dict)  # an ordered set, oldest first
    kv_tokens: int = 0
    last_token_at: float = 0.0
    prefill_until: float = 0.0  # when the prompts sent so far should all have been read

    # Running totals, from which a stream's mean batch and context follow.
    sequence_seconds: float = 0.0
    kv_token_seconds: float = 0.0
    prefill_units: float = 0.0
    totalled_at: float = 0.0

    def speed(self, now: float) -> float:
        """A new replica has cold caches and kernels to compile, so it starts at a fraction."""
        replica = self.replica
        speed = replica.capacity * replica.weight
        age_s = now - (replica.ready_at or 0.0)
        if age_s < WARM_UP_S:
            speed *= _COLD_SPEED + (1 - _COLD_SPEED) * age_s / WARM_UP_S
        return speed

    def batch_in_the_way(self, ticket: Ticket) -> list[Ticket]:
        """The youngest batch requests whose pausing would make room for it, or none if that cannot."""
        sequences, kv_tokens, victims = self.replica.inflight, self.kv_tokens, []
        for other in reversed(self.tickets):
            if other.rank == BATCH and other.can_pause():
                victims.append(other)
                sequences -= other.sequences
                kv_tokens -= other.kv_tokens
                if self.fits_beside(sequences, kv_tokens, ticket):
                    return victims
        return []

    def fits_beside(self, sequences: int, kv_tokens: int, ticket: Ticket) -> bool:
        slots = self.slots
        if not sequences:  # however wide or long it is, it can run alone
            others = self.replica.inflight_elsewhere
            if others and ticket.sequences > slots:
                return 0 < (others + ticket.sequences) * self.kv_share <= slots
            return slots > 0
        if ticket.rank == BATCH:
            slots -= max(1, slots // _BATCH_FREE_SHARE)
        if sequences + ticket.sequences > slots:
            return False
        room = self.replica.traits.kv_tokens
        return room is None or kv_tokens + ticket.kv_tokens <= room * self.kv_share

    def book(self, ticket: Ticket, now: float) -> None:
        self.total(now)
        replica, prefill_units = self.replica, ticket.prefill_units
        work = Work(ticket.prompt_tokens, ticket.sequences, ticket.units, now)
        ticket.lane, ticket.work = self, work
        self.tickets[ticket] = replica.work[work] = None
        replica.inflight += work.sequences
        replica.units += work.units
        self.kv_tokens += ticket.kv_tokens
        ticket.was_first_in_line = first = self.prefill_until <= now
        ticket.prefill_mark = self.prefill_units = self.prefill_units + prefill_units
        reading_s = prefill_units / replica.capacity * (1.0 if ticket.streaming else _UNSEEN_MARGIN)
        self.prefill_until = (now if first else self.prefill_until) + reading_s

    def prefilled(self, ticket: Ticket, now: float, just_now: bool) -> None:
        """Prompts are read in order, so only later ones are left. This keeps errors from adding up."""
        until = now + (self.prefill_units - ticket.prefill_mark) / self.replica.capacity
        if just_now or until < self.prefill_until:
            self.prefill_until = until

    def unbook(self, ticket: Ticket, now: float) -> None:
        self.total(now)
        replica, work = self.replica, ticket.work
        assert work is not None
        ticket.lane = ticket.work = None
        del self.tickets[ticket], replica.work[work]
        replica.inflight -= work.sequences
        replica.units -= work.units
        self.kv_tokens -= ticket.kv_tokens
        if not self.tickets:
            replica.units = self.prefill_until = 0.0  # no rounding or misjudged prefill outlives the work

    def total(self, now: float) -> None:
        elapsed_s, self.totalled_at = now - self.totalled_at, now
        self.sequence_seconds += self.replica.inflight * elapsed_s
        self.kv_token_seconds += self.kv_tokens * elapsed_s
