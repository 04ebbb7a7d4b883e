import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_health.rig import TORCHRUN

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("torch"), pytest.mark.timeout(300)]
FAULTY_RANK = [sys.executable, Path(__file__).with_name("faulty_rank.py")]


def report_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("fault", "named", "check"),
    [
        ("slow", "node n2", "fabric-speed"),
        ("wrong", "rank 2", "fabric-values"),
        ("hung", "rank 2", "fabric-failure"),
    ],
)
def test_among_four_gloo_ranks_the_bad_one_is_named(fault, named, check):
    findings = report_of(*FAULTY_RANK, fault)["findings"]
    assert [(f["part"], f["check"]) for f in findings if f["verdict"] == "faulty"] == [(named, check)], (
        findings
    )


def test_gpus_that_fail_to_start_are_unknown_and_cpu_tensors_do_not_stand_in():
    report = report_of(*FAULTY_RANK, "no-cuda")
    assert report["verdict"] == "unknown"
    assert "rank 0 (AssertionError)" in report["findings"][0]["evidence"]


def test_it_runs_under_torchrun():
    report = report_of(*TORCHRUN, "-m", "gpu_health", "fabric", "--json", "--size", "1")
    assert (report["verdict"], report["measured"][0]) == ("healthy", "2 ranks on gloo, with CPU tensors")
