"""A local copy of some objects, kept in step by listing and watching."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Generic, TypeVar

from fleet.providers.kubernetes.cluster import Cluster, ClusterError, Json

log = logging.getLogger(__name__)

T = TypeVar("T")

_RELIST_EVERY_S = 120.0  # corrects events that a watch has silently missed
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 3.0


class Informer(Generic[T]):
    """While the API server is unreachable, `items` keeps its last contents."""

    def __init__(
        self,
        cluster: Cluster,
        path: str,
        query: dict[str, str],
        parse: Callable[[Json], T],
        on_change: Callable[[], None],
        poll_s: float | None = None,
    ) -> None:
        """With `poll_s`, the right to watch is optional: without it, the objects are listed that often."""
        self.items: dict[str, T] = {}  # by UID, since names are reused
        self.query = query
        self.listed = False
        self.refusal: str | None = None  # why the server will not show them, such as a missing right
        self.unknown_resource = False  # the refusal is that the server has no such kind of object
        self.tried = asyncio.Event()
        self._cluster, self._path, self._parse, self._on_change = cluster, path, parse, on_change
        self._poll_s = poll_s
        self._task = asyncio.create_task(self._follow())

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        retry_s, version, listed_at = _FIRST_RETRY_S, "", 0.0
        while True:
            began = time.monotonic()
            try:
                if not version or began - listed_at > _RELIST_EVERY_S:
                    version, listed_at = await self._list(), began
                version = await self._watch_or_wait(version)
            except ClusterError as error:
                version = ""  # after a 410 it must list again, and after an outage that is the surest
                if error.status in (400, 401, 403, 404):
                    self.refusal, self.unknown_resource = str(error), error.status == 404
                    self._on_change()
            except Exception:
                version = ""
                log.exception("Following %s failed", self._path)
            self.tried.set()
            if time.monotonic() - began > _LAST_RETRY_S:
                retry_s = _FIRST_RETRY_S
            else:
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LAST_RETRY_S)

    async def _list(self) -> str:
        items: dict[str, T] = {}
        async for page in self._cluster.pages(self._path, **self.query):
            items |= {item["metadata"]["uid"]: self._parse(item) for item in page["items"] or ()}
        self.items, self.listed = items, True
        self._on_change()
        self.tried.set()
        return str(page["metadata"]["resourceVersion"])

    async def _watch_or_wait(self, version: str) -> str:
        try:
            return await self._watch(version)
        except ClusterError as error:
            if error.status != 403 or self._poll_s is None:
                raise
        self.refusal = None  # they could be listed
        self._on_change()
        await asyncio.sleep(self._poll_s)
        return ""

    async def _watch(self, version: str) -> str:
        """Returns the version to go on from."""
        async with aclosing(self._cluster.watch(self._path, resourceVersion=version, **self.query)) as watch:
            async for events in watch:
                self.refusal = None
                for event in events:
                    kind, item = event["type"], event["object"]
                    if kind == "ERROR":  # a 410 arrives like this, inside a 200
                        raise ClusterError(item.get("message", ""), item.get("code", 410))
                    version = item["metadata"]["resourceVersion"]
                    if kind == "DELETED":
                        self.items.pop(item["metadata"]["uid"], None)
                    elif kind != "BOOKMARK":
                        self.items[item["metadata"]["uid"]] = self._parse(item)
                self._on_change()
        return version
