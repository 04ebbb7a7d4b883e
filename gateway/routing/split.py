"""Divides conversations between the two versions of a rollout, and keeps each on the version that it got."""

import hashlib
import random
from collections import OrderedDict, deque
from dataclasses import dataclass

from fleet.versions import Rollout

_MOST_KEYS = 100_000
_MOST_NEWS = 400
_MOST_REPEATS = 4
_KEY_RANGE = 2**63


@dataclass(frozen=True, slots=True)
class ConversationTurn:
    """Where a request stands in its conversation."""

    opening: int  # a key for its session, or else for its first user messages
    depth: int | None = None  # its messages, system ones aside; None in a session
    follows: int | None = None  # the `reply_key` of the last answer in its history


@dataclass(slots=True)
class Conversation:
    id: int
    on_new: bool
    depth: int = 0
    repeats: int = 0
    answered: bool = False


def key_of(*parts: object) -> int:
    """The same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) % _KEY_RANGE


def reply_key(opening: int, depth: int, text: str) -> int:
    return key_of(opening, depth, text.strip()[:256])


class TrafficSplit:
    """A hash places each conversation, so gateways agree. Memory keeps it there when the share grows."""

    def __init__(self, rollout: Rollout, rng: random.Random | None = None) -> None:
        self.rollout = rollout
        self.news: deque[tuple[int, bool]] = deque(maxlen=_MOST_NEWS)  # for other gateways
        self._known: OrderedDict[int, Conversation] = OrderedDict()  # the least recently used first
        self._rng = rng or random.Random()
        self._owed, self._due_at = 0.0, self._rng.random()

    def place(self, turn: ConversationTurn | None) -> Conversation:
        """A request with no `turn` is a conversation of its own."""
        share = self.rollout.share
        if turn is None:
            return self._draw()
        if not 0 < share < 1:
            self._known.clear()  # a recheck must place conversations anew, not as earlier steps did
            return Conversation(turn.opening if turn.depth is None else self._new_id(), share >= 1)
        if turn.follows is not None and (known := self._recall(turn.follows)):
            return known
        known = self._recall(turn.opening)
        if known is None:
            on_new = key_of(turn.opening, self.rollout.started_at) < share * _KEY_RANGE
            known = Conversation(turn.opening, on_new)
            self.remember(turn.opening, known)
        if turn.depth is None:
            return known
        # A conversation grows. Many requests that do not are strangers who share an opening, such as "Hello".
        known.repeats += turn.depth <= known.depth
        known.depth = max(known.depth, turn.depth)
        return known if known.repeats <= _MOST_REPEATS else self._draw()

    def remember(self, key: int, conversation: Conversation) -> None:
        if self._keep(key, conversation) is conversation:
            self.news.append((key, conversation.on_new))

    def take_news(self) -> list[tuple[int, bool]]:
        news = list(self.news)
        self.news.clear()
        return news

    def learn(self, key: int, on_new: bool) -> None:
        """From another gateway."""
        self._keep(key, Conversation(key, on_new)).on_new = on_new

    def _keep(self, key: int, conversation: Conversation) -> Conversation:
        if len(self._known) >= _MOST_KEYS:
            self._known.popitem(last=False)
        return self._known.setdefault(key, conversation)

    def _recall(self, key: int) -> Conversation | None:
        if key in self._known:
            self._known.move_to_end(key)
        return self._known.get(key)

    def _draw(self) -> Conversation:
        """Gives the exact share. Which of each run gets it is random, in case the traffic has a pattern."""
        self._owed += self.rollout.share
        on_new = self.rollout.share >= 1 or (self.rollout.share > 0 and self._owed > self._due_at)
        if on_new:
            self._owed, self._due_at = self._owed - 1, self._rng.random()
        return Conversation(self._new_id(), on_new)

    def _new_id(self) -> int:
        return self._rng.randrange(_KEY_RANGE)
