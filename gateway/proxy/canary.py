"""While a rollout runs: gives a request its version, and reports how its first attempt went."""

from time import monotonic

from fleet.answer_record import AnswerChoice, AnswerOutcome, AnswerRecord, AnswerTiming
from gateway.apis.answer_choices import choice_of_transcript, choices_of_body
from gateway.apis.request import LARGE_BYTES, Request
from gateway.apis.turns import turn_of
from gateway.apis.usage import Usage, find_usage
from gateway.continuation.choices import ChoicesAnswer
from gateway.errors import Api
from gateway.model import Model
from gateway.pricing import LoadSnapshot
from gateway.proxy.attempt import Attempt
from gateway.proxy.result import FAILURES, AttemptResult, Ending
from gateway.routing.reservation import ReplicaLoad, Reservation
from gateway.routing.split import TrafficSplit, reply_key

_OUTCOMES = {
    Ending.ANSWERED: AnswerOutcome.ANSWERED,
    Ending.REJECTED: AnswerOutcome.REJECTED,
    Ending.DISCARDED: AnswerOutcome.CORRUPT,
    Ending.TIMED_OUT: AnswerOutcome.FAILED,
} | dict.fromkeys(FAILURES, AnswerOutcome.FAILED)
_OF_ONE_REQUEST = (
    Ending.ERROR,
    Ending.FLOODED,
    Ending.FROZEN,
)  # the other failures end all that a replica has
_FIELDS = (
    "tools", "tool_choice", "response_format", "structured_outputs", "guided_json", "messages", "prompt",
    "chat_template_kwargs", "cache_salt",
)  # fmt: skip
_LONGEST_FIELD_BYTES = 2**17
_MOST_CHOICES = 8
_HUNG_AFTER_S = 10.0  # a client that leaves sooner, with no token yet, may only have changed its mind


class CanaryRequest:
    def __init__(self, model: Model, split: TrafficSplit, request: Request, reservation: Reservation) -> None:
        self._model, self._split, self._reservation = model, split, reservation
        self._turn = turn_of(request, reservation.session)
        self._conversation = split.place(self._turn)
        self._start: LoadSnapshot | None = None
        self._reported = not request.route.runs_model or reservation.adapter is not None
        self._began_in_recheck = split.rollout.rechecking
        reservation.on_new = self._conversation.on_new

    def attempt_begins(self, load: ReplicaLoad) -> None:
        self._start = LoadSnapshot.of(load, monotonic())

    def attempt_ended(self, load: ReplicaLoad, attempt: Attempt, result: AttemptResult) -> None:
        outcome, version = _OUTCOMES.get(result.ending), load.replica.version
        choices = _choices(attempt, result) if outcome is AnswerOutcome.ANSWERED else ()
        if choices:
            self._remember(version, choices[0].text)
        if outcome is None or not self._is_to_be_reported():
            return
        self._reported = True  # a request that fails everywhere counts once
        if outcome is AnswerOutcome.FAILED and result.ending not in _OF_ONE_REQUEST:
            if attempt.sent_at <= load.broke_at:
                return  # one crash is one failure, however many answers it cut
            load.broke_at = monotonic()
        usage = attempt.answer.usage() if result.body is None else find_usage(result.body) or Usage()
        fields = attempt.answer.request.fields if choices else {}
        self._model.on_answer(
            AnswerRecord(
                version,
                self._conversation.id,
                outcome,
                choices,
                {
                    n: bytes(fields[n])
                    for n in _FIELDS
                    if n in fields and len(fields[n]) < _LONGEST_FIELD_BYTES
                },
                usage.output_tokens,
                self._timing(load, attempt, usage) if outcome is AnswerOutcome.ANSWERED else None,
            )
        )

    def client_left(self, attempt: Attempt) -> None:
        """An answer that hangs or never ends is cut by its client, and must not go uncounted for that."""
        load, answer = attempt.load, attempt.answer
        if load is None or not attempt.running or not self._is_to_be_reported():
            return
        if answer.complete:  # SDKs hang up on [DONE]
            self.attempt_ended(load, attempt, AttemptResult(Ending.ANSWERED))
            return
        version, conversation = load.replica.version, self._conversation.id
        if attempt.first_token_at is None:
            if monotonic() - attempt.sent_at >= _HUNG_AFTER_S:
                self._model.on_answer(AnswerRecord(version, conversation, AnswerOutcome.FAILED))
        elif isinstance(answer, ChoicesAnswer) and answer.transcripts:
            so_far = choice_of_transcript(answer.transcripts[0])
            choice = AnswerChoice(so_far.text, so_far.reasoning, ran_out=True)
            self._model.on_answer(AnswerRecord(version, conversation, AnswerOutcome.ABANDONED, (choice,)))

    def _is_to_be_reported(self) -> bool:
        """A recheck ignores requests that began before it.

        They all went to the new version, and the longest end last, so they would make it look worse.
        """
        same_stage = self._split.rollout.rechecking == self._began_in_recheck
        return same_stage and not self._reported and self._model.split is self._split

    def _remember(self, version: str, text: str) -> None:
        """A conversation belongs to the version that first answered it, which may not be the one it drew."""
        turn, conversation, split = self._turn, self._conversation, self._split
        if turn is None or not 0 < split.rollout.share < 1:
            return
        if conversation.on_new and not conversation.answered and version != split.rollout.new:
            conversation.on_new = False
            split.news.append((conversation.id, False))
        conversation.answered = True
        if turn.depth is not None:
            split.remember(reply_key(turn.opening, turn.depth, text), conversation)

    def _timing(self, load: ReplicaLoad, attempt: Attempt, usage: Usage) -> AnswerTiming | None:
        start, reservation, now = self._start, self._reservation, monotonic()
        if start is None or attempt.was_paused or reservation.sequences > 1 or now <= start.time:
            return None
        end, took_s = LoadSnapshot.of(load, now), now - start.time
        timing, cost = self._model.pricing.profile.timing, self._model.admission.cost
        prompt = usage.input_tokens or reservation.prompt_tokens
        cached = reservation.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
        steps = max(0, usage.output_tokens - 1)
        prefill_s = timing.step_s(1, prompt) + cost.prefill(prompt, min(prompt, cached))
        batch = (end.sequence_seconds - start.sequence_seconds) / took_s
        context = (end.kv_token_seconds - start.kv_token_seconds) / took_s
        alone_s = prefill_s + steps * timing.step_s(1, prompt + steps / 2)
        loaded_s = prefill_s + steps * timing.step_s(batch, context) + end.prefill_units - start.prefill_units
        return AnswerTiming(took_s * load.replica.capacity, alone_s, loaded_s)


def _choices(attempt: Attempt, result: AttemptResult) -> tuple[AnswerChoice, ...]:
    answer = attempt.answer
    if result.body is not None:
        readable = answer.request.route.api in (Api.CHAT, Api.COMPLETIONS) and len(result.body) < LARGE_BYTES
        return choices_of_body(result.body)[:_MOST_CHOICES] if readable else ()
    if isinstance(answer, ChoicesAnswer):
        return tuple(
            choice_of_transcript(each) for each in answer.transcripts[:_MOST_CHOICES] if each.finished
        )
    return ()
