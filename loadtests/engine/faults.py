"""The ways in which replicas fail in the field."""

from enum import StrEnum

POISON = "This request crashes the engine."
"""Every replica that is sent a body with this in it suffers an engine death."""

HEAVY = "This request blocks the API loop."
"""Every replica that is sent a body with this in it has its API loop blocked."""

BLOCKED_S = 35.0


class Fault(StrEnum):
    # These last until the replica is healed.
    HANG = "hang"  # the engine stops and its metrics freeze, behind a 200 from /health
    SPIN = "spin"  # the scheduler takes requests in, so the queue's gauge moves, and schedules nothing
    GARBAGE = "garbage"  # every token is token 0: `!!!!`
    WRONG = "wrong"  # fluent answers that differ from its peers'
    SLOW = "slow"  # by `factor`
    BROKEN_HTTP = "broken_http"  # answers are not HTTP, and open streams lose their framing
    ENDLESS = "endless"  # each answer becomes one event that never ends
    RUNAWAY = "runaway"  # new answers pass their max_tokens and never finish
    FAIL_TRANSFER = "fail_transfer"  # every KV transfer to or from this replica fails
    DROP_EVENTS = "drop_events"  # KV events are numbered and kept for replay, and not published

    # These happen once.
    FREEZE_STREAM = "freeze_stream"  # the oldest stream, or else the next, stops while the others flow
    ABORT = "abort"  # every request ends with the finish reason `abort`
    BLOCK_API = "block_api"  # for `seconds` nothing is answered, not even /health, while the engine runs

    # These end the server.
    ENGINE_DEATH = "engine_death"  # an error event and [DONE] on each stream, then an exit
    KILL = "kill"  # connections are cut, with no error event
    ORPHAN = "orphan"  # a kill that leaves a child process behind
