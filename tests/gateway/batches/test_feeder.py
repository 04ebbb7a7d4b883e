import math

from gateway.batches.feeder import ModelFeeder
from gateway.batches.pacing import LinePace
from loadtests.engine import SimulatedReplica
from tests.gateway.rig import rig


async def test_a_line_waits_only_for_a_free_slot_once_pacing_has_ended_in_mid_period():
    async with rig(SimulatedReplica(), slots=4) as gateway:
        feeder = ModelFeeder(gateway.gateway, gateway.model)
        feeder._next_group_at = math.inf
        assert feeder._wait_s(LinePace()) == 0
        feeder.running = 1000
        assert feeder._wait_s(LinePace()) > 0
