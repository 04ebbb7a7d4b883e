"""Each guide's own commands, run as they are written. `pytest -s` prints them with their output."""

import asyncio
import importlib.util
import os
import re
import shutil
import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster.control_plane import BIN
from tests.cluster.link import Link
from tests.docs.guide import Reader, blocks, missing_line

ROOT = Path(__file__).parents[2]
GUIDES = {page.stem: page for page in sorted((ROOT / "docs/guides").glob("*.md"))}
PORTS = (8000, 8001, 8080, 8081, 9400, 9477)
# Why a block may be left out. Anything else must run.
EXCUSES = re.compile(
    r"needs a (GPU|provider|container engine)|the test kubelet cannot .*|(?P<test>tests/\S+) runs .*"
)


@pytest.fixture
def env(need):
    """The guides use the default ports, and must not send their orders to a gateway that is already there."""
    need(shutil.which("curl"), "curl is not installed")
    for port in PORTS:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                need(False, f"port {port} is in use")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(BIN), os.environ["PATH"]])
    return {"PATH": path, "PYTHONPATH": str(ROOT), "COLUMNS": "160", "no_proxy": "127.0.0.1"}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", sorted(GUIDES.keys() - {"kubernetes"}))
def test_a_reader_can_follow_the_guide(name, env, need, tmp_path):
    need(name != "gpu-training" or importlib.util.find_spec("torch"), "PyTorch is not installed")
    with closing(Reader(tmp_path, env)) as reader:
        reader.follow(GUIDES[name])


class _PortForward(Link):
    def __init__(self, plane, port):
        super().__init__(port, port)
        self._plane = plane

    async def target(self):
        path, selector = "/api/v1/namespaces/serving/pods", "app.kubernetes.io/component=gateway"
        pods = await asyncio.to_thread(self._plane.get, path, labelSelector=selector)
        return pods["items"][0]["status"]["podIP"], self.port


@pytest.mark.kubernetes
@pytest.mark.timeout(300)
async def test_a_reader_can_follow_the_kubernetes_guide(env, plane, kubelet, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    try:
        async with _PortForward(plane, 8080), _PortForward(plane, 8081):
            with closing(
                Reader(tmp_path, env | {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(tmp_path)})
            ) as reader:
                await asyncio.to_thread(reader.follow, GUIDES["kubernetes"])
    finally:
        plane.delete("/apis/apps/v1/namespaces/serving/deployments")
        plane.delete("/apis/apps/v1/namespaces/serving/replicasets")
        plane.delete("/api/v1/namespaces/serving/pods", gracePeriodSeconds=0)


@pytest.mark.parametrize("page", GUIDES.values(), ids=GUIDES)
def test_a_block_is_left_out_only_for_a_known_reason(page):
    for why in filter(None, (block.why for block in blocks(page))):
        excuse = EXCUSES.fullmatch(why)
        assert excuse, why
        assert (ROOT / (excuse["test"] or "")).exists(), why
    assert any(block.output and not block.why for block in blocks(page))


@pytest.mark.parametrize(
    ("shown", "printed", "missing"),
    [
        ("2 ready after 5 s", "3  ready after\n 10.5 s", None),
        ("a ready\nb ready", "a ready\nb starting", "b ready"),
        ("first\nsecond", "second\nfirst", "second"),
        ("Errors 0, Broken 0,", "Errors 0, Broken 10,", "Errors 0, Broken 0,"),
        ("from ... to hosted:...", "from here and there to hosted:x", None),
    ],
)
def test_output_may_differ_only_in_its_numbers_and_where_it_is_elided(shown, printed, missing):
    assert missing_line(shown, printed) == missing


@pytest.mark.parametrize(
    "text",
    ["```sh\nfalse\ntrue\n```\n", "```sh\nfalse | cat\n```\n", "```sh\necho up\n```\n\n```text\ndown\n```\n"],
)
def test_a_failed_command_or_other_output_fails_the_guide(text, tmp_path):
    (tmp_path / "guide.md").write_text(text)
    with closing(Reader(tmp_path, {})) as reader, pytest.raises(AssertionError):
        reader.follow(tmp_path / "guide.md")


def test_another_programs_output_does_not_land_inside_a_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    (tmp_path / "both.py").write_text(
        "import os\n"
        "class Late:\n"
        "    def __str__(self):\n"
        "        os.system('echo other')\n"
        "        return 'line'\n"
        "print('whole', Late(), flush=True)\n"
    )
    page = tmp_path / "guide.md"
    page.write_text(f"```sh\n'{sys.executable}' both.py\n```\n\n```text\nother\nwhole line\n```\n")
    with closing(Reader(tmp_path, {})) as reader:
        reader.follow(page)
