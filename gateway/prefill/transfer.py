"""One request's blocks on a prefill replica, from their making until they are fetched or freed."""

import asyncio
from contextlib import suppress
from time import monotonic

from msgspec import Raw

from fleet.background_tasks import BackgroundTasks
from fleet.flags import Flag
from gateway.apis.request import Request
from gateway.apis.usage import Usage, find_usage
from gateway.errors import JSON_TYPE
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.prefill.placement import PrefillOutcome
from gateway.prefill.protocol import PREFILL_EDITS, release_request, transfer_params
from gateway.proxy.outgoing import for_replica, rank_header
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.side_calls import CallBroke, ErrorResponse, fetch

_REVIEW_EVERY_S = 0.1
_SPARE_S = 30.0  # beyond the longest that its prefill should take
_GRACE_S = 1.0  # a call that is cut just as it ends leaves its blocks pinned, so a short one may finish
_RELEASE_WITHIN_S = 5.0
_TRUSTED_LEASE = 0.5  # the share of it within which the decode replica must have taken the request
_TAKEN_WITHIN_S = 2.0  # by an engine that is working

_cleanups = BackgroundTasks()


class KvTransfer:
    """Await `prefilled`, send `params` to the decode replica once, and call `close` however that ends."""

    def __init__(
        self, model: Model, decode: ReplicaLoad, place: Reservation, exchange: Exchange, request: Request
    ) -> None:
        assert model.prefill is not None and place.load is not None
        self._model, self._prefill, self._decode = model, model.prefill, decode
        self._place, self._load, self.replica = place, place.load, place.load.replica
        self.params: Raw | None = None
        self.outcome = PrefillOutcome.PREFILL_FAILED
        self._used_units: float | None = None
        self._leased_from = self._ready_at = monotonic()
        self._is_settled = False
        self._call = asyncio.create_task(self._read_prompt(exchange, request))
        self.prefilled = asyncio.create_task(self._watch_call())

    def is_doubtful(self, now: float) -> bool:
        """For a decode replica that may not have fetched the blocks yet.

        It would wait for good on a prefill replica that has hung. And it renews their lease only once the
        request has reached its engine.
        """
        if not self._load.finishes_requests:
            return not self._is_settled or Flag.HUNG in self.replica.flags
        if min(self._decode.last_life, self._load.last_life) > self._ready_at + _TAKEN_WITHIN_S:
            self.settle()
        return not self._is_settled and self._lease_is_old(now)

    def settle(self) -> None:
        """Gives up the place on the prefill replica, which a drain there waits for."""
        if not self._is_settled:
            self._is_settled = True
            self._prefill.admission.settle(self._place, self._used_units, monotonic())

    def close(self, fetched: bool) -> None:
        self.prefilled.cancel()
        if fetched or (self._call.done() and self.params is None):
            self.settle()
        else:
            _cleanups.start(self._free_blocks())

    def _lease_is_old(self, now: float) -> bool:
        return now - self._leased_from > _TRUSTED_LEASE * self._model.kv_transfer.kv_lease_s

    async def _watch_call(self) -> None:
        load = self._load
        unread_tokens = sum(each.prompt_tokens for each in load.reservations if not each.first_token_at)
        deadline = monotonic() + load.longest_prefill_s(unread_tokens) + _SPARE_S
        while self._load.finishes_requests and monotonic() < deadline:
            waited_from = monotonic()
            await asyncio.wait([self._call], timeout=_REVIEW_EVERY_S)
            if self._call.done():
                self._call.result()
                if self.params is not None and not self._lease_is_old(monotonic()):
                    self.outcome, self._ready_at = PrefillOutcome.TRANSFERRED, monotonic()
                return
            if not self.replica.api_blocked:  # or else its reply may be made, and held up
                self._leased_from = waited_from

    async def _read_prompt(self, exchange: Exchange, request: Request) -> None:
        prefill, place, load, replica = self._prefill, self._place, self._load, self.replica
        if place.adapter is not None and place.adapter not in replica.adapters.paths:
            await asyncio.shield(
                prefill.adapter_client.load(replica, place.adapter, place.adapter_path or "")
            )
        if place.adapter is not None and replica.adapters.paths.get(place.adapter) != place.adapter_path:
            return
        headers, body = for_replica(exchange, request, PREFILL_EDITS, place, prefill.pool.endpoint, load)
        try:
            reply = await fetch(prefill.upstream(replica), request.route.path + exchange.query, body, headers)
        except CallBroke as error:
            prefill.outliers.record_failure(replica, f"a connection to it broke: {error}", monotonic())
        except ErrorResponse as error:
            if error.status >= 500:
                prefill.outliers.record_error(load, monotonic())
        else:
            self._take_reply(reply, monotonic())

    def _take_reply(self, reply: bytes, now: float) -> None:
        prefill, place, load = self._prefill, self._place, self._load
        usage = find_usage(reply) or Usage()
        load.replica.saw_life(now, load.picked_rank)
        prefill.outliers.record_success(load)
        if place.work is not None:
            place.work.first_token_at = now
            prefill.pricing.saw_prefill(place, usage, now - place.work.sent_at)
        prefill.admission.first_token(place, now)
        prompt_tokens = usage.input_tokens or place.prompt_tokens
        self._used_units = place.used_units(prefill.admission.cost, prompt_tokens, 1, usage.cached_tokens)
        self.params = transfer_params(reply)
        if self.params is None:
            self.outcome = PrefillOutcome.NO_BLOCKS
            if not self._model.stats.remote_prefills[self.outcome]:
                reason = (
                    "its reply names no KV blocks, so prompts are read twice: start it with NixlConnector"
                )
                prefill.pool.journal.record(
                    "alert", reason, prefill.name, self.replica.id, alert="no_kv_transfer"
                )

    async def _free_blocks(self) -> None:
        try:
            await asyncio.wait([self._call], timeout=_GRACE_S)
            self._call.cancel()  # vLLM aborts a request whose connection closes, and pins nothing
            if self.params is not None and self._load.finishes_requests:
                await self._release(self.params)
        finally:
            self.settle()

    async def _release(self, params: Raw) -> None:
        """Any decode replica can. If none does, the lease ends by itself."""
        model = self._model
        load = (
            self._decode if self._decode.finishes_requests else next(iter(model.admission.router.ready), None)
        )
        if load is not None:
            path, body = release_request(model.pool.endpoint.served_name, params)
            with suppress(CallBroke, ErrorResponse, TimeoutError):
                async with asyncio.timeout(_RELEASE_WITHIN_S):
                    await fetch(model.upstream(load.replica), path, body, JSON_TYPE + rank_header(load))
