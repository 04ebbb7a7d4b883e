import json

import pytest
from click.testing import CliRunner

from gateway.tenants import hash_key
from tidegate.commands.key import command


def test_a_new_key_matches_the_hash_beside_it():
    made = json.loads(CliRunner().invoke(command, ["--json"]).stdout)
    assert made["hash"] == hash_key(made["key"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_old_key_is_hashed_however_its_file_was_saved(encoding):
    assert (
        hash_key("old") in CliRunner().invoke(command, ["--stdin"], input="old\r\n".encode(encoding)).stdout
    )


@pytest.mark.parametrize("content", [b"", b"caf\xe9", b"one\ntwo"])
def test_what_cannot_be_a_key_is_refused(content):
    assert "one line of ASCII" in CliRunner().invoke(command, ["--stdin"], input=content).stderr
