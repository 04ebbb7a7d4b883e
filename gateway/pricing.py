"""One model's costs: its profile, the config's coefficients, and what live streams have shown."""

from dataclasses import asdict, replace

from msgspec import Struct

from fleet.state_store import StateStore
from gateway.apis.usage import Usage
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.settings import CostSettings
from model_units.cost import CostModel
from model_units.profile import Profile
from model_units.refine import CostCorrection

_FEWEST_TOKENS = 8
_STEPS_IN_THE_WAY = 1.5  # of others' decoding: the rest of the step under way, and the prefill's own
_SAVE_EVERY_S = 60.0


class LoadSnapshot(Struct, frozen=True, gc=False):
    """A replica's running totals and what it held, at a stream's first token."""

    time: float
    sequence_seconds: float
    kv_token_seconds: float
    prefill_units: float
    sequences: int
    kv_tokens: int

    @classmethod
    def of(cls, load: ReplicaLoad, now: float) -> "LoadSnapshot":
        load.total(now)
        return cls(
            now,
            load.sequence_seconds,
            load.kv_token_seconds,
            load.prefill_units,
            load.inflight,
            load.kv_tokens,
        )


class ModelCosts:
    def __init__(
        self, model: str, profile: Profile, given: CostSettings | None, batch: int, store: StateStore
    ) -> None:
        self.profile, self._given, self._store = profile, given, store
        self._base = profile.cost_model(batch)
        # Live traffic does not correct it, or a replica that has become slow would be allowed more time.
        self.nominal = replace(self._base, **given.model_dump(exclude_none=True)) if given else self._base
        self.key = f"costs/{model}"
        self._saved_at = 0.0
        self.correction = CostCorrection()
        self.load()

    def load(self) -> None:
        """Restores the saved correction, unless it was learned with another profile."""
        kept = self._store.get(self.key)
        if kept and kept["timing"] == asdict(self.profile.timing):
            self.correction = CostCorrection(kept["prefill"], kept["decode"])

    def save(self, now: float) -> None:
        if now - self._saved_at >= _SAVE_EVERY_S and self.correction != CostCorrection():
            self._saved_at = now
            kept = asdict(self.correction) | {"timing": asdict(self.profile.timing)}
            if kept != self._store.get(self.key):
                self._store.put(self.key, kept)

    def cost(self) -> CostModel:
        if self._given is not None:
            return self.nominal
        return self.correction.apply(self._base)

    def saw_prefill(self, reservation: Reservation, usage: Usage, took_s: float) -> None:
        """Only a prompt that was read whole, with none before it, says what reading costs."""
        load, cached = reservation.load, usage.cached_tokens or reservation.cached_tokens
        if load is not None and reservation.was_first_in_line and usage.input_tokens and not cached:
            self.correction.saw_prefill(
                took_s * load.replica.capacity, self._base.prefill(usage.input_tokens)
            )

    def saw_stream(self, reservation: Reservation, first: LoadSnapshot, usage: Usage, now: float) -> None:
        """Compares a stream's times with the profile's, at the batch and context that it ran in."""
        load, work, elapsed_s = reservation.load, reservation.work, now - first.time
        if load is None or work is None or reservation.sequences > 1:
            return
        replica, correction, timing = load.replica, self.correction, self.profile.timing
        took_s = first.time - work.sent_at
        if others := first.sequences - 1:
            took_s -= (
                _STEPS_IN_THE_WAY
                * correction.decode
                * timing.step_s(others, first.kv_tokens)
                / replica.capacity
            )
        self.saw_prefill(reservation, usage, took_s)
        if usage.output_tokens < _FEWEST_TOKENS or elapsed_s <= 0:
            return
        load.total(now)
        batch = (load.sequence_seconds - first.sequence_seconds) / elapsed_s
        context = (load.kv_token_seconds - first.kv_token_seconds) / elapsed_s
        steps_s = (usage.output_tokens - 1) * timing.step_s(batch, context)
        others_prefills_s = load.prefill_units - first.prefill_units
        replica.pace.add(elapsed_s, (steps_s * correction.decode + others_prefills_s) / replica.capacity)
        correction.saw_decode(elapsed_s * replica.capacity - others_prefills_s, steps_s)
