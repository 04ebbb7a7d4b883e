"""The routes that are forwarded. vLLM's others, such as those that load adapters or sleep, are not."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Final

from gateway.errors import Api


@dataclass(frozen=True, slots=True)
class Route:
    path: bytes
    api: Api = Api.OTHER
    prompt: str | None = None  # the field that holds the prompt; without one, the whole body counts
    limits: tuple[str, ...] = ()  # the fields that limit its answer; the first that is given counts
    generates: bool = False
    streams: bool = True  # if it generates, and is asked to
    runs_model: bool = True
    priority_field: bool = True  # whether the priority goes in the body, or else in a header
    multipart: bool = False
    lists_prompts: bool = True  # its prompt may be a list of prompts, or of token ids
    translated: bool = False  # a target may be sent a chat instead
    reads_rank_header: bool = False  # vLLM and SGLang run it on the data-parallel rank that a header names


_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")

ROUTES: Final = {
    route.path: route
    for route in (
        Route(
            b"/v1/chat/completions",
            Api.CHAT,
            "messages",
            _CHAT_LIMITS,
            generates=True,
            lists_prompts=False,
            reads_rank_header=True,
        ),
        Route(
            b"/v1/chat/completions/batch",
            Api.CHAT,
            "messages",
            _CHAT_LIMITS,
            generates=True,
            streams=False,
            reads_rank_header=True,
        ),
        Route(
            b"/v1/completions",
            Api.COMPLETIONS,
            "prompt",
            ("max_tokens",),
            generates=True,
            reads_rank_header=True,
        ),
        Route(
            b"/v1/responses",
            Api.RESPONSES,
            "input",
            ("max_output_tokens",),
            generates=True,
            lists_prompts=False,
            translated=True,
        ),
        Route(
            b"/v1/messages",
            Api.MESSAGES,
            "messages",
            ("max_tokens",),
            generates=True,
            priority_field=False,
            lists_prompts=False,
            translated=True,
            reads_rank_header=True,
        ),
        Route(b"/v1/messages/count_tokens", Api.MESSAGES, runs_model=False, priority_field=False),
        Route(b"/v1/embeddings", prompt="input"),
        Route(b"/v1/audio/transcriptions", generates=True, priority_field=False, multipart=True),
        Route(b"/v1/audio/translations", generates=True, priority_field=False, multipart=True),
        Route(b"/tokenize", runs_model=False, priority_field=False),
        Route(b"/detokenize", runs_model=False, priority_field=False),
        Route(b"/classify", prompt="input"),
        Route(b"/pooling", prompt="input"),
        Route(b"/score", prompt="text_2"),
        Route(b"/v1/score", prompt="text_2"),
        Route(b"/rerank", prompt="documents"),
        Route(b"/v1/rerank", prompt="documents"),
        Route(b"/v2/rerank", prompt="documents"),
        Route(b"/v2/embed", prompt="texts"),
        Route(b"/generative_scoring", prompt="items"),
        Route(b"/invocations"),
    )
}
INVOCATIONS: Final = ROUTES[b"/invocations"]
"""SageMaker's one route. vLLM tells by the body what is asked for."""


def invoked_route(fields: Container[str]) -> Route:
    """What a request to `INVOCATIONS` is, for a model that generates."""
    if "messages" in fields:
        return ROUTES[b"/v1/chat/completions"]
    return ROUTES[b"/v1/completions"] if "prompt" in fields else INVOCATIONS
