from model_units.cost import CostModel


def test_the_cost_is_the_stated_formula():
    assert CostModel(1, 2, 3, 5, 7).units(10, 4) == 1 + 2 * 10 + 3 * 4 + 5 * (10 * 4 + 4**2 / 2) + 7 * 10**2


def test_the_prompts_of_one_request_share_the_fixed_cost():
    cost = CostModel(1, 2, 3, 5, 7)
    assert cost.prefill(1000, prompts=100) == 100 * cost.prefill(10) - 99 * cost.c
