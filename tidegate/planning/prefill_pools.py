"""Divides a model's traffic between its prefill replicas and its decode replicas, for a replay of both."""

from dataclasses import replace
from typing import cast

import numpy as np

from autoscaler.replay.scenario import prepare
from autoscaler.replay.several_models import ModelTraffic
from model_units.traces import RateTrace, RequestTrace, Trace, TraceError
from model_units.traces.trace import Floats

_LEAST_SHARE = 1e-6  # a profile's prefill must take some time


def at_its_peak(spec: ModelTraffic, seed: int) -> ModelTraffic:
    """Applies `peak_replicas` to a trace that has lengths, so that the two roles are scaled alike."""
    trace, peak = spec.trace, spec.peak_replicas
    if peak is None:
        return spec
    scenario = prepare(trace, spec.profile, spec.cold_start_s, peak, seed)
    if isinstance(trace, RateTrace):
        factor = peak / trace.replicas(spec.profile.cost_model(scenario.slots)).max()
        trace = replace(trace, requests_per_s=factor * trace.requests_per_s)
    elif rows := scenario.requests or scenario.prompts:
        trace = RequestTrace(rows.time_s, rows.input_tokens, rows.output_tokens, None, trace.start_epoch_s)
    else:
        raise TraceError(f"{spec.name} has too many requests to divide by role: lower --peak-replicas")
    return replace(spec, trace=trace, peak_replicas=None)


def long_prompts(trace: Trace, min_tokens: int) -> Trace | None:
    """What the prefill replicas get: each prompt of `min_tokens` or more, for one token."""
    assert trace.input_tokens is not None
    is_long = trace.input_tokens >= min_tokens
    if isinstance(trace, RateTrace):
        per_s = trace.requests_per_s * is_long
        return (
            replace(trace, requests_per_s=per_s, output_tokens=np.ones(len(per_s))) if per_s.any() else None
        )
    inputs = trace.input_tokens[is_long]
    long = RequestTrace(trace.time_s[is_long], inputs, np.ones_like(inputs), None, trace.start_epoch_s)
    return long if len(inputs) else None


def without_long_prefills(spec: ModelTraffic, min_tokens: int) -> ModelTraffic:
    """The decode replicas hold every prompt, and read only the short ones.

    A replay has no prompt that arrives read. So every prefill is shortened, until all together take as long
    as the short ones do.
    """
    trace, timing = spec.trace, spec.profile.timing
    assert trace.input_tokens is not None
    work = cast(Floats, timing.prefill_s(cast(float, trace.input_tokens.astype(float))))
    if isinstance(trace, RateTrace):
        work = work * trace.requests_per_s
    share = max(_LEAST_SHARE, float(work[trace.input_tokens < min_tokens].sum() / work.sum()))
    timing = replace(
        timing,
        prefill_base_s=share * timing.prefill_base_s,
        prefill_token_s=share * timing.prefill_token_s,
        prefill_token_squared_s=share * timing.prefill_token_squared_s,
    )
    return replace(spec, profile=replace(spec.profile, timing=timing))
