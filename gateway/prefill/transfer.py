"""One request's blocks on a prefill replica, from the prefill until they are fetched or freed."""

import asyncio
from contextlib import suppress
from time import monotonic

from msgspec import Raw

from fleet.background_tasks import BackgroundTasks
from gateway.apis.request import Request
from gateway.apis.usage import Usage, find_usage
from gateway.errors import JSON_TYPE
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.prefill.pairing import PrefillOutcome
from gateway.prefill.protocol import ONE_TOKEN, PREFILL_EDITS, release_request, transfer_params
from gateway.proxy.outgoing import for_replica, rank_header
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.side_calls import CallBroke, ErrorResponse, fetch

REVIEW_EVERY_S = 0.1
_SPARE_S = 30.0  # beyond the longest that its prefill should take
_GRACE_S = 1.0  # a call that is cut just as it ends leaves its blocks pinned, so a short one may finish
_RELEASE_WITHIN_S = 5.0
_TRUSTED_LEASE = 0.5  # the share of it within which the decode replica must show that it has the blocks

_cleanups = BackgroundTasks()


class KvTransfer:
    """Run `prefill`, send `params` to the decode replica once, and call `close` however that ends."""

    def __init__(
        self, model: Model, decode: ReplicaLoad, place: Reservation, exchange: Exchange, request: Request
    ) -> None:
        assert model.prefill is not None and place.load is not None
        self._model, self._prefill, self._decode = model, model.prefill, decode
        self._place, self._load, self.replica = place, place.load, place.load.replica
        self._exchange, self._request = exchange, request
        self.params: Raw | None = None
        self.outcome: PrefillOutcome | None = None  # once it is known
        self._used_units: float | None = None
        self._leased_from = monotonic()  # the earliest time at which the blocks' lease can have begun
        self._call = asyncio.create_task(self._read_prompt())

    async def prefill(self) -> None:
        """Afterwards it has `params` to use at once, or else an `outcome`."""
        load = self._load
        unread_tokens = sum(each.prompt_tokens for each in load.reservations if not each.first_token_at)
        deadline = monotonic() + load.longest_prefill_s(unread_tokens) + _SPARE_S
        expected_at = load.prefill_until
        while load.finishes_requests and monotonic() < deadline and not self._call.done():
            # A reply that is late may have been made long ago, and held up on its way.
            if self.replica.api_blocked:
                expected_at = self._leased_from
            self._leased_from = max(self._leased_from, min(monotonic(), expected_at))
            await asyncio.wait([self._call], timeout=REVIEW_EVERY_S)
        if self._call.done():
            self._call.result()
        if self.outcome is None and (self.params is None or self.is_overdue(monotonic())):
            self.outcome = PrefillOutcome.PREFILL_FAILED

    async def fetch_into_cache(self, reservation: Reservation) -> None:
        """Has the decode replica fetch the blocks for an answer of one token. Its prefix cache keeps them."""
        model, load, edits = self._model, self._decode, {**ONE_TOKEN, "kv_transfer_params": self.params}
        headers, body = for_replica(
            self._exchange, self._request, edits, reservation, model.pool.endpoint, load
        )
        call = asyncio.create_task(fetch(model.upstream(load.replica), self._target, body, headers))
        try:
            while not (call.done() or self.is_overdue(monotonic())):
                await asyncio.wait([call], timeout=REVIEW_EVERY_S)
        finally:
            call.cancel()
        fetched = call.done() and call.exception() is None and not self._lease_is_old(monotonic())
        self.outcome = PrefillOutcome.TRANSFERRED if fetched else PrefillOutcome.TRANSFER_FAILED

    def is_overdue(self, now: float) -> bool:
        """For a decode replica that has not shown that it has the blocks.

        It would wait for good on a prefill replica that has hung, and might read blocks that have been freed.
        """
        return not self._load.finishes_requests or self._lease_is_old(now)

    def close(self) -> None:
        """Counts the outcome, and gives up the blocks and the place on the prefill replica."""
        outcome = self.outcome or PrefillOutcome.INTERRUPTED
        self._model.stats.remote_prefills[outcome] += 1
        self._model.prefill_pairing.record(self._decode.replica, self.replica, outcome, monotonic())
        if outcome is PrefillOutcome.TRANSFERRED or (self._call.done() and self.params is None):
            self._settle()
        else:
            _cleanups.start(self._free_blocks())

    @property
    def _target(self) -> bytes:
        return self._request.route.path + self._exchange.query

    def _settle(self) -> None:
        self._prefill.admission.settle(self._place, self._used_units, monotonic())

    def _lease_is_old(self, now: float) -> bool:
        return now - self._leased_from > _TRUSTED_LEASE * self._model.kv_transfer.kv_lease_s

    async def _read_prompt(self) -> None:
        prefill, place, load, replica = self._prefill, self._place, self._load, self.replica
        if place.adapter is not None and place.adapter not in replica.adapters.paths:
            await asyncio.shield(
                prefill.adapter_client.load(replica, place.adapter, place.adapter_path or "")
            )
        if place.adapter is not None and replica.adapters.paths.get(place.adapter) != place.adapter_path:
            return
        headers, body = for_replica(
            self._exchange, self._request, PREFILL_EDITS, place, prefill.pool.endpoint, load
        )
        try:
            reply = await fetch(prefill.upstream(replica), self._target, body, headers)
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
            self.outcome = self.outcome or PrefillOutcome.NO_CONNECTOR

    async def _free_blocks(self) -> None:
        try:
            await asyncio.wait([self._call], timeout=_GRACE_S)
            self._call.cancel()  # vLLM aborts a request whose connection closes, and pins nothing
            if self.params is not None and self._load.finishes_requests:
                await self._release(self.params)
        finally:
            self._settle()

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
