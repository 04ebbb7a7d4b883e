import json

from gpu_health.passive.pods import gpus_by_pod


def test_gpus_are_mapped_to_pods_and_an_unreadable_map_is_unknown(tmp_path):
    entries = [
        {"PodUID": "p", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": ["GPU-b"], "1": ["GPU-a::3"]}},
        {"PodUID": "p", "ResourceName": "rdma/ib", "DeviceIDs": {"-1": ["mlx5_0"]}},
    ]
    path = tmp_path / "checkpoint"
    assert gpus_by_pod(path) == {}
    path.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    assert gpus_by_pod(path) == {"p": ("GPU-a", "GPU-b")}
    path.write_text(path.read_text()[:40])
    assert gpus_by_pod(path) == {}
