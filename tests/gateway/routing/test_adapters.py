import random

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.replica import Replica, State
from gateway.admission.controller import AdmissionController
from gateway.routing.reservation import BATCH, STANDARD, Reservation
from model_units.timing import LLAMA_8B_H200


def admission_for(replicas, max_loras):
    pool = Pool("m", Endpoint("m"), Journal(), 16, max_loras)
    admission = AdmissionController(pool, LLAMA_8B_H200.cost_model(16))
    for index in range(replicas):
        pool.add(replica := Replica(f"r{index}", "", "1", 0.0), "started")
        pool.move(replica, State.READY, "ready", 0.0)
    return admission


def offer(admission, adapter, priority=STANDARD):
    reservation = Reservation(100, 100, priority=priority)
    reservation.adapter, reservation.loads_adapter = adapter, True
    admission.offer(reservation, 100.0)
    return reservation


def test_a_request_goes_where_its_adapter_is_running():
    admission = admission_for(replicas=4, max_loras=2)
    assert len({offer(admission, "legal").load for _ in range(5)}) == 1


def test_a_busy_adapter_gives_up_its_slot_to_one_that_waits_and_the_rest_go_on():
    admission = admission_for(replicas=1, max_loras=2)
    busiest, busy = [offer(admission, "a") for _ in range(2)], offer(admission, "b")
    rare, more_of_b = offer(admission, "rare"), offer(admission, "b")
    assert all(each.load for each in (*busiest, offer(admission, "a"), offer(admission, None)))
    assert rare.load is None and more_of_b.load is None
    admission.settle(busy, 1.0, 101.0)
    assert rare.load is not None and more_of_b.load is None


def test_all_that_wait_for_an_adapter_share_the_slot_that_it_gets():
    admission = admission_for(replicas=1, max_loras=1)
    running, first = offer(admission, "a"), offer(admission, "b")
    between, last = [offer(admission, f"other-{n}") for n in range(20)], offer(admission, "b")
    admission.settle(running, 1.0, 101.0)
    assert first.load and last.load and not any(each.load for each in between)


def test_no_replica_ever_runs_too_many_adapters_and_everyone_is_served():
    rng, admission, open_requests = random.Random(1), admission_for(replicas=3, max_loras=2), []
    for step in range(3000):
        running = [each for each in open_requests if each.load]
        if step < 1000 and rng.random() < 0.55:
            open_requests.append(offer(admission, rng.choice([None, *"aaaabbcdefghij"])))
        elif running:
            open_requests.remove(ended := rng.choice(running))
            admission.settle(ended, 1.0, 100.0)
        assert all(len(load.adapters) <= 2 for load in admission.router.all_loads())
    assert open_requests == []
    assert all(not load.adapters and load.draining_adapter is None for load in admission.router.all_loads())


def test_a_cut_answer_gets_an_adapter_slot_from_a_busy_adapter():
    admission = admission_for(replicas=2, max_loras=1)
    cut, busy = offer(admission, "a"), offer(admission, "b")
    cut.avoid = cut.load.replica
    admission.pool.move(cut.avoid, State.DOWN, "it died", 100.0)
    admission.requeue(cut, 400.0, 100.0)
    more = offer(admission, "b")
    admission.settle(busy, 1.0, 101.0)
    assert cut.load is not None and more.load is None


def test_an_adapter_with_only_batch_requests_gives_up_its_slot_at_once():
    admission = admission_for(replicas=1, max_loras=1)
    batch = [offer(admission, "a", BATCH) for _ in range(2)]
    assert offer(admission, "b").load is not None
    assert [each.load for each in batch] == [None, None]


def test_an_adapter_that_another_gateway_drains_holds_nothing_back_here():
    admission = admission_for(replicas=1, max_loras=1)
    offer(admission, "a").load.draining_elsewhere = frozenset({"a"})
    assert offer(admission, "a").load is None
    assert offer(admission, None).load is not None


def test_the_base_model_passes_any_number_that_wait_for_an_adapter_slot():
    admission = admission_for(replicas=1, max_loras=1)
    running = [offer(admission, "a"), *(offer(admission, None) for _ in range(14))]
    waiting, base = [offer(admission, "b") for _ in range(30)], offer(admission, None)
    admission.settle(running[-1], 1.0, 101.0)
    assert base.load is not None and not any(each.load for each in waiting)


def cut_off(admission, replica):
    [load] = admission.router.loads[replica]
    admission.pool.move(replica, State.DOWN, "it died", 100.0)
    for reservation in list(load.reservations):
        reservation.avoid = replica
        admission.requeue(reservation, 400.0, 100.0)


def test_cut_batch_requests_hold_no_replica_back_from_a_higher_class():
    admission = admission_for(replicas=2, max_loras=1)
    first, *_ = [offer(admission, "a", BATCH) for _ in range(28)]
    cut_off(admission, first.load.replica)
    assert offer(admission, None).load is not None


def test_a_paused_adapter_gets_its_slot_back_from_later_batch_requests():
    admission = admission_for(replicas=1, max_loras=1)
    paused, urgent, later = offer(admission, "a", BATCH), offer(admission, "b"), offer(admission, "b", BATCH)
    admission.settle(urgent, 1.0, 101.0)
    assert paused.load is not None and later.load is None


def test_a_cut_answer_of_the_base_model_passes_any_number_that_lack_an_adapter_slot():
    admission = admission_for(replicas=1, max_loras=1)
    offer(admission, "a")
    cut = [Reservation(100, 100) for _ in range(31)]
    for reservation in cut:
        reservation.adapter, reservation.loads_adapter = None if reservation is cut[-1] else "b", True
        admission.requeue(reservation, 400.0, 100.0)
    assert [each.load is not None for each in cut] == [False] * 30 + [True]
