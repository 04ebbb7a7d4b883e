import asyncio
import json
import re

import anthropic
import httpx
import openai
import pytest

from loadtests.engine import HEAVY, Fault, SimulatedReplica, expected_answer
from tests.fleet.waiting import until

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Tell me about tides."}]
SHORT = {"messages": MESSAGES, "max_tokens": 8}
LONG = {"messages": MESSAGES, "max_tokens": 100_000, "stream": True}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture
async def replica():
    async with SimulatedReplica(max_num_seqs=2, speed=5, keep_alive_s=0.2) as replica:
        yield replica


@pytest.fixture
async def http(replica):
    async with httpx.AsyncClient(base_url=replica.url, timeout=20, headers={"connection": "close"}) as http:
        yield http


async def start(http, replica, body=LONG, **arguments):
    before = replica.generations
    request = asyncio.create_task(http.post(CHAT, json=body, **arguments))
    await until(lambda: replica.generations > before)
    return request


async def text_of(request):
    return (await request).json()["choices"][0]["message"]["content"]


async def test_the_openai_sdk_reads_thoughts_text_and_tool_calls(replica):
    tool = {"name": "weather", "parameters": SCHEMA}
    chat = {
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": tool}],
        "reasoning_effort": "low",
    }
    responses = {"input": MESSAGES, "tools": [{"type": "function", **tool}], "reasoning": {"effort": "low"}}
    expected = expected_answer(chat)
    async with openai.AsyncOpenAI(base_url=f"{replica.url}/v1", api_key="none") as client:
        message = (await client.chat.completions.create(model="sim", **chat)).choices[0].message
        async with client.responses.stream(model="sim", **responses) as stream:
            thought, text, call = (await stream.get_final_response()).output
        embeddings = await client.embeddings.create(model="sim", input=["a", "b", "a"])
    assert message.reasoning == thought.content[0].text == expected.reasoning
    assert message.content == text.content[0].text == expected.text
    assert message.tool_calls[0].function.arguments == call.arguments == expected.arguments
    first, second, third = (item.embedding for item in embeddings.data)
    assert first == third != second


async def test_the_anthropic_sdk_reads_thoughts_text_and_tool_calls(replica):
    body = {"messages": MESSAGES, "max_tokens": 2000, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    expected = expected_answer(body, "/v1/messages")
    async with anthropic.AsyncAnthropic(base_url=replica.url, api_key="none") as client:
        whole = await client.messages.create(model="sim", **body)
        async with client.messages.stream(model="sim", **body) as stream:
            streamed = await stream.get_final_message()
    for message in whole, streamed:
        thought, text, call = message.content
        assert (thought.thinking, text.text) == (expected.reasoning, expected.text)
        assert (call.input, message.stop_reason) == (json.loads(expected.arguments), "tool_use")


@pytest.mark.parametrize("stream", [True, False])
async def test_clients_that_leave_free_their_slots_and_their_places_in_the_queue(replica, http, stream):
    requests = [await start(http, replica, LONG | {"stream": stream}) for _ in range(3)]
    await until(lambda: (replica.running, replica.waiting) == (2, 1))
    for request in requests:
        request.cancel()
    await until(lambda: (replica.running, replica.waiting) == (0, 0))


async def test_the_priority_header_beats_the_priority_field(replica, http):
    running = [await start(http, replica) for _ in range(2)]
    await until(lambda: replica.running == 2)
    queued = await start(http, replica, LONG | {"priority": -5})
    probe = await start(http, replica, SHORT | {"priority": 9}, headers={"X-Vllm-Priority": "-100"})
    running[0].cancel()
    assert await text_of(probe) == expected_answer(SHORT).text
    for request in running[1], queued:
        request.cancel()


@pytest.mark.parametrize(("fault", "gauge_moves"), [(Fault.HANG, False), (Fault.SPIN, True)])
async def test_a_stopped_engine_passes_its_health_check(replica, http, fault, gauge_moves):
    await http.post("/sim/fault", json={"fault": fault})
    before = (await http.get("/metrics")).text
    request = await start(http, replica, SHORT)
    assert not (await asyncio.wait([request], timeout=0.1))[0]
    assert (await http.get("/health")).status_code == 200
    assert ((await http.get("/metrics")).text != before) == gauge_moves
    await http.post("/sim/fault", json={"fault": None})
    assert await text_of(request) == expected_answer(SHORT).text


async def test_one_rank_can_hang_alone():
    async with SimulatedReplica(engines=2) as replica, httpx.AsyncClient(base_url=replica.url) as http:
        replica.inject(Fault.HANG, engine=0)
        stuck = await start(http, replica, SHORT)
        await http.post(CHAT, json=SHORT)
        page = (await http.get("/metrics")).text
        stuck.cancel()
    assert re.findall(r"generation_tokens_total\{.*\} (.*)", page) == ["0.0", "8.0"]


async def test_one_stream_freezes_while_another_flows(replica, http):
    replica.inject(Fault.FREEZE_STREAM)
    frozen = await start(http, replica, SHORT | {"stream": True})
    assert "[DONE]" in (await http.post(CHAT, json=LONG | {"max_tokens": 50})).text
    assert frozen.cancel()


async def test_bad_weights_change_the_answers_until_healed(replica, http):
    right = expected_answer(SHORT).text
    replica.inject(Fault.WRONG)
    assert await text_of(http.post(CHAT, json=SHORT)) not in (right, "!" * 8)
    replica.inject(Fault.GARBAGE)
    assert await text_of(http.post(CHAT, json=SHORT)) == "!" * 8
    replica.heal()
    assert await text_of(http.post(CHAT, json=SHORT)) == right


async def test_a_slow_replica_spends_its_factor_more_engine_time(replica, http):
    await http.post(CHAT, json=SHORT)  # fills the prefix cache
    busy = [replica.cores[0].batcher.busy_s]
    for factor in 1, 4:
        replica.inject(Fault.SLOW, factor=factor)
        await http.post(CHAT, json=SHORT)
        busy.append(replica.cores[0].batcher.busy_s)
    assert (busy[2] - busy[1]) / (busy[1] - busy[0]) == pytest.approx(4)


@pytest.mark.parametrize("order", [("/sim/fault", {"fault": "abort"}), ("/sleep", None)])
async def test_an_abort_ends_a_stream_with_done(replica, http, order):
    request = await start(http, replica)
    await http.post(order[0], json=order[1])
    assert re.search(r'"finish_reason":"abort".*\n\ndata: \[DONE\]\n\n$', (await request).text)


async def test_a_sleeping_replica_holds_requests_until_woken(replica, http):
    await http.post("/sleep?level=1")
    request = await start(http, replica, SHORT)
    assert (await http.get("/is_sleeping")).json() == {"is_sleeping": True}
    assert not request.done()
    await http.post("/wake_up")
    assert await text_of(request) == expected_answer(SHORT).text


@pytest.mark.parametrize("fault", [Fault.KILL, Fault.BROKEN_HTTP])
async def test_a_cut_or_broken_stream_is_an_error_and_healing_restores_the_port(replica, http, fault):
    request = await start(http, replica)
    replica.inject(fault)
    for doomed in request, http.post(CHAT, json=SHORT):
        with pytest.raises(httpx.TransportError):
            await doomed
    replica.heal()
    await until(lambda: replica.listening)
    assert (await http.post(CHAT, json=SHORT)).status_code == 200


@pytest.mark.parametrize("fault", [Fault.ENDLESS, Fault.RUNAWAY])
async def test_endless_output_passes_any_limit(replica, http, fault):
    replica.inject(fault)
    size = 0
    async with http.stream("POST", CHAT, json=SHORT | {"stream": True}) as response:
        async for part in response.aiter_bytes():
            if (size := size + len(part)) > 20_000:
                break
    assert size > 20_000


async def test_a_heavy_request_blocks_even_the_health_check(replica, http):
    heavy = asyncio.create_task(http.post("/v1/completions", json={"prompt": HEAVY}))
    await until(lambda: replica.received)
    with pytest.raises(httpx.ReadTimeout):
        await http.get("/health", timeout=httpx.Timeout(20, read=0.1))
    replica.heal()
    assert (await heavy).status_code == 200


async def test_an_idle_connection_is_closed(replica):
    reader, writer = await asyncio.open_connection(replica.host, replica.port)
    writer.write(b"GET /health HTTP/1.1\r\n\r\n")
    assert (await asyncio.wait_for(reader.read(), 20)).startswith(b"HTTP/1.1 200")
    writer.close()


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"{}", b'{"messages":[7]}', b'{"messages":[{"role":"user"}],"n":"x"}']
)
async def test_a_bad_body_gets_a_400(http, body):
    assert (await http.post(CHAT, content=body)).json()["error"]["code"] == 400


@pytest.mark.parametrize("field", [{"enum": []}, {"type": "integer", "minimum": 5, "maximum": 1}, 7])
async def test_a_schema_that_cannot_be_followed_is_refused_and_stops_no_other_answer(http, field):
    schema = {"properties": {"city": field}}
    shape = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    tools = {"tools": [{"name": "weather", "parameters": schema}], "tool_choice": "required"}
    for fields in shape, tools:
        assert "cannot follow this JSON schema" in (await http.post(CHAT, json=SHORT | fields)).text
    assert await text_of(http.post(CHAT, json=SHORT)) == expected_answer(SHORT).text


async def test_a_stream_for_a_rank_that_is_not_there_gets_a_400(http):
    assert (await http.post(CHAT, json=LONG, headers={"x-data-parallel-rank": "9"})).status_code == 400


@pytest.mark.parametrize(
    "order", [{"fault": "x"}, {"fault": "block_api", "seconds": "x"}, {"fault": "slow", "factor": 0}]
)
async def test_a_bad_order_for_a_fault_changes_nothing(replica, http, order):
    assert (await http.post("/sim/fault", json=order)).status_code == 400
    assert not replica.faults


async def test_an_api_key_guards_only_v1():
    async with SimulatedReplica(api_key="k") as replica, httpx.AsyncClient(base_url=replica.url) as http:
        assert (await http.get("/v1/models")).json() == {"error": "Unauthorized"}
        assert (await http.get("/v1/models", headers={"authorization": "Bearer k"})).is_success
        assert (await http.get("/metrics")).is_success
