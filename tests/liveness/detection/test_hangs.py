import pytest

from fleet.flags import AfterDrain, Flag
from fleet.replica import State
from liveness.health_state import ProbeOutcome
from liveness.probes.schedule import ProbeKind
from tests.liveness.rig import Rig


@pytest.mark.parametrize("idle_s", [0, 1, 2, 3, 3.75])
def test_an_idle_hung_replica_is_out_in_ten_seconds_and_killed_in_sixty(idle_s):
    rig = Rig()
    rig.run(idle_s)
    rig.hang()
    out_s = rig.until(State.SUSPECT, within_s=10)
    assert 35 < out_s + rig.until(State.RESTARTING) < 60
    [event] = rig.events("restarting")
    assert event.evidence["cause"] == "hang"
    assert 40 <= event.evidence["silent_s"] < 41
    assert "prefills" not in event.reason  # there were none


def test_traffic_does_not_keep_a_hung_replica_in_service():
    rig = Rig()
    rig.hang()
    began = rig.now
    while rig.replica.state is State.READY:
        for _ in range(8):
            rig.send(rig.replica, 2000)
        rig.run(0.25)
    assert rig.now - began < 10
    rig.until(State.RESTARTING)
    assert rig.now - began < 60


def test_a_replica_that_streams_is_not_asked_anything():
    rig = Rig()
    rig.fake.streaming = True
    rig.asked.clear()
    rig.run(200)
    assert rig.asked == []


def test_rising_counters_are_life_though_no_probe_is_answered():
    rig = Rig()
    rig.send(rig.replica, 10)
    rig.hang()
    rig.fake.rising = {"0": True}
    rig.run(600)
    assert not rig.events("suspect")


def test_a_long_prefill_is_not_suspected():
    rig = Rig()
    rig.send(rig.replica, 100_000)
    rig.hang()
    rig.run(30)
    assert rig.replica.state is State.READY


def test_the_allowance_stays_when_the_client_leaves_at_once():
    rig = Rig()
    rig.send(rig.replica, 100_000)
    rig.hang()
    rig.run(0.5)
    rig.empty(rig.replica)
    assert rig.until(State.RESTARTING) > 90


def test_a_prompt_sent_during_the_silence_delays_the_kill_and_not_the_suspicion():
    rig = Rig()
    rig.send(rig.replica, 10)
    rig.hang()
    rig.run(3)
    rig.send(rig.replica, 100_000)
    assert rig.until(State.SUSPECT) < 3
    rig.empty(rig.replica)
    assert rig.until(State.RESTARTING) > 90


@pytest.mark.parametrize("health", [ProbeOutcome.ANSWERED, ProbeOutcome.SILENT])
def test_no_allowance_puts_off_a_kill_past_four_minutes(health):
    rig = Rig()
    rig.send(rig.replica, 10_000_000)
    rig.hang(health=health)
    assert rig.until(State.RESTARTING) < 240


def test_a_blocked_api_loop_is_flagged_before_its_requests_move_and_gets_three_times_as_long():
    rig = Rig()
    flags = []
    rig.pool.watchers.append(lambda replica: flags.append(replica.api_blocked))
    rig.hang(health=ProbeOutcome.SILENT)
    assert 115 < rig.until(State.RESTARTING) < 125
    assert flags[0] is True


def test_the_engine_gets_its_full_time_after_the_api_loop_comes_back():
    rig = Rig()
    rig.hang(health=ProbeOutcome.SILENT)
    rig.run(100)
    rig.hang()
    assert rig.until(State.RESTARTING) > 30


def test_a_rejected_probe_raises_one_alert_and_never_kills():
    rig = Rig()
    rig.hang(probe=ProbeOutcome.REJECTED)
    rig.run(600)
    assert rig.replica.state is State.READY
    assert len(rig.events("alert", alert="probe_rejected")) == 1
    rig.hang()
    assert rig.until(State.RESTARTING) > 30


def test_a_stall_of_the_gateway_is_not_held_against_the_replica():
    rig = Rig()
    rig.hang()
    rig.run(20)
    rig.now += 500
    rig.monitor.stalled(500, rig.now)
    assert 15 < rig.until(State.RESTARTING) < 25


def test_nothing_is_killed_while_the_gateway_can_reach_nobody():
    rig = Rig(3)
    rig.hang(*rig.replicas, probe=ProbeOutcome.UNREACHABLE, health=ProbeOutcome.UNREACHABLE)
    rig.run(900)
    rig.heal(*rig.replicas)
    rig.run(3)
    assert rig.kills == []
    assert len(rig.pool.in_state(State.READY)) == 3
    assert len(rig.events("alert", alert="mass_hang")) == 1


def test_one_unreachable_replica_among_reachable_ones_is_restarted():
    rig = Rig(3)
    rig.hang(probe=ProbeOutcome.UNREACHABLE, health=ProbeOutcome.UNREACHABLE)
    assert rig.until(State.RESTARTING) < 125


def test_the_gateways_suspicion_is_lifted_only_by_newer_evidence():
    rig = Rig()
    rig.hang()
    rig.pool.suspect(rig.replica, Flag.ERRORS, "a connection broke", rig.now)
    rig.replica.last_life = rig.now + 0.01  # a token that was already on its way
    rig.asked.clear()
    rig.run(3)
    assert rig.replica.state is State.SUSPECT
    assert rig.asked[0] is ProbeKind.PROBE
    rig.heal()
    assert rig.until(State.READY) < 1


def test_a_loading_replica_is_left_alone_until_its_own_deadline():
    rig = Rig()
    replica = rig.add("new", probe=ProbeOutcome.REFUSED, health=ProbeOutcome.REFUSED)
    assert rig.until(State.RESTARTING, replica, within_s=2000) > 1799
    assert rig.events("restarting", cause="startup")


def test_an_adopted_replica_too_busy_for_a_probe_serves_on_its_counters():
    rig = Rig()
    replica = rig.add("adopted", probe=ProbeOutcome.SILENT, rising={"0": True})
    assert rig.until(State.READY, replica) < 3


@pytest.mark.parametrize(("probe", "within_s"), [(ProbeOutcome.REFUSED, 5), (ProbeOutcome.SILENT, 45)])
def test_a_replica_that_is_not_ours_goes_down_and_comes_back(probe, within_s):
    rig = Rig(manages=False)
    rig.hang(probe=probe)
    rig.until(State.DOWN, within_s=within_s)
    rig.run(300)
    rig.heal()
    assert rig.until(State.READY) < 2
    assert rig.kills == []


@pytest.mark.parametrize(
    ("plan", "ends"),
    [(AfterDrain.STAY, State.DRAINING), (AfterDrain.RESTART, State.READY), (AfterDrain.REMOVE, State.DOWN)],
)
def test_a_replica_that_hangs_while_draining_gives_up_its_answers_and_keeps_its_plan(plan, ends):
    rig = Rig()
    rig.send(rig.replica, 10)
    rig.pool.drain(rig.replica, Flag.OPERATOR, plan, "drained", rig.now)
    rig.hang()
    assert rig.run(60, lambda: rig.replica.evacuate) < 10
    rig.empty(rig.replica)
    rig.run(120)
    assert [order.cause for _, order in rig.kills] == ["hang"]
    assert rig.replica.state is ends
    assert rig.replica.restarts == (plan is not AfterDrain.REMOVE)


def test_a_drained_replica_may_be_repaired_in_peace_and_then_released():
    rig = Rig()
    rig.pool.drain(rig.replica, Flag.OPERATOR, AfterDrain.STAY, "an operator drained it", rig.now)
    rig.hang()
    rig.run(600)
    rig.heal()
    assert rig.kills == []
    rig.monitor.release(rig.replica, rig.now)
    assert rig.until(State.READY) < 1


@pytest.mark.parametrize(("manages", "ends"), [(True, State.RESTARTING), (False, State.DOWN)])
@pytest.mark.parametrize("health", [ProbeOutcome.ANSWERED, ProbeOutcome.SILENT])
def test_a_replica_that_is_hung_when_released_is_given_only_the_usual_time(manages, ends, health):
    rig = Rig(manages=manages)
    rig.pool.drain(rig.replica, Flag.OPERATOR, AfterDrain.STAY, "an operator drained it", rig.now)
    rig.hang(health=health)
    rig.run(600)
    rig.monitor.release(rig.replica, rig.now)
    never_drained = Rig(manages=manages)
    never_drained.hang(health=health)
    assert rig.until(ends) == pytest.approx(never_drained.until(ends), abs=5)


def test_a_replica_that_was_drained_after_its_exit_is_started_by_its_release():
    rig = Rig()
    rig.exit(rig.replica)
    rig.pool.drain(rig.replica, Flag.OPERATOR, AfterDrain.STAY, "an operator drained it", rig.now)
    rig.run(600)
    rig.monitor.release(rig.replica, rig.now)
    assert rig.until(State.READY) < 30


def test_a_drain_that_its_provider_calls_off_is_forgotten():
    rig = Rig(manages=False)
    rig.pool.drain(rig.replica, Flag.TERMINATING, AfterDrain.STAY, "no longer in the config", rig.now)
    rig.pool.move(rig.replica, State.STARTING, "listed again", rig.now)
    rig.pool.clear(rig.replica, Flag.TERMINATING, "listed again", rig.now)
    rig.until(State.READY, within_s=1)


def test_a_replica_that_has_served_and_is_hung_when_first_met_is_killed_within_four_minutes():
    rig = Rig()
    hung = rig.add("adopted", probe=ProbeOutcome.SILENT, generated=5000)
    assert 220 < rig.until(State.RESTARTING, hung) < 240


@pytest.mark.parametrize("generated", [0, 2], ids=["its first answer", "an earlier gateway's first logprobs"])
def test_a_replica_that_may_be_compiling_gets_longer_but_does_not_pass_for_loading(generated):
    rig = Rig()
    silent = rig.add("silent", probe=ProbeOutcome.SILENT, generated=generated)
    loading = rig.add("loading", probe=ProbeOutcome.SILENT, health=ProbeOutcome.FAILED)
    assert 400 < rig.until(State.RESTARTING, silent) < 420
    assert loading.state is State.STARTING


def test_a_replica_that_has_served_others_keeps_its_time_to_compile_our_first_logprobs():
    rig = Rig()
    replica = rig.add("adopted", probe=ProbeOutcome.SILENT, generated=5000)
    rig.monitor.health(replica).compiling = True
    rig.run(390)
    rig.heal(replica)
    rig.until(State.READY, replica)
    assert rig.kills == []


@pytest.mark.parametrize(("loads", "killed_after_s"), [(1, 160), (2, 220)])
def test_each_adapter_that_is_loading_delays_a_kill_and_not_suspicion(loads, killed_after_s):
    rig = Rig()
    rig.hang()
    rig.replica.adapters.loading = loads
    suspect_after_s = rig.until(State.SUSPECT)
    assert suspect_after_s < 7
    assert suspect_after_s + rig.until(State.RESTARTING) == pytest.approx(killed_after_s, abs=2)
    assert "adapter" in rig.replica.reason
    assert "prefills" not in rig.replica.reason


def test_a_prompt_that_a_prefill_replica_hands_back_delays_a_kill_though_later_ones_were_sent_first():
    rig = Rig()
    rig.send(rig.replica, 0)
    rig.send(rig.replica, 10)
    rig.hang()
    rig.run(3)
    waited = next(iter(rig.replica.work))
    waited.prompt_tokens, waited.sent_at = 100_000, rig.now
    assert rig.until(State.RESTARTING) > 90


def test_tokens_that_a_blocked_api_loop_held_back_do_not_put_off_the_kill():
    rig = Rig()
    rig.run(30)
    rig.send(rig.replica, 5_000_000)
    rig.hang(health=ProbeOutcome.SILENT)
    rig.run(100)
    rig.hang()
    rig.replica.saw_life(rig.now)
    assert 100 + rig.until(State.RESTARTING) < 240
