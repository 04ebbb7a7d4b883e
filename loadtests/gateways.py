"""Starts Tidegate or another gateway in front of some replicas, on loopback."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from urllib.parse import urlsplit

import psutil

from fleet.providers.command.ports import pick_port
from fleet.providers.command.process_tree import alive
from loadtests.load.client import LoadClient

OURS = "tidegate"
PEERS = ("sglang-router", "vllm-router", "litellm", "nginx")
GATEWAYS = (OURS, *PEERS)
PEERS_DIR = Path.home() / ".cache" / "tidegate-ci" / "peers"

_HOST = "127.0.0.1"
_START_S, _STOP_S = 180.0, 30.0
_CONFIG = "config.yaml"
_OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}

# nginx needs this much to stream at all, and to take as many connections as the others.
_NGINX = """daemon off; pid nginx.pid; error_log stderr; worker_rlimit_nofile 16384;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 32m;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  upstream replicas {{ {servers} keepalive 256; }}
  server {{
    listen {address} backlog=4096;
    location / {{
      proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


class StartError(Exception):
    """A gateway or a replica did not come up. The message says why."""


@dataclass(frozen=True, slots=True)
class StartedGateway:
    name: str
    url: str
    headers: dict[str, str]  # that its clients must send
    pid: int  # it leads a process group
    log: Path
    second_url: str  # Tidegate's admin API, or a router's metrics

    @property
    def config(self) -> Path:
        return self.log.with_name(_CONFIG)

    async def stop(self) -> None:
        """Sends SIGTERM and waits, so that Tidegate ends the replicas that it started."""
        process, deadline = psutil.Process(self.pid), monotonic() + _STOP_S
        process.terminate()
        while alive(process) and monotonic() < deadline:
            await asyncio.sleep(0.1)


def installed(name: str, peers_dir: Path = PEERS_DIR) -> bool:
    return name == OURS or (peers_dir / name / "installed").exists()


@contextlib.asynccontextmanager
async def running_gateway(
    name: str,
    upstreams: Sequence[str],
    model: str = "sim",
    peers_dir: Path = PEERS_DIR,
    config: Mapping[str, object] | None = None,
    key: str | None = None,
    wait: bool = True,
    flags: Sequence[str] = (),
) -> AsyncIterator[StartedGateway]:
    """With `wait`, yields once an answer has come through. Tidegate can take a `config` for upstreams.

    Without a `config` or `flags`, the gateway runs on its defaults.
    """
    if not installed(name, peers_dir):
        raise StartError(f"{name} is not installed: run .ci/install-peers {peers_dir} {name}")
    port, second_port = pick_port(), pick_port()
    key = f"sk-{secrets.token_hex(16)}" if name == "litellm" else key
    with tempfile.TemporaryDirectory(prefix=f"{name}-") as scratch:
        directory = Path(scratch)
        directory.chmod(0o755)  # nginx's workers give up root
        if config:
            (directory / _CONFIG).write_text(json.dumps(config))
        command = _command(name, peers_dir / name / "bin", directory, port, second_port, upstreams, model)
        with (directory / "log").open("wb") as log:
            process = subprocess.Popen(
                [*command, *flags],
                env=os.environ | _OFFLINE | {"LITELLM_MASTER_KEY": key or ""},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        headers = {"authorization": f"Bearer {key}"} if key else {}
        url, second_url = f"http://{_HOST}:{port}", f"http://{_HOST}:{second_port}"
        gateway = StartedGateway(name, url, headers, process.pid, directory / "log", second_url)
        try:
            if wait:
                await _first_answer(gateway, process, model)
            yield gateway
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _command(
    name: str,
    programs: Path,
    directory: Path,
    port: int,
    second_port: int,
    upstreams: Sequence[str],
    model: str,
) -> list[str]:
    address = ["--host", _HOST, "--port", str(port)]
    config = directory / _CONFIG
    if name == OURS:
        listen = ["--listen", f"{_HOST}:{port}", "--admin-listen", f"{_HOST}:{second_port}"]
        replicas = [f"--upstream={url}" for url in upstreams] or [f"--config={config}"]
        return [sys.executable, "-m", "tidegate", "serve", *replicas, *listen, f"--state-dir={directory}"]
    if name == "nginx":
        servers = " ".join(f"server {urlsplit(url).netloc};" for url in upstreams)
        config = directory / "nginx.conf"
        config.write_text(_NGINX.format(servers=servers, address=f"{_HOST}:{port}"))
        return [str(programs / "nginx"), "-e", "stderr", "-p", str(directory), "-c", str(config)]
    if name == "litellm":
        routes = [{"model": f"hosted_vllm/{model}", "api_base": f"{url}/v1"} for url in upstreams]
        models = [{"model_name": model, "litellm_params": route} for route in routes]
        config.write_text(json.dumps({"model_list": models}))
        return [str(programs / "litellm"), "--config", str(config), *address]
    module = f"{name.replace('-', '_')}.launch_router"
    metrics = ["--prometheus-host", _HOST, "--prometheus-port", str(second_port)]
    quiet = ["--log-level", "error"]  # like Tidegate and nginx here, it logs no line for each request
    return [str(programs / "python"), "-m", module, *address, *metrics, *quiet, "--worker-urls", *upstreams]


async def _first_answer(gateway: StartedGateway, process: subprocess.Popen[bytes], model: str) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    deadline = monotonic() + _START_S
    async with LoadClient(gateway.url, gateway.headers, patience_s=20) as client:
        while (reply := await client.ask(body)).error:
            if process.poll() is not None or monotonic() > deadline:
                tail = gateway.log.read_text(errors="replace")[-2000:]
                raise StartError(
                    f"{gateway.name} did not start ({reply.error}: {reply.detail}). Its log:\n{tail}"
                )
            await asyncio.sleep(0.2)
