"""Against the real MLflow client, with a store in a folder."""

import json
import socket
from pathlib import Path

import pytest

import gpu_health
from gpu_health.training.tracking import TrackedRun, record
from tests.fleet.waiting import wait_for
from tests.gpu_health.rig import pci, xid_line

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow

    return mlflow


def test_findings_go_to_the_active_run(mlflow, node):
    node.set(1, remap_pending=1)
    with mlflow.start_run() as run:
        assert gpu_health.check().verdict == "faulty"
    data = mlflow.get_run(run.info.run_id).data
    assert (data.tags["gpu_health.verdict"], data.metrics["gpu_health.findings"]) == ("faulty", 1)
    [saved] = Path(run.info.artifact_uri.removeprefix("file://")).glob("gpu_health/*.json")
    assert json.loads(saved.read_text())["findings"][0]["gpu"] == pci(1)


def test_gpu_run_reports_to_the_run_that_the_environment_names(mlflow, node):
    run_id = mlflow.MlflowClient().create_run("0").info.run_id
    job = ["sh", "-c", f'echo "{xid_line(0, 79)}" >> {node.log}; exit 1']
    options = ["--level", "passive", "--max-restarts", "0"]
    assert node.start("run", *options, "--", *job, env={"MLFLOW_RUN_ID": run_id}).wait(100) == 2
    assert "Xid 79" in mlflow.get_run(run_id).data.tags["gpu_health.finding"]


def test_a_run_that_is_gone_only_warns(mlflow, caplog):
    record(gpu_health.Report(), TrackedRun("0" * 32))
    assert "did not reach MLflow" in caplog.text


def test_a_silent_server_does_not_hold_the_job_up(mlflow, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # so that the sender ends with the server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        run = TrackedRun("0" * 32, f"http://127.0.0.1:{server.getsockname()[1]}")
        record(gpu_health.Report(), run, patience_s=0.1)
        assert "going on" in caplog.text
        server.accept()[0].close()
    wait_for(lambda: "did not reach MLflow" in caplog.text)
