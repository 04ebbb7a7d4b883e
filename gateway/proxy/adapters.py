"""What an attempt needs besides when its request names a LoRA adapter."""

from gateway.continuation.choices import ChoicesAnswer
from gateway.proxy.preparation import wait_in_place
from gateway.proxy.result import AttemptResult, Ending
from gateway.proxy.state import RequestState
from gateway.routing.adapters import can_run_adapter
from gateway.routing.reservation import ReplicaLoad


async def require_adapter(state: RequestState, load: ReplicaLoad, name: str) -> AttemptResult | None:
    """Loads it if need be. A result says that the request cannot be sent there."""
    reservation, replica = state.reservation, load.replica
    if name not in replica.adapters.paths and can_run_adapter(replica, reservation):
        client = state.model.adapter_client
        loading = client.load(replica, name, reservation.adapter_path or "")
        # A load stops the engine, so a slow one makes the replica suspect, as it would the next.
        if interrupted := await wait_in_place(state, load, loading, client.longest_load_s(name)):
            return interrupted
    path = replica.adapters.paths.get(name)
    is_other_weights = state.exchange.started and path != state.adapter_path
    if path is None or is_other_weights or not can_run_adapter(replica, reservation):
        return _lacks_adapter(load)
    state.adapter_path = path
    return None


async def explain_not_found(state: RequestState, load: ReplicaLoad, name: str) -> AttemptResult | None:
    """After a 404. The adapter may have been unloaded, or lost in a restart that was too quick to be seen."""
    await state.model.adapter_client.read_list(load.replica)
    retried = any(result.ending is Ending.NO_ADAPTER for result in state.results)
    if (
        retried and name in load.replica.adapters.paths
    ):  # the first time, another request may have reloaded it
        return None
    if isinstance(answer := state.relay.answer, ChoicesAnswer):
        answer.failed_trials.clear()
    return _lacks_adapter(load)


def _lacks_adapter(load: ReplicaLoad) -> AttemptResult:
    return AttemptResult(Ending.NO_ADAPTER, load.replica.id, detail="it does not have the adapter")
