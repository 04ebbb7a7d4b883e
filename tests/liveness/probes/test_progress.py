import pytest
from hypothesis import given
from hypothesis import strategies as st

from liveness.probes.progress import engines_that_rose, fewest_generated, read_progress
from model_units.metrics_page import read_kv_tokens


def rose(before, after):
    return engines_that_rose(read_progress(before.encode()), read_progress(after.encode()))


def test_a_real_page_gives_the_counters_and_the_cache_size(shared_data):
    page = (shared_data / "vllm-0.32-wire" / "metrics.txt").read_bytes()
    assert read_progress(page) == {
        0: {
            b"vllm:generation_tokens_total": 52,
            b"vllm:prompt_tokens_total": 294,
            b"vllm:kv_cache_usage_perc": 0,
        }
    }
    assert read_kv_tokens(page) == 23_296
    assert fewest_generated(read_progress(page)) == 52


@pytest.mark.parametrize(
    "line",
    [
        'vllm:kv_cache_usage_perc{engine="0"} %s',
        'vllm:gpu_cache_usage_perc{model_name="a} \\"b"} %s 1700000000',
        'sglang:realtime_tokens_total{mode="decode",tp_rank="0"} %s\r',
        "llamacpp:n_decode_total %s",
    ],
)
def test_only_a_rise_is_progress_under_every_engines_name(line):
    assert rose(line % 1, line % "2e0") == [0]
    assert rose(line % 2, line % 2) == rose(line % 2, line % 1) == []
    assert rose("", line % 2) == rose(line % 1, line % "NaN") == rose(line % 1, line % "+Inf") == []


def test_each_engine_is_judged_apart():
    page = 'vllm:prompt_tokens_total{engine="0"} %d\nvllm:prompt_tokens_total{engine="1"} %d\n'
    assert rose(page % (5, 5), page % (5, 6)) == [1]


def test_ranks_are_numbered_as_requests_name_them():
    hybrid = 'vllm:prompt_tokens_total{engine="10"} %d\nvllm:prompt_tokens_total{engine="9"} %d\n'
    assert rose(hybrid % (5, 5), hybrid % (6, 5)) == [1]
    sglang = (
        'sglang:token_usage{dp_rank="0"} 1\nsglang:token_usage{dp_rank="2"} %d\nsglang:prompt_tokens_total %d'
    )
    assert rose(sglang % (1, 1), sglang % (2, 2)) == [2]


def test_a_replica_has_generated_only_as_much_as_its_least_used_engine():
    page = b'vllm:generation_tokens_total{engine="0"} 90\nvllm:generation_tokens_total{engine="1"} 3\n'
    assert fewest_generated(read_progress(page)) == 3
    assert fewest_generated(read_progress(b"")) == 0


def test_a_longer_name_is_another_metric():
    assert read_progress(b"vllm:prompt_tokens_total_created 5\n# HELP vllm:prompt_tokens_total 5") == {}


@pytest.mark.parametrize(
    ("page", "tokens"),
    [
        (b'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n' * 2, 800),
        (b'vllm:cache_config_info{kv_cache_size_tokens="900",num_gpu_blocks="100"} 1.0\n' * 2, 900),
        (b'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0', None),
        (b'sglang:max_total_num_tokens{tp_rank="0"} 9000.0', 9000),
    ],
)
def test_the_cache_size_is_read_or_unknown(page, tokens):
    assert read_kv_tokens(page) == tokens


PIECES = [b"\nvllm:prompt_tokens_total", b"\nvllm:cache_config_info", b'{engine="', b'"}', b" 1e999", b" 3"]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4)).map(b"".join))
def test_no_page_shows_progress_against_itself(page):
    assert engines_that_rose(read_progress(page), read_progress(page)) == []
    assert (read_kv_tokens(page) or 1) > 0
