from loadtests.studies.adapters import compare
from model_units.profile import load_profile


def test_routing_by_adapter_halves_p95_and_starves_no_rare_adapter():
    result = compare(load_profile("llama-8b-h200"), max_loras=8, load=0.4, seed=3, requests=800)
    assert result.p95_ratio <= 0.5 and result.rare_worst_s < result.baseline_rare_worst_s
