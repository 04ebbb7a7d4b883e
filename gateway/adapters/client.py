"""Asks one model's replicas which adapters they have, and tells them to load others."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from fleet.adapters import LOAD_WITHIN_S
from fleet.pool import Pool
from fleet.replica import Replica
from gateway.adapters.registry import AdapterRegistry
from gateway.http.upstream import Upstream
from gateway.settings import MAX_ADAPTERS
from gateway.side_calls import CallBroke, ErrorResponse, fetch

_LIST_WITHIN_S = 2.0
_LOAD_MARGIN = 3
_LONGEST_NAME = 256
_LONGEST_ERROR = 300
_LOADING_IS_OFF = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


class _ListedModel(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _Listing(msgspec.Struct):
    data: list[_ListedModel]


class AdapterClient:
    def __init__(
        self, pool: Pool, registry: AdapterRegistry, upstream: Callable[[Replica], Upstream]
    ) -> None:
        self._pool, self._registry, self._upstream = pool, registry, upstream
        self._loads: dict[tuple[Replica, str], asyncio.Task[None]] = {}
        self._took_s: dict[str, float] = {}  # each adapter's longest load

    def longest_load_s(self, name: str) -> float:
        """How long a request waits for a load of this adapter while its replica is suspect."""
        return min(LOAD_WITHIN_S, _LOAD_MARGIN * self._took_s.get(name, LOAD_WITHIN_S))

    async def read_list(self, replica: Replica) -> None:
        """What is known stays as it is if the replica gives no list."""
        before = set(replica.adapters.paths)
        try:
            async with asyncio.timeout(_LIST_WITHIN_S):
                cards = msgspec.json.decode(
                    await fetch(self._upstream(replica), b"/v1/models"), type=_Listing
                )
        except (CallBroke, ErrorResponse, TimeoutError, ValueError, RecursionError):
            return
        adapters = {card.id: card for card in cards.data if card.parent and _is_usable(card.id)}
        if self._pool.endpoint.served_name in adapters:  # this model is an adapter, so it has none
            adapters = {}
        paths = {name: (card.root or "").rstrip("/") for name, card in list(adapters.items())[:MAX_ADAPTERS]}
        loaded_meanwhile = {name: path for name, path in replica.adapters.paths.items() if name not in before}
        self._registry.record_listing(replica, loaded_meanwhile | paths)

    def load(self, replica: Replica, name: str, path: str) -> asyncio.Task[None]:
        """Callers share one call. Afterwards the replica has the adapter, or a failure for it."""
        key = replica, name
        if key not in self._loads:
            self._loads[key] = asyncio.create_task(self._load(replica, name, path))
            self._loads[key].add_done_callback(lambda _: self._loads.pop(key))
        return self._loads[key]

    async def _load(self, replica: Replica, name: str, path: str) -> None:
        adapters, began_at, failure = replica.adapters, time.monotonic(), None
        body = msgspec.json.encode({"lora_name": name, "lora_path": path})
        adapters.loading += 1
        try:
            async with asyncio.timeout(LOAD_WITHIN_S):
                await fetch(self._upstream(replica), b"/v1/load_lora_adapter", body)
            adapters.paths[name] = path
            replica.saw_life(time.monotonic())
            self._took_s[name] = max(self._took_s.get(name, 0.0), time.monotonic() - began_at)
        except ErrorResponse as error:
            failure = _message(error)
            await self.read_list(replica)  # another gateway may have loaded it first
        except (CallBroke, TimeoutError) as error:
            failure = str(error) or f"it took over {LOAD_WITHIN_S:g} s"
        finally:
            adapters.loading -= 1
        if failure is None:
            reason = f"it has loaded the adapter {name} in {time.monotonic() - began_at:.1f} s"
        elif name not in adapters.paths:
            adapters.failures[name] = failure
            reason = f"it could not load the adapter {name}: {failure}"
        else:
            return
        self._pool.journal.record("adapter", reason, self._pool.model, replica.id, adapter=name)


def _is_usable(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable()


def _message(error: ErrorResponse) -> str:
    try:
        return str(msgspec.json.decode(error.body)["error"]["message"])[:_LONGEST_ERROR]
    except (ValueError, LookupError, TypeError, RecursionError):
        return f"{error}; {_LOADING_IS_OFF}" if error.status == 404 else str(error)
