"""Which prefill replicas may read prompts for which decode replicas. No I/O."""

from enum import StrEnum

from fleet.known_answer import agree
from fleet.pool import Pool
from fleet.replica import Replica

_FAILURES_TO_PAUSE = 3
_PAUSE_S = 60.0
_ALERT_EVERY_S = 300.0


class PrefillOutcome(StrEnum):
    """What became of a prompt that was long enough for a prefill replica."""

    TRANSFERRED = "transferred"
    NO_ROOM = "no_room"  # no prefill replica could read it in time
    OTHER_WEIGHTS = "other_weights"
    NO_CONNECTOR = "no_connector"
    PREFILL_FAILED = "prefill_failed"
    TRANSFER_FAILED = "transfer_failed"
    PAUSED = "paused"  # transfers between those two have kept failing
    INTERRUPTED = "interrupted"  # its client left, or it lost its decode replica


class PrefillPairing:
    """A KV cache from other weights gives a wrong answer with no error, so any doubt rules a pair out."""

    def __init__(self, decode: Pool) -> None:
        self._decode = decode
        self.shares_versions = False  # both roles are `urls`, whose versions a person has named
        self.compares_answers = False
        # For each pair of replicas: its failures in a row, and the time of the last.
        self._failures: dict[tuple[str, str], tuple[int, float]] = {}
        self._alerted_at: dict[str, float] = {}

    def objection(self, decode: Replica, prefill: Replica, pool: Pool, now: float) -> PrefillOutcome | None:
        """Why these two may not be paired now, or None. `pool` is the prefill replica's."""
        ours, theirs = decode.traits, prefill.traits
        has_answers = not self.compares_answers or (ours.known_answers and theirs.known_answers)
        if not (
            ours.model_root
            and theirs.model_root
            and has_answers
            and self._same_version(decode, prefill, pool)
        ):
            return PrefillOutcome.OTHER_WEIGHTS
        if ours.model_root != theirs.model_root or not agree(ours.known_answers, theirs.known_answers):
            what = (
                "answer the known prompts differently"
                if ours.model_root == theirs.model_root
                else "list different models"
            )
            self._alert(f"{decode.id} and {prefill.id} {what}", now)
            return PrefillOutcome.OTHER_WEIGHTS
        if ours.has_nixl != theirs.has_nixl:
            self._alert(f"{(prefill if ours.has_nixl else decode).id} does not run NixlConnector", now)
            return PrefillOutcome.NO_CONNECTOR
        count, failed_at = self._failures.get((decode.id, prefill.id), (0, 0.0))
        return PrefillOutcome.PAUSED if count >= _FAILURES_TO_PAUSE and now - failed_at < _PAUSE_S else None

    def record(self, decode: Replica, prefill: Replica, outcome: PrefillOutcome, now: float) -> None:
        pair = decode.id, prefill.id
        if outcome is PrefillOutcome.TRANSFERRED:
            self._failures.pop(pair, None)
        elif outcome in (PrefillOutcome.TRANSFER_FAILED, PrefillOutcome.NO_CONNECTOR):
            self._failures = {key: run for key, run in self._failures.items() if now - run[1] < 10 * _PAUSE_S}
            count = self._failures.get(pair, (0, now))[0] + 1
            self._failures[pair] = count, now
            if outcome is PrefillOutcome.NO_CONNECTOR:
                self._alert(f"{prefill.id} does not run NixlConnector", now)
            elif count >= _FAILURES_TO_PAUSE:
                self._alert(f"transfers from {prefill.id} to {decode.id} keep failing", now)

    def _same_version(self, decode: Replica, prefill: Replica, pool: Pool) -> bool:
        """Hashes of two different commands cannot be compared. Then neither role may be in an update."""
        if self.shares_versions:
            return decode.version == prefill.version
        return all(
            replica.version == one.version
            for each, one in ((self._decode, decode), (pool, prefill))
            for replica in each.replicas.values()
        )

    def _alert(self, cause: str, now: float) -> None:
        if cause not in self._alerted_at or now - self._alerted_at[cause] >= _ALERT_EVERY_S:
            self._alerted_at = {old: at for old, at in self._alerted_at.items() if now - at < _ALERT_EVERY_S}
            self._alerted_at[cause] = now
            reason = f"{cause}, so long prompts are read where they are decoded"
            self._decode.journal.record("alert", reason, self._decode.model, alert="no_kv_transfer")
