"""Reads a request to any of the generating routes into its parameters, as vLLM would."""

import random
from dataclasses import dataclass
from typing import Any

from loadtests.engine import prompts, tokens
from loadtests.engine.options import Options
from loadtests.engine.prompts import Json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATE = "/inference/v1/generate"


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message, self.param, self.status = message, param, status


@dataclass(frozen=True, slots=True)
class LoraModule:
    name: str
    path: str


@dataclass(slots=True)
class Params:
    body: Json  # as it was sent
    adapter: LoraModule | None
    prompts: list[list[int]]
    n: int
    stream: bool
    max_tokens: int | None
    min_tokens: int
    ignore_eos: bool
    stop: list[str]
    keep_stop: bool
    seed: int | None  # None is greedy
    priority: int
    logprobs: int | None  # how many alternatives
    token_ids: bool
    thinks: bool
    schema: Json | None
    tools: list[Json]  # those that it may call
    must_call: bool
    named_tool: bool
    parses: bool  # its output goes through the reasoning and tool parsers


def read_params(path: str, body: Json, options: Options) -> Params:
    check_model(body, options)
    if path == RESPONSES and body.get("background"):
        raise ApiError("Responses are not stored, so none can run in the background.", "background")
    if path == RESPONSES and body.get("previous_response_id"):
        raise ApiError(f"Response with id '{body['previous_response_id']}' not found.", "response_id", 404)
    try:
        convert = {MESSAGES: prompts.chat_of_messages, RESPONSES: prompts.chat_of_responses}.get(path)
        return _read(path, body, convert(body) if convert else body, options)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ApiError(f"1 validation error: missing or malformed field: {error}") from error


def check_model(body: Json, options: Options) -> None:
    if body.get("model") not in (None, "", options.model) and not adapter_of(body, options):
        message = f"The model `{body['model']}` does not exist. Valid aliases: {options.model}."
        raise ApiError(message, "model", 404)


def adapter_of(body: Json, options: Options) -> LoraModule | None:
    name = body.get("model")
    if isinstance(name, str) and name in options.lora_modules:
        return LoraModule(name, options.lora_modules[name])
    return None


def read_prompts(prompt: Any, options: Options) -> list[list[int]]:
    """A text or a list of ids, or a list of either."""
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return [_ids(one, options) for one in (prompt if several else [prompt])]


def chat_prompt(chat: Json, options: Options) -> list[int]:
    continued = bool(chat.get("continue_final_message")) and "continue_final_message" not in options.without
    generation_prompt = chat.get("add_generation_prompt", True)
    if continued and generation_prompt:
        raise ApiError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    rendered = _ids(prompts.render(chat["messages"], _tools(chat), continued, generation_prompt), options)
    given = (chat.get("kv_transfer_params") or {}).get("prompt_token_ids")
    if given is None or "prompt_token_ids" in options.without or prompts.has_media(rendered):
        return rendered
    return _ids(given, options)


def _read(path: str, body: Json, chat: Json, options: Options) -> Params:
    if path == COMPLETIONS:
        ids = read_prompts(chat["prompt"], options)
        max_tokens, logprobs = chat.get("max_tokens", 16), chat.get("logprobs")
    else:
        ids = [chat_prompt(chat, options)]
        max_tokens = chat.get("max_completion_tokens") or chat.get("max_tokens")
        logprobs = (chat.get("top_logprobs") or 0) if chat.get("logprobs") else None
    min_tokens, n = int(chat.get("min_tokens") or 0), int(1 if chat.get("n") is None else chat["n"])
    _check_lengths(max(map(len, ids)), max_tokens, min_tokens, n, options)
    if chat.get("stream_options") and not chat.get("stream"):
        raise ApiError("Stream options can only be defined when `stream=True`.", "stream_options")
    stop, choice = chat.get("stop") or [], chat.get("tool_choice") or "auto"
    thinks, tools = path != COMPLETIONS and _thinks(chat), _callable(chat, choice)
    return Params(
        body=body,
        adapter=adapter_of(body, options),
        prompts=ids,
        n=n,
        stream=bool(chat.get("stream")),
        max_tokens=None if max_tokens is None else int(max_tokens),
        min_tokens=min_tokens,
        ignore_eos=bool(chat.get("ignore_eos")),
        stop=[stop] if isinstance(stop, str) else [str(one) for one in stop],
        keep_stop=bool(chat.get("include_stop_str_in_output")),
        seed=_seed(chat),
        priority=int(chat.get("priority") or 0),
        logprobs=None if logprobs is None else min(20, int(logprobs)),
        token_ids=bool(chat.get("return_token_ids")) and "return_token_ids" not in options.without,
        thinks=thinks,
        schema=_schema(chat),
        tools=tools,
        must_call=choice not in ("auto", "none"),
        named_tool=isinstance(choice, dict),
        parses=thinks or bool(tools),
    )


def _ids(prompt: Any, options: Options) -> list[int]:
    if isinstance(prompt, str):
        if len(prompt) > options.max_model_len * tokens.LONGEST_BYTES:
            raise _too_long(options.max_model_len + 1, 0, options)
        prompt = tokens.encode(prompt)
    elif any(type(token) is not int or not 0 <= token < tokens.VOCABULARY for token in prompt):
        raise ApiError("Token ids must be integers within the vocabulary.", "prompt")
    if not prompt:
        raise ApiError("The decoder prompt cannot be empty", "prompt")
    return list(prompt)


def _check_lengths(prompt: int, max_tokens: int | None, min_tokens: int, n: int, options: Options) -> None:
    if n < 1:
        raise ApiError(f"n must be at least 1, got {n}.", "n")
    if max_tokens is not None and max_tokens < max(1, min_tokens):
        raise ApiError(f"max_tokens must be at least {max(1, min_tokens)}, got {max_tokens}.", "max_tokens")
    if max_tokens is not None and max_tokens > options.max_model_len:
        raise ApiError(
            f"max_tokens={max_tokens} cannot be greater than max_model_len={options.max_model_len}. "
            f"Please request fewer output tokens. (parameter=max_tokens, value={max_tokens})",
            "max_tokens",
        )
    if prompt + (max_tokens or 1) > options.max_model_len:
        raise _too_long(prompt, max_tokens or 0, options)


def _too_long(prompt: int, max_tokens: int, options: Options) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {options.max_model_len} tokens. However, you requested "
        f"{max_tokens} output tokens and your prompt contains at least {prompt} input tokens.",
        "input_tokens",
    )


def _seed(chat: Json) -> int | None:
    """Like a model whose generation config is greedy, it samples only when asked to."""
    temperature, seed = chat.get("temperature"), chat.get("seed")
    if temperature is not None and temperature < 0:
        raise ApiError(f"temperature must be non-negative, got {temperature}.", "temperature")
    if seed is not None and temperature != 0:
        return int(seed)
    return random.getrandbits(31) if temperature else None


def _thinks(chat: Json) -> bool:
    by_default = chat.get("reasoning_effort") not in (None, "none") or "thinking_token_budget" in chat
    return bool((chat.get("chat_template_kwargs") or {}).get("enable_thinking", by_default))


def _schema(chat: Json) -> Json | None:
    shape: Json = chat.get("response_format") or {}
    if shape.get("type") in ("json_object", "json_schema"):
        return dict(shape.get("json_schema", shape).get("schema") or {"type": "object"})
    schema = (chat.get("structured_outputs") or {}).get("json")
    return None if schema is None else dict(schema)


def _tools(chat: Json) -> list[Json]:
    return [tool.get("function", tool) for tool in chat.get("tools") or ()]


def _callable(chat: Json, choice: str | Json) -> list[Json]:
    if isinstance(choice, dict):
        named = [tool for tool in _tools(chat) if tool["name"] == choice.get("function", choice)["name"]]
        if not named:
            raise ApiError("The tool specified in `tool_choice` does not match any of the `tools`", "tools")
        return named
    tools = _tools(chat)
    has_result = bool(tools) and chat["messages"][-1]["role"] == "tool"
    return [] if choice == "none" or (choice == "auto" and has_result) else tools
