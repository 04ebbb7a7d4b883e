"""Checks that an answer is whole: in structure for any server, and token by token for a simulated one."""

from dataclasses import dataclass
from itertools import accumulate, takewhile

from loadtests.engine import Options, WholeChoice, expected_answers
from loadtests.engine.params import CHAT, COMPLETIONS, ApiError
from loadtests.load.reply import ReceivedChoice, ReceivedResponse

_GOOD_FINISHES = ("stop", "length", "tool_calls", "function_call", "content_filter")


@dataclass(frozen=True, slots=True)
class AnswerFlaw:
    kind: str  # a few words, to count by
    detail: str = ""
    silent: bool = True  # an SDK would have raised nothing

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


def structural_flaw(reply: ReceivedResponse) -> AnswerFlaw | None:
    if reply.error:
        return AnswerFlaw(reply.error, reply.detail, silent=False)
    for index in range(reply.asked_choices):
        if flaw := _ending_flaw(reply.choices[index]):
            return flaw
    if reply.body.get("stream") and reply.endings != 1:
        return AnswerFlaw(
            "cut short" if not reply.endings else "ended twice", "the stream needs one closing event"
        )
    if len(reply.ids) > 1:
        return AnswerFlaw("several ids", ", ".join(sorted(map(str, reply.ids))))
    if reply.showed_token_ids and not reply.body.get("return_token_ids"):
        return AnswerFlaw("token ids that were not asked for")
    return _length_flaw(reply)


def exact_flaw(reply: ReceivedResponse, options: Options | None = None) -> AnswerFlaw | None:
    """The request must be greedy or seeded, and its replicas simulated. The options name their adapters."""
    if flaw := structural_flaw(reply):
        return flaw
    try:
        answers = expected_answers(reply.body, reply.path, options)
    except ApiError as refusal:
        return AnswerFlaw("a request that the simulated model refuses", refusal.message)
    for index, answer in enumerate(answers):
        if flaw := _text_flaw(reply.choices[index], answer):
            return flaw
        # Only these two routes tell a tool call's finish from a plain one as the engine does.
        ours, right = reply.choices[index].finishes[0], answer.finish_reason
        if ours != right and (reply.path in (CHAT, COMPLETIONS) or "length" in (ours, right)):
            return AnswerFlaw("wrong finish reason", f"{ours}, not {right}")
    return _usage_flaw(reply, answers)


def _usage_flaw(reply: ReceivedResponse, answers: list[WholeChoice]) -> AnswerFlaw | None:
    prompts = answers[:: reply.body.get("n") or 1]
    for name, told, true in (
        ("prompt", reply.prompt_tokens, sum(len(answer.prompt_token_ids) for answer in prompts)),
        ("output", reply.output_tokens, sum(len(answer.token_ids) for answer in answers)),
    ):
        if told not in (None, true):
            return AnswerFlaw("wrong usage", f"{told} {name} tokens, not {true}")
    if reply.output_tokens is None and (reply.body.get("stream_options") or {}).get("include_usage"):
        return AnswerFlaw("wrong usage", "none was sent")
    return None


def _ending_flaw(received: ReceivedChoice) -> AnswerFlaw | None:
    if not received.finishes:
        return AnswerFlaw("cut short", "no finish reason")
    if len(received.finishes) > 1 or received.after_finish:
        return AnswerFlaw("ended twice", "it went on after its finish reason")
    if received.finishes[0] not in _GOOD_FINISHES:
        return AnswerFlaw("cut short", f"finish reason {received.finishes[0]!r}")
    return None


def _length_flaw(reply: ReceivedResponse) -> AnswerFlaw | None:
    limit, told = reply.asked_tokens, reply.output_tokens
    if not limit or told is None:
        return None
    at_limit = sum(received.finishes == ["length"] for received in reply.choices.values())
    if not limit * at_limit <= told <= limit * reply.asked_choices:
        return AnswerFlaw("wrong usage", f"{told} output tokens, with max_tokens {limit}")
    return None


def _text_flaw(received: ReceivedChoice, answer: WholeChoice) -> AnswerFlaw | None:
    for kind in "reasoning", "content", "name", "arguments":
        ours, right = received.joined(kind), answer.joined(kind)
        if ours != right:
            same = sum(takewhile(bool, map(str.__eq__, ours, right)))  # their leading characters
            ends = accumulate(len(delta.text) if delta.kind == kind else 0 for delta in answer.deltas)
            token = sum(end <= same for end in ends)
            detail = f"{kind} at token {token} is {ours[same : same + 30]!r}, not {right[same : same + 30]!r}"
            return AnswerFlaw("wrong text", detail)
    return None
