"""Rules for the source as a whole. `make lint` checks the table of which package may import which."""

import ast
import tomllib
from collections import defaultdict
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from liveness.health_state import HealthState

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]


@pytest.fixture(scope="module")
def imports():
    """Includes those inside functions and under TYPE_CHECKING."""
    return grimp.build_graph(*PACKAGES, cache_dir=None)


@pytest.mark.parametrize("entry_point", ["tidegate.commands.serve", "tidegate.admin.what_if_worker"])
def test_a_serving_gateway_imports_nothing_from_loadtests(imports, entry_point):
    imported = imports.find_upstream_modules(entry_point) | imports.find_upstream_modules("tidegate.cli")
    assert "model_units.profile" in imported
    assert [module for module in imported if module.startswith("loadtests")] == []


def test_no_files_import_each_other(imports):
    graph = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    TopologicalSorter(graph).prepare()  # raises CycleError, with the modules of a cycle


def nodes_in(*packages):
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield str(path.relative_to(ROOT)), node


def test_each_field_of_a_replicas_health_state_is_written_by_one_file():
    writers = defaultdict(set)
    for path, node in nodes_in("liveness"):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            holder = ast.unparse(node.value)
            if "health" in holder.rpartition(".")[2] or (holder, path) == (
                "self",
                "liveness/health_state.py",
            ):
                writers[node.attr].add(path)
    never_assigned = {"started_at", "slot", "ping", "scrape", "rank_probes"}
    counts = {field.name: len(writers[field.name]) for field in fields(HealthState)}
    assert counts == {name: 0 if name in never_assigned else 1 for name in counts}


def test_no_two_files_give_a_class_the_same_name():
    """A leading underscore does not make a name different. Classes inside others are not counted."""
    files = defaultdict(set)
    for path, node in nodes_in(*PACKAGES):
        if isinstance(node, ast.ClassDef) and node.col_offset == 0:
            files[node.name.lstrip("_")].add(path)
    assert len(files) > 500
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
