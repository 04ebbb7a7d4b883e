"""One model's hosted provider. It is never probed: only clients' requests go there."""

import logging
import re
from urllib.parse import urlsplit

from fleet.pool import Pool
from fleet.replica import State
from gateway.apis.request import Edits, Request
from gateway.errors import Api, GatewayError
from gateway.hosted.fields import fit
from gateway.hosted.usage_option import StreamUsageSupport
from gateway.http.exchange import Exchange
from gateway.http.headers import as_lines, for_provider, query_for_provider
from gateway.http.tunnel import proxy_for
from gateway.http.upstream import Upstream
from gateway.routing.reservation import BATCH
from gateway.settings import HostedSettings

log = logging.getLogger("tidegate.gateway")

_ANTHROPIC_VERSION = b"2023-06-01"
_PAUSE_S = 1.0  # after a failure that names no time
# Azure's own hosts, or its routes behind any host.
_AZURE_URL = re.compile(
    r"^https://[^/]+\.(?:openai|cognitiveservices|services\.ai)\.azure\.(?:com|us|cn)(?:[:/]|$)"
    r"|/openai/deployments/|[?&]api-version=",
    re.IGNORECASE,
)
_ENTRA_TOKEN = "eyJ"  # how every JSON Web Token begins


def key_line(url: str, key: str | None) -> bytes:
    """The header for OpenAI's routes. Azure takes a key in `api-key`, and only an Entra token as a bearer."""
    if not key:
        return b""
    is_azure_key = _AZURE_URL.search(url) and not key.startswith(_ENTRA_TOKEN)
    return (b"api-key: %s\r\n" if is_azure_key else b"authorization: Bearer %s\r\n") % key.encode()


class HostedProvider:
    def __init__(self, model: str, settings: HostedSettings) -> None:
        self.settings = settings
        self._endpoint = settings.endpoint(model)
        self._host = urlsplit(settings.url).hostname or ""
        self.name = f"hosted:{self._host}"
        self.upstream = Upstream(settings.url, {}, self._endpoint.tls)
        try:
            self.upstream.proxy = proxy_for(settings.url)
        except ValueError as error:
            log.warning("%s is called directly, since %s", self._host, error)
        self.paused_until = 0.0
        self.usage_option = StreamUsageSupport()
        self._key_line = key_line(settings.url, self._endpoint.api_key)

    def serves(self, request: Request) -> bool:
        return request.route.path.startswith(b"/v1/")

    def takes_overflow(self, pool: Pool, any_ready: bool, priority: int, now: float) -> bool:
        if now < self.paused_until:
            return False
        if any_ready:  # batch work is meant to fill the fleet, and can wait for it
            return "full" in self.settings.when and priority != BATCH
        starting = not pool.replicas or pool.in_state(State.STARTING, State.ASLEEP)
        return ("starting" if starting else "down") in self.settings.when

    def target(self, request: Request, exchange: Exchange) -> bytes:
        """A provider's base URL ends where vLLM's routes have /v1."""
        return request.route.path.removeprefix(b"/v1") + query_for_provider(exchange)

    def headers(self, request: Request, exchange: Exchange) -> bytes:
        key, given = (self._endpoint.api_key or "").encode(), for_provider(exchange)
        if not request.route.multipart:
            given[b"content-type"] = b"application/json"
        if request.route.api is not Api.MESSAGES:
            return as_lines(list(given.items())) + self._key_line
        lines = as_lines(list(({b"anthropic-version": _ANTHROPIC_VERSION} | given).items()))
        return lines + (b"x-api-key: %s\r\n" % key if key else b"")

    def edits(self, request: Request, own: Edits, with_stream_options: bool) -> Edits:
        edits = {**fit(request, self._host, own), "model": self._endpoint.served_name}
        return edits if with_stream_options else edits | {"stream_options": None}

    def note_failure(self, failure: GatewayError, last_resort: bool, now: float) -> None:
        """Pauses calls to the provider. A model with no replicas pauses only when the provider asks."""
        if failure.status == 429 or failure.retry_after_s or not last_resort:
            self.paused_until = max(self.paused_until, now + (failure.retry_after_s or _PAUSE_S))
