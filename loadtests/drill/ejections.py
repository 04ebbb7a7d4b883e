"""Which replicas Tidegate took out of rotation, by its own journal."""

import httpx

from fleet.replica import State

_OUT_OF_ROTATION = (State.SUSPECT, State.RESTARTING, State.QUARANTINED, State.DOWN)


async def ejections(admin_url: str) -> dict[str, str]:
    """Each such replica's URL, and the first reason given."""
    async with httpx.AsyncClient(base_url=admin_url, timeout=30, trust_env=False) as admin:
        models = (await admin.get("/api/status")).raise_for_status().json()["models"]
        events = (await admin.get("/api/events?limit=10000")).raise_for_status().json()["events"]
    urls = {replica["id"]: replica["url"] for model in models.values() for replica in model["replicas"]}
    return {
        urls[event["replica"]]: event["reason"]
        for event in reversed(events)
        if event["kind"] in _OUT_OF_ROTATION
    }
