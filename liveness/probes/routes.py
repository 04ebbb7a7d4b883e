"""The route and the smallest request that probe each kind of model, and readers for the replies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleet.known_answer import KnownAnswer
from liveness.health_state import ProbeOutcome
from liveness.probes.client import ProbeReply

_VECTOR_VALUES = 64
_LONGEST_TEXT = 200
_UNAUTHORISED = (401, 403)


@dataclass(frozen=True, slots=True)
class ProbeRoute:
    path: str
    body: Callable[[str, int], dict[str, object]]  # of a prompt, and the tokens to generate
    generates: bool = False


COMPLETION = ProbeRoute(
    "/v1/completions", lambda text, tokens: {"prompt": text, "max_tokens": tokens, "temperature": 0}, True
)
CHAT = ProbeRoute(
    "/v1/chat/completions",
    lambda text, tokens: {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "temperature": 0,
    },
    generates=True,
)
PROBE_ROUTES = (
    COMPLETION,
    CHAT,
    ProbeRoute("/v1/embeddings", lambda text, _: {"input": text}),
    ProbeRoute("/pooling", lambda text, _: {"input": text}),
    ProbeRoute("/v1/rerank", lambda text, _: {"query": "1", "documents": [text]}),
)
"""In the order in which they are tried on a new replica."""


def is_refusal(reply: ProbeReply, *fields: str) -> bool:
    """Whether the server will not take such a request: by its status, or by an error that names a field."""
    if reply.outcome is ProbeOutcome.REJECTED:
        return reply.status not in (0, *_UNAUTHORISED)
    names_field = any(name.encode() in reply.body.lower() for name in fields)
    return reply.status == 501 or (reply.outcome is ProbeOutcome.FAILED and names_field)


def value_at(value: Any, *path: str | int) -> Any:
    """The value at `path` in JSON of any shape, or None."""
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return None
    return value


def positive_int(value: object) -> int | None:
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else None


def context_length(model_card: object) -> int | None:
    """From an entry of /v1/models. The second place is llama.cpp's."""
    return positive_int(value_at(model_card, "max_model_len") or value_at(model_card, "meta", "n_ctx"))


def error_message(reply: dict[str, Any]) -> str:
    """The message of an error, in each shape that engines give it."""
    places = (
        value_at(reply, "error", "message"),
        reply.get("error"),
        reply.get("message"),
        reply.get("detail"),
    )
    return next((text[:_LONGEST_TEXT] for text in places if isinstance(text, str)), "")


def _numbers(values: list[Any]) -> tuple[float, ...]:
    """JSON has no NaN, so an engine writes null for one."""
    return tuple(float(v) if isinstance(v, int | float) and abs(v) < 1e30 else math.nan for v in values)


def read_answer(reply: dict[str, Any]) -> KnownAnswer:
    if isinstance(vector := value_at(reply, "data", 0, "embedding"), list):
        return KnownAnswer(vector=_numbers(vector[:_VECTOR_VALUES]))
    choice = value_at(reply, "choices", 0)
    tokens, logprobs = value_at(choice, "logprobs", "tokens"), value_at(choice, "logprobs", "token_logprobs")
    if isinstance(entries := value_at(choice, "logprobs", "content"), list):  # llama.cpp's shape
        tokens, logprobs = ([value_at(entry, key) for entry in entries] for key in ("token", "logprob"))
    if isinstance(tokens, list) and isinstance(logprobs, list) and 0 < len(tokens) == len(logprobs):
        return KnownAnswer(
            tuple(str(token)[:_LONGEST_TEXT] for token in tokens[:16]), _numbers(logprobs[:16])
        )
    text = value_at(choice, "text") or value_at(choice, "message", "content")
    return KnownAnswer((text[:_LONGEST_TEXT],) if isinstance(text, str) else ())
