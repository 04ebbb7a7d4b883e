"""From CUDA's numbering of one process's devices to the names that the whole node knows."""

from collections.abc import Mapping


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Empty where CUDA_VISIBLE_DEVICES names none."""
    return [name for each in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if (name := each.strip())]


def gpu_name(index: int, properties: object, env: Mapping[str, str]) -> str:
    """`properties` are torch's for the device. An older torch leaves the UUID out of them."""
    if uuid := getattr(properties, "uuid", None):
        return f"GPU-{uuid}"
    visible = visible_gpus(env)
    return visible[index] if index < len(visible) else str(index)
