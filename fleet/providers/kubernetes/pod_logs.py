"""Reads the end of a replica's logs, for the journal."""

import asyncio

from fleet.providers.kubernetes.cluster import Cluster, ClusterError
from fleet.providers.kubernetes.objects import Pod

_TAIL_CHARS = 8192
_MOST_PODS = 8
_MEMBER_TAIL_CHARS = 4096
_MEMBER_TIMEOUT_S = 4.0  # one lost node must not cost the other members' logs


async def read_logs(cluster: Cluster, pods_path: str, pod: Pod) -> dict[str, object]:
    """A group's logs come as one text, with a heading for each pod."""

    async def tail(member: Pod, **query: str) -> str:
        path = f"{pods_path}/{member.name}/log"
        return await cluster.text(path, container=member.container, tailLines=100, **query)

    async def section(member: Pod, previous: bool) -> str:
        try:
            async with asyncio.timeout(_MEMBER_TIMEOUT_S):
                text = await tail(member, previous=str(previous).lower())
        except (ClusterError, TimeoutError) as error:
            text = f"no log: {str(error) or 'it took too long'}"
        heading = f"{member.name} on {member.node or 'no node'}{', before its restart' if previous else ''}"
        return f"==> {heading} <==\n{text[-_MEMBER_TAIL_CHARS:].rstrip()}\n"

    if not pod.workers:
        try:
            return {"node": pod.node, "log_tail": (await tail(pod))[-_TAIL_CHARS:]}
        except ClusterError as error:
            return {"node": pod.node, "error": f"no log: {error}"}
    failed_first = sorted(pod.workers, key=lambda worker: (not worker.exit, not worker.restarts))
    sections = [
        section(member, previous)
        for member in [pod, *failed_first][:_MOST_PODS]
        for previous in ((True, False) if member.restarts and not member.exit else (False,))
    ]
    return {"node": pod.node, "log_tail": "".join(await asyncio.gather(*sections))}
