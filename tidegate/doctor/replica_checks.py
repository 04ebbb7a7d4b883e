"""The checks that ask a running replica."""

from dataclasses import replace

from fleet.endpoint import PROBE_PRIORITY
from liveness.health_state import ProbeOutcome
from liveness.probes.client import ProbeReply
from liveness.probes.progress import read_progress
from liveness.probes.routes import (
    COMPLETION,
    PROBE_ROUTES,
    ProbeRoute,
    context_length,
    is_refusal,
    positive_int,
    value_at,
)
from tidegate.doctor import scheduling_trial
from tidegate.doctor.finding import Check, Result
from tidegate.doctor.optional_features import check_optional_features
from tidegate.doctor.replica_client import ReplicaClient, describe
from tidegate.doctor.slots import PRIORITY_REMEDY, judge_limit, judge_priority
from tidegate.doctor.vllm_flags import SHUTDOWN_TIMEOUT_UNKNOWN, try_scale_out
from tidegate.replica_key import API_KEY_ENV

_TEXT = "Count: one, two,"
_CHAT = "/v1/chat/completions"
_QUESTION = [{"role": "user", "content": _TEXT}]


async def check_replica(client: ReplicaClient, fill: bool) -> list[Check]:
    """With `fill`, an idle replica is filled for a few seconds, to see how it schedules."""
    listing = await client.get("/v1/models")
    cards = listing.json().get("data")
    served = {str(value_at(card, "id")): card for card in cards} if isinstance(cards, list) else {}
    name = client.endpoint.served_name or next(iter(served), "")
    if name not in served:
        return [_unlisted(listing, name, list(served))]
    owner, endpoint = value_at(served[name], "owned_by"), replace(client.endpoint, served_name=name)
    client = replace(client, endpoint=replace(endpoint, engine="sglang") if owner == "sglang" else endpoint)
    route, reply = await _find_route(client)
    if route is None:
        remedy = "Read its log. If it is only busy, try again when it is not."
        return [Check("probe", Result.PROBLEM, f"it does not answer a probe: {describe(reply)}", remedy)]
    findings = [Check("probe", Result.OK, f"it serves {name}, and answers a probe"), await _progress(client)]
    if not route.generates:
        return findings
    findings += await check_optional_features(client)
    findings += [await _continuation(client), await try_scale_out(client)]
    if owner == "vllm" and not client.command_is_known:
        findings.append(SHUTDOWN_TIMEOUT_UNKNOWN)
    priority = client.endpoint.priority(PROBE_PRIORITY)
    ranked = await client.post(route.path, route.body(_TEXT, 1) | {"priority": priority})
    refuses = ranked.outcome is not ProbeOutcome.ANSWERED and b"priority" in ranked.body.lower()
    client = replace(client, takes_priority=not refuses)
    if owner == "llamacpp":  # it tells its slots, and has no priorities
        slots = positive_int((await client.get("/props")).json().get("total_slots"))
        trial_result = scheduling_trial.SchedulingTrialResult(
            slots, probe_went_first=False, why_unknown="it does not tell its slots"
        )
    elif fill and route is COMPLETION:
        trial_result = await scheduling_trial.observe(client, context_length(served[name]))
    else:
        trial_result = scheduling_trial.SchedulingTrialResult(why_unknown="it was not filled")
    refused = Check("priority", Result.PROBLEM, f"it refuses a priority: {describe(ranked)}", PRIORITY_REMEDY)
    return [
        *findings,
        judge_limit(trial_result, client.max_num_seqs),
        refused if refuses else judge_priority(trial_result),
    ]


def _unlisted(listing: ProbeReply, name: str, served: list[str]) -> Check:
    if served:
        evidence = f"it serves {', '.join(served)}, not {name}"
        remedy = f"Set the model's `served_name` to {served[0]}, or start it with `--served-model-name`."
    elif listing.status in (401, 403):
        evidence = "it wants an API key, or another one"
        remedy = f"Set the model's `api_key_env`. With no --config, put the key in {API_KEY_ENV}."
    else:
        evidence = f"it does not list its models: {describe(listing)}"
        remedy = "Check the address. vLLM refuses connections until its model has loaded."
    return Check("probe", Result.PROBLEM, evidence, remedy)


async def _find_route(client: ReplicaClient) -> tuple[ProbeRoute | None, ProbeReply]:
    replies = []
    for route in PROBE_ROUTES:
        replies.append(reply := await client.post(route.path, route.body(_TEXT, 1)))
        if reply.outcome is ProbeOutcome.ANSWERED:
            return route, reply
        if reply.outcome is not ProbeOutcome.REJECTED and reply.status != 501:
            return None, reply
    return None, replies[0]


async def _progress(client: ReplicaClient) -> Check:
    if read_progress((await client.get("/metrics")).body):
        return Check("metrics", Result.OK, "its /metrics shows the engine's progress")
    return Check(
        "metrics",
        Result.WARNING,
        "its /metrics shows no token counters, so only streams and probes prove that it is alive",
        "Drop vLLM's `--disable-log-stats`, or give SGLang `--enable-metrics` or llama.cpp `--metrics`.",
    )


async def _continuation(client: ReplicaClient) -> Check:
    remedy = "Upgrade to vLLM 0.30 or later, and let any proxy pass unknown request fields."
    asked = await client.post(_CHAT, {"messages": _QUESTION, "return_token_ids": True})
    if asked.outcome is not ProbeOutcome.ANSWERED:
        asked = await client.post(_CHAT, {"messages": _QUESTION})
    if asked.outcome is not ProbeOutcome.ANSWERED and not is_refusal(asked):
        evidence = f"it did not answer a chat: {describe(asked)}"
        return Check("continuation", Result.UNKNOWN, evidence, "Read its log, and try again.")
    if asked.outcome is not ProbeOutcome.ANSWERED:
        evidence = f"it takes no chats ({describe(asked)}), so there is no cut chat to continue"
        return Check("continuation", Result.OK, evidence)
    if await _takes_token_ids(client, asked):
        return Check("continuation", Result.OK, "a cut answer can go on here from its exact tokens")
    evidence = (
        "it takes no token ids, so a cut chat goes on here only if generating it again gives the same text"
    )
    return Check("continuation", Result.WARNING, evidence, remedy)


async def _takes_token_ids(client: ReplicaClient, asked: ProbeReply) -> bool:
    prompt, answer = asked.json().get("prompt_token_ids"), value_at(asked.json(), "choices", 0, "token_ids")
    if not (isinstance(prompt, list) and isinstance(answer, list) and answer):
        return False
    given = {"prompt_token_ids": prompt + answer}
    reply = await client.post(
        _CHAT, {"messages": _QUESTION, "return_token_ids": True, "kv_transfer_params": given}
    )
    return bool(reply.json().get("prompt_token_ids") == prompt + answer)
