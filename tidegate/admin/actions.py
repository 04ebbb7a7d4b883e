"""What an operator can do to a model or a replica. Each is journalled, with who did it and why."""

import time
from collections.abc import Callable
from typing import Annotated

from fastapi import HTTPException
from pydantic import BaseModel, Field

from fleet.orders.enforcer import RESTARTED
from fleet.orders.standing import Order, OrderKind
from fleet.provider import ProviderError
from fleet.replica import Replica, State
from rollouts import decisions
from rollouts.driver import PersonsDecision
from tidegate.admin.forwarding import Done
from tidegate.admin.parameters import models_named, pools_named
from tidegate.admin.possible_actions import why_not_drain, why_not_release, why_not_restart
from tidegate.admin.rollouts import outcome_of
from tidegate.served_model import ServedModel
from tidegate.service import Service

_NOT_SAVED = "; this could not be saved yet, so a restart of the gateway may undo it"


class WithReason(BaseModel, extra="forbid"):
    reason: Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f\x7f]*$")] | None = Field(
        default=None, description="Why, for the record: one line of at most 500 characters."
    )


class WhichModel(WithReason):
    model: str | None = None


class WhichRollout(WithReason):
    model: str


class WhichReplica(WhichModel):
    replica: str = Field(description="Its id or its URL.")


class WhichRestart(WhichReplica):
    force: bool | None = Field(
        default=None,
        description="True kills it now. False always lets its answers finish. "
        "Left out, it is true only if a restart of this replica is waiting already.",
    )


class WhichGpu(WithReason):
    gpu: str
    node: str | None = None


class ActionRoutes:
    """Each action takes the request's body, and `by`: the name of the caller's token, or its address."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def drain(self, which: WhichReplica, by: str | None) -> Done:
        """Sends a replica no new requests, for any model, until it is released. Its answers finish."""
        found = self._replicas(which, lambda _, replica: why_not_drain(replica))
        for served, replica in found:
            served.give(Order(OrderKind.DRAIN, replica.id, by, which.reason, time.time()))
            self._record("drain", f"{replica.id} is draining", which, by, served.name, replica.id)
        return await self._done(f"{found[0][1].id} is draining{_for_models(found)}")

    async def restart(self, which: WhichRestart, by: str | None) -> Done:
        """Restarts a replica once its answers have finished, even in a pause. A drain stays in force."""
        found = self._replicas(which, lambda served, replica: why_not_restart(self._service, served, replica))
        if len(found) > 1:
            raise _ambiguous(which)
        served, replica = found[0]
        assert served.liveness
        waiting = served.orders.find(OrderKind.RESTART, replica.id) is not None
        force = waiting if which.force is None else which.force
        stays = ", and stays drained" if served.orders.find(OrderKind.DRAIN, replica.id) else ""
        at_once = force or replica.empty or replica.phase in (State.RESTARTING, State.QUARANTINED)
        if not at_once:
            served.give(Order(OrderKind.RESTART, replica.id, by, which.reason, time.time()))
            result = f"{replica.id} restarts once its answers have finished{stays}"
            self._record("restart", result, which, by, served.name, replica.id)
            hint = "; ask again to restart it now" if which.force is None else ""
            return await self._done(result + hint)
        # Journalled first, so that the timeline has the order before its effects.
        result = f"{replica.id} is restarted{'' if replica.idle else ' before its answers finish'}{stays}"
        self._record("restart", result, which, by, served.name, replica.id)
        try:
            await served.liveness.restart(replica, RESTARTED)
        except ProviderError as error:
            raise HTTPException(409, f"{error}.") from None
        return await self._done(f"{replica.id} is starting again{stays}")

    async def release(self, which: WhichReplica, by: str | None) -> Done:
        """Lifts a replica's quarantine or drain, and calls off a restart that is still waiting."""
        found = self._replicas(which, lambda served, replica: why_not_release(self._service, served, replica))
        for served, replica in found:
            self._record("release", f"{replica.id} is released", which, by, served.name, replica.id)
            served.release(replica)
        return await self._done(f"{found[0][1].id} is released{_for_models(found)}")

    async def release_gpu(self, which: WhichGpu, by: str | None) -> Done:
        """Lifts a GPU's quarantine. Name it by index, UUID or PCI address."""
        controller = self._service.gpu_controller
        if not (found := controller.quarantined(which.gpu, which.node)):
            raise HTTPException(404, f"No GPU {which.gpu!r} is in quarantine. `/api/status` lists the GPUs.")
        if len(found) > 1:
            raise HTTPException(
                409, f"Several nodes have a GPU {which.gpu!r} in quarantine: name the node too."
            )
        if not any(model.pool.leading for model in controller.models.values()):
            raise HTTPException(409, "Only the leading gateway releases GPUs.")
        controller.release(found[0])
        result = f"GPU {found[0].name} of {found[0].node} is released"
        self._record("release_gpu", result, which, by)
        return await self._done(result)

    async def pause(self, which: WhichModel | None, by: str | None) -> Done:
        """Stops all scaling and automatic restarts, for one model or all. Traffic goes on."""
        which = which or WhichModel()
        models = pools_named(self._service, which.model)
        for served in models:
            served.give(Order(OrderKind.PAUSE, None, by, which.reason, time.time()))
            self._record("pause", "scaling and restarts are paused", which, by, served.name)
        return await self._done(f"scaling and restarts are paused for {_names(models)}")

    async def resume(self, which: WhichModel | None, by: str | None) -> Done:
        """Ends a pause."""
        which = which or WhichModel()
        models = pools_named(self._service, which.model)
        for served in models:
            served.orders.end(OrderKind.PAUSE)
            self._record("resume", "scaling and restarts have resumed", which, by, served.name)
        return await self._done(f"scaling and restarts have resumed for {_names(models)}")

    async def promote(self, which: WhichRollout, by: str | None) -> Done:
        """Gives a model's new version all the traffic now, even if it was rolled back."""
        return await self._end_rollout("promote", decisions.promote, which, by)

    async def undo(self, which: WhichRollout, by: str | None) -> Done:
        """Goes back to the old version, even after a promotion. The new one stays out."""
        return await self._end_rollout("undo", decisions.undo, which, by)

    async def _end_rollout(
        self, action: str, decision: PersonsDecision, which: WhichRollout, by: str | None
    ) -> Done:
        [served] = models_named(self._service, which.model)
        if served.settings.rollout is None:
            raise HTTPException(
                409, f"{served.name} has no `rollout` in the config, so all its versions serve."
            )
        try:
            result = outcome_of(served.rollouts.obey(decision, by, which.reason))
        except decisions.RolloutRefused as refusal:
            raise HTTPException(409, str(refusal)) from None
        self._record(action, result, which, by, served.name)
        return await self._done(result)

    def _replicas(
        self, which: WhichReplica, why_not: Callable[[ServedModel, Replica], str | None]
    ) -> list[tuple[ServedModel, Replica]]:
        """One server's records, in each model that lists it and in which the action can work."""
        found = [
            (served, replica)
            for served in pools_named(self._service, which.model)
            for replica in served.pool.replicas.values()
            if which.replica and which.replica in (replica.id, replica.url)
        ]
        if not found:
            raise HTTPException(404, f"There is no replica {which.replica!r}. `tidegate status` lists them.")
        if len({replica.url for _, replica in found}) > 1:
            raise _ambiguous(which)
        if possible := [each for each in found if why_not(*each) is None]:
            return possible
        raise HTTPException(409, why_not(*found[0]))

    def _record(
        self,
        action: str,
        result: str,
        which: WithReason,
        by: str | None,
        model: str | None = None,
        replica: str | None = None,
    ) -> None:
        self._service.journal.record(
            "operator", result, model, replica, action=action, by=by, reason=which.reason
        )

    async def _done(self, result: str) -> Done:
        """The caller is answered only once the order would outlive this gateway."""
        saved = await self._service.state_file.store.flush()
        return Done(result=result if saved else result + _NOT_SAVED)


def _ambiguous(which: WhichReplica) -> HTTPException:
    return HTTPException(409, f"Several models have a replica {which.replica!r}: name the model too.")


def _names(models: list[ServedModel]) -> str:
    return ", ".join(served.name for served in models)


def _for_models(found: list[tuple[ServedModel, Replica]]) -> str:
    return f" for {_names([served for served, _ in found])}" if len(found) > 1 else ""
