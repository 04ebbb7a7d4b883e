"""Which pod holds which GPU. The API server does not know; the kubelet of each node does."""

import json
from pathlib import Path

CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


def is_gpu(resource: str) -> bool:
    return resource.endswith(("/gpu", "/gpu.shared")) or "/mig-" in resource


def gpus_by_pod(checkpoint: Path) -> dict[str, tuple[str, ...]]:
    """GPU UUIDs by pod UID. The file is the kubelet's own, so what cannot be read is left unknown."""
    held: dict[str, set[str]] = {}
    try:
        for entry in json.loads(checkpoint.read_bytes())["Data"]["PodDeviceEntries"] or ():
            if is_gpu(entry["ResourceName"]):
                # A time-sliced GPU is offered several times, as UUID::0, UUID::1 and so on.
                ids = (device.partition("::")[0] for ids in entry["DeviceIDs"].values() for device in ids)
                held.setdefault(str(entry["PodUID"]), set()).update(ids)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    return {uid: tuple(sorted(ids)) for uid, ids in held.items()}
