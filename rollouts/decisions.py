"""When a rollout starts, goes on a step, and ends. No I/O: each function returns the next record."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from fleet.versions import Rollout, RolloutState, Versions
from rollouts.comparison import Comparison, SignalVerdict
from rollouts.settings import RolloutSettings
from rollouts.signals import LABELS

_KEPT_REJECTIONS = 100
_FEWEST_IN_A_STEP = 20
_RECHECK_SHARE = 0.9  # near 1, so that a fault which appears only under full load still shows


class RolloutRefused(Exception):
    """What a person asked for cannot be done. The message says why."""


@dataclass(frozen=True, slots=True)
class VersionView:
    """What exists now."""

    replicas: Mapping[str, int]  # by version, in the order in which they came, without those that are leaving
    ready: Collection[str] = ()
    listed: str | None = None  # for `urls`: `replicas.version`
    target: str | None = None  # for the other providers
    failed: Mapping[str, str] = field(default_factory=dict)
    paused: bool = False

    def lacks(self, version: str) -> bool:
        """Whether it has no replica, and none can be started."""
        return self.listed is not None and version not in self.replicas


def follow_fleet(versions: Versions, view: VersionView, now: float) -> Versions:
    """Starts a rollout for a version that has appeared, and ends one whose version is no longer asked for."""
    if versions.stable is None:
        versions = replace(versions, stable=_first_version(view))
    if (stable := versions.stable) is None:
        return versions
    retired = () if view.lacks(stable) else tuple(each for each in versions.retired if each in view.replicas)
    outdated = versions.outdated_target if view.target in (None, versions.outdated_target) else None
    versions = replace(versions, retired=retired, outdated_target=outdated)
    if running := versions.running:
        if view.lacks(running.new) or view.target not in (None, running.new):
            reason = f"version {running.new} is no longer asked for"
            return replace(versions, rollout=_ended(running, RolloutState.ROLLED_BACK, reason, now))
        return versions
    offered = (
        [view.target] if view.listed is None else [each for each in view.replicas if each not in retired]
    )
    new = next((each for each in offered if each not in (stable, outdated, *versions.rejected)), None)
    if new is None:
        return versions
    rollout = Rollout(RolloutState.RUNNING, stable, new, _checking(new, view), started_at=now, step_at=now)
    return replace(versions, rollout=rollout, retired=tuple(each for each in retired if each != new))


def judge(
    versions: Versions, comparison: Comparison, settings: RolloutSettings, view: VersionView, now: float
) -> Versions:
    rollout = versions.running
    if rollout is None:
        return versions
    rows = comparison.rows(settings, rollout.step)
    if rollout.new in view.failed:
        return _roll_back(
            versions, rollout, f"version {rollout.new} did not come up: {view.failed[rollout.new]}", now
        )
    if worse := [str(row) for row in rows if row.verdict is SignalVerdict.WORSE]:
        return _roll_back(
            versions, rollout, f"version {rollout.new} is worse in {'; and in '.join(worse)}", now
        )
    if rollout.step == 0 and comparison.checks is None:
        return replace(versions, rollout=replace(rollout, reason=_checking(rollout.new, view)))
    if view.lacks(rollout.old):
        reason = f"version {rollout.new} passed its checks, and no other is listed, so it was not compared"
        return _promote(versions, rollout, reason, now)

    step = min(rollout.step, len(settings.steps))
    waits_for = _waits_for(rollout, comparison, settings, view, now)
    if waits_for is None and step == len(settings.steps):
        old, new = comparison.answers()
        reason = f"version {rollout.new} was no worse over {new:,} answers, beside {old:,} of {rollout.old}"
        if unknown := [row.label for row in rows if row.verdict is SignalVerdict.UNKNOWN]:
            reason += f"; still unknown: {', '.join(unknown)}"
        return _promote(versions, rollout, reason, now)
    if waits_for is None:
        step, rollout = step + 1, replace(rollout, step_at=now)
        waits_for = "it passed its checks" if step == 1 else "it is no worse so far"
    elif rollout.share >= 1 and comparison.needs_recheck():
        open_signals = comparison.open_signals()
        doubts = [str(row) for row in rows if row.signal in open_signals]
        rollout = replace(rollout, rechecking=True, step_at=now)
        waits_for = f"it may be worse in {'; and in '.join(doubts)}"
    share, stage = settings.steps[step - 1] if step else 0.0, f"step {step} of {len(settings.steps)}"
    if rechecking := rollout.rechecking and share >= 1:
        share, stage = _RECHECK_SHARE, f"{stage}, rechecking beside version {rollout.old}"
    reason = f"{stage}, {share * 100:g}% to version {rollout.new}: {waits_for}"
    rollout = replace(rollout, step=step, share=share, rechecking=rechecking, reason=reason)
    return replace(versions, rollout=rollout)


def promote(versions: Versions, view: VersionView, by: str | None, why: str | None, now: float) -> Versions:
    rollout = versions.rollout
    if rollout is None or versions.stable is None:
        raise RolloutRefused("No new version has appeared, so there is nothing to promote.")
    if versions.running is None:
        present = [each for each in (view.target, rollout.new, *view.replicas) if each in versions.rejected]
        new = next((each for each in present if each and not view.lacks(each)), None)
        if new is None:
            raise RolloutRefused(f"Version {versions.stable} serves already, and no other is being kept out.")
        same = (rollout.old, rollout.new) == (versions.stable, new)
        rollout = rollout if same else Rollout(rollout.state, versions.stable, new, "", started_at=now)
    reason = _by_a_person(f"version {rollout.new} was promoted", by, why)
    outdated = None if view.target == rollout.new else view.target
    return replace(_promote(versions, rollout, reason, now, by or "an operator"), outdated_target=outdated)


def undo(versions: Versions, view: VersionView, by: str | None, why: str | None, now: float) -> Versions:
    """After a rollback that Tidegate made, it only records that a person has seen it."""
    rollout = versions.rollout
    if rollout is None:
        raise RolloutRefused("No new version has appeared, so there is nothing to undo.")
    if rollout.state is RolloutState.ROLLED_BACK:
        return replace(versions, rollout=replace(rollout, by=rollout.by or by or "an operator"))
    if view.lacks(rollout.old):
        raise RolloutRefused(
            f"No replica of version {rollout.old} is listed, so nothing would serve. List one again first."
        )
    reason = _by_a_person(f"version {rollout.new} was rolled back", by, why)
    undone = _roll_back(versions, rollout, reason, now, by or "an operator")
    if rollout.state is RolloutState.PROMOTED and view.listed is None:
        # It may have the whole fleet, so until it is replaced it takes what the old has no room for.
        return replace(undone, retired=(rollout.new, *undone.retired))
    return undone


def _first_version(view: VersionView) -> str | None:
    """With no record of an earlier one: `replicas.version`, or else the version of most replicas."""
    others = [each for each in view.replicas if each != view.target]
    ranked = sorted(others, key=lambda each: (each != view.listed, -view.replicas[each]))
    return ranked[0] if ranked else view.target


def _checking(new: str, view: VersionView) -> str:
    if new in view.ready:
        return f"version {new} is answering known questions, and gets no client's request yet"
    return f"waiting for a replica of version {new} to be ready"


def _waits_for(
    rollout: Rollout,
    comparison: Comparison,
    settings: RolloutSettings,
    view: VersionView,
    now: float,
) -> str | None:
    if view.paused and rollout.old in view.ready:
        return "the model is paused"
    if rollout.step == 0:
        return None
    if rollout.new not in view.ready:
        return "unknown, since none of its replicas is ready"
    old, new = comparison.answers()
    if rollout.old not in view.ready and (rollout.share < 1 or not old):
        return f"unknown, since no replica of version {rollout.old} is ready to compare it with"
    unknown = [LABELS[signal] for signal in comparison.open_signals()]
    if unknown or comparison.answers_in_step < _FEWEST_IN_A_STEP or (rollout.share < 1 and not old):
        about = f" on {', '.join(unknown)}" if 0 < len(unknown) <= 2 else ""
        return f"unknown, since there is too little traffic to judge it{about} ({new:,} answers so far)"
    left_s = max(rollout.step_at, comparison.crashes.last_at) + settings.hold_s - now
    return f"it is no worse so far, and holds for {left_s:.0f} s more" if left_s > 0 else None


def _by_a_person(what: str, by: str | None, why: str | None) -> str:
    return f"{what} by {by or 'an operator'}" + (f": {why}" if why else "")


def _ended(rollout: Rollout, state: RolloutState, reason: str, now: float, by: str | None = None) -> Rollout:
    share = 1.0 if state is RolloutState.PROMOTED else 0.0
    return replace(rollout, state=state, reason=reason, share=share, rechecking=False, step_at=now, by=by)


def _promote(
    versions: Versions, rollout: Rollout, reason: str, now: float, by: str | None = None
) -> Versions:
    return replace(
        versions,
        stable=rollout.new,
        rollout=_ended(rollout, RolloutState.PROMOTED, reason, now, by),
        rejected=tuple(each for each in versions.rejected if each != rollout.new),
        retired=(rollout.old, *(each for each in versions.retired if each != rollout.new)),
    )


def _roll_back(
    versions: Versions, rollout: Rollout, reason: str, now: float, by: str | None = None
) -> Versions:
    return replace(
        versions,
        stable=rollout.old,
        rollout=_ended(rollout, RolloutState.ROLLED_BACK, reason, now, by),
        rejected=(*versions.rejected, rollout.new)[-_KEPT_REJECTIONS:],
        retired=tuple(each for each in versions.retired if each != rollout.old),
    )
