"""The routes that need no engine: the model list, the version, the tokeniser, render and derender."""

import time
from collections.abc import Callable

from loadtests.engine import params, token_routes, tokens
from loadtests.engine.connection import HttpRequest
from loadtests.engine.options import Options
from loadtests.engine.prompts import Json
from loadtests.engine.routes import json_object
from loadtests.engine.wire.base import new_id


def _models(request: HttpRequest, options: Options) -> Json:
    now = int(time.time())
    permission = {
        "id": new_id("modelperm-"),
        "object": "model_permission",
        "created": now,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    model = {
        "id": options.model,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": options.model,
        "parent": None,
        "max_model_len": options.max_model_len,
        "permission": [permission],
    }
    adapters = [
        model | {"id": name, "root": path, "parent": options.model, "max_model_len": None}
        for name, path in options.lora_modules.items()
    ]
    return {"object": "list", "data": [model, *adapters]}


def _tokenize(request: HttpRequest, options: Options) -> Json:
    body = json_object(request)
    params.check_model(body, options)
    ids = params.chat_prompt(body, options) if "messages" in body else tokens.encode(body["prompt"])
    return {"count": len(ids), "max_model_len": options.max_model_len, "tokens": ids, "token_strs": None}


def _detokenize(request: HttpRequest, options: Options) -> Json:
    return {"prompt": tokens.decode(json_object(request)["tokens"])}


def _count_tokens(request: HttpRequest, options: Options) -> Json:
    wanted = params.read_params(params.MESSAGES, json_object(request) | {"max_tokens": 1}, options)
    return {"input_tokens": len(wanted.prompts[0])}


def _render(request: HttpRequest, options: Options) -> object:
    return token_routes.render(request.path.removesuffix("/render"), json_object(request), options)


def _derender(request: HttpRequest, options: Options) -> Json:
    return token_routes.derender(request.path.removesuffix("/derender"), json_object(request), options)


LOOKUPS: dict[tuple[str, str], Callable[[HttpRequest, Options], object]] = {
    ("GET", "/v1/models"): _models,
    ("GET", "/version"): lambda request, options: {"version": "0.32.0"},
    ("POST", "/tokenize"): _tokenize,
    ("POST", "/detokenize"): _detokenize,
    ("POST", "/v1/messages/count_tokens"): _count_tokens,
    ("POST", f"{params.CHAT}/render"): _render,
    ("POST", f"{params.COMPLETIONS}/render"): _render,
    ("POST", f"{params.CHAT}/derender"): _derender,
    ("POST", f"{params.COMPLETIONS}/derender"): _derender,
}
