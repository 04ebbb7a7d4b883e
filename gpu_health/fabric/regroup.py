"""Pairs the members off in changing ways, and names the one that is in every bad pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from gpu_health.expected import Expected
from gpu_health.speed import PEAK_BYTES, action_for_speed
from gpu_health.verdict import Action, Finding, Layer, Report, Scope

ROUNDS = 3
_SLOW_PAIR = 0.65


@dataclass(frozen=True, slots=True)
class Member:
    """A node; or, where all ranks are on one node, a rank."""

    name: str
    ranks: tuple[int, ...]
    gpu: str | None = None


@dataclass(frozen=True, slots=True)
class Trial:
    members: tuple[Member, ...]
    bus_gb_per_s: float = 0.0  # at the largest size
    wrong: bool = False
    failure: str | None = None


def pairings(members: Sequence[Member]) -> Iterator[list[tuple[Member, Member]]]:
    """A round robin: no pair meets twice, and the pairs of a round can run at once."""
    if len(members) < 3:  # one pair is the whole
        return
    # Neighbours meet first: they tend to share a bridge, a socket or a rack, and show each at its best.
    ring: list[Member | None] = [*members[::2], *[None] * (len(members) % 2), *reversed(members[1::2])]
    for _ in range(min(ROUNDS, len(ring) - 1)):
        facing = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
        yield [(one, other) for one, other in facing if one and other]
        ring = [ring[0], ring[-1], *ring[1:-1]]


def _usual_speed(pairs: Sequence[Trial]) -> float:
    """The upper quartile: one bad member spoils up to two thirds of the pairs."""
    speeds = sorted(pair.bus_gb_per_s for pair in pairs if not pair.failure)
    return speeds[len(speeds) * 3 // 4] if speeds else 0


def slow_pairs(pairs: Sequence[Trial]) -> set[tuple[Member, ...]]:
    """Those whose only trouble is their speed."""
    floor = _usual_speed(pairs) * _SLOW_PAIR
    return {
        pair.members for pair in pairs if not pair.failure and not pair.wrong and pair.bus_gb_per_s < floor
    }


def judge_fabric(whole: Trial, pairs: Sequence[Trial], size_bytes: int, expected: Expected) -> Report:
    scope = Scope.NETWORK if whole.members[0].name.startswith("node ") else Scope.NODE
    usual = _usual_speed(pairs)
    troubles = {pair: trouble for pair in pairs if (trouble := _trouble(pair, usual))}
    findings, culprits = [], _culprits(whole.members, pairs, troubles)
    for member in culprits:
        own = [troubles[pair] for pair in pairs if set(pair.members) & set(culprits) == {member}]
        check, what = max(own, key=lambda trouble: trouble[0] != "fabric-speed")
        evidence = f"{member.name} is in {len(own)} pairs, and each was bad: {what}"
        finding = Finding(member.gpu, check, Action.REPAIR, Layer.FABRIC, evidence, part=member.name)
        findings.append(finding if member.gpu else replace(finding, scope=scope))
    for pair, (check, what) in troubles.items():
        if not set(pair.members) & set(culprits) and len(troubles) < len(pairs):
            action = Action.WATCH if check == "fabric-speed" else Action.REPAIR
            evidence = f"between {' and '.join(member.name for member in pair.members)}: {what}"
            findings.append(Finding(None, check, action, Layer.FABRIC, evidence, scope))
    explained = any(finding.action is Action.REPAIR for finding in findings)
    report = _judge_whole(whole, size_bytes, expected, scope)
    return Report(tuple(findings)) + (replace(report, findings=()) if explained else report)


def _trouble(trial: Trial, usual: float) -> tuple[str, str] | None:
    if trial.wrong:
        return "fabric-values", "the all-reduce gave wrong values"
    if trial.failure:
        return "fabric-failure", trial.failure
    if trial.bus_gb_per_s < usual * _SLOW_PAIR:
        return "fabric-speed", f"{trial.bus_gb_per_s:.3g} GB/s, where good pairs reach {usual:.3g}"
    return None


def _culprits(
    members: Sequence[Member], pairs: Sequence[Trial], bad: dict[Trial, tuple[str, str]]
) -> list[Member]:
    """Those that were bad with every partner, of whom two did well with someone else.

    Distance slows a pair too, so a culprit must be slow beside the others' middling pair, not their best.
    """
    cleared = {member for pair in pairs if pair not in bad for member in pair.members}
    others = [pair.bus_gb_per_s for pair in pairs if not pair.failure and set(pair.members) <= cleared]
    return [
        member
        for member in members
        if member not in cleared
        and len({other for pair in bad if member in pair.members for other in pair.members} & cleared) >= 2
        and all(_trouble(pair, median_low(others)) for pair in pairs if member in pair.members)
    ]


def _judge_whole(whole: Trial, size_bytes: int, expected: Expected, scope: Scope) -> Report:
    def found(check: str, action: Action, what: str) -> Report:
        return Report((Finding(None, check, action, Layer.FABRIC, f"all together: {what}", scope),))

    if trouble := _trouble(whole, 0):  # a failure that singles nobody out is as likely the set-up's
        return found(trouble[0], Action.REPAIR if whole.wrong else Action.FIX_PROBE, trouble[1])
    figure = f"bus bandwidth is {whole.bus_gb_per_s:.4g} GB/s at {size_bytes / 2**20:g} MiB"
    report = Report(measured=(figure,))
    if (due := expected.allreduce_gb_per_s) is None:
        return report + Report(skipped=("fabric-speed: no expected value for `allreduce_gb_per_s`",))
    if size_bytes < PEAK_BYTES:
        return report + Report(skipped=("fabric-speed: the expected value needs a --size of 1024 or more",))
    action = action_for_speed(whole.bus_gb_per_s / due)
    return report + found("fabric-speed", action, f"{figure}, and {due:g} is expected") if action else report
