import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from fleet.file_limit import raise_file_limit

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

raise_file_limit()  # a burst of 2,048 requests holds both ends of each connection in this one process


@pytest.fixture(autouse=True)
def no_exception_is_left_half_handled():
    """Compiled coroutines can leave one so, and it would become the context of every later error."""
    yield
    assert sys.exception() is None


@pytest.fixture(scope="session")
def need():
    """Skips a test whose outside part is missing. In CI, where all must run, it fails instead."""

    def need(present, why):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(why)

    return need


@pytest.fixture(scope="session")
def shared_data(need):
    data = Path(__file__).parents[2] / "shared" / "data"
    need(data.is_dir(), "the outside data in ../shared/data is not here")
    return data
