"""/v1/responses. vLLM sorts each event's keys, but for `type`, which comes last."""

import itertools

from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.params import Params
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import Wire, named_event, new_id

_ID_PREFIXES = {"content": "msg_", "reasoning": "rs_", "arguments": "fc_"}
_EVENTS = {"content": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}


class ResponsesWire(Wire):
    id_prefix = "resp_"

    def __init__(self, params: Params, model: str) -> None:
        super().__init__(params, model)
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._status = "in_progress"
        self._kind = self._item_id = self._call_id = self._name = ""  # of the open item
        self._texts: list[str] = []

    def opening(self) -> bytes:
        return b"".join(self._event(name, response=self._response()) for name in ("created", "in_progress"))

    def event(self, index: int, delta: TokenDelta) -> bytes:
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"  # an abort too
        if not delta.kind or not delta.text:
            return b""
        if delta.kind == "name":
            self._name, self._call_id = delta.text, new_id("chatcmpl-tool-")
            return self._open("arguments")
        opened = b"" if self._kind == delta.kind else self._open(delta.kind)
        self._texts.append(delta.text)
        return opened + self._text_event("delta", delta=delta.text)

    def closing(self) -> bytes:
        return self._close() + self._event("completed", response=self._response())

    def failure(self, message: str) -> None:
        return None

    def whole(self, answers: list[WholeChoice]) -> Json:
        for delta in answers[0].deltas:
            self.event(0, delta)
        self._close()
        return self._response()

    def _event(self, kind: str, /, **fields: object) -> bytes:
        fields["sequence_number"] = next(self._numbers)
        return named_event({**dict(sorted(fields.items())), "type": f"response.{kind}"})

    def _item_event(self, kind: str, /, **fields: object) -> bytes:
        if self._kind != "arguments":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id, output_index=len(self._output), **fields)

    def _text_event(self, stage: str, **fields: object) -> bytes:
        if self._kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{_EVENTS[self._kind]}.{stage}", **fields)

    def _open(self, kind: str) -> bytes:
        events = self._close()
        self._kind, self._item_id, self._texts = kind, new_id(_ID_PREFIXES[kind]), []
        events += self._event("output_item.added", item=self._item(None), output_index=len(self._output))
        if kind != "arguments":
            events += self._item_event("content_part.added", part=self._part("", logprobs=[]))
        return events

    def _close(self) -> bytes:
        if not self._kind:
            return b""
        text = "".join(self._texts)
        if self._kind == "arguments":
            events = self._text_event("done", arguments=text, name=self._name)
        else:
            events = self._text_event("done", text=text)
            events += self._item_event("content_part.done", part=self._part(text))
        events += self._event("output_item.done", item=self._item(text), output_index=len(self._output))
        self._output.append(self._item(text))
        self._kind = ""
        return events

    def _part(self, text: str, logprobs: list[Json] | None = None) -> Json:
        if self._kind == "reasoning":
            return {"text": text, "type": "reasoning_text"}
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": logprobs}

    def _item(self, text: str | None) -> Json:
        status = "in_progress" if text is None else "completed"
        if self._kind == "arguments":
            call = {"arguments": text or "", "call_id": self._call_id, "name": self._name}
            return {**call, "type": "function_call", "id": self._item_id, "namespace": None, "status": status}
        content = [] if text is None else [self._part(text)]
        if self._kind == "reasoning":
            head: Json = {"id": self._item_id, "summary": [], "type": "reasoning"}
            return {**head, "content": content or None, "encrypted_content": None, "status": status}
        head = {"id": self._item_id, "content": content, "role": "assistant"}
        return {**head, "status": status, "type": "message", "phase": None}

    def _response(self) -> Json:
        body = self.params.body
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "instructions": body.get("instructions"),
            "metadata": body.get("metadata"),
            "model": self.model,
            "object": "response",
            "output": self._output,
            "parallel_tool_calls": True,
            "temperature": float(body.get("temperature") or 0),
            "tool_choice": body.get("tool_choice", "auto" if body.get("tools") else "none"),
            "tools": body.get("tools", []),
            "top_p": 1.0,
            "background": False,
            "max_output_tokens": self.params.max_tokens,
            **dict.fromkeys(["max_tool_calls", "previous_response_id", "prompt"]),
            "reasoning": body.get("reasoning"),
            "service_tier": "auto",
            "status": self._status,
            "text": body.get("text"),
            "top_logprobs": None,
            "truncation": "disabled",
            "usage": None if self._status == "in_progress" else self._usage(),
            "user": body.get("user"),
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "kv_transfer_params": self.kv_transfer_params,
            **dict.fromkeys(["ec_transfer_params", "input_messages", "output_messages"]),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self.cached_tokens,
                "cache_write_tokens": 0,
                "input_tokens_per_turn": [],
                "cached_tokens_per_turn": [],
            },
            "output_tokens": self.output_tokens,
            "output_tokens_details": {
                "reasoning_tokens": 0,
                "tool_output_tokens": 0,
                "output_tokens_per_turn": [],
                "tool_output_tokens_per_turn": [],
            },
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
