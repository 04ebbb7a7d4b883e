"""/v1/messages, Anthropic's API."""

import json

from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.params import Params
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import Wire, error_body, named_event, new_id

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessagesWire(Wire):
    def __init__(self, params: Params, model: str) -> None:
        super().__init__(params, model)
        self._open: str | None = None
        self._block = 0
        self._ending: Json = {}

    @staticmethod
    def error(status: int, message: str, param: str | None = None) -> Json:
        kind = error_body(status, message)["error"]["type"]
        return {"type": "error", "error": {"type": kind, "message": message}}

    def opening(self) -> bytes:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return named_event({"type": "message_start", "message": message})

    def event(self, index: int, delta: TokenDelta) -> bytes:
        if delta.finish_reason:
            self._ending = self._ending_of(delta)
        if not delta.kind or not delta.text:
            return b""
        if delta.kind == "name":
            return self._start("arguments", _tool_use(delta.text, {}))
        kind, field = _DELTAS[delta.kind]
        start = b"" if self._open == delta.kind else self._start(delta.kind, {"type": field, field: ""})
        return start + self._delta({"type": kind, field: delta.text})

    def closing(self) -> bytes:
        ending = named_event({"type": "message_delta", "delta": self._ending, "usage": self._usage()})
        return self._stop() + ending + named_event({"type": "message_stop"})

    def failure(self, message: str) -> bytes:
        return named_event({"type": "error", "error": {"type": "internal_error", "message": message}})

    def whole(self, answers: list[WholeChoice]) -> Json:
        answer, content = answers[0], list[Json]()
        if answer.reasoning:
            content.append({"type": "thinking", "thinking": answer.reasoning, "signature": new_id("")})
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        if answer.tool_name and answer.finish_reason in ("stop", "tool_calls"):
            content.append(_tool_use(answer.tool_name, json.loads(answer.arguments)))
        ending = {key: value for key, value in self._ending_of(answer.deltas[-1]).items() if value}
        return self._message(content or [{"type": "text", "text": ""}], ending, self._usage())

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        return {**head, "content": content, "model": self.model, **ending, "usage": usage}

    def _ending_of(self, last: TokenDelta) -> Json:
        reason = (
            "tool_calls" if self.params.named_tool and last.finish_reason == "stop" else last.finish_reason
        )
        return {
            "stop_reason": "stop_sequence" if last.stop_reason else _STOP_REASONS.get(reason or ""),
            "stop_sequence": last.stop_reason,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "output_tokens": self.output_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
        }

    def _start(self, kind: str, block: Json) -> bytes:
        stop, self._open = self._stop(), kind
        return stop + named_event(
            {"type": "content_block_start", "content_block": block, "index": self._block}
        )

    def _delta(self, delta: Json) -> bytes:
        return named_event({"type": "content_block_delta", "delta": delta, "index": self._block})

    def _stop(self) -> bytes:
        if self._open is None:
            return b""
        events = named_event({"type": "content_block_stop", "index": self._block})
        if self._open == "reasoning":
            events = self._delta({"type": "signature_delta", "signature": new_id("")}) + events
        self._open = None
        self._block += 1
        return events


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("chatcmpl-tool-"), "name": name, "input": arguments}
