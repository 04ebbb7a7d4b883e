"""A sample. docs/benchmarks.md has the whole measurement."""

import pytest

from loadtests.simulation.rollouts import VERSION_FAULTS, RolloutSimulation


@pytest.mark.parametrize("name", VERSION_FAULTS)
def test_a_version_is_rolled_back_in_the_step_where_it_becomes_worse_and_otherwise_promoted(name):
    fault = VERSION_FAULTS[name]
    result = RolloutSimulation(fault, seed=0, per_s=5, call_share=1).run()
    if name == "identical" or fault.shared:
        assert result.state == "promoted"
    elif fault.from_step:
        assert (result.state, result.step) == ("rolled_back", fault.from_step)
    else:
        assert (result.state, result.step) == ("rolled_back", 1) and result.requests <= 300
