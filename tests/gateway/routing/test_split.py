import json
import random

import pytest
from msgspec.structs import replace

from fleet.versions import Rollout, RolloutState
from gateway.apis.request import parse
from gateway.apis.routes import ROUTES
from gateway.apis.turns import turn_of
from gateway.routing.split import TrafficSplit, reply_key

ROLLOUT = Rollout(RolloutState.RUNNING, "1", "2", "", share=0.25)


def turn(*texts, path=b"/v1/chat/completions", field="messages", content=lambda text: text):
    items = [{"role": ("user", "assistant")[at % 2], "content": content(t)} for at, t in enumerate(texts)]
    return turn_of(parse(ROUTES[path], json.dumps({field: items}).encode()), None)


@pytest.mark.parametrize(
    "request_number",
    [
        lambda n: turn(f"Question {n}"),
        lambda n: turn("Hello"),
        lambda n: turn("Is this good?", "yes", f"Is {n} good?"),
        lambda n: None,
    ],
    ids=["distinct", "all the same", "after shared examples", "no conversation"],
)
def test_the_new_version_gets_its_share(request_number):
    split = TrafficSplit(ROLLOUT, random.Random(1))
    assert 85 <= sum(split.place(request_number(n)).on_new for n in range(400)) <= 115


@pytest.mark.parametrize("opening", ["Hello", "Question {}"])
def test_a_conversation_stays_on_its_version_as_the_share_grows_and_at_another_gateway(opening):
    split, other, placed = TrafficSplit(ROLLOUT, random.Random(1)), TrafficSplit(ROLLOUT), []
    for n in range(60):
        first = turn(opening.format(n))
        placed.append(split.place(first))
        split.remember(reply_key(first.opening, first.depth, f"Answer {n}"), placed[-1])
    for key, on_new in split.take_news():
        other.learn(key, on_new)
    for gateway in (split, other):
        gateway.rollout = replace(ROLLOUT, share=0.9)
        again = [gateway.place(turn(opening.format(n), f"Answer {n}\n", "Why?")).on_new for n in range(60)]
        assert again == [conversation.on_new for conversation in placed] and any(again)


def test_a_turn_is_the_same_in_every_api_and_form_of_content():
    def parts(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    texts = "Hello", "Hi", "Why?"
    assert turn(*texts) == turn(*texts, path=b"/v1/messages", content=parts)
    assert turn(*texts) == turn(*texts, path=b"/v1/responses", field="input")
    assert turn(*texts, content=len) is None


def test_a_recheck_gives_the_old_version_its_share_of_conversations_that_it_once_had():
    split, turns = TrafficSplit(ROLLOUT), [turn(f"Question {n}") for n in range(400)]
    on_new = {}
    for share in (0.25, 1, 0.9):
        split.rollout = replace(ROLLOUT, share=share)
        on_new[share] = sum(split.place(each).on_new for each in turns)
    assert on_new[1] == 400 and 345 <= on_new[0.9] <= 375
