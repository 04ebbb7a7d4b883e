"""Runs episodes until there are enough healthy hours and hangs, and reports on every judge."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from liveness.settings import LivenessSettings
from loadtests.simulation.counts import OURS, SimulationCounts
from loadtests.simulation.episode import HOUR_S, Episode
from loadtests.simulation.kubelet_probes import KUBELET_PROBES
from loadtests.simulation.shapes import SHAPES, Shape

# For each rank. Much more often, and a replica would rightly be quarantined and so leave the experiment.
_MOST_HANGS_AN_HOUR = 0.5


def simulate(
    hours: float,
    hangs: int,
    seed: int,
    settings: LivenessSettings,
    jobs: int = 1,
    progress: Callable[[SimulationCounts], None] = lambda _: None,
    shapes: Sequence[Shape] = tuple(SHAPES.values()),
) -> dict[str, SimulationCounts]:
    """The shapes take turns. The same seed gives the same counts, however many `jobs` share the work."""
    run = functools.partial(_run, seed, settings, min(_MOST_HANGS_AN_HOUR, 1.1 * hangs / hours))
    episodes = (
        (shape, turn * shape.episodes + n)
        for turn in itertools.count()
        for shape in shapes
        for n in range(shape.episodes)
    )
    by_shape: dict[str, SimulationCounts] = {}
    total = SimulationCounts()
    for shape, counts in map(run, episodes) if jobs == 1 else _in_parallel(run, episodes, jobs):
        by_shape[shape] = by_shape.get(shape, SimulationCounts()) + counts
        total += counts
        progress(total)
        if total.healthy_s >= hours * HOUR_S and total.hangs >= hangs:
            break
    return by_shape


def _run(
    seed: int, settings: LivenessSettings, hangs_an_hour: float, episode: tuple[Shape, int]
) -> tuple[str, SimulationCounts]:
    shape, number = episode
    return shape.name, Episode(seed, shape, number, settings, hangs_an_hour).run()


def _in_parallel(
    run: Callable[[tuple[Shape, int]], tuple[str, SimulationCounts]],
    episodes: Iterator[tuple[Shape, int]],
    jobs: int,
) -> Iterator[tuple[str, SimulationCounts]]:
    with ProcessPoolExecutor(jobs) as workers:
        while True:
            yield from workers.map(run, itertools.islice(episodes, 4 * jobs))


def report(by_shape: dict[str, SimulationCounts], seed: int) -> dict[str, Any]:
    total = sum(by_shape.values(), SimulationCounts())
    shapes = [{"shape": shape, **_figures(counts)} for shape, counts in by_shape.items()]
    return {"seed": seed, **_figures(total), "shapes": shapes, "mistakes": total.mistakes}


def _figures(counts: SimulationCounts) -> dict[str, object]:
    delays_s = counts.kill_delays_s or [0.0]
    return {
        "healthy_replica_hours": round(counts.healthy_s / HOUR_S, 1),
        "hangs": counts.hangs,
        "requests": counts.requests,
        "refused": counts.refused,
        "troubles": dict(sorted(counts.troubles.items())),
        "judges": {
            name: {"false_kills": counts.false_kills[name], "missed": counts.misses[name]}
            for name in (OURS, *KUBELET_PROBES)
        },
        "median_kill_s": round(statistics.median(delays_s), 1),
        "longest_kill_s": round(max(delays_s), 1),
        "needless_suspicions": counts.needless_suspicions,
    }
