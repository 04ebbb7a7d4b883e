"""/v1/chat/completions and /v1/completions."""

import json
from itertools import accumulate

from msgspec.json import encode

from loadtests.engine import tokens
from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.params import Params
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import FINGERPRINT, Wire, error_body, new_id

DONE = b"data: [DONE]\n\n"


class _Chunks(Wire):
    chunk_object = ""

    def __init__(self, params: Params, model: str) -> None:
        super().__init__(params, model)
        stream_options = params.body.get("stream_options") or {}
        self._usage_last = bool(stream_options.get("include_usage"))
        self._usage_always = self._usage_last and bool(stream_options.get("continuous_usage_stats"))
        self._head = b"data: %b," % encode(self._named(self.chunk_object))[:-1]

    def failure(self, message: str) -> bytes:
        return f"data: {json.dumps(error_body(500, message))}\n\n".encode() + DONE

    def _named(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, choice: Json, **rest: object) -> bytes:
        if self._usage_always:
            rest = {"usage": self._counts(), **rest}
        if choice["finish_reason"] and not self._usage_last:
            rest["system_fingerprint"] = FINGERPRINT
        return b"%b%b\n\n" % (self._head, encode({"choices": [choice], **rest})[1:])

    def _closing(self, **details: int) -> bytes:
        if not self._usage_last:
            return DONE
        usage = self._counts() | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens, **details}}
        rest = {"choices": [], "usage": usage, "system_fingerprint": FINGERPRINT}
        return b"%b%b\n\n%b" % (self._head, encode(rest)[1:], DONE)

    def _counts(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
        }

    def _whole(
        self, kind: str, choices: list[Json], created_cache_tokens: int | None, **rest: object
    ) -> Json:
        details = {
            "cached_tokens": self.cached_tokens,
            "created_cache_tokens": created_cache_tokens,
            "multimodal_tokens": None,
        }
        return {
            **self._named(kind),
            "choices": choices,
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": self._counts() | {"prompt_tokens_details": details, "completion_tokens_details": None},
            **rest,
            "kv_transfer_params": self.kv_transfer_params,
            "ec_transfer_params": None,
            "metrics": self.metrics,
        }

    def _if_asked(self, ids: list[int]) -> list[int] | None:
        return ids if self.params.token_ids else None


class ChatWire(_Chunks):
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(
            self._chunk(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None},
                prompt_token_ids=self._if_asked(self.params.prompts[0]),
                prompt_text=None,
            )
            for index in range(self.params.n)
        )

    def event(self, index: int, delta: TokenDelta) -> bytes:
        if not (delta.kind or delta.finish_reason or delta.logprobs or self.params.token_ids):
            return b""
        choice: Json = {
            "index": index,
            "delta": {"content": delta.text} if delta.kind == "content" else other_delta(delta),
            "logprobs": delta.logprobs and self._logprobs([delta]),
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        choice["token_ids"] = self._if_asked([] if delta.token is None else [delta.token])
        return self._chunk(choice)

    def closing(self) -> bytes:
        return self._closing(created_cache_tokens=0)

    def whole(self, answers: list[WholeChoice]) -> Json:
        choices = [
            {
                "index": index,
                "message": message_of(answer),
                "logprobs": None if self.params.logprobs is None else self._logprobs(answer.deltas),
                "finish_reason": answer.finish_reason,
                "stop_reason": answer.deltas[-1].stop_reason,
                "token_ids": self._if_asked(answer.token_ids),
                "routed_experts": None,
            }
            for index, answer in enumerate(answers)
        ]
        ids = self._if_asked(self.params.prompts[0])
        return self._whole(
            "chat.completion", choices, 0, prompt_logprobs=None, prompt_token_ids=ids, prompt_text=None
        )

    def _logprobs(self, deltas: list[TokenDelta]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": tokens.decode([token]), "logprob": logprob, "bytes": [*tokens.piece_of(token)]}

        return {
            "content": [
                entry(*ranked[0]) | {"top_logprobs": [entry(*one) for one in ranked[: self.params.logprobs]]}
                for ranked in (delta.logprobs for delta in deltas)
                if ranked
            ]
        }


def other_delta(delta: TokenDelta) -> Json:
    match delta.kind:
        case "reasoning":
            return {"reasoning": delta.text}
        case "name":
            call = {"id": new_id("chatcmpl-tool-"), "type": "function", "index": 0}
            return {"content": None, "tool_calls": [call | {"function": {"name": delta.text}}]}
        case "arguments":
            return {"tool_calls": [{"index": 0, "function": {"arguments": delta.text}}]}
    return {}


def message_of(answer: WholeChoice) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    message |= dict.fromkeys(["refusal", "annotations", "audio", "function_call"])
    if answer.tool_name:
        function = {"name": answer.tool_name, "arguments": answer.arguments}
        message["tool_calls"] = [{"id": new_id("chatcmpl-tool-"), "type": "function", "function": function}]
    return message | {"reasoning": answer.reasoning or None}


class CompletionWire(_Chunks):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(self, params: Params, model: str) -> None:
        super().__init__(params, model)
        self._sent_chars: dict[int, int] = {}  # by choice

    def opening(self) -> bytes:
        return b""

    def event(self, index: int, delta: TokenDelta) -> bytes:
        first, offset = index not in self._sent_chars, self._sent_chars.get(index, 0)
        self._sent_chars[index] = offset + len(delta.text)
        return self._chunk(
            {
                "index": index,
                "text": self._echo(index) + delta.text if first else delta.text,
                "logprobs": delta.logprobs and text_logprobs([delta], offset),
                "finish_reason": delta.finish_reason,
                "stop_reason": delta.stop_reason,
                "prompt_token_ids": self._if_asked(self.params.prompts[index // self.params.n])
                if first
                else None,
                "token_ids": self._if_asked([] if delta.token is None else [delta.token]),
            }
        )

    def closing(self) -> bytes:
        return self._closing()

    def whole(self, answers: list[WholeChoice]) -> Json:
        choices = [
            {
                "index": index,
                "text": self._echo(index) + answer.text,
                "logprobs": None if self.params.logprobs is None else text_logprobs(answer.deltas, 0),
                "finish_reason": answer.finish_reason,
                "stop_reason": answer.deltas[-1].stop_reason,
                "token_ids": self._if_asked(answer.token_ids),
                "prompt_logprobs": None,
                "prompt_token_ids": self._if_asked(answer.prompt_token_ids),
                "routed_experts": None,
            }
            for index, answer in enumerate(answers)
        ]
        return self._whole("text_completion", choices, None)

    def _echo(self, index: int) -> str:
        return (
            tokens.decode(self.params.prompts[index // self.params.n]) if self.params.body.get("echo") else ""
        )


def text_logprobs(deltas: list[TokenDelta], offset: int) -> Json:
    ranks = [delta.logprobs for delta in deltas if delta.logprobs]
    texts = [tokens.decode([ranked[0][0]]) for ranked in ranks]
    return {
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
        "token_logprobs": [ranked[0][1] for ranked in ranks],
        "tokens": texts,
        "top_logprobs": [{tokens.decode([token]): logprob for token, logprob in ranked} for ranked in ranks],
    }
