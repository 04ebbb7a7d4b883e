import pickle

import pytest

import gpu_health
from gpu_health.verdict import Action, Finding, Gpu, Layer, Report

REPORT = Report((Finding("GPU-a", "xid", Action.REBOOT, Layer.GPU, "Xid 79"),), (Gpu(0, "GPU-a"), Gpu(1)))


def test_a_report_reads_as_the_manual_says():
    [finding] = REPORT.about(0)
    assert (REPORT.about("GPU-a"), REPORT.about(1), REPORT.verdict.exit_code) == ([finding], [], 2)
    assert (finding.action, finding.layer, finding.scope, finding.verdict) == (
        "reboot",
        "gpu",
        "gpu",
        "faulty",
    )
    assert (str(finding), finding.remedy) == ("GPU GPU-a: Xid 79", "Drain the node, then reboot it.")


def test_a_non_finite_loss_can_be_passed_to_another_process():
    copy = pickle.loads(pickle.dumps(gpu_health.NonFiniteLoss([3], REPORT)))
    assert (copy.ranks, copy.report, str(copy)) == ([3], REPORT, "GPU GPU-a: Xid 79")


@pytest.mark.parametrize("wrong", [{"gpus": []}, {"gpus": "10"}, {"gpus": 1}, {"level": "slow"}], ids=str)
def test_a_preflight_that_would_test_the_wrong_gpus_or_none_is_refused(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} is"):
        gpu_health.preflight(**wrong)
