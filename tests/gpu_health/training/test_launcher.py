import sys

from gpu_health.training import launcher


def test_across_nodes_the_fabric_check_starts_as_the_job_did():
    job = [
        "/env/bin/torchrun",
        "--nnodes",
        "1:4",
        "--nproc_per_node=8",
        "--tee",
        "3",
        "-m",
        "train",
        "--nnodes=1",
    ]
    assert (launcher.ranks_here(job), launcher.spans_nodes(job, {})) == (8, True)
    assert " ".join(launcher.fabric_command(job, {})) == (
        "/env/bin/torchrun --nnodes=1:4 --nproc-per-node=8 --max-restarts=0 --master-port=29501"
        " -m gpu_health fabric --json"
    )
    alone = ["torchrun", "--standalone", "--nproc-per-node", "gpu", "train.py"]
    assert launcher.fabric_command(alone, {}) == [sys.executable, "-m", "gpu_health", "fabric", "--json"]
