"""Tokens become text as in vLLM: whole characters, stop strings, then the reasoning and tool parsers."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, field

from loadtests.engine import tokens
from loadtests.engine.fake_model import FakeModel
from loadtests.engine.options import Options
from loadtests.engine.params import CHAT, COMPLETIONS, RESPONSES, Params, adapter_of, read_params
from loadtests.engine.prompts import Json

_Utf8 = codecs.getincrementaldecoder("utf-8")

# The parsers: in this kind of text, this token begins that kind.
_TRANSITIONS = {
    ("content", tokens.THINK): "reasoning",
    ("reasoning", tokens.THINK_END): "content",
    ("content", tokens.CALL): "name",
    ("arguments", tokens.CALL_END): "content",
}


@dataclass(slots=True)
class TokenDelta:
    """What one token adds. Its kind is content, reasoning, name (of a tool), arguments, or None."""

    token: int | None
    kind: str | None
    text: str
    finish_reason: str | None = None
    stop_reason: str | None = None
    logprobs: list[tuple[int, float]] | None = None


@dataclass(slots=True)
class WholeChoice:
    """One whole choice."""

    prompt_token_ids: list[int]
    deltas: list[TokenDelta] = field(default_factory=list)

    def joined(self, kind: str) -> str:
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)

    @property
    def text(self) -> str:
        return self.joined("content")

    @property
    def reasoning(self) -> str:
        return self.joined("reasoning")

    @property
    def tool_name(self) -> str:
        return self.joined("name")

    @property
    def arguments(self) -> str:
        return self.joined("arguments")

    @property
    def token_ids(self) -> list[int]:
        return [delta.token for delta in self.deltas if delta.token is not None]

    @property
    def finish_reason(self) -> str | None:
        return self.deltas[-1].finish_reason


class TagParser:
    """The reasoning and tool parsers. It begins in plain content, so half a block leaks as content."""

    def __init__(self) -> None:
        self.kind, self.tool_name = "content", ""

    def parse(self, delta: TokenDelta) -> bool:
        """Sets the delta's kind and text. Says whether its token was a tag."""
        delta.kind = self.kind
        if following := _TRANSITIONS.get((self.kind, delta.token or 0)):
            delta.kind, delta.text, self.kind = None, "", following
        elif self.kind == "name" and delta.text == "\n":
            self.kind, delta.text = "arguments", self.tool_name
        elif self.kind == "name":
            self.tool_name += delta.text
            delta.kind, delta.text = None, ""
        return following is not None


class ChoiceState:
    """Generates one choice, a token at a time."""

    def __init__(self, params: Params, index: int, options: Options) -> None:
        self.params, self.index, self.prompt = params, index, params.prompts[index // params.n]
        seed = None if params.seed is None else params.seed + index % params.n
        self.model = FakeModel(params, self.prompt, seed)
        self.limit = params.max_tokens or options.max_model_len - len(self.prompt)
        self.count, self.finished = 0, False
        self._utf8 = _Utf8("replace")
        self._utf8.decode(b"".join(map(tokens.piece_of, self.prompt[-4:])))
        # vLLM's detokeniser, started inside a character, gives the whole prompt as its first text.
        self._echo = tokens.decode(self.prompt)[:-1] if self._utf8.getstate()[0] else ""
        self._lag = 0 if params.keep_stop else max(map(len, params.stop), default=1) - 1
        self._unsent, self._tail = "", ""
        self._parses = params.parses
        self._parser = TagParser()

    def step(self, forced: int | None = None) -> TokenDelta:
        params, model = self.params, self.model
        may_end = not params.ignore_eos and self.count >= params.min_tokens
        token = model.choose(may_end) if forced is None else forced
        delta = TokenDelta(token, "content", self._utf8.decode(tokens.piece_of(token)))
        if params.logprobs is not None:
            delta.logprobs = model.logprobs(token, params.logprobs)
        model.accept(token)
        self.count += 1
        if self._echo and delta.text:
            delta.text, self._echo = self._echo + delta.text, ""
        if token == tokens.END:
            delta.finish_reason = "tool_calls" if self._parser.tool_name and not params.named_tool else "stop"
        elif self.count >= self.limit:
            delta.finish_reason = "length"
        if self._parses:
            self._parse(delta)
        if params.stop and delta.kind == "content":
            self._watch_for_stop(delta)
        if token == tokens.END and not delta.text:
            delta.kind = None
        self.finished = delta.finish_reason is not None
        return delta

    def abort(self) -> TokenDelta:
        self.finished = True
        return TokenDelta(None, "content", self._unsent, "abort")

    def _watch_for_stop(self, delta: TokenDelta) -> None:
        seen = self._tail + delta.text
        self._unsent += delta.text
        for stop in self.params.stop if self.count > self.params.min_tokens else ():
            if (at := seen.find(stop, max(0, len(self._tail) - len(stop) + 1))) >= 0:
                excess = len(seen) - at - (len(stop) if self.params.keep_stop else 0)
                self._unsent = self._unsent[: len(self._unsent) - excess]
                delta.finish_reason, delta.stop_reason = "stop", stop
                break
        self._tail = seen[-max(map(len, self.params.stop)) :]
        ready = max(0, len(self._unsent) - (0 if delta.finish_reason else self._lag))
        delta.text, self._unsent = self._unsent[:ready], self._unsent[ready:]

    def _parse(self, delta: TokenDelta) -> None:
        if self._parser.parse(delta) and self._unsent:  # a tag ends the text that was kept back
            delta.kind, delta.text, self._unsent = "content", self._unsent, ""


def choices_of(params: Params, options: Options) -> Iterable[ChoiceState]:
    return (ChoiceState(params, index, options) for index in range(len(params.prompts) * params.n))


def expected_answers(
    body: Json, path: str | None = None, options: Options | None = None
) -> list[WholeChoice]:
    """What a healthy replica answers, choice by choice, unless it is asked to sample with no seed.

    The answer is the base model's, unless the body's model is among the options' `lora_modules`.
    """
    path = path or (COMPLETIONS if "prompt" in body else RESPONSES if "input" in body else CHAT)
    options = options or Options()
    answers = []
    body = body if adapter_of(body, options) else {**body, "model": None}
    for choice in choices_of(read_params(path, body, options), options):
        answers.append(WholeChoice(choice.prompt))
        while not choice.finished:
            answers[-1].deltas.append(choice.step())
    return answers


def expected_answer(body: Json, path: str | None = None, options: Options | None = None) -> WholeChoice:
    return expected_answers(body, path, options)[0]
