"""The driver, on real sockets and a real clock."""

import asyncio
import contextlib
import json
import ssl
import time

import httpx
import pytest
import trustme

from fleet.endpoint import PROBE_PRIORITY, Endpoint
from fleet.flags import Flag
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.provider import ProviderError
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from liveness.driver import LivenessDriver
from liveness.health_state import ProbeOutcome
from liveness.settings import LivenessSettings
from loadtests.engine import SimulatedReplica
from tests.fleet.waiting import until

QUICK = {"suspect_after_s": 0.5, "hang_after_s": 1.0}


class Rig:
    """Liveness over servers in this process, for which it is also the provider."""

    def __init__(self, stack, manages=True, endpoint=None, **settings):
        self.stack, self.manages = stack, manages
        self.pool = Pool("sim", endpoint or Endpoint("sim"), Journal())
        self.servers, self.calls, self.failures = {}, [], []
        self.liveness = LivenessDriver(self.pool, self, LivenessSettings(**settings), StateStore())
        task = asyncio.create_task(self.liveness.run())
        stack.push_async_callback(asyncio.gather, task, return_exceptions=True)
        stack.callback(task.cancel)

    def add(self, url):
        replica = Replica(f"r{len(self.pool.replicas)}", url, "1", time.monotonic())
        self.pool.add(replica, "started")
        return replica

    async def start(self, **options):
        server = await self.stack.enter_async_context(SimulatedReplica(speed=20, **options))
        self.servers[replica := self.add(server.url)] = server
        return replica, server

    async def surveyed(self, **options):
        replica, server = await self.start(**options)
        await until(lambda: replica.traits.prefill_tokens_per_s and not server.running)
        return replica, server

    async def answering(self, answer):
        """A replica whose status and body come from `answer(path, body)`."""

        async def serve(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                body = await reader.readexactly(int(head.partition("content-length:")[2] or 0))
                status, reply = await answer(head.split()[1], json.loads(body or "{}"))
                writer.write(f"HTTP/1.0 {status} -\r\n\r\n{json.dumps(reply)}".encode())

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        self.stack.callback(server.close)
        return self.add(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    def events(self, kind):
        return [event for event in self.pool.journal.recent if event.kind == kind]

    async def autopsy(self, replica):
        self.calls.append("autopsy")
        return {"log_tail": "last words"}

    async def kill(self, replica):
        self.calls.append("kill")
        self.servers[replica].close()

    async def revive(self, replica, reason):
        self.calls.append("revive")
        if self.failures:
            raise self.failures.pop()
        await self.servers[replica].start()
        self.pool.renew(replica, replica.url, reason, time.monotonic())


@pytest.fixture
async def rigs():
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **options: Rig(stack, **options)


async def test_it_learns_a_replicas_traits_through_one_slot(rigs):
    replica, server = await rigs().start(max_model_len=3000, kv_tokens=64_000)
    held = []
    await until(lambda: held.append(server.running + server.waiting) or replica.traits.prefill_tokens_per_s)
    traits = replica.traits
    assert (traits.returns_token_ids, traits.accepts_priority) == (True, True) and traits.has_token_routes
    assert (traits.kv_tokens, traits.max_model_len) == (64_000, 3000)
    assert traits.prefill_tokens_per_s > 0
    assert max(held) <= 1
    prompts = [request.body.get("prompt", "") for request in server.received]
    beginnings = [prompt[:40] for prompt in prompts if len(prompt) > 200]
    assert len(set(beginnings)) == len(beginnings) > 0, "no cache could help"
    assert {request.body["priority"] for request in server.received if "derender" not in request.path} == {
        PROBE_PRIORITY
    }


async def test_an_older_replica_is_asked_only_what_it_knows(rigs):
    replica, server = await rigs().start(without=["priority", "return_token_ids"])
    await until(lambda: replica.traits.prefill_tokens_per_s)
    assert (replica.traits.returns_token_ids, replica.traits.accepts_priority) == (False, False)
    assert "priority" not in server.received[-1].body


async def test_sglangs_probe_has_the_highest_number(rigs):
    _, server = await rigs(endpoint=Endpoint("sim", "sglang")).surveyed()
    assert {request.body["priority"] for request in server.received if "derender" not in request.path} == {
        100
    }


@pytest.mark.parametrize("fault", ["hang", pytest.param("spin", marks=pytest.mark.slow)])
async def test_a_hung_replica_is_examined_killed_and_serves_again(rigs, fault):
    rig = rigs()
    restarts = []
    rig.liveness.on_restart += [lambda *_: 1 / 0, lambda *told: restarts.append(told)]
    replica, server = await rig.surveyed()
    rig.liveness.settings = LivenessSettings(**QUICK)
    server.inject(fault)
    await until(lambda: replica.restarts and replica.state is State.READY)
    assert rig.calls[:3] == ["autopsy", "kill", "revive"]
    assert restarts[0] == (replica, "hang")
    assert rig.events("autopsy")[0].evidence["log_tail"] == "last words"
    assert rig.events("restarting")[0].evidence["silent_s"] >= 1


@pytest.mark.parametrize("fault", [pytest.param("garbage", marks=pytest.mark.slow), "wrong"])
async def test_an_idle_replica_that_goes_wrong_is_given_away_by_its_probe(rigs, fault):
    rig = rigs(suspect_after_s=1)
    (replica, server), (peer, _) = await rig.surveyed(), await rig.surveyed()
    server.inject(fault)
    await until(lambda: replica.restarts and replica.state is State.READY)
    assert [event.evidence["cause"] for event in rig.events("restarting")] == ["wrong_answers"]
    assert peer.restarts == 0


async def test_a_replica_that_is_not_ours_goes_down_with_its_port_and_returns(rigs):
    rig = rigs(manages=False, suspect_after_s=0.5)
    replica, server = await rig.surveyed()
    server.inject("kill")
    await until(lambda: replica.state is State.DOWN)
    with pytest.raises(ProviderError, match="did not start"):
        await rig.liveness.restart(replica, "asked for")
    server.heal()
    await until(lambda: replica.state is State.READY)
    assert rig.calls == []


@pytest.mark.slow
async def test_a_stall_of_the_event_loop_kills_nothing(rigs):
    rig = rigs()
    replica, server = await rig.surveyed()
    rig.liveness.settings = LivenessSettings(suspect_after_s=0.5, hang_after_s=2)
    server.inject("hang")
    await until(lambda: replica.state is State.SUSPECT)
    time.sleep(2.5)
    await asyncio.sleep(0.1)
    server.heal()
    await until(lambda: replica.state is State.READY)
    assert rig.calls == []


async def test_a_failed_restart_is_reported_and_tried_again(rigs):
    rig = rigs()
    replica, _ = await rig.surveyed()
    rig.failures.append(ProviderError("no GPU is free"))
    with pytest.raises(ProviderError, match="no GPU is free"):
        await rig.liveness.restart(replica, "asked for")
    await until(lambda: replica.state is State.READY)
    assert rig.events("alert")[0].evidence == {"alert": "restart_failed"}


async def test_a_quarantined_replica_is_killed_and_stays_dead_until_released(rigs):
    rig = rigs(max_restarts=0)
    replica, _ = await rig.surveyed()
    replica.exit = "exited with status 1"
    rig.pool.move(replica, State.DOWN, "it exited", time.monotonic())
    await until(lambda: "kill" in rig.calls)
    await asyncio.sleep(0.05)
    assert (replica.state, rig.calls) == (State.QUARANTINED, ["autopsy", "kill"])
    rig.liveness.release(replica)
    await until(lambda: replica.state is State.READY)


@pytest.mark.parametrize(
    ("endpoint", "hint"), [(Endpoint("sim", api_key="guess"), "401"), (Endpoint("x", api_key="key"), "404")]
)
async def test_a_wrong_key_or_model_name_is_named_and_kills_nothing(rigs, endpoint, hint):
    rig = rigs(endpoint=endpoint, start_within_s=1.5)
    replica, _ = await rig.start(api_key="key")
    await until(lambda: rig.events("alert"))
    rig.liveness.settings = LivenessSettings(start_within_s=0.01)
    await asyncio.sleep(0.3)
    assert hint in replica.reason
    assert (replica.state, rig.calls) == (State.STARTING, [])


async def test_tls_needs_the_right_authority(rigs, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    trusted, _ = await rigs(endpoint=Endpoint("sim", ca_file=ca_file)).start(tls=context)
    untrusted, _ = await rigs().start(tls=context)
    await until(lambda: trusted.state is State.READY and "CA file" in untrusted.reason)
    assert untrusted.state is State.STARTING


@pytest.mark.parametrize("refusal", [404, pytest.param(501, marks=pytest.mark.slow)])
async def test_an_embedding_model_is_probed_and_checked_by_its_vectors(rigs, refusal):
    sign = 1

    async def answer(path, body):
        if path != "/v1/embeddings":
            return refusal, {"error": {"message": "The model does not support that"}}
        return 200, {"data": [{"embedding": [sign, len(body["input"]) / 30]}]}

    replica = await rigs(manages=False).answering(answer)
    await until(lambda: replica.traits.prefill_tokens_per_s)
    sign, replica.odd_output_at = -1, time.monotonic()
    await until(lambda: replica.state is State.DOWN)
    assert "changed while it ran" in replica.reason


async def test_a_model_that_no_probe_fits_serves_with_a_warning(rigs):
    async def answer(path, body):
        return (200, {"data": [{"id": "sim"}]}) if path == "/v1/models" else (404, {"detail": "Not Found"})

    replica = await rigs().answering(answer)
    await until(lambda: replica.state is State.READY)
    assert "a hang would go unseen" in replica.reason


async def test_the_pause_at_the_first_request_for_logprobs_is_no_hang(rigs):
    compiled = []

    async def answer(path, body):
        if "logprobs" in body and not compiled:
            await asyncio.sleep(1.5)
            compiled.append(rig.liveness._monitor.health(replica).compiling)
        return 200, {"choices": [{"text": "8"}]}

    rig = rigs(**QUICK)
    replica = await rig.answering(answer)
    await until(lambda: replica.state is State.READY)
    assert compiled == [True] and not rig.events("suspect")
    assert not rig.liveness._monitor.health(replica).compiling


async def test_a_replica_that_hangs_at_any_of_its_first_probes_goes_out_and_stays_out(rigs):
    async def state_after_hanging(answered):
        asked = []

        async def answer(path, body):
            asked.extend([body] if body else [])
            if body and len(asked) > answered:
                await asyncio.Event().wait()
            return 200, {"choices": [{"text": "8"}], "usage": {"prompt_tokens": 1}}

        rig = rigs(suspect_after_s=0.1)
        replica = await rig.answering(answer)
        await until(lambda: len(asked) > answered and replica.state is not State.READY)
        times_ready = len(rig.events("ready"))
        await asyncio.sleep(1.5)  # /health and /metrics go on answering, which must not bring it back
        assert len(rig.events("ready")) == times_ready
        return replica.state

    # Three requests come before it serves: the route, the logprobs and the added fields.
    states = await asyncio.gather(*map(state_after_hanging, range(9)))
    assert states == [State.STARTING] * 3 + [State.SUSPECT] * 6


async def test_a_replica_that_was_seen_loading_takes_that_pause_before_it_serves(rigs):
    rig = rigs()
    replica, server = await rig.surveyed()
    server.close()
    rig.pool.suspect(replica, Flag.ERRORS, "a connection broke", time.monotonic())
    await until(lambda: rig.liveness._monitor.health(replica).outcome is ProbeOutcome.REFUSED)
    server.received.clear()
    asked_by_then = []
    rig.pool.watchers.append(lambda _: asked_by_then.append([request.body for request in server.received]))
    await server.start()
    await until(lambda: replica.state is State.READY)
    assert any("logprobs" in body for body in asked_by_then[0])


async def test_a_replica_too_busy_to_answer_a_probe_is_kept_by_its_counters(rigs):
    rig = rigs(suspect_after_s=2, hang_after_s=4)
    server = await rig.stack.enter_async_context(SimulatedReplica(max_num_seqs=1))
    body = {"model": "sim", "prompt": "Go on", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    async with (
        httpx.AsyncClient() as client,
        client.stream("POST", f"{server.url}/v1/completions", json=body),
    ):
        replica = rig.add(server.url)
        await until(lambda: replica.state is State.READY)
        assert replica.reason == "its engine is making progress"
    await until(lambda: replica.traits.returns_token_ids)


async def test_a_replica_that_is_hung_when_first_met_shows_by_its_counters_that_it_has_served(rigs):
    rig = rigs()
    server = await rig.stack.enter_async_context(SimulatedReplica(speed=20))
    body = {"model": "sim", "prompt": "Go on", "max_tokens": 20, "ignore_eos": True}
    async with httpx.AsyncClient() as client:
        await client.post(f"{server.url}/v1/completions", json=body)
    server.inject("hang")
    replica = rig.add(server.url)
    await until(lambda: rig.liveness._monitor.health(replica).warmed_up(time.monotonic()))
    assert replica.state is State.STARTING
