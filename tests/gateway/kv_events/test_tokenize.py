import json

import pytest

from gateway.apis.request import LARGE_BYTES, parse
from gateway.apis.routes import ROUTES
from gateway.kv_events.tokenize import can_tokenize, given_token_ids, tokenize_body

CHAT, COMPLETIONS = b"/v1/chat/completions", b"/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def request(path, **fields):
    return parse(ROUTES[path], json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        (CHAT, {"messages": HELLO, "documents": [{"text": "a"}]}),
        (CHAT, {"messages": HELLO, "truncate_prompt_tokens": 5}),
        (CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": "none"}),
        (CHAT, {"messages": HELLO, "user": "a" * LARGE_BYTES}),
        (CHAT, {}),
        (CHAT + b"/batch", {"messages": [HELLO]}),
        (COMPLETIONS, {"prompt": ["a", "b"]}),
        (b"/v1/embeddings", {"input": "a"}),
    ],
)
def test_what_tokenize_would_get_wrong_is_left_to_the_estimate(path, fields):
    assert not can_tokenize(request(path, **fields))


@pytest.mark.parametrize(
    ("path", "fields", "sent"),
    [
        (
            COMPLETIONS,
            {"prompt": ["a"], "add_special_tokens": False},
            {"prompt": "a", "add_special_tokens": False},
        ),
        (
            CHAT,
            {"messages": HELLO, "tools": TOOLS, "documents": None, "n": 2},
            {"messages": HELLO, "tools": TOOLS},
        ),
        (
            CHAT,
            {"messages": HELLO, "reasoning_effort": "none", "chat_template_kwargs": {"a": 1}},
            {
                "messages": HELLO,
                "chat_template_kwargs": {"a": 1, "enable_thinking": False, "reasoning_effort": "none"},
            },
        ),
    ],
)
def test_tokenize_is_sent_all_that_shapes_the_prompt(path, fields, sent):
    asked = request(path, model="adapter", **fields)
    assert can_tokenize(asked)
    assert json.loads(tokenize_body(asked, "base")) == sent | {"model": "base"}


@pytest.mark.parametrize(("prompt", "ids"), [([1, 2], [1, 2]), ([[1, 2]], [1, 2]), ([1, "a"], None)])
def test_token_ids_are_read_from_the_request(prompt, ids):
    assert given_token_ids(request(COMPLETIONS, prompt=prompt)) == ids
