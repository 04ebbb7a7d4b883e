"""What a client is told when a model has no room for it."""

from fleet.pool import Pool
from fleet.replica import State
from gateway.errors import GatewayError
from gateway.settings import QueueSettings


def full(pool: Pool) -> GatewayError:
    message = f"Model {pool.model!r} is at capacity and its queue is full. Retry later."
    return _no_replica(pool) or GatewayError(429, "queue_full", message)


def timed_out(pool: Pool, waited_s: float, adapter: str | None = None) -> GatewayError:
    what = "slot" if adapter is None else f"slot for the adapter {adapter!r} (--max-loras)"
    message = f"Model {pool.model!r} is at capacity: no {what} came free in {waited_s:.0f} s. Retry later."
    return _no_replica(pool) or GatewayError(503, "queue_timeout", message)


def off_target(pool: Pool, settings: QueueSettings) -> GatewayError:
    message = (
        f"Model {pool.model!r} is too busy to start an answer within its target of "
        f"{settings.target_ttft_s:g} s. Retry later, or send it in the batch class."
    )
    return GatewayError(429, "over_latency_target", message)


def stranded(outdated: bool) -> GatewayError:
    why = "no replica of its model version is left" if outdated else "no other had room in time"
    return GatewayError(503, "replica_failed", f"The replica failed, and {why}. Send the request again.", 5)


def _no_replica(pool: Pool) -> GatewayError | None:
    if any(replica.state is State.READY for replica in pool.replicas.values()):
        return None
    states = ", ".join(sorted({replica.state for replica in pool.replicas.values()})) or "it has none"
    return GatewayError(
        503, "no_replica", f"No replica of model {pool.model!r} is ready ({states}). Retry later."
    )
