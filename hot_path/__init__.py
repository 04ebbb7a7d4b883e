"""Imports the hot path as machine code, where `hatch_build.py` has compiled it from this very source.

A build is kept under the digest of its source. So an edit takes effect at once, interpreted,
and stale code never runs.
"""

import functools
import hashlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

BUILDS = Path(__file__).with_name("_builds")

# What most requests run. docs/concepts/architecture.md says what their code must keep to.
_HOT = {
    "model_units": "cost estimate on_time",
    "fleet": "replica",
    "gateway": "catalog gateway model pricing quota stats tenants",
    "gateway.admission": "controller on_time_counter",
    "gateway.apis": "model_name request routes stream_translator timing usage",
    "gateway.apis.messages": "stream",
    "gateway.apis.responses": "stream",
    "gateway.continuation": "answer choices chunk_template events methods transcript",
    "gateway.http": (
        "client_connection detached exchange headers listener listener_state memory_budget request_reader "
        "sse upstream write_batcher"
    ),
    "gateway.proxy": (
        "accounting attempt degenerate hidden_aborts outgoing outliers poison relay request result "
        "retry_policy stalls state targets watchdog"
    ),
    "gateway.routing": "adapters affinity filters reservation router scorers",
}
MODULES = [f"{package}.{name}" for package, names in _HOT.items() for name in names.split()]
GROUP = "hot_path.library"  # mypyc puts the code of them all in one library, which it names after this

_SUFFIX = EXTENSION_SUFFIXES[0]  # it names the interpreter and the platform
# Compiled code checks values against their annotations, those of the records that it imports included.
_SOURCES = ("gateway/**/*.py", "fleet/*.py", "model_units/*.py")


def build_directory() -> Path:
    root, digest = Path(__file__).parents[1], hashlib.sha256(_SUFFIX.encode())
    for path in sorted(path for pattern in _SOURCES for path in root.glob(pattern) if path.is_file()):
        digest.update(b"%s\0%s\0" % (path.relative_to(root).as_posix().encode(), path.read_bytes()))
    return BUILDS / digest.hexdigest()[:16]


@functools.cache
def prefer_compiled() -> None:
    """Each package that has compiled modules calls this first, so that all of them are compiled, or none."""
    if BUILDS.is_dir() and not os.environ.get("TIDEGATE_INTERPRET"):
        directory = build_directory()
        if directory.is_dir():
            sys.meta_path.insert(0, _Finder(directory))


def mode() -> str:
    """How it runs in this process."""
    prefer_compiled()
    return "compiled" if any(isinstance(finder, _Finder) for finder in sys.meta_path) else "interpreted"


class _Finder:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in MODULES and name != f"{GROUP}__mypyc":
            return None
        file = self._directory / (name.replace(".", "/") + _SUFFIX)
        return spec_from_file_location(name, file) if file.exists() else None
