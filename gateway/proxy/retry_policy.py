"""Decides what follows an attempt. It does no I/O, reads no clock and changes nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gateway.errors import GatewayError
from gateway.proxy.result import FAILURES, AttemptResult, Ending, Progress

MAX_FAILURES = 8
MAX_UNEXPLAINED_FAILURES = 2
MAX_CRASHES = 2
_FIRST_BACKOFF_S = 0.025
_LONGEST_BACKOFF_S = 1.0


class NextStep(Enum):
    FINISH = auto()  # the last attempt's response is the client's answer
    RETRY = auto()  # on the replica that admission has given the request
    MOVE = auto()  # give up this replica, and wait for another
    FALL_BACK = auto()  # from the model's replicas to its hosted provider, or the other way
    NEXT_MODEL = auto()  # to one of the models under `fallback`
    FAIL = auto()


@dataclass(frozen=True, slots=True)
class RetryContext:
    """What the results do not show."""

    stream_started: bool = False
    continuable: bool = True
    can_fall_back: bool = False
    has_next_model: bool = False  # that may answer where the last attempt did not
    has_retry_budget: bool = True
    crashes: int = 0  # of replicas, which this request may have caused


@dataclass(frozen=True, slots=True)
class RetryDecision:
    action: NextStep
    reason: str
    backoff_s: float = 0.0
    spends_budget: bool = False
    error: GatewayError | None = None  # with FAIL


def max_attempts(sequences: int) -> int:
    """Whatever their endings. Each choice of an answer may try four methods to go on."""
    return 28 + 4 * sequences


def decide(results: Sequence[AttemptResult], context: RetryContext) -> RetryDecision:
    last = results[-1]
    if last.ending is Ending.ANSWERED:
        return RetryDecision(NextStep.FINISH, "the answer is whole")
    if last.ending in (Ending.FIELD_REFUSED, Ending.WRONG_FORM, Ending.NO_KV_CACHE):
        return RetryDecision(NextStep.RETRY, "the same target may take it in another form")
    if last.ending is Ending.NO_ADAPTER:
        return RetryDecision(NextStep.MOVE, "another replica may have its adapter", _backoff_s(results))
    if last.ending is Ending.REFUSED or (last.hosted and last.ending is not Ending.STALE):
        if context.can_fall_back:
            return RetryDecision(NextStep.FALL_BACK, "another target may take it", _backoff_s(results))
    elif last.ending in FAILURES and last.ending is not Ending.MOVED:
        return _after_failure(results, context)
    if context.has_next_model:
        return RetryDecision(NextStep.NEXT_MODEL, "another model may take it")
    if last.error is not None:
        return _fail(last.error)
    if last.ending is Ending.REJECTED:
        return RetryDecision(NextStep.FINISH, "the request itself is at fault")
    return RetryDecision(NextStep.RETRY, "it has a place, and more to do there", _backoff_s(results))


def cannot_continue() -> GatewayError:
    message = "The replica failed in mid-answer, and this answer cannot be continued. Send the request again."
    return GatewayError(502, "cannot_continue", message)


def no_retry_left(last: AttemptResult) -> GatewayError:
    why = last.detail or f"it answered with status {last.status}"
    return GatewayError(
        502, "replica_failed", f"The replica failed ({why}), and no retry is left. Retry later."
    )


def _after_failure(results: Sequence[AttemptResult], context: RetryContext) -> RetryDecision:
    last = results[-1]
    if last.ending is Ending.FLOODED and sum(result.ending is Ending.FLOODED for result in results) > 1:
        return _fail(GatewayError(502, "replica_flooded", f"The replica was cut off: {last.detail}."))
    if context.crashes >= MAX_CRASHES:
        message = "Two replicas died while they held this request, so it is not tried on a third."
        return _fail(GatewayError(502, "replicas_died", message))
    if not _may_retry(results, context):
        if last.ending is Ending.ERROR and last.body is not None and not context.stream_started:
            return RetryDecision(
                NextStep.FINISH, "no retry is left, so the replica's own error is the answer"
            )
        return _fail(no_retry_left(last))
    if context.stream_started and not context.continuable:
        return _fail(cannot_continue())
    reason = "another replica may do better"
    return RetryDecision(NextStep.MOVE, reason, _backoff_s(results), spends_budget=not last.replica_out)


def _may_retry(results: Sequence[AttemptResult], context: RetryContext) -> bool:
    """A failure on a replica that stays in rotation may be the request's own, so it gets few retries."""
    if sum(result.ending in FAILURES for result in results) > MAX_FAILURES:
        return False
    if results[-1].replica_out:
        return True
    unexplained = sum(r.ending in FAILURES and not r.replica_out for r in _since_progress(results))
    return unexplained <= MAX_UNEXPLAINED_FAILURES and context.has_retry_budget


def _backoff_s(results: Sequence[AttemptResult]) -> float:
    """The first retry goes at once. Each further one in a row that brought nothing doubles the wait."""
    fruitless = len(_since_progress(results))
    if fruitless < 2:
        return 0.0
    return min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2.0 ** min(fruitless - 2, 10))


def _since_progress(results: Sequence[AttemptResult]) -> list[AttemptResult]:
    def fruitless(result: AttemptResult) -> bool:
        return result.progress is not Progress.STREAMED and result.ending is not Ending.PART_DONE

    return list(itertools.takewhile(fruitless, reversed(results)))


def _fail(error: GatewayError) -> RetryDecision:
    return RetryDecision(NextStep.FAIL, error.message, error=error)
