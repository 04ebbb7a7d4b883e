"""Rollouts through the whole gateway, on real sockets."""

import asyncio
import json
import re
from collections import Counter

from msgspec.structs import replace

from fleet.replica import State
from rollouts.comparison import Comparison
from rollouts.decisions import undo
from tests.fleet.waiting import until
from tests.rollouts.rig import ask, clients_requests, load, reaches, relist, rolling_out, servers, user
from tests.tidegate.operating import call, cli
from tidegate.config.file import make_config


async def status_of(gateway):
    return (await call("GET", f"{gateway.admin_url}/api/status")).json()


def events(gateway, kind):
    return [event for event in gateway.service.journal.recent if event.kind == kind]


def shares_so_far(gateway):
    return [event.evidence["share"] for event in events(gateway, "rollout")]


async def test_an_identical_version_is_promoted_step_by_step_under_load_and_no_answer_is_lost(tmp_path):
    async with servers(2) as (old, new), rolling_out(tmp_path, [old], []) as gateway:
        assert (await status_of(gateway))["models"]["sim"]["rollout"] is None
        async with load(gateway.http) as answered:
            await relist(gateway, [old], [new], steps=[0.6, 0.8, 1])
            await reaches(gateway, "promoted")
        assert answered["2"] >= 100 and answered["1"] >= 20
        # If the machine slows down meanwhile, latency is rechecked.
        assert shares_so_far(gateway) in ([0, 0.6, 0.8, 1, 1], [0, 0.6, 0.8, 1, 0.9, 1])
        assert {(await ask(gateway.http))[0] for _ in range(5)} == {"2"}
        await relist(gateway, [], [new])
        await until(lambda: not gateway.pool.versions.retired)
        refused = await cli(gateway, "rollout", "undo", "sim")
        assert refused.exit_code == 1 and "No replica of version 1 is listed" in refused.output
    assert not any(b"Question" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_a_version_that_fails_only_with_all_the_traffic_is_rechecked_and_rolled_back(tmp_path):
    async with servers(2) as (old, new), rolling_out(tmp_path, [old], []) as gateway:

        def fail_at_a_share_of_1(event):
            if event.kind == "rollout" and event.evidence["share"] == 1:
                new.failing, gateway.pool.paused = 0.5, True  # paused, so that the step cannot end first

        gateway.service.journal.readers.append(fail_at_a_share_of_1)
        async with load(gateway.http, clients=2):  # with more, three errors in a row would eject the replica
            await relist(gateway, [old], [new], steps=[0.5, 1])
            rollout = await reaches(gateway, "rolled_back")
        assert shares_so_far(gateway) == [0, 0.5, 1, 0.9, 0] and "worse in errors" in rollout.reason


async def test_a_version_that_fails_is_rolled_back_with_no_answer_lost_and_stays_out_until_promoted(tmp_path):
    async with servers(2) as (old, new):
        new.failing = 0.3
        async with rolling_out(tmp_path, [old], [new]) as gateway:
            async with load(gateway.http):
                rollout = await reaches(gateway, "rolled_back")
            assert rollout.step == 1 and "version 2 is worse in errors: " in rollout.reason
            [alert] = [each for each in events(gateway, "alert") if each.evidence["alert"] == "rolled_back"]
            assert [row["signal"] for row in alert.evidence["comparison"] if row["verdict"] == "worse"] == [
                "errors"
            ]
            shown = (await cli(gateway, "rollout", "status", "sim")).output
            assert "rolled back" in shown and "old: 1" in shown and "worse" in shown
            metrics = (await call("GET", f"{gateway.admin_url}/metrics")).text
            assert 'tidegate_rollout_state{model="sim",state="rolled_back"} 1.0' in metrics

        new.failing = 0
        async with rolling_out(tmp_path, [old], [new]) as gateway:
            assert {(await ask(gateway.http))[0] for _ in range(20)} == {"1"}
            status = await status_of(gateway)
            assert "rolled_back" in [each["name"] for each in status["open_problems"]]
            assert status["models"]["sim"]["replicas"][1]["reason"] == "its version, 2, gets no requests"
            assert (await cli(gateway, "rollout", "promote", "sim", "--reason", "mended")).exit_code == 0
            assert (await ask(gateway.http))[0] == "2"
            status = await status_of(gateway)
            assert "rolled_back" not in [each["name"] for each in status["open_problems"]]
            assert "mended" in status["models"]["sim"]["rollout"]["reason"]
            assert (await cli(gateway, "rollout", "undo", "sim")).exit_code == 0
            assert (await ask(gateway.http))[0] == "1"


async def test_a_version_that_rejects_chats_never_gets_a_clients_request(tmp_path):
    async with (
        servers(1) as [old],
        servers(1, max_model_len=30) as [new],
        rolling_out(tmp_path, [old], []) as gateway,
    ):
        async with load(gateway.http) as answered:
            await relist(gateway, [old], [new])
            rollout = await reaches(gateway, "rolled_back")
        assert "known questions with a sound answer: 0 of 8, against 8 of 8" in rollout.reason
        assert answered["1"] and clients_requests(new) == 0


async def test_the_share_holds_whatever_the_replicas_and_light_traffic_is_unknown_through_a_restart(tmp_path):
    async with servers(4) as (old, *new):
        async with rolling_out(tmp_path, [old], new) as gateway:
            started = await reaches(gateway, step=1)
            versions = Counter([(await ask(gateway.http, [user("Hello")]))[0] for _ in range(45)][5:])
            assert 9 <= versions["2"] <= 11

            for number in range(8):
                history, seen = [], set()
                for _ in range(2):
                    history.append(user(f"Question {number}, in about 6 tokens"))
                    version, text = await ask(gateway.http, history)
                    history.append({"role": "assistant", "content": text})
                    seen.add(version)
                assert len(seen) == 1
            await until(lambda: Comparison.of(gateway.pool.versions.rollout).answers()[1] >= 9)
            before = (await status_of(gateway))["models"]["sim"]["rollout"]
            assert (before["state"], before["share"]) == ("running", 0.25)
            assert "unknown, since there is too little traffic" in before["reason"]

        async with rolling_out(tmp_path, [old], new) as gateway:
            after = json.loads((await cli(gateway, "rollout", "status", "sim", "--json")).output)
            assert (after["started_at"], after["step"]) == (started.started_at, 1)
            assert after["answers"]["new"] >= before["answers"]["new"] >= 9

            plain = {"replicas": gateway.document["models"]["sim"]["replicas"]}
            await gateway.service.configure(make_config(gateway.document | {"models": {"sim": plain}}))
            assert (await ask(gateway.http))[0] is None
            assert len(gateway.service.models["sim"].model.admission.router.ready) == 4


async def test_an_answer_that_is_cut_after_its_version_was_undone_goes_on_in_that_version(tmp_path):
    async with servers(3, speed=2) as (old, *new), rolling_out(tmp_path, [old], new, steps=[1]) as gateway:
        await reaches(gateway, step=1)
        question = [user("Question, in about 90 tokens")]
        whole = await ask(gateway.http, question, stream=True)
        answer = asyncio.create_task(ask(gateway.http, question, stream=True))
        replicas = gateway.pool.replicas.values()
        await until(lambda: any(work.first_token_at for replica in replicas for work in replica.work))
        busy = next(replica for replica in replicas if replica.inflight)
        gateway.service.models["sim"].rollouts.obey(undo, None, None)
        next(server for server in new if server.url == busy.url).inject("kill")
        assert await answer == whole and whole[0] == "2"
        assert gateway.service.models["sim"].model.stats.rescued == 1
        assert not any(json.loads(each.raw).get("token_ids") for each in old.received)


async def test_a_version_that_keeps_crashing_is_rolled_back(tmp_path):
    async with (
        servers(2) as (old, new),
        rolling_out(tmp_path, [old], [new], false_alarm_rate=0.005) as gateway,
    ):
        await reaches(gateway, step=1)
        replica = next(each for each in gateway.pool.replicas.values() if each.version == "2")
        for crashes in (1, 2):
            await until(lambda: replica.state is State.READY)
            assert gateway.pool.versions.running
            gateway.pool.move(replica, State.DOWN, "its process ended", 0.0)
            await until(lambda n=crashes: gateway.pool.versions.rollout.evidence["crashes"]["new"] == n)
            gateway.pool.move(replica, State.READY, "it answers", 0.0)
        assert "crashes and hangs: 2, against 0" in (await reaches(gateway, "rolled_back")).reason


async def test_an_answer_that_its_client_gives_up_on_is_judged(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.proxy.canary._HUNG_AFTER_S", 0)
    async with servers(2, speed=2) as (old, new), rolling_out(tmp_path, [old], [new], steps=[1]) as gateway:
        await reaches(gateway, step=1)
        body = {"model": "sim", "messages": [user("Question")], "max_tokens": 4000, "ignore_eos": True}

        def counted(signal):
            test = Comparison.of(gateway.pool.versions.rollout).rates.get(signal)
            return test and (test.totals()[1].answers, test.totals()[1].faults)

        async with gateway.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as sent:
            async for line in sent.aiter_lines():
                if re.search(r'"content":" ?\w', line):
                    break
        await until(lambda: counted("bad_text") == (1, 0))
        assert not counted("errors")

        whole = asyncio.create_task(gateway.http.post("/v1/chat/completions", json=body))
        await until(lambda: clients_requests(new) == 2)
        whole.cancel()
        await until(lambda: counted("errors") == (1, 1))


async def test_an_answer_that_began_before_a_recheck_does_not_count_in_it(tmp_path):
    async with servers(2) as (old, new), rolling_out(tmp_path, [old], [new], steps=[1]) as gateway:
        await reaches(gateway, step=1)
        served, generate, records = gateway.service.models["sim"], new._generate, []

        def begin_a_recheck_first(request, connection):
            if b"Question" in request.raw:
                recheck = replace(gateway.pool.versions.rollout, share=0.9, rechecking=True)
                served.rollouts.record.write(replace(gateway.pool.versions, rollout=recheck))
            generate(request, connection)

        served.model.on_answer, new._generate = records.append, begin_a_recheck_first
        for counted in (0, 1):
            await ask(gateway.http)
            await until(lambda: not served.model.requests)
            assert len(records) == counted
