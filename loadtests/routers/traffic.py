"""A trace as chat requests, in a quarter of its tokens that take the engines just as long.

Making, sending and reading tokens is what costs CPU here. So each simulated token stands for several
of the trace's, and the replicas' timings, KV cache and step size are scaled to match.
"""

import functools
import random
from dataclasses import dataclass, replace

from loadtests.engine import Options
from loadtests.engine.fake_model import WORDS
from loadtests.engine.params import chat_prompt
from loadtests.engine.prompts import Json
from loadtests.studies import routing
from loadtests.studies.engines import KV_TOKENS_IF_UNKNOWN, StudyRequest
from model_units.profile import Profile
from model_units.timing import Timing
from model_units.traces import RequestTrace
from model_units.traces.trace import BLOCK_TOKENS

TOKEN_SCALE = 4


@dataclass(frozen=True, slots=True)
class TimedChat:
    at_s: float
    body: Json


def scaled_profile(profile: Profile) -> Profile:
    scale, timing = TOKEN_SCALE, profile.timing
    return replace(
        profile,
        kv_tokens=(profile.kv_tokens or KV_TOKENS_IF_UNKNOWN) // scale,
        timing=Timing(
            timing.prefill_base_s,
            timing.prefill_token_s * scale,
            timing.prefill_token_squared_s * scale**2,
            timing.step_base_s * scale,
            timing.step_sequence_s * scale,
            timing.step_context_token_s * scale**2,
        ),
    )


def chats_of(trace: RequestTrace, profile: Profile, requests: int, seed: int) -> list[TimedChat]:
    """The trace's first `requests`, at the pace that loads the replicas as `study routing` does."""
    rows = slice(requests)
    first = RequestTrace(
        trace.time_s[rows],
        trace.input_tokens[rows],
        trace.output_tokens[rows],
        trace.blocks[rows] if trace.blocks else None,
    )
    rng, calls = random.Random(seed), routing.calls_of(first, seed, routing.speed_for_load(first, profile))
    return [TimedChat(call.at, _chat(call, rng)) for call in calls]


def _chat(call: StudyRequest, rng: random.Random) -> Json:
    """Equal blocks have equal text. A word is one token."""
    output_tokens = max(1, round(call.output_tokens / TOKEN_SCALE))
    count = round(call.input_tokens / TOKEN_SCALE) - len(chat_prompt(_body("", output_tokens), Options()))
    words = [word for block in call.blocks for word in _words_of(block)][: max(0, count)]
    return _body(" ".join(words + rng.choices(WORDS, k=count - len(words))), output_tokens)


def _body(text: str, output_tokens: int) -> Json:
    """The simulated model reads the length from the prompt. `max_tokens` would give it away to a router."""
    return {
        "model": Options().model,
        "messages": [{"role": "user", "content": f"{text} in about {output_tokens} tokens"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@functools.lru_cache(maxsize=2**14)
def _words_of(block: int) -> list[str]:
    return random.Random(block).choices(WORDS, k=BLOCK_TOKENS // TOKEN_SCALE)
