"""Gets a request's token ids: from the request itself, or from a replica's /tokenize."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic

import msgspec

from fleet.pool import Pool
from fleet.replica import Replica
from gateway.apis.request import LARGE_BYTES, Request
from gateway.errors import Api
from gateway.http.upstream import Upstream
from gateway.settings import LimitSettings
from gateway.side_calls import CallBroke, ErrorResponse, fetch

_CALLS_A_REPLICA = 4
_REST_S = 5.0  # for a replica that has failed a call
_LIMITS = LimitSettings.model_validate({"response": "4MiB"})
_MAX_OPTION_BYTES = 64 * 1024
_SHAPING_FIELDS = (
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
)
# These change the prompt, and /tokenize ignores them.
_UNSUPPORTED_FIELDS = ("documents", "truncate_prompt_tokens", "prompt_embeds")


class _Tokenized(msgspec.Struct):
    tokens: list[int]


def can_tokenize(request: Request) -> bool:
    """Whether it is one prompt, whose ids can be had exactly and decoded on the event loop."""
    fields = request.fields
    if not request.route.generates or request.route.prompt not in fields or len(request.body) >= LARGE_BYTES:
        return False
    if request.media or request.prompts > 1 or request.route.path.endswith(b"/batch"):
        return False
    if any(len(fields.get(name, b"")) > _MAX_OPTION_BYTES for name in ("chat_template_kwargs", "cache_salt")):
        return False
    if "tool_choice" in fields and fields["tool_choice"] == msgspec.Raw(b'"none"') and "tools" in fields:
        return False  # a flag of vLLM's decides whether the tools are then left out
    return all(fields[name] == msgspec.Raw(b"null") for name in _UNSUPPORTED_FIELDS if name in fields)


def given_token_ids(request: Request) -> list[int] | None:
    """The prompt is a list of ids, or a list of one such list."""
    ids = bytes(request.fields["prompt"]).replace(b"[", b"").replace(b"]", b"")
    try:
        return msgspec.json.decode(b"[%s]" % ids, type=list[int])
    except ValueError:
        return None


def tokenize_body(request: Request, served_name: str) -> bytes:
    """Names the base model, whose tokenizer its adapters share, since the replica may lack the adapter."""
    fields = request.fields
    body: dict[str, object] = {name: fields[name] for name in _SHAPING_FIELDS if name in fields}
    if request.route.api is not Api.CHAT:
        prompt = memoryview(fields["prompt"])
        body["prompt"] = msgspec.Raw(prompt[1:-1]) if prompt[0] == ord("[") else fields["prompt"]
    else:
        body["messages"] = fields["messages"]
        if len(fields.get("reasoning_effort", b"")) < 100 and (effort := request.get("reasoning_effort")):
            given = request.get("chat_template_kwargs")  # vLLM's chat route merges them in this way
            options = {"enable_thinking": effort != "none"} | (given if isinstance(given, dict) else {})
            body["chat_template_kwargs"] = options | {"reasoning_effort": effort}
    return msgspec.json.encode(body | {"model": served_name})


class TokenizeCalls:
    def __init__(self, pool: Pool, upstream: Callable[[Replica], Upstream]) -> None:
        self._pool, self._upstream = pool, upstream
        self._running: Counter[Replica] = Counter()
        self._rests_until: dict[Replica, float] = {}

    def choose(self, replicas: Iterable[Replica]) -> Replica | None:
        now = monotonic()
        self._rests_until = {replica: until for replica, until in self._rests_until.items() if now < until}
        free = (r for r in replicas if self._running[r] < _CALLS_A_REPLICA and r not in self._rests_until)
        return min(free, key=lambda replica: (self._running[replica], replica.units), default=None)

    async def tokenize(self, replica: Replica, request: Request, deadline: float) -> list[int] | None:
        """`deadline` is on the event loop's clock."""
        if self._running[replica] >= _CALLS_A_REPLICA:
            return None
        upstream = self._upstream(replica)
        self._running[replica] += 1
        try:
            body = tokenize_body(request, self._pool.endpoint.served_name)
            async with asyncio.timeout_at(deadline):
                reply = await fetch(upstream, b"/tokenize", body, limits=_LIMITS)
            return msgspec.json.decode(reply, type=_Tokenized).tokens
        except (CallBroke, ErrorResponse, TimeoutError, ValueError, RecursionError) as error:
            if not (isinstance(error, ErrorResponse) and error.status in (400, 422)):  # the request's fault
                self._rests_until[replica] = monotonic() + _REST_S
            return None
        finally:
            self._running[replica] -= 1
            if not self._running[replica]:
                del self._running[replica]
