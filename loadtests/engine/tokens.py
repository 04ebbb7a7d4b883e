"""a token's id is computed from its letters

As in a real one, English comes to about four bytes a token, other characters span several tokens,
and token 0 is `!`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

_MARKS = [b"<|system|>", b"<|user|>", b"<|assistant|>", b"<|tool|>", b"<|image|>", b"<|end|>"]
_TAGS = [b"<think>", b"</think>", b"<tool_call>", b"</tool_call>"]
_SPECIAL = _MARKS + _TAGS
SYSTEM, USER, ASSISTANT, TOOL, IMAGE, END, THINK, THINK_END, CALL, CALL_END = range(256, 266)
FIRST_WORD = 300
VOCABULARY = FIRST_WORD + 4 * 27**5
LONGEST_BYTES = max(map(len, _SPECIAL))

_PIECE = re.compile(b"|".join([rb" ?[A-Za-z][a-z]{0,4}", *map(re.escape, _SPECIAL), b"."]), re.DOTALL)


def encode(text: str) -> list[int]:
    return list(_encoded(text))


@lru_cache(maxsize=16)
def _encoded(text: str) -> tuple[int, ...]:
    """A router may have every replica tokenise a prompt, and those in one process share a core."""
    return tuple(map(token_of, _PIECE.findall(text.encode(errors="replace"))))


def decode(tokens: Iterable[int]) -> str:
    return b"".join(map(piece_of, tokens)).decode(errors="replace")


@lru_cache(maxsize=1 << 16)
def token_of(piece: bytes) -> int:
    if piece in _SPECIAL:
        return SYSTEM + _SPECIAL.index(piece)
    word = piece.lstrip(b" ")
    if not word.isalpha():
        return (piece[0] - ord("!")) % 256
    spelling = sum((letter - 96) * 27**place for place, letter in enumerate(word.lower()))
    return FIRST_WORD + 4 * spelling + 2 * word[:1].isupper() + (word != piece)


@lru_cache(maxsize=1 << 16)
def piece_of(token: int) -> bytes:
    """The template's marks have no text, as with vLLM's `skip_special_tokens`."""
    if token < SYSTEM:
        return bytes([(token + ord("!")) % 256])
    if token < FIRST_WORD:
        return _TAGS[token - THINK] if THINK <= token <= CALL_END else b""
    spelling, flags = divmod(token - FIRST_WORD, 4)
    word = bytes(96 + spelling // 27**place % 27 for place in range(5)).rstrip(b"`")
    return b" " * (flags & 1) + (word.capitalize() if flags & 2 else word)
