"""Known-answer checks. The right answers are whatever the fleet's own replicas agree on."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from fleet.known_answer import KnownAnswer, KnownAnswers, agree
from fleet.state_store import StateStore

# Every language model continues these with confidence, so rounding does not change its tokens.
PROMPTS = ("1, 2, 3, 4, 5, 6, 7,", "Monday, Tuesday, Wednesday, Thursday,", "a b c d e f g h i j k")
ANSWER_TOKENS = 4

_KEPT_REFERENCES = 8


def _collapsed(answers: KnownAnswers) -> bool:
    return len({(answer.tokens, answer.vector) for answer in answers}) == 1


class ReferenceAnswers:
    """The answers that two replicas with the same weights have both given. They outlive the gateway."""

    def __init__(self, store: StateStore, model: str) -> None:
        self._store, self._key = store, f"answers/{model}"

    def of(self, weights: str) -> list[KnownAnswers]:
        return [
            tuple(KnownAnswer(*map(tuple, answer)) for answer in entry["answers"])
            for entry in self._store.get(self._key, [])
            if entry["weights"] == weights
        ]

    def learn(self, weights: str, answers: KnownAnswers) -> None:
        entry = {"weights": weights, "answers": [list(map(list, astuple(answer))) for answer in answers]}
        self._store.put(self._key, [*self._store.get(self._key, []), entry][-_KEPT_REFERENCES:])


@dataclass(frozen=True, slots=True)
class CheckResult:
    fault: str | None = None
    new_reference: bool = False


def grade(
    answers: KnownAnswers,
    own: KnownAnswers | None,
    peers: Sequence[KnownAnswers],
    references: Sequence[KnownAnswers],
) -> CheckResult:
    """`own` is this process's last passing answers, and `peers` are the other replicas' latest."""
    if any(answer.broken for answer in answers):
        return CheckResult("its answers to known prompts are garbage")
    if any(agree(answers, reference) for reference in references):
        return CheckResult()
    known = [*references, *peers, *([own] if own else [])]
    if _collapsed(answers) and not all(map(_collapsed, known)):
        return CheckResult("it gives every known prompt the same answer")
    # Two faulty replicas would not give the same valid text, so these are new weights under an old version.
    if any(agree(answers, peer) for peer in peers):
        return CheckResult(new_reference=True)
    if own and not agree(answers, own):
        return CheckResult("its answers to known prompts have changed while it ran")
    if any(agree(peer, reference) for peer in peers for reference in references):
        return CheckResult("its answers to known prompts differ from those of its peers of the same version")
    return CheckResult()
