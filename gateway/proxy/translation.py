"""Decides, for each target, whether a Messages or Responses request goes as a chat or as it is.

vLLM is sent a chat, so that the answer can be continued. If it refuses the chat, its own route has the
last word. Any other server is sent the request as it is, and a chat if it does not have the route.
"""

from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from fleet.endpoint import Endpoint
from fleet.replica import Replica
from gateway.apis.chat_form import ChatForm, chat_form
from gateway.apis.dialects import Dialects
from gateway.apis.large_bodies import LargeBodyParser
from gateway.apis.native import NativeAnswer
from gateway.apis.request import LARGE_BYTES, Request
from gateway.apis.translation import Dialect
from gateway.continuation.choices import answer_for
from gateway.errors import GatewayError
from gateway.http.listener_state import ListenerState
from gateway.proxy.relay import Relay
from gateway.proxy.result import AttemptResult, Ending

_NO_SUCH_ROUTE = (404, 405)
_ONLY_CHAT = Dialect()
_MOST_OBJECTS_ON_THE_LOOP = 4000  # each takes a few microseconds to translate
_LARGEST_SHARE = 8  # a body is translated up to this fraction of `limits.held`, since it takes several copies


class RequestTranslation:
    """Before each attempt at an answer that has not begun, it gives the relay its answer and translator."""

    def __init__(
        self, request: Request, dialects: Dialects, large_bodies: LargeBodyParser, listener: ListenerState
    ) -> None:
        self._request, self._api = request, request.route.api
        self._dialects, self._large_bodies, self._listener = dialects, large_bodies, listener
        self._url = ""  # of the latest attempt's target
        self._max_model_len: int | None = None
        self._sent: ChatForm | None = None  # None if the request went as it is
        self._refused_chat: set[str] = set()  # URLs
        self._lacked_route: set[str] = set()
        self._dialect: Dialect | None = None
        self._form: ChatForm | None = None  # in that dialect
        self._held_bytes = 0

    def for_dialects(self, dialects: Dialects) -> "RequestTranslation":
        """A new one, for another model's replicas."""
        return RequestTranslation(self._request, dialects, self._large_bodies, self._listener)

    async def prepare_for_replica(
        self, relay: Relay, replica: Replica, endpoint: Endpoint, continuable: bool
    ) -> None:
        dialect = await self._dialects.of(replica, self._api, endpoint)
        self._url, self._max_model_len = replica.url, replica.traits.max_model_len
        await self._prepare(relay, dialect, continuable)

    async def chat_for(self, replica: Replica, endpoint: Endpoint) -> Request | None:
        """The chat that this replica would be sent, if any. It is kept for the attempt."""
        if dialect := await self._dialects.of(replica, self._api, endpoint):
            with suppress(GatewayError):
                form = await self._in_dialect(dialect)
                return None if form is None else form.request
        return None

    async def prepare_for_provider(self, relay: Relay, url: str) -> None:
        self._url, self._max_model_len = url, None
        await self._prepare(relay, None, continuable=False)

    async def conclude(self, result: AttemptResult) -> AttemptResult:
        """Puts a whole response in the client's API, or says that the other form should be tried."""
        if result.ending is Ending.REJECTED and await self._try_other_form(result.status):
            return replace(result, ending=Ending.WRONG_FORM)
        if result.ending is Ending.ANSWERED and self._url in self._lacked_route:
            # A 404 may be about something else. It was about the route, since the chat succeeded.
            self._dialects.note_lacks_route(self._url, self._api, monotonic())
        is_for_client = result.ending is Ending.ANSWERED or result.status >= 400
        if self._sent is None or result.body is None or not is_for_client:
            return result
        return replace(
            result, body=self._sent.whole_response(result.status, result.body, self._max_model_len)
        )

    def release(self) -> None:
        self._dialect = self._form = self._sent = None
        self._hold(0)

    async def _prepare(self, relay: Relay, dialect: Dialect | None, continuable: bool) -> None:
        url, form = self._url, None
        if dialect is not None and url not in self._refused_chat:
            with suppress(GatewayError):  # no room or time to translate it, which vLLM does not need
                form = await self._in_dialect(dialect)
        if form is None and (
            url in self._lacked_route or self._dialects.lacks_route(url, self._api, monotonic())
        ):
            form = await self._in_dialect(_ONLY_CHAT)
        self._sent = form
        if form is None:
            relay.answer = (NativeAnswer if self._request.stream else answer_for)(self._request, continuable)
            relay.translator = None
        else:
            relay.answer = answer_for(form.request, continuable)
            relay.translator = form.stream_translator(self._max_model_len)

    async def _try_other_form(self, status: int) -> bool:
        """It is true at most twice for a target."""
        url = self._url
        if url in self._lacked_route:
            return False
        if self._sent is None:
            if status in _NO_SUCH_ROUTE and await self._in_dialect(_ONLY_CHAT):
                self._lacked_route.add(url)
            return url in self._lacked_route
        if status != 400 or self._dialect is _ONLY_CHAT:
            return False
        self._refused_chat.add(url)
        return True

    async def _in_dialect(self, dialect: Dialect) -> ChatForm | None:
        if self._dialect != dialect:
            self.release()
            try:
                self._form = await self._translate(dialect)
            finally:
                self._hold(0 if self._form is None else self._form.size_bytes)
            self._dialect = dialect
        return self._form

    async def _translate(self, dialect: Dialect) -> ChatForm | None:
        route, body, memory = self._request.route, self._request.body, self._listener.memory
        if len(body) > memory.limit_bytes // _LARGEST_SHARE:
            return None
        memory.require_room(len(body), len(body))
        self._hold(len(body))
        if len(body) < LARGE_BYTES and body.count(b"{") < _MOST_OBJECTS_ON_THE_LOOP:
            return chat_form(self._api, body, dialect)
        return await self._large_bodies.translate(route, body, dialect, self._listener.limits.parse_time_s)

    def _hold(self, size_bytes: int) -> None:
        """The chat is a second copy of the request, so it counts against `limits.held` too."""
        self._listener.memory.release(self._held_bytes)
        self._listener.memory.held_bytes += size_bytes
        self._held_bytes = size_bytes
