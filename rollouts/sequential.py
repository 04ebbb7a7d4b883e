"""Sequential tests that a new version has more faults than the old. No I/O.

Each keeps an e-value: a likelihood ratio whose mean is at most 1 while the new version is no worse.
By Ville's inequality the chance that it ever reaches 1/a is at most a, however often it is looked at.
"""

import math

from msgspec import Struct, field

_EXCESSES = (0.03, 0.1, 0.3, 0.7)  # the shares of otherwise sound answers that a worse version may spoil
_LEAST_BLOCK = 16
_Z = 3.0
_UNPAIRED_MARGIN = 0.05
_SUSPICIOUS = math.log(20)  # an e-value above this keeps a step from ending
_USUAL_CRASHES_PER_S = 1 / 86400  # of one replica
_CRASH_FACTORS = (4.0, 30.0, 300.0)


class FaultCount(Struct, array_like=True):
    answers: float = 0.0
    faults: float = 0.0

    @property
    def rate(self) -> float:
        return self.faults / self.answers if self.answers else 0.0

    def add(self, other: "FaultCount") -> None:
        self.answers += other.answers
        self.faults += other.faults

    def bounds(self) -> tuple[float, float]:
        """Wilson's interval for the rate, at three standard deviations."""
        if not self.answers:
            return 0.0, 1.0
        middle = self.faults + _Z**2 / 2
        spread = _Z * math.sqrt(self.faults * (1 - self.rate) + _Z**2 / 4)
        return (middle - spread) / (self.answers + _Z**2), (middle + spread) / (self.answers + _Z**2)

    def log_likelihood(self, rate: float) -> float:
        return self.faults * math.log(rate) + (self.answers - self.faults) * math.log1p(-rate)


def _no_evidence() -> list[float]:
    return [0.0] * len(_EXCESSES)


class RateTest(Struct):
    """Compares blocks of answers from the same stretch of time, so a fault of both versions cancels.

    At a share of 1 there is nothing to pair, so the old version's earlier rate stands in. The clients or the
    machines may have changed since then, so that evidence can make a version suspicious, but never worse.
    """

    old: FaultCount = field(default_factory=FaultCount)  # in closed blocks
    new: FaultCount = field(default_factory=FaultCount)
    open_old: FaultCount = field(default_factory=FaultCount)
    open_new: FaultCount = field(default_factory=FaultCount)
    log_ratios: list[float] = field(default_factory=_no_evidence)
    unpaired_log_ratios: list[float] = field(default_factory=_no_evidence)

    @property
    def log_e(self) -> float:
        return _log_mean_exp(self.log_ratios)

    @property
    def suspicious(self) -> bool:
        return max(self.log_e, _log_mean_exp(self.unpaired_log_ratios)) > _SUSPICIOUS

    def totals(self) -> tuple[FaultCount, FaultCount]:
        return _sum(self.old, self.open_old), _sum(self.new, self.open_new)

    def add(self, old: FaultCount, new: FaultCount, share: float) -> None:
        self.open_old.add(old)
        self.open_new.add(new)
        old, new = self.open_old, self.open_new
        if share >= 1:
            self._weigh_unpaired(new)
        elif share > 0:
            if not (old.answers and new.answers and old.answers + new.answers >= _LEAST_BLOCK):
                return
            self._weigh_pair(old, new)
        self.old.add(old)
        self.new.add(new)
        self.open_old, self.open_new = FaultCount(), FaultCount()

    def restart(self) -> None:
        """Or a long good record would hide a fault that comes only with more load."""
        self.log_ratios, self.unpaired_log_ratios = _no_evidence(), _no_evidence()

    def excess_at_most(self) -> float:
        """Newcombe's upper bound on the new rate less the old. An unseen old rate counts as 0."""
        old, new = self.totals()
        return new.rate - old.rate + math.hypot(new.bounds()[1] - new.rate, old.rate - old.bounds()[0])

    def _weigh_pair(self, old: FaultCount, new: FaultCount) -> None:
        """Two supposed rates against their weighted mean: that is an e-value whatever the true rate is."""
        old_rate = (self.old.faults + 0.1) / (self.old.answers + 1)  # it must not depend on this block
        both = _sum(old, new)
        for at, excess in enumerate(_EXCESSES):
            new_rate = old_rate + excess * (1 - old_rate)
            mean = (old.answers * old_rate + new.answers * new_rate) / both.answers
            self.log_ratios[at] += (
                old.log_likelihood(old_rate) + new.log_likelihood(new_rate) - both.log_likelihood(mean)
            )

    def _weigh_unpaired(self, new: FaultCount) -> None:
        allowed = self.old.bounds()[1] + _UNPAIRED_MARGIN
        for at, excess in enumerate(_EXCESSES if allowed < 0.999 else ()):
            new_rate = allowed + excess * (1 - allowed)
            self.unpaired_log_ratios[at] += new.log_likelihood(new_rate) - new.log_likelihood(allowed)


class CrashTest(Struct):
    """Against the old version's rate for each replica, or one a day where that is more."""

    old: int = 0
    new: int = 0
    old_replica_s: float = 0.0
    new_replica_s: float = 0.0
    last_at: float = 0.0  # of the new version's, in seconds since the epoch

    @property
    def log_e(self) -> float:
        expected = self.new_replica_s * max(_USUAL_CRASHES_PER_S, self.old / (self.old_replica_s or 1.0))
        return _log_mean_exp([self.new * math.log(each) - (each - 1) * expected for each in _CRASH_FACTORS])


def _sum(first: FaultCount, second: FaultCount) -> FaultCount:
    return FaultCount(first.answers + second.answers, first.faults + second.faults)


def _log_mean_exp(logs: list[float]) -> float:
    most = max(logs)
    return most + math.log(sum(math.exp(each - most) for each in logs) / len(logs))
