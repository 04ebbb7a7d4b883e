from types import SimpleNamespace

from gpu_health.cuda_names import gpu_name


def test_a_device_is_named_by_its_uuid_or_else_by_its_place_among_the_visible():
    env = {"CUDA_VISIBLE_DEVICES": "GPU-a, GPU-b"}
    assert gpu_name(1, SimpleNamespace(uuid="c"), env) == "GPU-c"
    assert gpu_name(1, SimpleNamespace(), env) == "GPU-b"
    assert gpu_name(1, SimpleNamespace(), {}) == "1"
