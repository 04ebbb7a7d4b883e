"""The routes of `--enable-scale-out`: render a request to ids, generate from ids, and derender ids."""

import codecs
from dataclasses import replace

from loadtests.engine import tokens
from loadtests.engine.answers import TagParser, TokenDelta, WholeChoice
from loadtests.engine.options import Options
from loadtests.engine.params import CHAT, COMPLETIONS, ApiError, Params, check_model, read_params
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import new_id
from loadtests.engine.wire.openai import message_of, other_delta, text_logprobs

_SAMPLING_FIELDS = ("n", "temperature", "seed", "ignore_eos", "min_tokens", "include_stop_str_in_output")


def render(path: str, body: Json, options: Options) -> Json | list[Json]:
    _check_enabled(options)
    params = read_params(path, body, options)
    sampling = {name: body[name] for name in _SAMPLING_FIELDS if body.get(name) is not None}
    sampling |= {"stop": params.stop, "logprobs": params.logprobs}
    if params.schema is not None or (params.must_call and params.tools):
        grammar = {"json": params.schema} if params.schema is not None else {"structural_tag": "a tool call"}
        sampling["structured_outputs"] = grammar
    # A real model reads these from its prompt. The simulated one has to be told.
    sampling["extra_args"] = {
        "tools": params.tools,
        "thinks": params.thinks,
        "unlimited": params.max_tokens is None,
    }
    rendered = [
        {
            "request_id": new_id("chatcmpl-"),
            "token_ids": prompt,
            "sampling_params": sampling
            | {"max_tokens": params.max_tokens or options.max_model_len - len(prompt)},
            "model": body.get("model"),
            "reasoning_ended": False if params.thinks else None,
            "stream": params.stream,
            "priority": params.priority,
            "kv_transfer_params": body.get("kv_transfer_params"),
        }
        for prompt in params.prompts
    ]
    return rendered[0] if path == CHAT else rendered


def read_generate(body: Json, options: Options) -> Params:
    _check_enabled(options)
    sampling = body["sampling_params"]
    told, grammar = sampling.get("extra_args") or {}, sampling.get("structured_outputs") or {}
    fields = {name: body.get(name) for name in ("model", "stream", "priority")}
    params = read_params(COMPLETIONS, {**sampling, **fields, "prompt": body["token_ids"]}, options)
    return replace(
        params,
        body=params.body | {"kv_transfer_params": body.get("kv_transfer_params")},
        max_tokens=None if told.get("unlimited") else params.max_tokens,
        thinks=bool(told.get("thinks")),
        tools=told.get("tools") or [],
        must_call="structural_tag" in grammar,
    )


def derender(path: str, body: Json, options: Options) -> Json:
    """It knows nothing of stop strings, gives no logprobs beside a parser, and keeps no state."""
    _check_enabled(options)
    check_model(body, options)
    params = read_params(CHAT, body["chat_request"], options) if path == CHAT else None
    parses = params is not None and params.parses
    if not body.get("stream"):
        answer = WholeChoice([], _deltas(body["generate_response"]["choices"][0]["token_ids"], parses))
        return {"choices": [{"index": 0, "message": message_of(answer)}]}
    given, state = body["generate_chunk"]["choices"][0], body.get("stream_state") or {}
    before = state.get("output_token_ids") or [int(token) for token in state.get("prev_tokens", ())]
    ids = before + (given.get("token_ids") or [])
    deltas = _deltas(ids, parses)
    new = WholeChoice([], deltas[len(before) :])
    choice = {"index": 0, "logprobs": None, "finish_reason": given.get("finish_reason")}
    if params is None:
        choice |= {"text": new.text, "logprobs": _logprobs(given, state.get("logprob_text_offset", 0))}
    else:
        choice["delta"] = _chat_delta(new)
        if choice["finish_reason"] and WholeChoice([], deltas).tool_name and not params.named_tool:
            choice["finish_reason"] = "tool_calls"  # as in vLLM, even after `length`
    state = {
        "output_token_ids": ids if parses else [],
        "prev_tokens": [] if parses else [str(token) for token in ids[-4:]],
        "logprob_text_offset": state.get("logprob_text_offset", 0) + len(new.text),
    }
    return {
        "chunk": {"model": body.get("model") or options.model, "choices": [choice]},
        "stream_state": state,
    }


def _check_enabled(options: Options) -> None:
    if "scale_out" in options.without:
        raise ApiError("These routes need --enable-scale-out.", status=403)


def _deltas(ids: list[int], parses: bool) -> list[TokenDelta]:
    utf8, parser = codecs.getincrementaldecoder("utf-8")("replace"), TagParser()
    deltas = [TokenDelta(token, "content", utf8.decode(tokens.piece_of(token))) for token in ids]
    for delta in deltas if parses else ():
        parser.parse(delta)
    return deltas


def _chat_delta(new: WholeChoice) -> Json:
    delta: Json = {"content": new.text or None, "reasoning": new.reasoning or None, "tool_calls": []}
    for kind in "name", "arguments":
        if text := new.joined(kind):
            delta["tool_calls"] += other_delta(TokenDelta(None, kind, text))["tool_calls"]
    return delta


def _logprobs(choice: Json, offset: int) -> Json | None:
    entries = (choice.get("logprobs") or {}).get("content") or ()
    ranks = [[(top["token_id"], top["logprob"]) for top in entry["top_logprobs"]] for entry in entries]
    return (
        text_logprobs([TokenDelta(None, None, "", logprobs=ranked) for ranked in ranks], offset)
        if ranks
        else None
    )
