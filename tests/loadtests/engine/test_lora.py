import asyncio
import re

import pytest

from loadtests.engine import Fault, Options, SimulatedReplica, expected_answer
from loadtests.engine.lora import LOAD, UNLOAD
from tests.fleet.waiting import until
from tests.loadtests.engine.serving import CHAT, SHORT, WORDY, cached_in, text_in

MODULES = {"legal": "/adapters/legal", "sql": "/adapters/sql"}
NEW = {"lora_name": "new", "lora_path": "/adapters/new"}


async def test_each_adapter_has_its_own_answers_and_its_own_cache(serve):
    replica, http = await serve(max_loras=1, lora_modules=MODULES)
    texts = set()
    for model in "sim", *MODULES:
        body = WORDY | {"model": model}
        first, again = await http.post(CHAT, json=body), await http.post(CHAT, json=body)
        assert (first.json()["model"], cached_in(first), cached_in(again) > 0) == (model, 0, True)
        expected = expected_answer(body, options=Options(lora_modules=MODULES))
        assert text_in(first) == expected.text
        rendered = (await http.post(f"{CHAT}/render", json=body)).json()
        generated = (await http.post("/inference/v1/generate", json=rendered)).json()
        assert generated["choices"][0]["token_ids"] == expected.token_ids
        texts.add(expected.text)
    assert len(texts) == 3
    assert replica.cores[0].batcher.adapter_loads == 2


async def test_an_adapter_is_served_from_its_load_until_its_unload_or_a_restart(serve):
    replica, http = await serve(max_loras=1, lora_modules={"sql": "/sql"}, runtime_lora=True)

    async def status():
        return (await http.post(CHAT, json=SHORT | {"model": "new"})).status_code

    assert await status() == 404
    assert (await http.post(LOAD, json=NEW)).text == "Success: LoRA adapter 'new' added successfully."
    cards = [
        (card["id"], card["parent"], card["root"]) for card in (await http.get("/v1/models")).json()["data"]
    ]
    assert cards == [("sim", None, "sim"), ("sql", "sim", "/sql"), ("new", "sim", "/adapters/new")]
    assert await status() == 200
    await http.post(UNLOAD, json=NEW)
    assert await status() == 404
    await http.post(LOAD, json=NEW)
    replica.inject(Fault.KILL)
    replica.heal()
    await until(lambda: replica.listening)
    assert replica.adapters == {"sql": "/sql"}


@pytest.mark.parametrize(
    ("options", "path", "fields", "status", "words"),
    [
        ({}, LOAD, {"lora_name": "sql"}, 400, "has already been loaded"),
        ({}, LOAD, {"lora_name": "sql", "load_inplace": True}, 200, "added successfully"),
        ({}, LOAD, {"lora_name": "sim"}, 400, "conflicts with a served base model"),
        ({}, LOAD, {"lora_path": ""}, 400, "must be provided"),
        ({}, LOAD, {"lora_path": 1}, 400, "lora_path must be a string"),
        ({}, LOAD, {"lora_path": "/missing"}, 404, "No adapter found for /missing"),
        ({}, UNLOAD, {}, 404, "cannot be found"),
        ({"runtime_lora": False}, LOAD, {}, 404, "Not Found"),
        ({"max_loras": 0, "lora_modules": {}}, LOAD, {}, 500, "LoRA is not enabled"),
    ],
)
async def test_loads_and_unloads_are_answered_as_vllm_does(serve, options, path, fields, status, words):
    _, http = await serve(**{"max_loras": 1, "lora_modules": MODULES, "runtime_lora": True} | options)
    answer = await http.post(path, json=NEW | fields)
    assert (answer.status_code, words in answer.text) == (status, True)


def test_a_replica_whose_adapter_cannot_be_loaded_does_not_start():
    with pytest.raises(ValueError, match="No adapter found for /missing"):
        SimulatedReplica(max_loras=1, lora_modules={"sql": "/missing"})


async def test_a_load_waits_for_a_hung_engine(serve):
    replica, http = await serve(max_loras=1, runtime_lora=True)
    replica.inject(Fault.HANG)
    load = asyncio.create_task(http.post(LOAD, json=NEW))
    await until(lambda: replica.received)
    assert not replica.adapters
    replica.heal()
    assert (await load).status_code == 200


async def test_a_second_adapter_waits_inside_the_replica_and_the_metric_does_not_name_it(serve):
    replica, http = await serve(max_loras=1, lora_modules=MODULES)
    long = asyncio.create_task(http.post(CHAT, json=SHORT | {"model": "legal", "max_tokens": 100_000}))
    await until(lambda: "legal" in replica.cores[0].adapters_seen_at)
    waiter = asyncio.create_task(http.post(CHAT, json=SHORT | {"model": "sql"}))
    await until(lambda: replica.waiting)
    await http.post(CHAT, json=SHORT)
    series = re.findall(
        r"^vllm:lora_requests_info(\S+) (.*)", (await http.get("/metrics")).text, re.MULTILINE
    )
    newest = max(series, key=lambda one: float(one[1]))[0]
    assert newest == '{max_lora="1",running_lora_adapters="legal",waiting_lora_adapters="legal"}'
    assert not waiter.done()
    long.cancel()
    assert (await waiter).status_code == 200
