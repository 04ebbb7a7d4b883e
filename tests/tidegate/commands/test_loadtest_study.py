import json

import pytest
from click.testing import CliRunner

from tidegate.cli import main


def study(*arguments):
    return CliRunner().invoke(main, ["loadtest", "study", *map(str, arguments)])


def test_a_trace_goes_through_every_policy(tmp_path):
    trace = tmp_path / "requests.jsonl"
    rows = [
        {
            "timestamp": 1000 * n,
            "input_length": 2100,
            "output_length": 9,
            "hash_ids": [10 * (n % 3) + b for b in range(5)],
        }
        for n in range(40)
    ]
    trace.write_text("\n".join(map(json.dumps, rows)))
    arguments = ("routing", "--trace", trace, "--profile", "llama-8b-h200", "--seeds", 1)
    cached = {row["case"]: row["cached"] for row in json.loads(study(*arguments, "--json").stdout)["rows"]}
    assert list(cached) == ["tidegate", "round_robin", "least_requests"]
    assert cached["tidegate"] > cached["round_robin"]
    assert "Prompts cached" in study(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["routing"], "needs a --trace"),
        (["routing", "--trace", "none.csv"], "none.csv"),
        (["batch", "--profile", "x"], "llama-8b-h200"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(arguments, said):
    result = study(*arguments)
    assert result.exit_code in (1, 2) and said in result.stderr
