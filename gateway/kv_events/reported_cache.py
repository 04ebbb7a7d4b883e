"""Corrects the estimate of what each rank has cached, by what the rank's events have reported."""

import math
from collections import deque
from dataclasses import dataclass, field

from gateway.kv_events.keys import PromptBlocks
from gateway.kv_events.subscriber import RankSubscriber
from gateway.routing.affinity import PrefixAffinity, PrefixCache
from gateway.routing.reservation import ReplicaLoad, Reservation

_REPORT_S = 1.0  # by when the events of a prompt that has been read should have arrived
_MOST_MARKS = 4096


@dataclass(frozen=True, slots=True)
class _PlacementMark:
    """How far the estimate had got at one time."""

    at: float
    reported_by: float
    estimate: PrefixCache
    written_tokens: float


@dataclass(slots=True)
class _FollowedRank:
    subscriber: RankSubscriber
    marks: deque[_PlacementMark] = field(default_factory=lambda: deque(maxlen=_MOST_MARKS))


class ReportedCaches:
    def __init__(self, affinity: PrefixAffinity) -> None:
        self._affinity = affinity
        self._ranks: dict[ReplicaLoad, _FollowedRank] = {}

    def follow(self, subscribers: dict[ReplicaLoad, RankSubscriber], now: float) -> None:
        """Call it a few times a second, with all the ranks that publish."""
        self._ranks = {load: self._ranks.get(load) or _FollowedRank(s) for load, s in subscribers.items()}
        for load, rank in self._ranks.items():
            rank.subscriber = subscribers[load]
            rank.subscriber.index.capacity_tokens = load.replica.traits.kv_tokens
            self._mark_reported(load, rank.marks, now)

    def usable(self) -> dict[ReplicaLoad, RankSubscriber]:
        return {load: r.subscriber for load, r in self._ranks.items() if r.subscriber.unusable is None}

    def cached_tokens(
        self, reservation: Reservation, blocks: PromptBlocks, estimate: dict[ReplicaLoad, float]
    ) -> dict[ReplicaLoad, float]:
        """A rank whose events cannot tell keeps its estimate."""
        cached, unreported = dict(estimate), self._affinity.unreported_tokens(reservation)
        for load, rank in self._ranks.items():
            if (tokens := _held_tokens(load, rank.subscriber, blocks)) is None:
                continue
            guess = cached.pop(load, 0.0)
            held = min(guess, tokens) if rank.subscriber.index.hybrid else tokens
            if held := max(held, min(guess, unreported.get(load, 0.0))):
                cached[load] = float(held)
        return cached

    def check_prompts(self, now: float) -> list[bool]:
        """For each rank, whether it holds one more of the prompts that it is answering, as it must."""
        verdicts = []
        for load, subscriber in self.usable().items():
            for reservation in load.reservations:
                blocks = reservation.blocks
                if blocks and not blocks.checked and 0 < reservation.first_token_at <= now - _REPORT_S:
                    blocks.checked, size = True, subscriber.index.block_size
                    if (tokens := _held_tokens(load, subscriber, blocks)) is not None:
                        verdicts.append(2 * tokens >= len(blocks.keys[size]) * size)
                    break
        return verdicts

    def _mark_reported(self, load: ReplicaLoad, marks: deque[_PlacementMark], now: float) -> None:
        """Until a prompt's events are due, the estimate speaks for it, whichever gateway has placed it."""
        estimate = self._affinity.cache_of(load)
        marks.append(
            _PlacementMark(now, max(now, load.prefill_until) + _REPORT_S, estimate, estimate.written_tokens)
        )
        unread_since = min(
            (r.queued_at + r.waited_s for r in load.reservations if _is_unread(r, now)), default=math.inf
        )
        while marks and marks[0].reported_by <= now and marks[0].at < unread_since:
            mark = marks.popleft()
            mark.estimate.reported_tokens = mark.written_tokens


def _is_unread(reservation: Reservation, now: float) -> bool:
    """It has yet to stream, or a prefill replica still has it. Other answers show no first token."""
    return not reservation.first_token_at and (reservation.streaming or reservation.sent_at > now)


def _held_tokens(load: ReplicaLoad, subscriber: RankSubscriber, blocks: PromptBlocks) -> int | None:
    """Another version may have another tokenizer or chat template."""
    index = subscriber.index
    keys = blocks.keys.get(index.block_size)
    if keys is None or subscriber.unusable or blocks.version not in (None, load.replica.version):
        return None
    held = index.held_blocks(keys)
    return None if held is None else held * index.block_size
