"""What was committed, installed as a user would, away from this checkout."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.rig import CHAT, chat
from tests.tidegate.gateway_process import ENGINE, GatewayProcess

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]


def image_context(home):
    """Only the files that the container image is built from."""
    lines = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    paths = [line[1:] for line in lines if line.startswith("!")]
    archive = subprocess.check_output(["git", "archive", "--prefix=source/", "HEAD", *paths], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=home, check=True)
    return home / "source"


@pytest.fixture(scope="module")
def installed(need, tmp_path_factory):
    """By the Dockerfile's own step, in another folder. `.ci/build-image` builds the whole image."""
    need((ROOT / ".git").exists(), "this is not a git checkout")
    home = tmp_path_factory.mktemp("installed")
    steps = re.findall(r"(?m)^RUN (.*)", (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", ""))
    (step,) = (step for step in steps if "pip install" in step)
    here = {"python3": sys.executable, "/opt/tidegate": home / "venv", "/source": image_context(home)}
    step = re.sub("|".join(here), lambda word: str(here[word[0]]), step)
    step = step.replace("--no-cache-dir", "--no-compile")  # both to save time
    quickly = os.environ | {"MYPYC_OPT_LEVEL": "0", "PYTHONPATH": ""}
    subprocess.run(["sh", "-c", step], cwd=home, env=quickly, check=True)
    return home / "venv/bin"


def test_its_hot_path_is_compiled(installed, tmp_path):
    version = subprocess.check_output([installed / "tidegate", "--version"], cwd=tmp_path, text=True)
    assert version.endswith("hot path compiled\n")


def test_it_has_what_the_charts_pods_import(installed, tmp_path):
    imports = "import kubernetes, opentelemetry.sdk, pynvml"
    subprocess.run([installed / "python", "-I", "-c", imports], cwd=tmp_path, check=True)


def test_with_no_compiler_it_still_builds_and_for_any_platform(need, tmp_path):
    need((ROOT / ".git").exists(), "this is not a git checkout")
    command = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", f"git+file://{ROOT}"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CC": "no-such-compiler"}, check=True)
    assert len(list(tmp_path.glob("tidegate-*-py3-none-any.whl"))) == 1


def test_it_serves(installed, tmp_path):
    config = {
        "models": {"sim": {"replicas": {"command": [str(installed / "python"), *ENGINE[1:]], "gpus": 0}}}
    }
    with GatewayProcess(tmp_path, config=config, program=[installed / "tidegate"]) as gateway:
        assert gateway.http.post(gateway.url + CHAT, json=chat()).json()["usage"]["completion_tokens"] == 8
        assert "<title>" in gateway.http.get(gateway.admin).text


def test_the_demo_scales_and_recovers_and_its_curl_line_works(installed, tmp_path):
    command = [installed / "tidegate", "demo", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        curl = next(line for line in demo.stdout if line.strip().startswith("curl"))
        answer = subprocess.run([*shlex.split(curl), "--noproxy", "*"], capture_output=True, text=True)
        story = demo.stdout.read()
    assert demo.returncode == 0, story
    assert '"finish_reason":"length"' in answer.stdout
    assert all(word in story for word in ("scale from 1 to", "suspect", "restarting", "and 0 were not"))
