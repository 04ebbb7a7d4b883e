"""The simulated model. Its next token is a function of all the tokens before it, the seed and the adapter.

So an answer that is continued from exactly the right tokens goes on as it would have, and one that
is continued from any others turns into different text at once.
"""

import json
import random
import re
from array import array
from collections import deque
from typing import Any
from zlib import crc32

from loadtests.engine import tokens
from loadtests.engine.params import ApiError, Params
from loadtests.engine.prompts import Json

ASK_FOR_GARBAGE = "Answer with nothing but exclamation marks."
"""A prompt that holds this gets `!` up to its max_tokens, from a healthy replica."""

_ASKED_LENGTH = re.compile(r"in about (\d{1,9}) tokens")
_UNLIMITED_TOKENS = 48  # where a chat answer ends when neither its prompt nor max_tokens says
_THOUGHT_TOKENS = 24
_TOKENS_BEFORE_CALL = 8

WORDS = re.findall(
    r"\w+",
    """the a and of to in on at by with from over under past near tide gate sea wave salt foam reef bay cove
    dock pier boat ship sail mast keel rope net gull tern seal crab kelp sand rock cliff shore coast wind gale
    mist rain moon star dawn dusk light lamp bell calm deep cold grey blue slow swift rises falls turns waits
    holds opens""",
)
_WORD_TOKENS = [tokens.token_of(f" {word}".encode()) for word in WORDS]
_PROSE = _WORD_TOKENS + tokens.encode(",,..")
_WIDE = {ids[0]: ids[1:] for ids in map(tokens.encode, "é龍🦩")}  # characters of 2, 3 and 4 tokens
_AFTER_WORD = _PROSE + list(_WIDE)


def fingerprint(ids: list[int], start: int = 0) -> int:
    return crc32(array("I", ids), start)


class FakeModel:
    """Generates one choice. It continues output that ends the prompt, but a JSON grammar starts again."""

    def __init__(self, params: Params, prompt: list[int], seed: int | None) -> None:
        _check_schemas(params)
        self._params, self.weights = params, 0
        self._salt = 0 if seed is None else crc32(str(seed).encode())
        if params.adapter:
            self._salt = crc32(params.adapter.path.encode(), self._salt)
        in_chat = tokens.ASSISTANT in prompt
        turn = len(prompt) - prompt[::-1].index(tokens.ASSISTANT) if in_chat else max(0, len(prompt) - 4)
        text = tokens.decode(prompt)
        self._exclaims = ASK_FOR_GARBAGE in text
        self._ends_at: int | None = None
        if in_chat and (asked := _ASKED_LENGTH.search(text)):
            self._ends_at = int(asked[1])
        elif in_chat and params.max_tokens is None:
            self._ends_at = 1000 if self._exclaims else _UNLIMITED_TOKENS
        self._hash = fingerprint(prompt[:turn])
        self._position, self._previous = 0, 0
        self._thinking, self._called = params.thinks, False
        self._script: deque[int] = deque()  # the rest of a character, a tool call or a JSON value
        for token in prompt[turn:]:
            self.accept(token)
        self._grammar_due = params.schema is not None or (params.must_call and bool(params.tools))

    def choose(self, may_end: bool) -> int:
        if self._grammar_due and not self._thinking:
            self._start_grammar()
        if self._script and (may_end or self._script[0] != tokens.END):
            return self._script[0]
        if self._thinking:
            if not self._position or self._position > _THOUGHT_TOKENS:
                return tokens.THINK_END if self._position else tokens.THINK
        elif self._params.tools and not self._called:
            if self._position >= _TOKENS_BEFORE_CALL + _THOUGHT_TOKENS * self._params.thinks:
                return tokens.CALL
        elif may_end and self._ends_at is not None and self._position >= self._ends_at:
            return tokens.END
        if self._exclaims:
            return 0
        choices = _AFTER_WORD if self._previous >= tokens.FIRST_WORD else _PROSE
        return choices[self._draw() % len(choices)]

    def accept(self, token: int) -> None:
        self._hash = crc32(token.to_bytes(4, "little"), self._hash)
        self._position += 1
        self._previous = token
        if self._script and self._script.popleft() != token:
            self._script.clear()
        if token == tokens.THINK_END:
            self._thinking = False
        elif token == tokens.CALL and self._params.tools:
            self._called, self._script = True, deque(self._call())
        elif token in _WIDE and not self._script:
            self._script.extend(_WIDE[token])

    def logprobs(self, chosen: int, alternatives: int) -> list[tuple[int, float]]:
        """The chosen token, which is a confident one, and then the runners-up."""
        draw = self._draw()
        others = [token for token in (_WORD_TOKENS * 2)[draw % len(WORDS) :] if token != chosen]
        ranked = [(token, -4.0 - rank - draw % 97 / 100) for rank, token in enumerate(others)]
        return [(chosen, -0.001 - draw % 89 / 2000), *ranked[: max(0, alternatives - 1)]]

    def _draw(self) -> int:
        return ((self._hash ^ self._salt) + self.weights * 7919) * 0x9E3779B97F4A7C15 >> 40 & 0xFFFFFF

    def _start_grammar(self) -> None:
        self._grammar_due = False
        if self._params.must_call and self._params.tools:
            self._script = deque([tokens.CALL])
        else:
            value = _value(self._params.schema or {}, random.Random(self._draw()))
            self._script = deque([*tokens.encode(json.dumps(value, ensure_ascii=False)), tokens.END])

    def _call(self) -> list[int]:
        rng = random.Random(self._draw())
        tool = rng.choice(self._params.tools)
        arguments = json.dumps(_arguments(tool, rng), ensure_ascii=False)
        return [*tokens.encode(f"{tool['name']}\n{arguments}"), tokens.CALL_END, tokens.END]


def _check_schemas(params: Params) -> None:
    """Tries them at once: an error in the middle of a step would stop every answer on the engine."""
    try:
        if params.schema is not None:
            _value(params.schema, random.Random(0))
        for tool in params.tools:
            _arguments(tool, random.Random(0))
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ApiError(f"The simulated model cannot follow this JSON schema: {error}") from error


def _arguments(tool: Json, rng: random.Random) -> Any:
    schema = tool.get("parameters") or tool.get("input_schema") or {"properties": {}}
    return _value({"type": "object", **schema}, rng)


def _value(schema: Json, rng: random.Random) -> Any:
    """A value of a plain JSON schema."""
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type", "object" if "properties" in schema else "string"):
        case "object":
            fields = schema.get("properties", {"title": {}, "text": {}})
            return {name: _value(field, rng) for name, field in fields.items()}
        case "array":
            count = min(schema.get("minItems", 3), schema.get("maxItems", 10_000))
            return [_value(schema.get("items", {}), rng) for _ in range(count)]
        case "integer" | "number":
            low = int(schema.get("minimum", 0))
            return rng.randint(low, int(schema.get("maximum", low + 999)))
        case "boolean":
            return rng.random() < 0.5
        case _:
            words = " ".join(rng.choices([*WORDS, "龍"], k=8 + schema.get("minLength", 0) // 2))
            return words[: schema.get("minLength") or schema.get("maxLength")]
