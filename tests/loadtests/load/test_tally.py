from array import array

import pytest

from loadtests.load.reply import Reply
from loadtests.load.tally import Tally
from loadtests.load.wholeness import Flaw


def reply(*times, sent_at=0.0):
    return Reply("/", {}, due_at=0, sent_at=sent_at, ended_at=times[-1], token_times=array("d", times))


def test_latency_counts_from_the_intended_send_time_and_only_for_whole_answers():
    tally = Tally(first_token_s=1, inter_token_s=0.2)
    tally.add(reply(0.5, 0.6, 0.7), None)
    tally.add(reply(3.5, 3.6, 3.7, sent_at=3), None)  # quick, but sent late
    tally.add(reply(0.5, 0.6, 1.5), None)  # slow between tokens
    tally.add(reply(0.1, 9), Flaw("cut short"))
    tally.add(reply(0.1), Flaw("HTTP 503", silent=False))
    figures = tally.figures(elapsed_s=10)
    assert (figures["first_token_s"]["mean"], figures["first_token_s"]["max"]) == (1.5, 3.5)
    assert figures["inter_token_s"]["max"] == pytest.approx(0.9)
    assert (figures["whole"], figures["broken"], figures["errors"]) == (3, 1, 1)
    assert (figures["goodput_per_s"], figures["output_tokens_per_s"]) == (0.1, 0.9)
