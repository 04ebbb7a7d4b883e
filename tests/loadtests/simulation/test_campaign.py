import dataclasses
import json

import pytest
from click.testing import CliRunner

from liveness.detection import silence
from liveness.health_state import HealthState
from liveness.settings import LivenessSettings
from loadtests.simulation.campaign import report, simulate
from loadtests.simulation.episode import Episode
from loadtests.simulation.machine import HARDWARE
from loadtests.simulation.shapes import SHAPES
from model_units.batching import Job
from tidegate.commands.simulate import command

DEFAULTS = LivenessSettings()


def shortened(name, **changes):
    shape = SHAPES[name]
    return dataclasses.replace(shape, **{"replica_hours": shape.replica_hours / 2, "episodes": 1} | changes)


def test_no_healthy_replica_is_killed_and_no_hang_is_missed_where_the_usual_probes_err():
    figures = report(
        simulate(hours=20, hangs=10, seed=7, settings=DEFAULTS, shapes=[*map(shortened, SHAPES)]), 7
    )
    assert figures["mistakes"] == []
    assert figures["needless_suspicions"] == 0
    assert figures["healthy_replica_hours"] >= 20
    assert figures["hangs"] >= 10
    assert figures["refused"] > 0
    assert [each["shape"] for each in figures["shapes"]] == list(SHAPES)
    assert len(figures["troubles"].keys() - {"stuck_transfers"}) == 8
    judges = figures["judges"]
    assert judges.pop("tidegate") == {"false_kills": 0, "missed": 0}
    assert all(judge["false_kills"] > 0 for judge in judges.values())
    assert judges["health"]["missed"] > figures["hangs"] / 2


def busy_episode(name, load=0.9, **changes):
    episode = Episode(1, shortened(name, **{"replicas": (1,)} | changes), 0, DEFAULTS, hangs_an_hour=0)
    episode.clients.set_load(load)
    episode.sim.run_until(300)
    return episode, episode.machines["decode-0"]


def test_a_frozen_process_is_timed_from_its_last_token():
    episode, machine = busy_episode("plain")
    episode.clients.set_load(0)
    episode.sim.run_until(machine.ranks[0].engine.next_event_at() - 0.5)
    episode.hang(machine, whole_process=True)
    assert episode.sim.now - machine.replica.last_life < 0.2


@pytest.mark.parametrize(("name", "is_held"), [("named-ranks-2-8", False), ("lockstep-2-8", True)])
def test_a_long_prefill_holds_the_other_ranks_only_in_lockstep(monkeypatch, name, is_held):
    monkeypatch.setattr("loadtests.simulation.episode.HARDWARE", HARDWARE[2:])
    episode, machine = busy_episode(name, load=0)
    other = Job(1, 1)
    machine.submit(Job(8000, 1), 0)
    machine.submit(other, 1)
    step_ends_at = machine.ranks[0].engine.step_ends_at
    episode.sim.run_until(step_ends_at + 1)
    assert (other.finished_at > step_ends_at) == is_held


def test_requests_that_wait_on_a_hung_prefill_replica_end_on_their_decode_replica():
    episode, decode = busy_episode("prefill", prefill_replicas=(1,))
    prefill = episode.machines["prefill-0"]
    episode.hang_at_next_fetch(prefill)
    episode.sim.run_until(3000)
    episode.clients.set_load(0)
    episode.sim.run_until(4500)
    assert episode.counts.troubles["stuck_transfers"] > 0
    assert (prefill.replica.restarts, decode.replica.restarts, decode.replica.inflight) == (1, 0, 0)


def test_it_catches_a_judge_that_allows_nothing_for_prefills(monkeypatch):
    monkeypatch.setattr(silence, "_MARGIN", 0.0)
    monkeypatch.setattr("loadtests.simulation.episode.HARDWARE", HARDWARE[2:])
    counts = Episode(1, shortened("plain"), 2, DEFAULTS, hangs_an_hour=0).run()
    assert counts.false_kills["tidegate"] > 0
    assert "seed 1, plain episode 2" in counts.mistakes[0]


@pytest.mark.parametrize("name", ["named-ranks-2-8", "unnamed-ranks-2-8"])
def test_it_catches_a_judge_that_takes_one_ranks_life_for_all(monkeypatch, name):
    monkeypatch.setattr(HealthState, "quietest_rank", lambda health, replica: None)
    episode, machine = busy_episode(name, replica_hours=0.1, dp_ranks=(2,))
    episode.hang(machine, dp_rank=1)
    assert episode.run().misses["tidegate"] == 1


@pytest.mark.slow
def test_the_command_fails_on_a_judge_that_waits_too_long():
    result = CliRunner().invoke(command, ["--hours", "4", "--hangs", "2", "--hang-after", "10m", "--json"])
    assert result.exit_code == 1
    figures = json.loads(result.stdout)
    assert figures["judges"]["tidegate"]["missed"] == figures["hangs"] >= 2


def test_the_same_seed_prints_the_same_report():
    arguments = ["--hours", "1", "--shape", "combined", "--seed"]
    first, again, other = (CliRunner().invoke(command, [*arguments, seed]) for seed in "112")
    assert first.exit_code == 0
    assert "combined" in first.stdout and "plain " not in first.stdout.replace("in plain sight", "")
    assert first.stdout == again.stdout != other.stdout.replace("seed 2", "seed 1")


def test_a_bad_duration_is_named():
    result = CliRunner().invoke(command, ["--hang-after", "soon"])
    assert result.exit_code == 2
    assert "--hang-after" in result.stderr
