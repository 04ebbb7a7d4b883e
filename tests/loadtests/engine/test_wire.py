"""The simulated replica against captures of a real vLLM 0.32."""

import json
import re

import httpx
import pytest

from loadtests.engine import SimulatedReplica
from tests.loadtests.engine.captured import CAPTURES, capture

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEPT_VALUES = {"type", "object", "role", "finish_reason", "stop_reason", "status", "code", "param", "model"}


def shape(value, key=None):
    """The keys in order, the types, and the values that a client branches on."""
    if isinstance(value, dict):
        return [(name, shape(item, name)) for name, item in value.items()]
    if isinstance(value, list):
        items = [list(item.values()) for item in value] if key == "top_logprobs" else value
        return sorted({repr(shape(item)) for item in items})
    return value if key in KEPT_VALUES else type(value).__name__


def shapes(body):
    """A stream's lines, each kind once, in the order in which they first appear."""
    lines = []
    for line in body.split("\n"):
        prefix, brace, rest = line.partition("{")
        if brace:
            value = json.loads(brace + rest)
            compact = json.dumps(value, separators=(",", ":"), ensure_ascii=False) == brace + rest
            line = repr((prefix, compact, shape(value)))
        lines.append(line)
    return list(dict.fromkeys(lines))


@pytest.fixture
async def replica():
    async with SimulatedReplica(model=MODEL, max_model_len=4096, speed=10) as replica:
        yield replica


@pytest.fixture
async def http(replica):
    async with httpx.AsyncClient(base_url=replica.url) as http:
        yield http


# The real model chose to stop at these points, and the simulated one has to be asked to.
SHORT = {"messages": [{"role": "user", "content": "Name colours in about 1 tokens."}]}
CHANGES = {"chat": SHORT, "chat-stream": SHORT, "chat-stream-ids-usage": SHORT}
CHANGES["chat-stream-tool-call-cut"] = {"max_tokens": 5}
NAMES = sorted({path.stem for path in CAPTURES.glob("*.txt")} - {"metrics", "chat-stream-engine-death"})


@pytest.mark.parametrize("name", NAMES)
async def test_a_response_has_the_shape_of_the_real_one(http, name):
    real = capture(name)
    response = await http.post(real.path, json=real.sent | CHANGES.get(name, {}))
    assert (response.status_code, response.headers["content-type"]) == (real.status, real.content_type)
    ours = shapes(response.text)
    if name == "chat-stream-tool-call-cut":  # the real one was cut before its first argument
        assert ours[:3] == shapes(real.response)[:3]
    else:
        assert ours == shapes(real.response)
    assert real.status == 200 or response.text == real.response


async def test_an_engine_death_has_the_shape_of_the_real_one(replica, http):
    real, ours = capture("chat-stream-engine-death"), ""
    async with http.stream("POST", real.path, json=real.sent | {"max_tokens": 4000}) as response:
        async for text in response.aiter_text():
            if not ours:
                replica.inject("engine_death")
            ours += text
    assert shapes(ours) == shapes(real.response)
    assert ours.split("\n\n")[-3:] == real.response.split("\n\n")[-3:]


async def test_the_model_list_has_the_shape_of_the_real_one(http):
    assert shapes((await http.get("/v1/models")).text) == shapes((CAPTURES / "models.json").read_text())


async def test_every_metric_has_a_real_name_type_and_labels(http):
    def series(page):
        samples = re.findall(r"^(vllm:\w+)\{(.*)\}", page, re.MULTILINE)
        return {name: re.findall(r'(\w+)="', labels) for name, labels in samples}

    await http.post("/v1/completions", json={"prompt": "Hello"})
    page, real_page = (await http.get("/metrics")).text, (CAPTURES / "metrics.txt").read_text()
    ours, real = series(page), series(real_page)
    assert set(ours.pop("vllm:cache_config_info")) < set(real["vllm:cache_config_info"])
    assert ours == {name: real[name] for name in ours}
    assert set(re.findall("# TYPE .*", page)) < set(re.findall("# TYPE .*", real_page))
    assert f'vllm:generation_tokens_total{{engine="0",model_name="{MODEL}"}} 16.0' in page
