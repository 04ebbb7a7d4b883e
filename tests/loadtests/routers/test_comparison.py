import asyncio
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from loadtests import gateways
from loadtests.engine import Options
from loadtests.engine.params import CHAT, chat_prompt
from loadtests.load.bodies import chat_body, prompt
from loadtests.load.client import LoadClient
from loadtests.load.reply import ReceivedResponse
from loadtests.routers.comparison import SETUPS, RouterResult, measure, result_of, running_router, verdicts
from loadtests.routers.traffic import TOKEN_SCALE, chats_of, scaled_profile
from model_units.profile import load_profile
from model_units.traces import RequestTrace

PROFILE = load_profile("llama-8b-h200")


def trace_of(blocks):
    count = len(blocks)
    return RequestTrace(np.arange(count, dtype=float), np.full(count, 2048), np.full(count, 40), blocks)


def test_prompts_have_the_traces_lengths_and_share_just_its_blocks():
    chats = chats_of(trace_of([(1, 2, 3, 4), (1, 2, 5, 6), (7, 8, 9, 10)]), PROFILE, 2, seed=1)
    first, second = (chat_prompt(chat.body, Options()) for chat in chats)
    assert [len(first), len(second)] == pytest.approx([2048 / TOKEN_SCALE] * 2, abs=1)
    first, second = (chat.body["messages"][0]["content"].split() for chat in chats)
    shared = 1024 // TOKEN_SCALE
    assert first[:shared] == second[:shared] and first[shared : shared + 4] != second[shared : shared + 4]


def test_fewer_tokens_cost_a_scaled_replica_the_same_time_and_room():
    scaled = scaled_profile(PROFILE)
    units = scaled.cost_model(8).units(40_000 / TOKEN_SCALE, 400 / TOKEN_SCALE)
    assert units == pytest.approx(PROFILE.cost_model(8).units(40_000, 400))
    assert scaled.kv_tokens * TOKEN_SCALE == pytest.approx(PROFILE.kv_tokens, abs=TOKEN_SCALE)


def test_a_failed_request_counts_as_the_slowest():
    result = result_of("tidegate", [ReceivedResponse(CHAT, {}, 1.0, 1.5, error="HTTP 503")])
    assert (result.errors, result.p50_s, result.lateness_p99_s) == (1, math.inf, 0.5)


@pytest.mark.parametrize(
    ("rival", "met"),
    [({}, True), ({"p95_s": 1.9}, False), ({"lateness_p99_s": 0.3}, None), ({"p95_s": math.inf}, None)],
    ids=["half", "over half", "sent late", "broken"],
)
def test_the_verdict_is_against_the_best_rival_and_needs_sound_runs(rival, met):
    ours = RouterResult("tidegate", 100, 0, 0.2, 1.0, 3.0, 0.2, 0.01)
    slow = replace(ours, name="sglang-router", p95_s=9.0)
    (verdict,) = verdicts([ours, slow, replace(slow, **{"name": "vllm-router", "p95_s": 2.0} | rival)])
    assert verdict.met is met


def test_only_a_run_with_kv_events_is_judged_against_rivals_that_had_them():
    p95_s = {"tidegate": 1, "tidegate-kv-events": 1, "vllm-router": 4, "vllm-router-kv-events": 1.5}
    judged = verdicts([RouterResult(name, 100, 0, 0.2, each, 9, 0.2, 0) for name, each in p95_s.items()])
    assert [(one.rival, one.met) for one in judged] == [
        ("vllm-router", True),
        ("vllm-router-kv-events", False),
    ]


@pytest.mark.slow
async def test_a_trace_goes_through_tidegate_over_sockets():
    chats = chats_of(trace_of([(1, 2, 3, 4)] * 40), PROFILE, 40, seed=1)
    result = await measure("tidegate-kv-events", chats, PROFILE, gateways.PEERS_DIR)
    assert (result.requests, result.errors) == (30, 0) and result.cached > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sglang-router", "vllm-router", "vllm-router-kv-events"])
async def test_a_rival_sees_the_prompt_of_a_chat(name, need):
    need(gateways.installed(SETUPS[name].gateway), f"{name} is not installed: run .ci/install-peers")
    rng = random.Random(1)
    async with (
        running_router(SETUPS[name], PROFILE, gateways.PEERS_DIR) as router,
        LoadClient(router.url) as client,
    ):

        async def cached_tokens(conversations):
            bodies = [chat_body("sim", prompt(1100, rng, [2 * n, 2 * n + 1]), 50) for n in conversations]
            return [reply.cached_tokens for reply in await asyncio.gather(*map(client.ask, bodies))]

        assert max(await cached_tokens(range(8))) < 512
        assert min(await cached_tokens([3, 1, 7, 0, 2, 6, 5, 4])) >= 1024
