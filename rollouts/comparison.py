"""All the evidence of one rollout, and what it shows. No I/O. It holds numbers, and no prompt or answer."""

import math
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct, ValidationError, convert, field

from fleet.versions import Rollout
from rollouts.sequential import CrashTest, FaultCount, RateTest
from rollouts.settings import RolloutSettings
from rollouts.signals import LABELS, Signal
from rollouts.tally import Totals, total_key

_TOLERATED_EXCESS = 0.08
_TOLERATED_SLOW_EXCESS = 0.2
_MOST_UNPAIRED = 200  # answers at a share of 1 that may leave a signal unknown, before it is rechecked
_RARE_SHARE = 0.05  # a signal that fewer of the answers say anything about holds no step up
_FEWEST_TIMED = 30  # a replica's first answers may be slow
_FEWEST_DIFFERING, _DIFFERING_SHARE = 3, 0.1


class SignalVerdict(StrEnum):
    WORSE = "worse"
    NO_WORSE = "no_worse"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class ComparisonRow:
    signal: str
    label: str
    old: str
    new: str
    verdict: SignalVerdict

    def __str__(self) -> str:
        return f"{self.label}: {self.new}, against {self.old} for the old version"


class CheckOutcome(Struct, frozen=True):
    """Of one of the checks that come before any client's request."""

    label: str
    old: str
    new: str
    verdict: SignalVerdict


class Comparison(Struct):
    """It is stored in `Rollout.evidence`, so the field names are fixed."""

    checks: dict[str, CheckOutcome] | None = None  # None until they have been made
    rates: dict[str, RateTest] = field(default_factory=dict)  # by signal
    crashes: CrashTest = field(default_factory=CrashTest)
    timed: tuple[float, float] = (0.0, 0.0)  # of the old version and the new
    log_ratios: tuple[float, float] = (0.0, 0.0)
    scored: FaultCount = field(default_factory=FaultCount)  # clients' answers, and those that differed
    answers_in_step: float = 0.0  # of the new version
    rechecked: list[str] = field(default_factory=list)  # the signals that caused the recheck

    @classmethod
    def of(cls, rollout: Rollout) -> "Comparison":
        try:
            return convert(rollout.evidence or {}, cls)
        except ValidationError:
            return cls()

    def add(self, more: Totals, share: float) -> None:
        def both(signal: Signal, what: str) -> tuple[float, float]:
            return more.get(total_key(signal, False, what), 0.0), more.get(total_key(signal, True, what), 0.0)

        for signal in Signal:
            answers, faults = both(signal, "answers"), both(signal, "faults")
            if any(answers):
                test = self.rates.get(signal) or self.rates.setdefault(str(signal), RateTest())
                test.add(FaultCount(answers[0], faults[0]), FaultCount(answers[1], faults[1]), share)
        timed, ratios = both(Signal.LATENCY, "timed"), both(Signal.LATENCY, "log_ratio")
        self.timed = self.timed[0] + timed[0], self.timed[1] + timed[1]
        self.log_ratios = self.log_ratios[0] + ratios[0], self.log_ratios[1] + ratios[1]
        self.answers_in_step += both(Signal.ERRORS, "answers")[1]

    def restart_at_step_or_recheck(self, before: Rollout, after: Rollout) -> None:
        """A new step restarts the tests. A recheck also drops their counts."""
        if (before.step, before.rechecking) == (after.step, after.rechecking):
            return
        self.rechecked = [str(signal) for signal in self.open_signals()] if after.rechecking else []
        if after.rechecking:  # the two versions' counts are from different times, and cannot be compared
            self.rates = {signal: RateTest() for signal in self.rechecked}
            self.timed = self.log_ratios = 0.0, 0.0
        self.answers_in_step = 0.0
        for test in self.rates.values():
            test.restart()

    def answers(self) -> tuple[int, int]:
        """That the old version and the new have been judged on."""
        old, new = self.rates.get(Signal.ERRORS, RateTest()).totals()
        return int(old.answers), int(new.answers)

    def rows(self, settings: RolloutSettings, step: int) -> list[ComparisonRow]:
        """The signals share the false-alarm rate equally. Half of each part goes to the first step."""
        of_signal = settings.false_alarm_rate / len(Signal)
        of_step = of_signal / (2 if step <= 1 else 2 * max(1, len(settings.steps) - 1))
        rows = [
            ComparisonRow(name, c.label, c.old, c.new, c.verdict) for name, c in (self.checks or {}).items()
        ]
        rows += [self._rate_row(each, -math.log(of_step)) for each in Signal if each in self.rates]
        if self.crashes.new_replica_s:
            rows.append(self._crash_row(-math.log(of_signal)))
        if self.scored.answers:
            rows.append(self._scored_row())
        return rows

    def open_signals(self) -> list[Signal]:
        """The signals that need more answers before the next step."""
        return [
            signal
            for signal in Signal
            if (test := self.rates.get(signal)) and not _is_no_worse(signal, test)
            if self._is_common(test) or test.suspicious or signal in self.rechecked
        ]

    def needs_recheck(self) -> bool:
        """At a share of 1: whether only answers of the old version can settle a signal."""
        waited = self.answers_in_step >= _MOST_UNPAIRED
        return any(waited or self.rates[signal].suspicious for signal in self.open_signals())

    def _is_common(self, test: RateTest) -> bool:
        """In either version: a new one whose template drops the tools makes no call that could be broken."""
        (old, new), (all_old, all_new) = test.totals(), self.answers()
        return new.answers >= _RARE_SHARE * all_new or old.answers > _RARE_SHARE * all_old

    def _rate_row(self, signal: Signal, alarm_at: float) -> ComparisonRow:
        test, is_latency = self.rates[signal], signal is Signal.LATENCY
        old, new = test.totals()
        if test.log_e >= alarm_at and not (is_latency and self.timed[1] < _FEWEST_TIMED):
            verdict = SignalVerdict.WORSE
        elif _is_no_worse(signal, test):
            verdict = SignalVerdict.NO_WORSE
        else:
            verdict = SignalVerdict.UNKNOWN
        if not is_latency:
            return ComparisonRow(signal, LABELS[signal], _fraction(old), _fraction(new), verdict)
        old_mean, new_mean = (total / (n or 1) for total, n in zip(self.log_ratios, self.timed, strict=True))
        new_text = f"{math.exp(new_mean - old_mean):.2f}x" if self.timed[1] else "none yet"
        return ComparisonRow(signal, LABELS[signal], "1.00x", new_text, verdict)

    def _crash_row(self, alarm_at: float) -> ComparisonRow:
        crashes = self.crashes
        verdict = SignalVerdict.UNKNOWN if crashes.new else SignalVerdict.NO_WORSE
        if crashes.log_e >= alarm_at:
            verdict = SignalVerdict.WORSE
        return ComparisonRow(
            Signal.CRASHES, LABELS[Signal.CRASHES], str(crashes.old), str(crashes.new), verdict
        )

    def _scored_row(self) -> ComparisonRow:
        worse = self.scored.faults >= _FEWEST_DIFFERING and self.scored.rate > _DIFFERING_SHARE
        verdict = SignalVerdict.WORSE if worse else SignalVerdict.NO_WORSE
        label = "clients' answers that score differently"
        return ComparisonRow("scored_answers", label, "none", _fraction(self.scored), verdict)


def _is_no_worse(signal: Signal, test: RateTest) -> bool:
    tolerated = _TOLERATED_SLOW_EXCESS if signal is Signal.LATENCY else _TOLERATED_EXCESS
    return bool(test.totals()[1].answers) and not test.suspicious and test.excess_at_most() < tolerated


def _fraction(count: FaultCount) -> str:
    return f"{count.faults:,.0f} of {count.answers:,.0f} ({count.rate:.1%})" if count.answers else "none yet"
