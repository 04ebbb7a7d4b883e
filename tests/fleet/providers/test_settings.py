import pytest
import yaml
from pydantic import ValidationError

from fleet.providers.settings import ReplicasSettings


def read(text):
    return ReplicasSettings.model_validate(yaml.safe_load(text))


def test_each_kind_reads_as_people_write_it():
    urls = read("urls: ['HTTP://Gpu-1:8000/v1/', {url: 'https://[::1]/llm', capacity: 2}]\nversion: 7")
    assert [(entry.url, entry.capacity) for entry in urls.urls] == [
        ("http://gpu-1:8000", 1),
        ("https://[::1]/llm", 2),
    ]
    command = read("command: [vllm, --port, {port}, --max-num-seqs, 4]\nenv: {THREADS: 1}\ngrace: 2m")
    assert command.command == ["vllm", "--port", "{port}", "--max-num-seqs", "4"]
    assert (command.env, command.grace_s, urls.version) == ({"THREADS": "1"}, 120, "7")
    cluster = read("kubernetes: {namespace: serving, deployment: my-model, port: 8000}")
    assert (urls.kind, command.kind, cluster.kind) == ("urls", "command", "kubernetes")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{}", "exactly one of `urls`"),
        ("urls: [http://a]\ncommand: [x, '{port}']", "exactly one of `urls`"),
        ("urls: []", "at least 1 item"),
        ("urls: ['a:8000']", "write it like http://"),
        ("urls: ['http://a:port']", "Port could not be cast"),
        ("urls: ['http://me:secret@a']", "give its key in the model's config"),
        ("urls: ['http://a?x=1']", "no space, query or fragment"),
        ("urls: [http://a, http://a/]", "listed twice"),
        ("urls: [{url: 'https://a', dns: true}]", "cannot go with https"),
        ("urls: [{url: 'http://10.0.0.5', dns: true}]", "needs a DNS name"),
        ("urls: [{url: 'http://[::1]', dns: true}]", "needs a DNS name"),
        ("urls: [{url: 'http://a..b', dns: true}]", "needs a DNS name"),
        ("urls: [{url: 'http://a', dns_poll: 1s}]", "goes only with `dns: true`"),
        ("urls: [http://a]\ngpus: 2", "`gpus` goes only with `command`"),
        ("command: vllm serve m", "as a list"),
        ("command: [vllm, serve, m]", 'needs "{port}"'),
        ("command: [vllm, '{port}', off]", "put it in quotes"),
        ("kubernetes: {namespace: a}", "exactly one of `deployment`"),
        ("kubernetes: {statefulset: a, leaderworkerset: a}", "exactly one of `deployment`"),
        ("kubernetes: {deployment: a/b}", "should match pattern"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(ValidationError) as error:
        read(text)
    assert cause in error.value.errors()[0]["msg"]
