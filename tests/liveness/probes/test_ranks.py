import json

import pytest

from liveness.health_state import ProbeOutcome
from liveness.probes.client import ProbeReply
from liveness.probes.ranks import find_ranks

READS, IGNORES, SILENT = ProbeOutcome.REJECTED, ProbeOutcome.ANSWERED, ProbeOutcome.SILENT
VLLM = b'vllm:prompt_tokens_total{engine="4"} 1\nvllm:prompt_tokens_total{engine="5"} 1\n'
SGLANG = b'sglang:token_usage{dp_rank="0"} 0\nsglang:token_usage{dp_rank="1"} 0\n'


@pytest.mark.parametrize(
    ("engine", "page", "header", "found"),
    [
        ("vllm", b'vllm:prompt_tokens_total{engine="3"} 1', READS, (1, False)),
        ("vllm", VLLM, READS, (2, True)),
        ("vllm", VLLM, IGNORES, (2, False)),
        ("vllm", VLLM, SILENT, None),
        ("sglang", SGLANG, READS, (4, True)),
        ("sglang", SGLANG, IGNORES, (2, False)),
    ],
)
async def test_ranks_are_counted_and_named_only_where_the_header_is_read(engine, page, header, found):
    async def get(path):
        return ProbeReply(ProbeOutcome.ANSWERED, "", 200, json.dumps({"internal_states": [{}] * 4}).encode())

    async def probe(dp_rank):
        return ProbeReply(header, "")

    assert await find_ranks(engine, ProbeReply(ProbeOutcome.ANSWERED, "", 200, page), get, probe) == found
