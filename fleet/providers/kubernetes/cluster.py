"""Calls to the API server, off the event loop.

The official client supplies credentials, their renewal, TLS and proxies. Objects stay plain JSON,
because building the client's models would take the interpreter from the relay for each pod.
"""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import msgspec

from fleet.journal import Journal
from fleet.provider import ProviderError
from fleet.providers.threads import in_thread

T = TypeVar("T")
Json = dict[str, Any]
LeaderCheck = Callable[[], bool]
"""Says whether this gateway may change the cluster at this very moment."""

MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_S = 5.0
_WATCH_S = 30  # short, because a silently cut watch looks like one with no events
_CONFLICT_TRIES = 8
_PAGE_ITEMS = 100  # decoding a page holds the interpreter, so pages are short


class ClusterError(ProviderError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def unreachable(self) -> bool:
        return self.status in (None, 502, 503, 504)


class NotLeading(ProviderError):
    def __init__(self) -> None:
        super().__init__("this gateway is not the leader, so it changes nothing in the cluster")


class Cluster:
    """One for the whole gateway, so that an outage is journalled once."""

    def __init__(self, configuration: Any, namespace: str, journal: Journal) -> None:
        from kubernetes.client.rest import RESTClientObject

        self.namespace = namespace  # the gateway's own
        self.problem: str | None = None
        self.journal = journal
        self._configuration = configuration
        configuration.connection_pool_maxsize = 64  # each watch holds one
        self._http = RESTClientObject(configuration).pool_manager

    @classmethod
    async def connect(cls, journal: Journal, kubeconfig: Path | None = None) -> Self:
        """Uses KUBECONFIG if it is set, else the pod's ServiceAccount, else ~/.kube/config."""
        return await in_thread(lambda: cls(*_load_credentials(kubeconfig), journal))

    async def get(self, path: str, **query: object) -> Json:
        return await self._call(lambda: _decode(self._request("GET", path, query).data))

    async def pages(self, path: str, **query: object) -> AsyncIterator[Json]:
        while True:
            page = await self.get(path, limit=_PAGE_ITEMS, **query)
            yield page
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    async def find(self, path: str) -> Json | None:
        try:
            return await self.get(path)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    async def text(self, path: str, **query: object) -> str:
        data: bytes = await self._call(lambda: self._request("GET", path, query).data)
        return data.decode(errors="replace")

    async def change(
        self, method: str, path: str, body: Json | list[Json], may_change: LeaderCheck, patch: str = MERGE
    ) -> Json:
        content = (patch if method == "PATCH" else "application/json", msgspec.json.encode(body))
        return await self._call(lambda: _decode(self._request(method, path, {}, content, may_change).data))

    async def amend(self, path: str, edit: Callable[[Json], Json | None], may_change: LeaderCheck) -> None:
        """Patches with `edit(object)`, unless that is None. After a conflict it reads and edits again."""
        for tries_left in reversed(range(_CONFLICT_TRIES)):
            current = await self.get(path)
            if (patch := edit(current)) is None:
                return
            seen = patch.get("metadata", {}) | {"resourceVersion": current["metadata"]["resourceVersion"]}
            try:
                await self.change("PATCH", path, patch | {"metadata": seen}, may_change)
                return
            except ClusterError as error:
                if error.status != 409 or not tries_left:
                    raise
            await asyncio.sleep(0.05)

    async def watch(self, path: str, **query: object) -> AsyncGenerator[list[Json], None]:
        """Events, in batches as they arrive, until the server ends the watch."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_S}
        response = await self._call(lambda: self._request("GET", path, query, stream=True))
        batches = _batches(response)
        try:
            yield []  # says that the server has accepted the watch
            while (batch := await in_thread(lambda: next(batches, None))) is not None:
                yield batch
        finally:
            with suppress(Exception):  # wakes the reading thread; fails if the watch has ended
                response.shutdown()

    def close(self) -> None:
        self._http.clear()

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            result = await in_thread(call)
        except ClusterError as error:
            if self.problem and error.status in (401, 403):
                # A server that is starting refuses everyone until it has read the roles.
                self.problem = str(error)
                raise ClusterError(str(error)) from error
            if error.unreachable and not self.problem:
                self.problem = f"{error}. Traffic goes on, and the fleet stays as it is."
                self.journal.record("alert", self.problem, alert="api_server_away")
            raise
        if self.problem:
            self.problem = None
            self.journal.record("recovered", "The Kubernetes API server answers again.")
        return result

    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        content: tuple[str, bytes] | None = None,
        may_change: LeaderCheck = lambda: True,
        stream: bool = False,
    ) -> Any:
        from urllib3 import Timeout

        host = self._configuration.host
        headers = {"user-agent": "tidegate"} | ({"content-type": content[0]} if content else {})
        try:
            headers |= {auth["key"]: auth["value"] for auth in self._configuration.auth_settings().values()}
            if not may_change():  # last of all, because the process may have been paused at any point above
                raise NotLeading
            response = self._http.request(
                method,
                f"{host}{path}?{urlencode(query)}",
                body=content and content[1],
                headers=headers,
                timeout=Timeout(connect=_TIMEOUT_S, read=_TIMEOUT_S + (_WATCH_S if stream else 0)),
                retries=False,
                preload_content=not stream,
            )
            if response.status < 300:
                return response
            refusal = _message(response.data)
        except NotLeading:
            raise
        except Exception as error:  # credential plugins raise what they like
            raise ClusterError(f"the Kubernetes API server at {host} cannot be reached: {error}") from error
        raise ClusterError(
            f"the Kubernetes API server answered {response.status}: {refusal}", response.status
        )


def _load_credentials(kubeconfig: Path | None) -> tuple[Any, str]:
    try:
        from kubernetes import client, config
    except ImportError:
        raise ProviderError(
            "`kubernetes:` replicas need the Kubernetes client: pip install 'tidegate[kubernetes]'"
        ) from None
    configuration = client.Configuration()
    file = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    try:
        if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return configuration, _OWN_NAMESPACE.read_text().strip()
        file = file or "~/.kube/config"
        config.load_kube_config(file, client_configuration=configuration, persist_config=False)
        return configuration, config.list_kube_config_contexts(file)[1]["context"].get("namespace", "default")
    except Exception as error:
        # Another error's text may quote the file, which holds keys.
        why = error if isinstance(error, config.ConfigException | OSError) else "it is not a valid kubeconfig"
        raise ProviderError(
            f"no Kubernetes credentials in {file or 'this pod'} ({why}): "
            "run in a pod that mounts its ServiceAccount token, or set KUBECONFIG"
        ) from None


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except msgspec.DecodeError as error:
        raise ClusterError(f"the Kubernetes API server's answer is not a JSON object: {error}") from None


def _message(data: bytes) -> str:
    with suppress(ClusterError, KeyError):
        return str(_decode(data)["message"])
    return data[:200].decode(errors="replace").strip()


def _batches(response: Any) -> Iterator[list[Json]]:
    from urllib3.exceptions import HTTPError

    partial = b""
    try:
        for chunk in response.stream(2**20):
            *lines, partial = (partial + chunk).split(b"\n")
            yield [_decode(line) for line in lines if line]
    except (HTTPError, OSError):
        response.close()  # the next call finds out whether the server has gone
