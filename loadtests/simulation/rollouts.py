"""Seeded rollouts on a virtual clock: how soon a faulty version is rolled back, and how often a sound one is.

    python -m loadtests.simulation.rollouts --rollouts 200

The traffic split, the grading, the tests and the decisions are the gateway's own. The answers are drawn here.
"""

import heapq
import itertools
import math
import random
import statistics
from collections import Counter
from dataclasses import dataclass

import click

from fleet.answer_record import AnswerChoice, AnswerOutcome, AnswerRecord, AnswerTiming
from fleet.versions import RolloutState, Versions
from gateway.routing.split import ConversationTurn, TrafficSplit
from model_units.timing import LLAMA_8B_H200
from rollouts import decisions
from rollouts.comparison import Comparison
from rollouts.grading import find_faults
from rollouts.settings import RolloutSettings
from rollouts.tally import AnswerTally

_TOOLS = {"tools": b'[{"function": {"name": "find", "parameters": {"required": ["city"]}}}]'}
_ANSWERS = {
    "text": AnswerChoice("The tide turns at noon, and the gate opens."),
    "call": AnswerChoice(calls=(("find", '{"city": "Oslo"}'),)),
    "cut": AnswerChoice("The tide turns at", ran_out=True),
    "empty": AnswerChoice(),
    "looping": AnswerChoice("The tide turns" + " and turns" * 20),
    "unparsed": AnswerChoice(calls=(("find", '{"city": "Os'),)),
    "misfit": AnswerChoice(calls=(("find", '{"town": "Oslo"}'),)),
}
_FAULTS = {
    kind: find_faults(AnswerRecord("", 0, AnswerOutcome.ANSWERED, (choice,), _TOOLS))
    for kind, choice in _ANSWERS.items()
} | {"error": find_faults(AnswerRecord("", 0, AnswerOutcome.FAILED))}

# What both versions do. One conversation in 50 is difficult, and has 20 times these faults.
_USUAL_FAULTS, _DIFFICULT_SHARE, _DIFFICULT_FACTOR = 0.003, 0.02, 20
_RUN_OUT_SHARE = 0.05
_GOES_ON = 2 / 3  # after each turn
_BETWEEN_TURNS_S = 10.0
_LATENCY_NOISE, _REPLICA_SPREAD = 0.25, 0.05  # standard deviations of the logarithm
_VIEW = decisions.VersionView({"old": 3, "new": 1}, ("old", "new"), listed="old")
_REVIEW_EVERY_S, _GIVE_UP_S = 3, 7200


@dataclass(frozen=True, slots=True)
class VersionFault:
    errors: float = 0.0
    broken_calls: float = 0.0  # a share of the tool calls
    bad_text: float = 0.0
    slowdown: float = 1.0
    from_step: int = 0
    shared: bool = False  # the old version has it too, as when the clients or the machines change


VERSION_FAULTS = {
    "10% errors": VersionFault(errors=0.1),
    "10% broken tool calls": VersionFault(broken_calls=0.1),
    "10% empty or looping": VersionFault(bad_text=0.1),
    "twice the latency": VersionFault(slowdown=2.0),
    "identical": VersionFault(),
    "10% errors at 100%": VersionFault(errors=0.1, from_step=3),
    "twice the latency at 100%": VersionFault(slowdown=2.0, from_step=3),
    "10% errors in both at 100%": VersionFault(errors=0.1, from_step=3, shared=True),
    "twice the latency in both at 100%": VersionFault(slowdown=2.0, from_step=3, shared=True),
}


@dataclass(frozen=True, slots=True)
class RolloutResult:
    state: RolloutState
    step: int
    requests: int  # that the new version was sent from the fault's first step on


class RolloutSimulation:
    """The default settings, over three old replicas and one new."""

    def __init__(self, fault: VersionFault, seed: int, per_s: float, call_share: float) -> None:
        self._fault, self._per_s, self._call_share, self._rng = fault, per_s, call_share, random.Random(seed)
        self._speeds = [self._rng.lognormvariate(0, _REPLICA_SPREAD) for _ in range(2)]
        self._running, self._requests = [0, 0], 0
        self._turns: list[tuple[float, int, bool]] = []  # when, the session, and whether it is difficult
        self._endings: list[tuple[float, int, bool, bool, str, AnswerTiming]] = []
        self._sessions, self._next_session_at = itertools.count(seed << 32), 0.0

    def run(self) -> RolloutResult:
        settings, comparison, tally = RolloutSettings(), Comparison(checks={}), AnswerTally()
        versions = decisions.follow_fleet(Versions(), _VIEW, 0.0)
        rollout = versions.rollout
        assert rollout
        split = TrafficSplit(rollout, self._rng)
        for now in range(0, _GIVE_UP_S, _REVIEW_EVERY_S):
            self._send(split, now)
            while self._endings and self._endings[0][0] <= now:
                _, conversation, on_new, began_in_recheck, kind, timing = heapq.heappop(self._endings)
                self._running[on_new] -= 1
                if began_in_recheck == rollout.rechecking:
                    tally.add(on_new, conversation, _FAULTS[kind], None if kind == "error" else timing, now)
            comparison.add(tally.totals, rollout.share)
            tally.totals.clear()
            versions, before = decisions.judge(versions, comparison, settings, _VIEW, now), rollout
            rollout = versions.rollout
            assert rollout
            if versions.running is None:
                break
            comparison.restart_at_step_or_recheck(before, rollout)
            split.rollout = rollout
        return RolloutResult(rollout.state, rollout.step, self._requests)

    def _send(self, split: TrafficSplit, now: float) -> None:
        rng = self._rng
        while self._next_session_at <= now:
            first = self._next_session_at, next(self._sessions), rng.random() < _DIFFICULT_SHARE
            heapq.heappush(self._turns, first)
            self._next_session_at += rng.expovariate(self._per_s * (1 - _GOES_ON))
        while self._turns and self._turns[0][0] <= now:
            at, session, difficult = heapq.heappop(self._turns)
            conversation = split.place(ConversationTurn(session))
            on_new = conversation.on_new
            self._running[on_new] += 1
            has_begun = split.rollout.step >= self._fault.from_step
            self._requests += on_new and has_begun
            fault = self._fault if has_begun and (on_new or self._fault.shared) else VersionFault()
            kind, timing = self._draw_kind(fault, difficult), self._draw_timing(on_new, fault)
            ends_at = at + rng.random() * 0.1 if kind == "error" else at + timing.took_s
            heapq.heappush(
                self._endings, (ends_at, conversation.id, on_new, split.rollout.rechecking, kind, timing)
            )
            if rng.random() < _GOES_ON:
                heapq.heappush(
                    self._turns, (ends_at + rng.expovariate(1 / _BETWEEN_TURNS_S), session, difficult)
                )

    def _draw_kind(self, fault: VersionFault, difficult: bool) -> str:
        rng = self._rng
        usual = _USUAL_FAULTS * (_DIFFICULT_FACTOR if difficult else 1)
        if rng.random() < usual + fault.errors:
            return "error"
        if rng.random() < usual + fault.bad_text:
            return rng.choice(("empty", "looping"))
        if rng.random() < _RUN_OUT_SHARE:
            return "cut"
        if rng.random() >= self._call_share:
            return "text"
        return rng.choice(("unparsed", "misfit")) if rng.random() < usual + fault.broken_calls else "call"

    def _draw_timing(self, on_new: bool, fault: VersionFault) -> AnswerTiming:
        rng, timing = self._rng, LLAMA_8B_H200
        prompt, output = rng.lognormvariate(math.log(1000), 1), rng.lognormvariate(math.log(200), 1)
        batch = max(1.0, self._running[on_new] / _VIEW.replicas["new" if on_new else "old"])
        alone_s = timing.prefill_s(prompt) + output * timing.step_s(1, prompt)
        loaded_s = timing.prefill_s(prompt) + output * timing.step_s(batch, batch * prompt)
        factor = self._speeds[on_new] * fault.slowdown
        return AnswerTiming(loaded_s * factor * rng.lognormvariate(0, _LATENCY_NOISE), alone_s, loaded_s)


@click.command()
@click.option("--rollouts", type=click.IntRange(1), default=200, show_default=True, help="For each version.")
@click.option("--rate", type=click.FloatRange(0.1), default=5.0, show_default=True, help="Requests a second.")
@click.option(
    "--call-share", type=click.FloatRange(0, 1), default=1.0, show_default=True, help="Of the answers."
)
@click.option("--only", type=click.Choice(list(VERSION_FAULTS)), help="Only this version.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The first rollout's.")
def main(rollouts: int, rate: float, call_share: float, only: str | None, seed: int) -> None:
    """Simulate rollouts of faulty versions and of sound ones."""
    for name in [only] if only else VERSION_FAULTS:
        seeds = range(seed, seed + rollouts)
        results = [RolloutSimulation(VERSION_FAULTS[name], each, rate, call_share).run() for each in seeds]
        states = Counter(result.state for result in results)
        line = f"{name}: " + ", ".join(
            f"{count} {state.replace('_', ' ')}" for state, count in states.items()
        )
        if caught := [result for result in results if result.state is RolloutState.ROLLED_BACK]:
            requests = [result.requests for result in caught]
            first_step = max(1, VERSION_FAULTS[name].from_step)
            in_time = sum(result.step == first_step and result.requests <= 300 for result in caught)
            line += f"; {in_time} in the fault's first step and 300 requests"
            line += f"; median {statistics.median(requests):g}, most {max(requests)}"
        click.echo(line)


if __name__ == "__main__":
    main()
