"""The routes that need the engine, and how a request to one is read."""

from typing import Any

import msgspec

from loadtests.engine import params, token_routes
from loadtests.engine.connection import HttpRequest
from loadtests.engine.options import Options
from loadtests.engine.params import ApiError, Params
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import Wire
from loadtests.engine.wire.embeddings import EmbeddingsWire
from loadtests.engine.wire.generate import GenerateWire
from loadtests.engine.wire.messages import MessagesWire
from loadtests.engine.wire.openai import ChatWire, CompletionWire
from loadtests.engine.wire.responses import ResponsesWire

EMBEDDINGS = "/v1/embeddings"
WIRES: dict[str, type[Wire]] = {
    params.CHAT: ChatWire,
    params.COMPLETIONS: CompletionWire,
    params.MESSAGES: MessagesWire,
    params.RESPONSES: ResponsesWire,
    params.GENERATE: GenerateWire,
    EMBEDDINGS: EmbeddingsWire,
}


def exists(request: HttpRequest, options: Options) -> bool:
    """A pooling model lacks the routes that generate, and those below them."""
    generates = request.path != EMBEDDINGS and request.path.startswith(tuple(WIRES))
    return not (options.pooling and generates)


def authorised(request: HttpRequest, options: Options) -> bool:
    guarded = options.api_key is not None and request.path.startswith(("/v1", "/inference"))
    return not guarded or request.headers.get("authorization") == f"Bearer {options.api_key}"


def json_object(request: HttpRequest) -> Json:
    try:
        return msgspec.json.decode(request.raw, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ApiError(f"1 validation error: JSON decode error: {error}") from error


def read_generation(request: HttpRequest, body: Json, options: Options) -> Params:
    if WIRES[request.path] is EmbeddingsWire:  # to the engine, a prefill
        prefill = {"prompt": body.get("input"), "max_tokens": 1, "stream": False}
        wanted = params.read_params(params.COMPLETIONS, body | prefill, options)
    elif request.path == params.GENERATE:
        wanted = token_routes.read_generate(body, options)
    else:
        wanted = params.read_params(request.path, body, options)
    header = request.headers.get("x-vllm-priority", "")
    if "priority" in options.without:
        if wanted.priority:
            raise ApiError(f"Got priority {wanted.priority} but Priority scheduling is not enabled.")
    elif header.removeprefix("-").isdecimal():
        wanted.priority = int(header)
    if options.scheduling_policy != "priority":
        wanted.priority = 0
    return wanted
