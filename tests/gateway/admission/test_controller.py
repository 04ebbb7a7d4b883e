from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.flags import Flag
from fleet.replica import Replica, State
from gateway.quota import Quota
from gateway.routing.reservation import BATCH, INTERACTIVE, STANDARD, Reservation
from tests.gateway.admission.rig import WARM, add_replica, controller, offer


def placed(reservations):
    return sum(reservation.load is not None for reservation in reservations)


@pytest.mark.parametrize(
    ("slots", "fields", "running"),
    [
        (8, {}, 7),
        (1, {}, 1),
        (8, {"sequences": 3}, 2),
        (8, {"sequences": 50}, 1),
        (8, {"priority": BATCH}, 6),
        (64, {"priority": BATCH}, 60),
        (2, {"priority": BATCH}, 1),
    ],
)
def test_how_many_run_at_once(slots, fields, running):
    admission = controller(slots=slots)
    assert placed([offer(admission, **fields) for _ in range(100)]) == running


def test_a_request_waits_for_kv_room_as_well_as_for_a_slot():
    admission = controller()
    admission.pool.replicas["r0"].traits.kv_tokens = 10_000
    first, second, third = (offer(admission, prompt=4000) for _ in range(3))
    assert placed([first, second, third]) == 2
    admission.settle(first, 0.1, WARM)
    assert third.load


def test_classes_go_in_order():
    admission = controller(slots=2)
    running = offer(admission)
    waiting = [offer(admission, priority=priority) for priority in (BATCH, STANDARD, INTERACTIVE)]
    for reservation in reversed(waiting):
        admission.settle(running, 0.1, WARM)
        assert reservation.load and placed(waiting) == 1
        running = reservation


def test_batch_work_is_paused_for_others_and_goes_on_before_newer_batch_work():
    admission = controller()
    batch = [offer(admission, priority=BATCH) for _ in range(10)]
    batch[5].can_pause = lambda: False
    urgent = [offer(admission, priority=INTERACTIVE) for _ in range(2)]
    assert placed(urgent) == 2
    assert [reservation.load is not None for reservation in batch[3:7]] == [True, False, True, False]
    for reservation in urgent:
        admission.settle(reservation, 0.1, WARM)
    assert batch[4].load and not batch[6].load


@pytest.mark.parametrize(
    ("greedy", "share"),
    [({"count": 100}, 0.5), ({"prompt": 10_000}, 0.5), ({"weight": 3}, 0.25), ({"hides": 20}, 0.5)],
    ids=["more requests", "longer prompts", "a higher weight", "understated costs"],
)
def test_tenants_share_by_weight_in_units(greedy, share):
    admission, used, reservations = controller(), Counter(), []

    def send(tenant):
        own = greedy if tenant == "greedy" else {}
        reservations.append(
            offer(admission, own.get("prompt", 100), tenant=tenant, weight=own.get("weight", 1))
        )

    for tenant in ["greedy"] * 10 * greedy.get("count", 1) + ["modest"] * 10:
        send(tenant)
    for _ in range(3000):
        reservation = next(iter(admission.router.loads[admission.pool.replicas["r0"]][0].reservations))
        units = reservation.units * (greedy.get("hides", 1) if reservation.tenant == "greedy" else 1)
        used[reservation.tenant] += units
        admission.settle(reservation, units, WARM)
        send(reservation.tenant)
    assert used["modest"] / used.total() == pytest.approx(share, abs=0.03)


def test_a_full_queue_sheds_the_lowest_class_and_then_the_longest_line():
    admission = controller(slots=2, size=4)
    offer(admission)
    batch = offer(admission, priority=BATCH)
    flood = [offer(admission, tenant="flood") for _ in range(5)]
    other = offer(admission, tenant="other")
    assert batch.refusal.status == 429 and other.refusal is None
    assert [reservation.refusal is not None for reservation in flood] == [False, False, False, True, True]
    assert admission.pool.demand.refused == 3


def test_retry_after_is_the_time_that_the_queue_needs_at_its_measured_speed():
    admission = controller(slots=2, size=20, timeout="1h")
    reservations = [offer(admission) for _ in range(21)]
    for second in range(1, 61):  # one a second, whatever the cost model says
        done = reservations.pop(0)
        admission.settle(done, done.units, WARM + second)
        reservations.append(offer(admission, now=WARM + second))
        admission.tick(WARM + second)
    assert offer(admission, now=WARM + 60).refusal.retry_after_s == pytest.approx(20, rel=0.1)


def test_with_a_latency_target_what_would_miss_it_is_shed_at_once():
    admission = controller(slots=256, target_ttft="1s")
    reservations = [offer(admission, prompt=10_000) for _ in range(10)]  # 0.2 s each
    assert [reservation.refusal and reservation.refusal.code for reservation in reservations] == [
        None
    ] * 4 + ["over_latency_target"] * 6
    assert offer(admission, prompt=10_000, priority=BATCH).refusal is None
    for read, reservation in enumerate(reservations[:4], 1):
        assert reservation.load
        admission.first_token(reservation, WARM + read * 0.2)


def test_under_a_latency_target_a_flood_leaves_other_tenants_their_turn():
    admission = controller(slots=256, target_ttft="1s")
    flood = [offer(admission, prompt=10_000, tenant="flood") for _ in range(10)]
    other = offer(admission, prompt=10_000, tenant="other")
    for read, reservation in enumerate(flood[:2], 1):
        admission.first_token(reservation, WARM + read * 0.2)
    assert other.load and flood[-1].refusal


def test_a_prompt_too_long_for_the_target_is_served_by_an_idle_replica():
    assert offer(controller(target_ttft="1s"), prompt=100_000).load


def test_the_wait_ends_at_its_deadline_unless_the_model_is_starting_from_nothing():
    for on_demand in (False, True):
        admission = controller(replicas=0)
        admission.starts_on_demand = on_demand
        reservation = offer(admission)
        admission.tick(WARM + 200)
        assert (reservation.refusal is None) == on_demand
    add_replica(admission, WARM + 201)
    assert reservation.load and admission.pool.demand.late == 1


steps = st.lists(
    st.tuples(
        st.sampled_from(
            ["offer"] * 4 + ["finish", "cancel", "fail", "seek", "stay", "wait", "flip", "replace"]
        ),
        st.integers(0, 10**6),
    ),
    max_size=80,
)


class World:
    """Requests that come and go in any order, over replicas that do too."""

    def __init__(self, target_s):
        self.admission = controller(replicas=2, slots=4, size=5, target_ttft=target_s)
        self.pool, self.quota, self.now = self.admission.pool, Quota(30), WARM
        self.open = {}  # by reservation, what the quota reserved

    def offer(self, n):
        reservation = Reservation(
            1 + n % 9000, n % 300, 1 + n % 7 // 5 * 3, priority=n % 3 - 1, tenant=str(n % 4)
        )
        units = reservation.price(self.admission.cost)
        if self.quota.reserve(units, self.now) is None:
            self.open[reservation] = units
            self.admission.offer(reservation, self.now, wait=n % 11 > 0)

    def end(self, reservation, used):
        self.admission.settle(reservation, used, self.now)
        self.quota.settle(self.open.pop(reservation), used or 0, self.now)

    def on_reservation(self, step, reservation):
        if step == "cancel" or reservation.refusal:
            self.end(reservation, None)
        elif reservation.load and step == "finish":
            self.end(reservation, reservation.units * 2)
        elif reservation.load and step == "stay":
            self.admission.withdraw(reservation)
        elif reservation.load:
            reservation.avoid = reservation.load.replica
            move = self.admission.requeue if step == "fail" else self.admission.relocate
            move(reservation, self.now + 20, self.now)

    def take(self, step, n):
        replica = list(self.pool.replicas.values())[n % 2]
        if step == "offer":
            self.offer(n)
        elif step == "wait":
            self.now += n % 40
            self.admission.tick(self.now)
        elif step == "flip" and replica.state is State.READY:
            self.pool.suspect(replica, Flag.HUNG, "", self.now)
        elif step == "flip":
            self.pool.move(replica, State.READY, "", self.now)
        elif step == "replace":
            self.pool.remove(replica, "", self.now)
            self.pool.add(Replica(replica.id, "", "1", self.now), "")
        elif self.open:
            self.on_reservation(step, list(self.open)[n % len(self.open)])


@settings(max_examples=150)
@given(steps, st.sampled_from([None, 0.3]))
def test_slots_units_and_quota_return_to_zero_however_requests_end(steps, target_s):
    world, loads = World(target_s), set()
    for step in steps:
        world.take(*step)
        loads |= set(world.admission.router.all_loads())
        assert all(load.replica.inflight <= 3 or len(load.reservations) == 1 for load in loads)
        assert world.pool.demand.inflight == sum(
            reservation.sequences for reservation in world.open if reservation.load
        )
    for reservation in list(world.open):
        world.end(reservation, None)
    demand = world.pool.demand
    assert (demand.inflight, demand.queued, demand.queued_batch) == (0, 0, 0)
    assert {(x.replica.inflight, x.replica.units, len(x.replica.work), x.kv_tokens) for x in loads} <= {
        (0, 0, 0, 0)
    }
    assert world.quota.reserved == world.admission.running_batch == 0
    assert {(queue.count, queue.units) for queue in world.admission.queues.values()} == {(0, 0)}
