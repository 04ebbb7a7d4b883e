"""A real `tidegate serve`, over real vLLM replicas that it starts on the CPU."""

import contextlib
import os
import signal
import time

import anthropic
import openai
import psutil
import pytest

from model_units.metrics_page import samples_of
from tests.fleet.waiting import wait_for
from tests.tidegate.gateway_process import GatewayProcess
from tests.vllm.scripted import ENVIRONMENT, VENV
from tidegate.config.quick import vllm_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET = "The password is swordfish."
STORY = "Write a short story about a lighthouse keeper."
MESSAGES = [{"role": "system", "content": SECRET}, {"role": "user", "content": STORY}]
_SMALL = ["--max-model-len", "1024", "--max-num-seqs", "5", "--kv-cache-memory-bytes", str(2**29)]
# A busy machine then moves no answer, and a replica that cannot start fails its test soon.
NEVER_SUSPECT = {"suspect_after": "10m", "hang_after": "20m", "max_restarts": 1}


def vllm_replicas(flags, small=False, **environment):
    """A model's `replicas`, with the command that `tidegate serve MODEL -- FLAGS` would run."""
    environment |= ENVIRONMENT
    if small:
        flags = [*_SMALL, *flags]
        del environment["VLLM_CPU_KVCACHE_SPACE"]  # which would replace --kv-cache-memory-bytes
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine core then needs no worker process
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{VENV}/bin", prepend=os.pathsep)
        replicas = vllm_model(MODEL, ["--dtype", "float32", "--enforce-eager", *flags])[MODEL]["replicas"]
    return {"command": [f"{VENV}/bin/vllm", *replicas["command"][1:]], "env": environment}


@contextlib.contextmanager
def running_fleet(directory, replicas, **settings):
    patience = {"queue": {"timeout": "10m"}, "continuation": {"wait": "10m"}}  # this model runs on a CPU
    config = {"models": {MODEL: {"replicas": replicas} | patience | settings}}
    with GatewayProcess(directory, config=config) as gateway:
        yield Fleet(gateway, config)
        print(gateway.log)


class Fleet:
    def __init__(self, gateway, config):
        self.gateway, self.config = gateway, config
        self.openai = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0, timeout=600)

    def ready(self, count, timeout_s=600):
        def enough():
            assert not (failed := self.gateway.replicas("quarantined")), failed
            return len(self.gateway.replicas("ready")) == count

        wait_for(enough, timeout_s)
        return self.gateway.replicas("ready")

    def set_minimum(self, count):
        self.configure(scale=self.config["models"][MODEL]["scale"] | {"min": count})

    def configure(self, **settings):
        reloads = len(self.gateway.events("config"))
        self.config["models"][MODEL] |= settings
        self.gateway.write_config(self.config)
        wait_for(lambda: len(self.gateway.events("config")) > reloads)

    def metric(self, replica, name, **labels):
        values = self.samples(replica["url"], name, **labels)
        assert values, f"vLLM has no {name} with {labels}"
        return sum(values)

    def counted(self, name, outcome):
        """By the gateway."""
        return sum(self.samples(self.gateway.admin, name, outcome=outcome))

    def samples(self, url, name, **labels):
        page = self.gateway.http.get(f"{url}/metrics").raise_for_status().content
        wanted = {key.encode(): str(value).encode() for key, value in labels.items()}
        return [value for has, value in samples_of(page, name.encode()) if wanted.items() <= has.items()]

    def answers_moved(self):
        return sum(event["evidence"]["answers"] for event in self.gateway.events("moved"))

    def say(self, text, max_tokens):
        messages = [{"role": "user", "content": text}]
        return self.openai.chat.completions.create(model=MODEL, messages=messages, max_tokens=max_tokens)

    def chat(self, pieces, **options):
        stream = self.openai.chat.completions.create(
            **{"model": MODEL, "messages": MESSAGES, "max_tokens": 60, "temperature": 0} | options,
            stream=True,
            stream_options={"include_usage": True},
        )
        return _read(stream, pieces, lambda choice: choice.delta.content)

    def completion(self, pieces):
        stream = self.openai.completions.create(
            model=MODEL,
            prompt=f"{SECRET} " + "🦩 " * 12 + "🦩",
            max_tokens=60,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        return _read(stream, pieces, lambda choice: choice.text)

    def message(self, pieces, max_tokens=60, **sampling):
        options = {"system": SECRET, "messages": MESSAGES[1:], "extra_body": {"temperature": 0} | sampling}
        with self.anthropic.messages.stream(model=MODEL, max_tokens=max_tokens, **options) as stream:
            for text in stream.text_stream:
                pieces.append((time.monotonic(), text))
            final = stream.get_final_message()
        return final.content[0].text, final.stop_reason, final.usage.output_tokens

    def response(self, pieces, max_tokens=60, **sampling):
        options = {"instructions": SECRET, "input": STORY, "max_output_tokens": max_tokens, "temperature": 0}
        for event in self.openai.responses.create(model=MODEL, stream=True, extra_body=sampling, **options):
            if event.type == "response.output_text.delta":
                pieces.append((time.monotonic(), event.delta))
        assert event.response.output_text == "".join(text for _, text in pieces)
        return event.response.output_text, event.response.status, event.response.usage.output_tokens


def _read(stream, pieces, text_of):
    chunks = []
    for chunk in stream:
        chunks.append(chunk)
        pieces.extend((time.monotonic(), text_of(choice) or "") for choice in chunk.choices)
    assert len({chunk.id for chunk in chunks}) == 1
    finishes = [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    usage = chunks[-1].usage
    return "".join(text for _, text in pieces), finishes, usage.prompt_tokens, usage.completion_tokens


def signal_each(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def stopped(processes):
    signal_each(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_each(processes, signal.SIGCONT)


def processes_of(replica):
    server = server_of(replica)
    return [server, *server.children(True)]


def server_of(replica):
    """Its API server. Its engine may listen on the same port of another address."""
    address = ("127.0.0.1", int(replica["url"].rpartition(":")[2]))
    sockets = psutil.net_connections("tcp")
    return psutil.Process(next(s.pid for s in sockets if s.status == "LISTEN" and s.laddr == address))


def child_named(replica, name):
    return next(child for child in server_of(replica).children(True) if name in " ".join(child.cmdline()))
