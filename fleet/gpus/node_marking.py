"""The Kubernetes side: where a node's agent is, and the marks that keep new pods off the node."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from fleet.provider import ProviderError
from fleet.providers.kubernetes.cluster import Cluster, ClusterError, Guard
from fleet.providers.kubernetes.nodes import NodeMarks
from fleet.providers.kubernetes.objects import url_at

_RECHECK_S = 30.0
_RETRY_S = 2.0


class NodeMarking:
    def __init__(self, cluster: Cluster, in_charge: Guard, max_share: Callable[[], float]) -> None:
        self._cluster, self._in_charge = cluster, in_charge
        self._max_share = max_share
        self._wanted: Mapping[str, str] = {}
        self._changed = asyncio.Event()
        self.tainted: set[str] = set()
        self.settled: set[str] = set()
        """The nodes that have been tainted, or refused a taint."""

    async def agent_url(self, name: str, port: int) -> str | None:
        if (node := await self._cluster.find(f"/api/v1/nodes/{name}")) is None:
            return None
        addresses = reversed(node["status"].get("addresses", ()))
        host = {each["type"]: each["address"] for each in addresses}.get("InternalIP", name)
        return url_at(host, port)

    def want(self, reasons: Mapping[str, str]) -> None:
        if reasons != self._wanted or (reasons.keys() - self.settled and self._in_charge()):
            self._wanted = reasons
            self._changed.set()

    async def run(self) -> None:
        """On its own, so that an API server that is away holds up no other decision."""
        said = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_S):
                    await self._changed.wait()
            self._changed.clear()
            try:
                await self._reconcile(self._wanted)
                said = None
            except ProviderError as error:
                self.settled |= self._wanted.keys()  # their replicas are held, where they cannot be replaced
                # An outage and a lost lead are in the journal already.
                if isinstance(error, ClusterError) and not error.away and str(error) != said:
                    said = str(error)
                    reason = f"GPU verdicts could not be put on the nodes: {error}"
                    self._cluster.journal.record("alert", reason, alert="kubernetes_refused")
                await asyncio.sleep(_RETRY_S)
                self._changed.set()

    async def _reconcile(self, wanted: Mapping[str, str]) -> None:
        if not self._in_charge():
            return
        marks = NodeMarks(self._cluster, self._in_charge, self._max_share())
        self.settled &= wanted.keys()
        self.tainted &= wanted.keys()
        for name, reason in wanted.items():
            tainted = await marks.mark(name, reason)
            self.tainted = self.tainted | {name} if tainted else self.tainted - {name}
            self.settled.add(name)
        for name in (await marks.marked()).keys() - wanted.keys():
            await marks.clear(name, "no GPU of it is in quarantine any more")
