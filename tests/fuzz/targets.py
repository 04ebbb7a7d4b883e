"""Each parser as a function of bytes, which raises when it breaks its promise; and inputs to start from."""

import asyncio
import contextlib
import json
import math
from pathlib import Path
from types import SimpleNamespace

from fleet.traits import Traits
from gateway.apis.chat_form import chat_form
from gateway.apis.native import NativeAnswer
from gateway.apis.request import parse
from gateway.apis.routes import ROUTES
from gateway.apis.translation import Dialect
from gateway.apis.usage import Usage
from gateway.continuation.answer import Cut
from gateway.continuation.choices import answer_for
from gateway.continuation.resumption import plan_resumption
from gateway.errors import Api, GatewayError
from gateway.http.listener import Listener
from gateway.http.sse import SseFramer, payload
from gateway.http.upstream import Connection, Upstream
from gateway.kv_events.events import UnreadableBatch, read_batch
from gateway.kv_events.index import MAX_BLOCKS, BlockIndex
from gateway.kv_events.sources import NoSources, read_sources
from gateway.settings import LimitSettings
from gateway.side_calls import SideCalls
from gpu_health.passive.kernel_log import KernelLogParser, looks_like_kernel_log
from liveness.probes.progress import engines_that_rose, read_progress
from model_units.metrics_page import read_kv_tokens
from model_units.traces import TraceError
from model_units.traces.formats import parse_trace
from tests.gateway.apis.agent_requests import AGENTS_SDK, CLAUDE_CODE, CODEX
from tests.gateway.kv_events import batches

CAPTURES = Path(__file__).parents[1] / "loadtests" / "engine" / "captures"
BREAK = b"\0"  # in an input, where one read ends, or one leg of an answer

_loop = asyncio.new_event_loop()


class Socket:
    def __init__(self):
        self.written, self.closed = b"", False

    def can_write_eof(self):
        return True

    def write(self, data):
        assert not self.closed
        self.written += data

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        pass

    abort = close
    resume_reading = write_eof = pause_reading


def event_framing(data):
    """The events are the same wherever the reads end."""

    def events(reads):
        framer = SseFramer(len(data) + 1)
        return [event for read in reads for event in framer.feed(read)] + framer.flush()

    reads = data.split(BREAK)
    assert list(map(payload, events(reads))) == list(map(payload, events([b"".join(reads)])))


def replica_client(data):
    """A request ends exactly once, and has no data before its head or after its end."""
    calls = []

    class Receiver:
        def __getattr__(self, name):
            return lambda *_: calls.append(name)

    upstream, socket = Upstream("http://127.0.0.1", {}, None), Socket()
    connection = Connection(upstream)
    connection.connection_made(socket)
    connection.send(b"", b"", Receiver())
    for read in filter(None, data.split(BREAK)):
        if not socket.closed:
            connection.data_received(read)
    connection.connection_lost(None)
    *before, last = calls
    assert last in ("on_end", "on_break") and (before or last == "on_break")
    assert before == ["on_head", *["on_data"] * len(before)][: len(before)]
    assert not upstream.idle


def client_connection(data):
    """Whatever is written is a response, and no byte stays counted."""

    async def answer(exchange):
        exchange.reply(200, b"", b"")

    def route(exchange):
        if exchange.method not in (b"GET", b"POST"):
            raise GatewayError(404, "unknown_route", "")
        return answer

    async def serve():
        listener, socket = Listener(route, LimitSettings(body=300, header=300)), Socket()
        connection = listener.new_connection()
        connection.connection_made(socket)
        for read in filter(None, data.split(BREAK)[:20]):
            if not socket.closed:
                connection.data_received(read)
            await asyncio.sleep(0)
        socket.close()
        connection.connection_lost(None)
        assert socket.written[:9] in (b"", b"HTTP/1.1 ") and b"HTTP/1.1 500" not in socket.written
        assert listener.held_bytes == 0 and not listener.connections

    _loop.run_until_complete(serve())


def _capture(name):
    """The path, the request and the response's body."""
    request, _, body = (CAPTURES / name).read_bytes().split(b"\n\n", 2)
    line, content = request.split(b"\n", 1)
    return line.split()[1], content, body


STREAMS = {path.name: _capture(path.name) for path in sorted(CAPTURES.glob("*-stream*.txt"))}
_STREAMS = list(STREAMS.values())


def request_body(data):
    """It is refused with a 400, or read and written again."""
    for path in b"/v1/chat/completions", b"/v1/completions":
        try:
            request = parse(ROUTES[path], data)
        except GatewayError as refusal:
            assert refusal.status == 400
        else:
            assert parse(request.route, request.encode({"model": "m"})).model == "m"


class _Leg:
    """A replica that gives every call the same response, and the attempt that receives what is made of it."""

    url = "http://127.0.0.1"

    def __init__(self, answer, sent, response):
        self._answer, self._sent, self._response, self.ended = answer, sent, response, asyncio.Event()

    def post(self, path, headers, body, receiver, fresh):
        kind = b"text/event-stream" if self._response.startswith(b"data") else b"application/json"
        _loop.call_soon(receiver.on_head, 200, [(b"content-type", kind)])
        _loop.call_soon(receiver.on_data, self._response)
        _loop.call_soon(receiver.on_end)
        return SimpleNamespace(abandon=lambda: None, set_reading=lambda on: None, fail=receiver.on_break)

    def on_data(self, data):
        try:
            for event in data.split(b"\n\n"):
                if not (self._answer.leg_over or self.ended.is_set()):
                    self._answer.take(event, self._sent)
        except Cut:
            self.ended.set()

    def on_head(self, status, headers):
        pass

    def on_end(self, *failure):
        self.ended.set()

    on_cut = on_break = on_end

    async def resume(self, has_token_routes):
        traits, encode = Traits(has_token_routes=has_token_routes), self._answer.request.encode
        calls = SideCalls(self, traits, "m", b"", b"", encode, LimitSettings())
        if resumption := plan_resumption(self._answer, calls):
            resumption.start(self)
            await asyncio.wait_for(self.ended.wait(), 10)
            resumption.abandon()
            await asyncio.sleep(0)


def answers(data):
    """On the first leg and on each later one, any response gives events or ends the leg."""
    path, body, _ = _STREAMS[sum(data[:1]) % len(_STREAMS)]
    kind = NativeAnswer if ROUTES[path].translated else answer_for
    answer, sent = kind(parse(ROUTES[path], body), continuable=True), []
    for response in data[1:].split(BREAK)[:6]:
        leg = _Leg(answer, sent, response)
        if sent:
            _loop.run_until_complete(leg.resume(has_token_routes=len(data) % 2 == 0))
        else:
            answer.begin(returns_token_ids=True)
            leg.on_data(response)
        if sent and not answer.complete:
            answer.close(sent)
        answer.resumability(), answer.tail()
        assert answer.usage().output_tokens >= 0 and all(isinstance(event, bytes) for event in sent)
        if answer.complete:
            break


def relayed(answer, reads, use_template):
    """What the client gets of a first leg, and how many of its events took the short way."""
    framer, out, short = SseFramer(2**20), [], 0
    with contextlib.suppress(Cut):
        for read in reads:
            if answer.leg_over:
                break
            if (
                use_template
                and answer.template
                and not framer.in_event
                and (event := answer.template.take(read))
            ):
                out += framer.feed(event)
                short += 1
                continue
            for event in framer.feed(read):
                if not answer.leg_over:
                    answer.take(event, out)
    return out, short


def stencils(data):
    """The short way changes neither what the client gets nor what is kept of it."""
    path, body, _ = _STREAMS[sum(data[:1]) % len(_STREAMS)]
    results = []
    for use_template in True, False:
        answer = answer_for(parse(ROUTES[path], body), continuable=True)
        answer.begin(returns_token_ids=True)
        out, _ = relayed(answer, data[1:].split(BREAK), use_template)
        results.append((out, answer.usage(), answer.tail(), answer.resumability()))
    assert results[0] == results[1]


def translated_requests(data):
    """It is not translated, or its chat is JSON."""
    for api in Api.MESSAGES, Api.RESPONSES:
        if form := chat_form(api, data, Dialect(is_vllm=len(data) % 2 == 0)):
            assert isinstance(json.loads(form.request.body.decode(errors="replace"))["messages"], list)


def translated_answers(data):
    """Any chat gives an error, or JSON: one line of it for each event."""
    for api, request in (Api.MESSAGES, CLAUDE_CODE), (Api.RESPONSES, CODEX):
        form, out = chat_form(api, json.dumps(request).encode(), Dialect()), []
        with contextlib.suppress(GatewayError):
            form.stream_translator(100).translate(data.split(b"\n\n"), Usage(), out)
        assert all(json.loads(event.split(b"\n")[1][6:]) for event in out if payload(event))
        for status in 200, 400:
            with contextlib.suppress(GatewayError):
                body = form.whole_response(status, data, 100)
                assert body is data or json.loads(body)


def metrics(data):
    progress = read_progress(data)
    assert not engines_that_rose(progress, progress)
    assert (read_kv_tokens(data) or 1) >= 1


def traces(data):
    with contextlib.suppress(TraceError):
        assert 0 <= parse_trace(data).duration_s < math.inf


def kernel_lines(data):
    text, parser = data.decode(errors="replace"), KernelLogParser(1e9)
    looks_like_kernel_log(text)
    assert all(event.code >= 0 for event in parser.events(text))


def kv_events(data):
    index = BlockIndex()
    with contextlib.suppress(UnreadableBatch):
        for event in read_batch(data):
            list(index.apply(event))
    assert len(index) <= min(len(data), MAX_BLOCKS)
    with contextlib.suppress(NoSources):
        assert all(each.host == "own" and 0 < each.port < 2**16 for each in read_sources(data, "own"))


def _legs(number, stream):
    """Cut after each event, and then taken up from there or begun again."""
    events = [event + b"\n\n" for event in stream.split(b"\n\n") if event]
    for at in range(1, len(events), 2):
        had = bytes([number]) + b"".join(events[:at])
        yield BREAK.join([had, *[stream] * 4])
        yield BREAK.join([had, *[b"".join([events[0], *events[at:]])] * 4])


_RESPONSES = [
    b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{\0}",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n\0"
    b"0\r\nx: y\r\n\r\n",
    b"HTTP/1.0 500 X\r\nconnection: close\r\n\r\nuntil\0 closed",
    b"HTTP/1.0 050 X\r\n\r\na body with no final status",
    b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
]
_REQUESTS = [
    b"POST /a?b HTTP/1.1\r\nx-request-id: 1\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n\0{}" * 2,
    b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n\0000\r\nx: y\r\n\r\n"
    b"GET / HTTP/1.0\r\n\r\n",
    b"POST / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\n{}",
    b"PUT / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
    b"CONNECT example.invalid:443 HTTP/1.1\r\n\r\n",
]
_METRICS = [
    b'vllm:generation_tokens_total{engine="0",model_name="a\\"b"} 1.5e3\nvllm:kv_cache_usage_perc 0.5\n',
    b'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\nsglang:max_total_num_tokens 5\n',
]
_TRACES = [
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.680,374,44\n2023-11-16 18:15:50,3,1\n",
    b"Timestamp;Request tokens;Response tokens\n5,5;1.000;18\n45;1087;230\n",
    b'{"timestamp":0,"input_length":6,"output_length":5,"hash_ids":[0,1]}\n' * 2,
]
_KERNEL = [
    b"[ 12.500000] NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=python, GPU has fallen off the bus.\n",
    b"4,100,5000000,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress\n",
    b"[Mon Jan  5 10:00:00 2026] NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x26:0x56:1)\n",
    b"Jan  5 10:00:00 node kernel: NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: fallen off the bus and is not\n",
    b"2026-01-05T10:00:00,000000+00:00 NVRM: Xid (PCI:0000:3b:00): 154, from 0x0 (None) to 0x1 (Reset)",
]
_PROMPT = batches.prompt(1, 3)
_KV_EVENTS = [
    batches.CAPTURED[-1],
    batches.batch(
        *[batches.stored(_PROMPT, first) for first in (0, 1)], batches.removed(_PROMPT), batches.CLEARED
    ),
    batches.batch(["BlockStored", [b"a"], None, [1, 2], 2, 1, "GPU", "a", [["a"]]], ["BlockRemoved", [b"a"]]),
    b'{"0":{"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}}',
]

SEEDS = {
    event_framing: [b"data: a\n\0\n: comment\r\n\r\0\nevent: b\ndata: c\ndata:d\n\ndata: [DONE]"],
    replica_client: _RESPONSES,
    client_connection: _REQUESTS,
    request_body: [body for _, body, _ in _STREAMS],
    answers: [legs for number, (_, _, stream) in enumerate(_STREAMS) for legs in _legs(number, stream)],
    stencils: [
        bytes([number]) + stream.replace(b"\n\n", b"\n\n" + BREAK)
        for number, (_, _, stream) in enumerate(_STREAMS)
    ],
    translated_requests: [json.dumps(request).encode() for request in (CLAUDE_CODE, CODEX, AGENTS_SDK)],
    translated_answers: [
        _capture("chat.txt")[2],
        *(stream for name, (_, _, stream) in STREAMS.items() if name.startswith("chat")),
        *(s.replace(b'"name":"weather"', b'"name":"patch"') for _, _, s in _STREAMS if b"tool_calls" in s),
    ],
    metrics: _METRICS,
    traces: _TRACES,
    kernel_lines: _KERNEL,
    kv_events: _KV_EVENTS,
}
