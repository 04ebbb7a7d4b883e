"""How long a replica may give no sign of life before it is suspect, and before it is killed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from liveness.settings import LivenessSettings

UNMEASURED_TOKENS_PER_S = 100.0
_MARGIN = 3.0
# Attention doubles the cost of a token at about this length: 29,000 and 44,000 in the shipped profiles.
_DOUBLING_TOKENS = 32_768
# What else can share an engine's step with the end of the longest prompt.
_STEP_TOKENS = 8192
# Under the promised 240 s, which leaves time for late evidence, the log capture and the kill.
LONGEST_SILENCE_S = 220.0
_LATE_EVIDENCE_S = 15.0  # the delay of evidence that LONGEST_SILENCE_S already allows for
_LONGEST_BLOCK_S = 120.0
SAME_BURST_S = 2.0  # what a blocked API loop has held back arrives within this time
_BLOCKED_PATIENCE = 3


def allowance_s(prompts: Sequence[int], tokens_per_s: float | None) -> float:
    """How long a healthy engine that has these prompts to read could go without a token for anyone.

    The first prefill to end breaks the silence, so a long queue of prompts needs no more than its longest and
    one step. A sum over all of them would let new traffic extend a hung replica's deadline.
    """
    if not prompts:
        return 0.0
    longest = max(prompts)
    tokens = min(sum(prompts), longest + _STEP_TOKENS)
    if tokens_per_s is None:
        return tokens / UNMEASURED_TOKENS_PER_S
    return _MARGIN * (tokens + longest * longest / _DOUBLING_TOKENS) / tokens_per_s


@dataclass(slots=True)
class Silence:
    """One stretch with no evidence of life."""

    since: float  # the last evidence
    noticed_at: float  # when the gateway began to probe it
    allowance_s: float = 0.0  # fixed at the start, so that traffic cannot keep a hung replica in service
    late_allowance_s: float = 0.0  # with the prompts sent since, which may share the probe's step
    counted_until: float = 0.0
    other_ranks_steps: int = 0  # that have been seen since, at least a second apart
    other_ranks_life_at: float = -math.inf  # the last of those
    rank_allowance_s: float = math.inf  # for the silent rank's own prompts, once the others' are ruled out
    adapter_loads_s: float = 0.0  # the engine reads adapters one by one, and does nothing else meanwhile
    unwatched_s: float = 0.0  # the part for which the gateway itself was stalled
    blocked_s: float = 0.0  # the part for which /health was silent too, once it has answered again
    blocked_since: float | None = None
    unblocked_at: float = -math.inf
    held_up_s: float = 0.0  # for how long a blocked API loop may have held the last evidence back
    life_at: float = -math.inf  # before `since` if the gateway was not watching then
    least_wait_s: float = 0.0  # before a kill, since what excused another rank's silence may explain this one

    @property
    def whole_allowance_s(self) -> float:
        return max(self.allowance_s, self.late_allowance_s)

    @property
    def longest_s(self) -> float:
        return LONGEST_SILENCE_S - max(0.0, self.held_up_s - _LATE_EVIDENCE_S)

    def block(self, asked_at: float) -> None:
        if self.blocked_since is None:
            self.blocked_since = max(asked_at, self.since)

    def unblock(self, now: float) -> None:
        if self.blocked_since is not None:
            self.blocked_s += now - self.blocked_since
            self.blocked_since, self.unblocked_at = None, now

    def block_ended_by(self, life_at: float) -> float:
        """The seconds for which the API loop was blocked, if it resumed at `life_at`. Otherwise 0."""
        if self.blocked_since is None and life_at - self.unblocked_at >= SAME_BURST_S:
            return 0.0
        blocked_s = self.blocked_s + life_at - (self.blocked_since or life_at)
        return min(_LONGEST_BLOCK_S, max(0.0, blocked_s - self.unwatched_s))

    def suspect_at(self, settings: LivenessSettings) -> float:
        max_silence_s = settings.max_silence_s
        earliest = max(self.since + max_silence_s, self.noticed_at + max_silence_s / 2)
        longest_allowance_s = max(0.0, LONGEST_SILENCE_S - settings.hang_after_s)
        latest = max(earliest, self.since + self.longest_s)
        return (
            min(earliest + min(self.allowance_s, self.rank_allowance_s, longest_allowance_s), latest)
            + self.unwatched_s
        )

    def kill_at(self, settings: LivenessSettings) -> float:
        blocked = self.blocked_since is not None
        wait_s = settings.hang_after_s * (_BLOCKED_PATIENCE if blocked else 1)
        # A request that blocked the API loop reaches the engine only when the block ends.
        excused_s = self.whole_allowance_s + self.adapter_loads_s + (0.0 if blocked else self.blocked_s)
        wait_s = min(wait_s + excused_s, max(wait_s, self.longest_s))
        return self.since + max(wait_s, self.least_wait_s) + self.unwatched_s
