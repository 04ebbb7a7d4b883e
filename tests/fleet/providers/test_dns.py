"""Replicas behind a DNS name. Only the system's resolver is replaced."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import AsyncExitStack

import httpx
import pytest

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.providers import dns
from fleet.providers.settings import UrlSettings
from fleet.providers.urls import UrlsProvider
from fleet.replica import State
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until
from tests.tidegate.whole_gateway import gateway_for
from tidegate.config.file import make_config
from tidegate.doctor import targets

TRY_AGAIN = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


class Resolver(dict):
    """By name under `.test`: addresses, an error in place of the IPv4 ones, or an event to wait for."""

    def __init__(self):
        self.asked, self._real = Counter(), socket.getaddrinfo

    def __call__(self, host, port, family=0, *rest, **named):
        if not str(host).endswith(".test"):
            return self._real(host, port, family, *rest, **named)
        assert threading.current_thread() is not threading.main_thread()
        self.asked[host] += family == socket.AF_INET
        found = []
        for answer in self.get(host, ()):
            if isinstance(answer, threading.Event):
                answer.wait(60)
            elif isinstance(answer, OSError):
                if family == socket.AF_INET:
                    raise answer
            elif (":" in answer) == (family == socket.AF_INET6):
                found.append((family, socket.SOCK_STREAM, 6, "", (answer, 0)))
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return found


@pytest.fixture
def names(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    return resolver


def named(host="vllm.test", port=1, **fields):
    return {"url": f"http://{host}:{port}", "dns": True, "dns_poll": "100ms", **fields}


@pytest.fixture
async def provide(names):
    providers = []

    async def provide(*entries):
        pool = Pool("m", Endpoint("m"), Journal())
        providers.append(UrlsProvider(pool, [UrlSettings(**entry) for entry in entries], "1"))
        await providers[-1].open()
        return pool, providers[-1]

    yield provide
    for provider in providers:
        await provider.close(keep_replicas=False)


def reasons(pool, kind):
    return [event.reason for event in pool.journal.recent if event.kind == kind]


@pytest.mark.parametrize(
    ("addresses", "urls"),
    [
        (["127.0.0.3", "::1", "127.0.0.2", "127.0.0.3"], ["http://127.0.0.2:1/a", "http://127.0.0.3:1/a"]),
        (["::1", "fe80::1", "0.0.0.0"], ["http://[::1]:1/a"]),
    ],
)
async def test_each_address_of_one_family_is_a_replica_with_the_entrys_settings(
    names, provide, addresses, urls
):
    names["vllm.test"] = addresses
    pool, _ = await provide(named(port="1/a", version="7", capacity=2, max_num_seqs=8))
    found = [(each.url, each.version, each.capacity, each.max_num_seqs) for each in pool.replicas.values()]
    assert found == [(url, "7", 2, 8) for url in urls] and pool.desired == len(urls)


async def test_an_address_that_several_entries_give_is_one_replica(names, provide):
    names.update({"a.test": ["127.0.0.2", "127.0.0.3"], "b.test": ["127.0.0.3"]})
    pool, _ = await provide(named("a.test", capacity=2), named("b.test"), {"url": "http://127.0.0.2:1"})
    assert {name: each.capacity for name, each in pool.replicas.items()} == {
        "127.0.0.2:1": 1,
        "127.0.0.3:1": 2,
    }


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([], "vllm.test has no address"),
        ([TRY_AGAIN, "::1"], "failed: Temporary failure"),
        ([f"127.1.{n // 250}.{n % 250}" for n in range(1001)], "1,001 addresses, and the limit is 1,000"),
    ],
)
async def test_a_bad_look_up_changes_nothing_and_is_one_alert_until_it_is_over(names, provide, answer, cause):
    names["vllm.test"] = ["127.0.0.2"]
    pool, _ = await provide(named())
    names["vllm.test"], asked = answer, names.asked["vllm.test"]
    await until(lambda: names.asked["vllm.test"] > asked + 2)
    [alert] = reasons(pool, "alert")
    assert cause in alert and pool.journal.open_alerts
    names["vllm.test"] = ["127.0.0.2"]
    await until(lambda: reasons(pool, "recovered"))
    assert not pool.journal.open_alerts and not reasons(pool, "draining")
    assert list(pool.replicas) == ["127.0.0.2:1"]


async def test_a_resolver_that_hangs_holds_up_no_start_and_gets_one_look_up(names, provide, monkeypatch):
    monkeypatch.setattr(dns, "LOOK_UP_TIMEOUT_S", 0.01)
    names["vllm.test"] = [answered := threading.Event(), "127.0.0.2"]
    pool, _ = await provide(named())
    await until(lambda: names.asked["vllm.test"])
    await asyncio.sleep(0.3)
    assert "got no answer" in reasons(pool, "alert")[0] and (names.asked["vllm.test"], pool.desired) == (1, 1)
    answered.set()
    await until(lambda: pool.replicas and not pool.journal.open_alerts)


async def test_a_reload_to_another_name_keeps_the_replicas_until_that_has_an_address(names, provide):
    names["vllm.test"] = ["127.0.0.2", "127.0.0.3"]
    pool, provider = await provide(named())
    kept = pool.replicas["127.0.0.3:1"]
    provider.update([UrlSettings(**named("typo.test"))], "1")
    await until(lambda: pool.journal.open_alerts)
    assert not reasons(pool, "draining")
    names["new.test"] = ["127.0.0.3"]
    provider.update([UrlSettings(**named("new.test")), UrlSettings(url="http://127.0.0.4:1")], "1")
    await until(lambda: list(pool.replicas) == ["127.0.0.3:1", "127.0.0.4:1"])
    assert pool.replicas["127.0.0.3:1"] is kept and not pool.journal.open_alerts
    assert reasons(pool, "draining") == ["no longer in the config"]


async def test_requests_follow_the_name_and_an_address_that_leaves_finishes_its_answer(names, tmp_path):
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(SimulatedReplica("127.0.0.2"))
        new = await stack.enter_async_context(SimulatedReplica("127.0.0.3", old.port, speed=1000))
        names["vllm.test"] = [old.host]
        models = {"sim": {"replicas": {"urls": [named(port=old.port)]}}}
        gateway = await stack.enter_async_context(gateway_for(tmp_path, models))
        client = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=30))
        pool, url = gateway.service.models["sim"].pool, f"{gateway.url}/v1/completions"
        [leaving], body = pool.replicas.values(), {"model": "sim", "prompt": "hello", "ignore_eos": True}

        async with client.stream("POST", url, json=body | {"max_tokens": 4000, "stream": True}) as answer:
            names["vllm.test"] = [new.host]
            await until(lambda: [each.url for each in pool.in_state(State.READY)] == [new.url])
            assert (await client.post(url, json=body | {"max_tokens": 2})).status_code == 200
            assert (answer.status_code, leaving.state, leaving.inflight) == (200, State.DRAINING, 1)
            assert leaving.reason == "no longer an address of vllm.test"
        await until(lambda: leaving.id not in pool.replicas)

        names["vllm.test"] = []
        await until(lambda: "dns_failed" in [problem.name for problem in gateway.service.problems.open()])
        assert (await client.post(url, json=body | {"max_tokens": 2})).status_code == 200


async def test_an_address_behind_the_names_of_both_roles_is_a_problem_until_it_leaves_one(names, tmp_path):
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(SimulatedReplica("127.0.0.2", speed=1000))
        second = await stack.enter_async_context(SimulatedReplica("127.0.0.3", first.port, speed=1000))
        names.update({"decode.test": [first.host], "prefill.test": [first.host, second.host]})
        urls = [named("decode.test", first.port), named("prefill.test", first.port, role="prefill")]
        gateway = await stack.enter_async_context(
            gateway_for(tmp_path, {"sim": {"replicas": {"urls": urls}}})
        )

        def conflicts():
            return [each.summary for each in gateway.service.problems.open() if each.name == "role_conflict"]

        await until(conflicts)
        assert conflicts() == [f"sim: replica 127.0.0.2:{first.port} is listed for both prefill and decode"]
        names["prefill.test"] = [second.host]
        await until(lambda: not conflicts())


async def test_the_doctor_checks_each_address_and_names_a_name_that_has_none(names):
    async with SimulatedReplica("127.0.0.2", speed=1000) as server:
        names["vllm.test"] = [server.host]
        urls = [named(port=server.port), named("typo.test")]
        config = make_config({"models": {"sim": {"replicas": {"urls": urls}}}})
        settings, replica = [each async for each in targets.check_config(config, {}, fill=False)]
    assert [(each.result, each.evidence) for each in settings.findings] == [
        ("ok", "vllm.test stands for 127.0.0.2"),
        ("problem", "typo.test has no address"),
    ]
    assert (replica.subject, replica.findings[0].result) == (server.url, "ok")
