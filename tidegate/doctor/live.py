"""The checks that ask a running replica."""

from dataclasses import replace

from fleet.endpoint import PROBE_RANK
from liveness.forms import COMPLETION, FORMS, Form, complaint, count, dig
from liveness.progress import read_progress
from liveness.vitals import Outcome
from liveness.wire import Reply
from tidegate.doctor import scheduler
from tidegate.doctor.finding import Finding, Result
from tidegate.doctor.patient import Patient
from tidegate.doctor.slots import PRIORITY_REMEDY, judge_limit, judge_priority
from tidegate.replica_key import API_KEY_ENV

_TEXT = "Count: one, two,"
_CHAT = "/v1/chat/completions"
_QUESTION = [{"role": "user", "content": _TEXT}]


async def examine(patient: Patient, fill: bool) -> list[Finding]:
    """With `fill`, an idle replica is filled for a few seconds, to see how it schedules."""
    listing = await patient.get("/v1/models")
    cards = listing.json().get("data")
    served = {str(dig(card, "id")): card for card in cards} if isinstance(cards, list) else {}
    name = patient.endpoint.served_name or next(iter(served), "")
    if name not in served:
        return [_unlisted(listing, name, list(served))]
    patient = replace(patient, endpoint=replace(patient.endpoint, served_name=name))
    form, reply = await _find_form(patient)
    if form is None:
        remedy = "Read its log. If it is only busy, try again when it is not."
        return [Finding("probe", Result.PROBLEM, f"it does not answer a probe: {_why(reply)}", remedy)]
    findings = [
        Finding("probe", Result.OK, f"it serves {name}, and answers a probe"),
        await _progress(patient),
    ]
    if not form.generates:
        return findings
    findings.append(await _continuation(patient))
    priority = patient.endpoint.priority(PROBE_RANK)
    ranked = await patient.post(form.path, form.body(_TEXT, 1) | {"priority": priority})
    refuses = ranked.outcome is not Outcome.ANSWERED and b"priority" in ranked.body.lower()
    patient = replace(patient, takes_priority=not refuses)
    if fill and form is COMPLETION:
        seen = await scheduler.observe(patient, count(dig(served[name], "max_model_len")))
    else:
        seen = scheduler.Seen(why_unknown="it was not filled")
    refused = Finding("priority", Result.PROBLEM, f"it refuses a priority: {_why(ranked)}", PRIORITY_REMEDY)
    return [*findings, judge_limit(seen, patient.max_num_seqs), refused if refuses else judge_priority(seen)]


def _unlisted(listing: Reply, name: str, served: list[str]) -> Finding:
    if served:
        evidence = f"it serves {', '.join(served)}, not {name}"
        remedy = f"Set the model's `served_name` to {served[0]}, or start it with `--served-model-name`."
    elif listing.status in (401, 403):
        evidence = "it wants an API key, or another one"
        remedy = f"Set the model's `api_key_env`. With no --config, put the key in {API_KEY_ENV}."
    else:
        evidence = f"it does not list its models: {_why(listing)}"
        remedy = "Check the address. vLLM refuses connections until its model has loaded."
    return Finding("probe", Result.PROBLEM, evidence, remedy)


async def _find_form(patient: Patient) -> tuple[Form | None, Reply]:
    replies = []
    for form in FORMS:
        replies.append(reply := await patient.post(form.path, form.body(_TEXT, 1)))
        if reply.outcome is Outcome.ANSWERED:
            return form, reply
        if reply.outcome is not Outcome.REJECTED and reply.status != 501:
            return None, reply
    return None, replies[0]


async def _progress(patient: Patient) -> Finding:
    if read_progress((await patient.get("/metrics")).body):
        return Finding("metrics", Result.OK, "its /metrics shows the engine's progress")
    return Finding(
        "metrics",
        Result.WARNING,
        "its /metrics shows no token counters, so only streams and probes prove that it is alive",
        "Drop vLLM's `--disable-log-stats`, or give SGLang `--enable-metrics`.",
    )


async def _continuation(patient: Patient) -> Finding:
    remedy = "Upgrade to vLLM 0.30 or later, and let any proxy pass unknown request fields."
    asked = await patient.post(_CHAT, {"messages": _QUESTION, "return_token_ids": True})
    if asked.outcome is not Outcome.ANSWERED:
        asked = await patient.post(_CHAT, {"messages": _QUESTION})
    if asked.outcome is not Outcome.ANSWERED:
        evidence = f"it takes no chats ({_why(asked)}), and a cut completion can always go on from its text"
        return Finding("continuation", Result.OK, evidence)
    if await _takes_token_ids(patient, asked):
        return Finding("continuation", Result.OK, "a cut answer can go on here from its exact tokens")
    if await _continues_text(patient):
        evidence = "a cut chat can go on here only from its text, which may be tokenised differently"
        return Finding("continuation", Result.WARNING, evidence, remedy)
    evidence = "it takes neither token ids nor `continue_final_message`, so a cut chat cannot go on here"
    return Finding("continuation", Result.PROBLEM, evidence, remedy)


async def _takes_token_ids(patient: Patient, asked: Reply) -> bool:
    prompt, answer = asked.json().get("prompt_token_ids"), dig(asked.json(), "choices", 0, "token_ids")
    if not (isinstance(prompt, list) and isinstance(answer, list) and answer):
        return False
    given = {"prompt_token_ids": prompt + answer}
    reply = await patient.post(
        _CHAT, {"messages": _QUESTION, "return_token_ids": True, "kv_transfer_params": given}
    )
    return bool(reply.json().get("prompt_token_ids") == prompt + answer)


async def _continues_text(patient: Patient) -> bool:
    """A message that is left open is shorter than one that the chat template has closed."""
    body = {
        "messages": [*_QUESTION, {"role": "assistant", "content": "three,"}],
        "add_generation_prompt": False,
    }
    replies = [await patient.post(_CHAT, body | {"continue_final_message": flag}) for flag in (True, False)]
    left_open, closed = (count(dig(reply.json(), "usage", "prompt_tokens")) for reply in replies)
    return left_open is not None and closed is not None and left_open < closed


def _why(reply: Reply) -> str:
    return f"{reply.detail} {complaint(reply.json())}".rstrip()
