import pytest

from fleet.providers.command import flags


@pytest.mark.parametrize(
    ("command", "gpus", "max_num_seqs"),
    [
        ("vllm|serve|m", 1, None),
        ("vllm|-tp|4|--pipeline-parallel-size=2|--max-num-seqs|64", 8, 64),
        ("vllm|--tensor_parallel_size|2|--max_num_seqs=8|--max-num-seqs|16", 2, 16),
        ("sh|-c|exec vllm serve m -dp 2 --max-num-seqs '32'; true", 2, 32),
        ("sglang|--tp|2|--max-running-requests|48", 2, 48),
        ("vllm|--max-num-seqs|$N|--not-tp|3|--max-num-seqs-total|9", 1, None),
    ],
)
def test_flags_are_read_in_every_spelling(command, gpus, max_num_seqs):
    assert flags.gpus_needed(command.split("|")) == gpus
    assert flags.max_num_seqs(command.split("|")) == max_num_seqs
