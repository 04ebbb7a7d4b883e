"""Each group of a replica's fields is written only by its owner."""

import ast
import dataclasses
from pathlib import Path

from fleet.replica import Replica

ROOT = Path(__file__).parents[2]
LIVE_PACKAGES = ("autoscaler", "fleet", "gateway", "liveness", "tidegate")
SIMULATIONS = ("autoscaler/replay/",)  # they stand in for every owner
COPIERS = ("tidegate/peers/status_follower.py", "tidegate/peers/relayed.py")

OWNERS = {
    "id url version started_at node gpus gpu_type capacity max_num_seqs restarts exit workers": (
        "fleet/providers/",
        "fleet/pool.py",
        *COPIERS,
    ),
    "phase flags state reason since after_drain evacuate": ("fleet/pool.py",),
    "ready_at": ("fleet/pool.py", *COPIERS),
    "work inflight units": ("gateway/routing/reservation.py",),
    "inflight_elsewhere units_elsewhere open_elsewhere": ("tidegate/peers/",),
    "adapters": ("gateway/adapters/",),
    "failures": ("gateway/proxy/outliers.py",),
    "last_life rank_life odd_output_at pace": (),  # only through the replica's own methods
    "traits weight vouched_at answers_wrongly api_blocked": ("liveness/", *COPIERS),
}
OWNER_OF = {field: owners for fields, owners in OWNERS.items() for field in fields.split()}


def fields_written(source):
    for node in ast.walk(ast.parse(source)):
        is_write = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_write and node.attr in OWNER_OF and ast.unparse(node.value).endswith("replica"):
            yield node.attr


def test_every_field_has_an_owner():
    assert set(OWNER_OF) == {field.name for field in dataclasses.fields(Replica)}


def test_no_file_writes_a_field_that_it_does_not_own():
    paths = [path for package in LIVE_PACKAGES for path in (ROOT / package).rglob("*.py")]
    writes = {
        (path.relative_to(ROOT).as_posix(), f) for path in paths for f in fields_written(path.read_text())
    }
    assert ("fleet/pool.py", "state") in writes
    assert {(path, f) for path, f in writes if not path.startswith(OWNER_OF[f] + SIMULATIONS)} == set()
