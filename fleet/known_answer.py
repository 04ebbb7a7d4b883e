"""A replica's answers to the prompts of the known-answer check, and whether two replicas' agree."""

import math
from dataclasses import dataclass

_LOGPROB_TOLERANCE = 0.4
_TIE_LOGPROB = math.log(0.6)
_LEAST_COSINE = 0.98


@dataclass(frozen=True, slots=True)
class KnownAnswer:
    tokens: tuple[str, ...] = ()  # the whole text as one, where the engine gives no logprobs
    logprobs: tuple[float, ...] = ()
    vector: tuple[float, ...] = ()  # from a model that embeds

    def agrees(self, other: "KnownAnswer") -> bool:
        if self.vector or other.vector:
            product = sum(a * b for a, b in zip(self.vector, other.vector, strict=False))
            return product >= _LEAST_COSINE * math.hypot(*self.vector) * math.hypot(*other.vector) > 0
        if not (self.logprobs and other.logprobs):
            return "".join(self.tokens) == "".join(other.tokens)
        steps = zip(self.tokens, self.logprobs, other.tokens, other.logprobs, strict=False)
        for token, logprob, other_token, other_logprob in steps:
            if not abs(logprob - other_logprob) <= _LOGPROB_TOLERANCE:
                return False
            if token != other_token:
                # A near tie can fall either way with the batch, and what follows cannot be compared.
                return max(logprob, other_logprob) < _TIE_LOGPROB
        return True

    @property
    def broken(self) -> bool:
        """Whether it looks like the output of NaN logits: values that are not finite, or only token 0."""
        text = "".join(self.tokens)
        finite = all(map(math.isfinite, self.logprobs + self.vector))
        return not finite or (len(text) > 1 and set(text) == {"!"})


KnownAnswers = tuple[KnownAnswer, ...]


def agree(ours: KnownAnswers, theirs: KnownAnswers) -> bool:
    """One prompt may differ, since a difference on only one is more likely rounding than a fault."""
    return sum(not a.agrees(b) for a, b in zip(ours, theirs, strict=False)) <= 1
