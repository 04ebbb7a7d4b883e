import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from model_units.batching import Batcher, Job
from model_units.timing import LLAMA_8B_H200 as TIMING


def test_a_lone_job_takes_its_prefill_and_a_step_for_each_further_token():
    engine, job = Batcher(TIMING), Job(1000, 200)
    engine.submit(job, 5.0)
    assert engine.advance(math.inf) == [job]
    assert job.first_token_at == pytest.approx(5 + TIMING.prefill_s(1000))
    steps = sum(TIMING.step_s(1, 1000 + done) for done in range(1, 200))
    assert job.finished_at == pytest.approx(job.first_token_at + steps)


def test_top_priority_passes_the_queue_but_never_a_running_job():
    engine = Batcher(TIMING, max_num_seqs=1)
    running, queued, probe = Job(10, 500), Job(10, 500), Job(1, 1, priority=-100)
    for now, job in enumerate([running, queued, probe]):
        engine.submit(job, now / 10)
    assert engine.advance(math.inf) == [running, probe, queued]


def test_a_long_prefill_moves_only_the_kv_figure():
    engine = Batcher(TIMING, step_tokens=2048)
    engine.submit(Job(100_000, 5), 0)
    engine.advance(3.0)
    assert (engine.prompt_tokens, engine.generation_tokens, engine.kv_used_tokens) == (0, 0, 100_000)


def test_a_prefix_is_cached_until_other_work_needs_the_room():
    engine = Batcher(TIMING, kv_tokens=1000, block_tokens=100)
    jobs = [Job(650, 1, blocks=range(first, first + 6)) for first in (0, 0, 10, 0)]
    for now, job in enumerate(jobs):
        engine.submit(job, now)
    assert [job.cached_tokens for job in jobs] == [0, 600, 0, 400]


def test_a_full_kv_cache_preempts_the_newest_job_which_still_finishes():
    engine, old, new = Batcher(TIMING, kv_tokens=1000), Job(300, 400), Job(300, 400)
    engine.submit(old, 0)
    engine.submit(new, 0)
    assert engine.advance(math.inf) == [old, new]
    assert (engine.preemptions, engine.generation_tokens) == (1, 800)


def test_an_aborted_job_frees_its_slot_in_every_phase():
    engine = Batcher(TIMING, max_num_seqs=2)
    jobs = [Job(10, 9999), Job(90_000, 5), Job(10, 5)]
    for job in jobs:
        engine.submit(job, 0)
    engine.advance(1.0)
    assert (len(engine.decoding), len(engine.prefilling), engine.waiting) == (1, 1, 1)
    for job in jobs:
        engine.abort(job)
    assert engine.advance(math.inf) == []
    assert (engine.running, engine.waiting, engine.kv_used_tokens) == (0, 0, 0)


arrivals = st.tuples(st.floats(0, 0.5), st.integers(1, 900), st.integers(1, 300), st.integers(-1, 1))


@example([(0.0, 1, 118, 0), (0.0, 46, 153, 0), (0.0, 567, 35, 0)], 2, 800)  # a preemption in a last step
@given(st.lists(arrivals, min_size=1, max_size=12), st.integers(1, 6), st.integers(800, 4000))
def test_jumping_from_event_to_event_equals_taking_every_step(arrivals, slots, kv_tokens):
    def run(next_time):
        engine, jobs, now = Batcher(TIMING, slots, kv_tokens, step_tokens=512), [], 0.0

        def run_until(end):
            while (at := next_time(engine)) < end:
                assert all(job.finished_at == pytest.approx(at) for job in engine.advance(at))

        for gap, prompt, output, priority in arrivals:
            now += gap
            run_until(now)
            jobs.append(Job(prompt, output, priority, blocks=range(prompt // 64)))
            engine.submit(jobs[-1], now)
        run_until(math.inf)
        assert engine.generation_tokens == sum(job.output_tokens for job in jobs)
        assert (engine.running, engine.kv_used_tokens) == (0, 0)
        return [time for job in jobs for time in (job.first_token_at, job.finished_at)]

    assert run(Batcher.next_event_at) == pytest.approx(run(lambda engine: engine.step_ends_at))


def test_a_job_whose_adapter_would_exceed_max_loras_is_skipped_until_an_adapter_is_free():
    engine = Batcher(TIMING, max_loras=1)
    first, other = Job(10, 50, adapter="a"), Job(10, 1, priority=-1, adapter="b")
    same, base = Job(10, 100, adapter="a"), Job(10, 1)
    for job in first, other, same, base:
        engine.submit(job, 0)
    assert engine.advance(math.inf) == [base, first, same, other]
    assert other.admitted_at == same.finished_at


def test_only_an_adapter_that_is_not_resident_takes_time_to_load():
    engine = Batcher(TIMING, max_loras=2, adapter_load_s=1)
    jobs = [Job(10, 1, adapter=name) for name in "abacab"]
    for turn, job in enumerate(jobs):
        engine.submit(job, 10 * turn)
    engine.advance(math.inf)
    loads_s = [job.finished_at - job.submitted_at - TIMING.prefill_s(10) for job in jobs]
    assert loads_s == pytest.approx([1, 1, 0, 1, 0, 1])


@pytest.mark.parametrize(
    ("remote_tokens", "first_token_s"),
    [
        (8000, TIMING.step_s(1, 0) + TIMING.prefill_s(8000) - TIMING.prefill_s(7999)),
        (6000, TIMING.prefill_base_s + TIMING.prefill_s(8000) - TIMING.prefill_s(6000)),
    ],
)
def test_tokens_that_arrive_computed_take_room_and_no_prefill(remote_tokens, first_token_s):
    engine, job = Batcher(TIMING), Job(8000, 2, remote_tokens=remote_tokens)
    engine.submit(job, 0)
    assert (engine.kv_used_tokens, engine.cache_hits) == (8000, 0)
    engine.advance(math.inf)
    assert job.first_token_at == pytest.approx(first_token_s)


def test_pinned_blocks_keep_a_job_out_until_they_are_unpinned():
    engine = Batcher(TIMING, kv_tokens=1000)
    pinned, later = Job(800, 1, blocks=range(50), pins_blocks=True), Job(800, 1)
    engine.submit(pinned, 0)
    engine.submit(later, 0)
    assert (engine.advance(10), engine.kv_used_tokens) == ([pinned], 800)
    engine.unpin(pinned, 10)
    assert (engine.advance(math.inf), later.admitted_at, engine.kv_used_tokens) == ([later], 10, 0)


@given(st.lists(st.tuples(st.sampled_from([None, *"abcd"]), st.integers(1, 60), st.booleans()), max_size=20))
def test_every_job_ends_and_no_batch_exceeds_max_loras_through_aborts_and_preemptions(wanted):
    engine = Batcher(TIMING, max_num_seqs=5, kv_tokens=150, max_loras=2)
    jobs = {Job(30, tokens, adapter=adapter): aborted for adapter, tokens, aborted in wanted}
    for job in jobs:
        engine.submit(job, 0)
    while engine.next_event_at() != math.inf:
        engine.advance(engine.next_event_at())
        running = {job.adapter for job in (*engine.prefilling, *engine.decoding)} - {None}
        assert running <= engine.resident_adapters.keys() and len(engine.resident_adapters) <= 2
        for job in (job for job, aborted in jobs.items() if aborted):
            engine.abort(job)
    assert all(job.finished_at for job, aborted in jobs.items() if not aborted)
    assert (engine.waiting, engine.running_adapters, engine.kv_used_tokens) == (0, {}, 0)
