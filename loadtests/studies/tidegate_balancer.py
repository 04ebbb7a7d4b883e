"""The gateway's own parsing, estimates, admission, routing and refinement, with no sockets.

It sees what a live one does: a body with no `max_tokens`, a stream's first token, the counts on a
replica's metrics page, and the usage at the end.
"""

import functools
import itertools
import math
from dataclasses import astuple, dataclass, replace

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.replica import Replica, State
from fleet.state_store import StateStore
from fleet.traits import Traits
from gateway.admission.first_token_estimator import READ_EVERY_S, FirstTokenEstimator
from gateway.apis.request import parse
from gateway.apis.routes import ROUTES
from gateway.apis.usage import Usage
from gateway.model import Model
from gateway.prefill.placement import reserve_prefill
from gateway.pricing import LoadSnapshot
from gateway.proxy.accounting import RequestAccounting
from gateway.routing.reservation import WARM_UP_S, ReplicaLoad, Reservation
from gateway.settings import ServingSettings
from gateway.tenants import Tenant
from loadtests.studies.engines import SimulatedFleet, StudyRequest
from model_units.batching import Job
from model_units.metrics_page import EngineCounts
from model_units.profile import Profile
from model_units.timing import Timing
from model_units.traces.trace import BLOCK_TOKENS

_CHAT = ROUTES[b"/v1/chat/completions"]
_BODY = b'{"model":"%s","stream":%s,"messages":[{"role":"user","content":"%s"}]}'


@dataclass(slots=True)
class _AdmittedCall:
    accounting: RequestAccounting
    reservation: Reservation
    load: ReplicaLoad | None = None
    job: Job | None = None
    snapshot: LoadSnapshot | None = None
    generated: int = 0  # before a pause
    paused: bool = False


@dataclass(frozen=True, slots=True)
class _RemotePrefill:
    call: StudyRequest  # the client's
    place: Reservation
    job: Job


def _model_of(engines: SimulatedFleet, indexes: range, settings: ServingSettings, believed: Profile) -> Model:
    pool = Pool("m", Endpoint("m"), Journal(), engines.slots, engines.max_loras)
    model = Model(pool, settings, believed, StateStore())
    for index in indexes:
        traits = Traits(kv_tokens=believed.kv_tokens, model_root="m")
        replica = Replica(str(index), "", "1", -WARM_UP_S, traits=traits)
        replica.adapters.paths = {name: path or name for name, path in settings.adapters.items()}
        pool.add(replica, "it is simulated")
        pool.move(replica, State.READY, "it is simulated", -WARM_UP_S)
    return model


class TidegateBalancer:
    def __init__(
        self,
        engines: SimulatedFleet,
        settings: ServingSettings | None = None,
        cost_error: float = 1.0,
        prefill_replicas: int = 0,
    ) -> None:
        """With a `cost_error` of 2, the gateway's profile says that everything takes twice what it does.

        The last of the engines are the `prefill_replicas`.
        """
        self._engines, profile, settings = engines, engines.profile, settings or ServingSettings()
        believed = replace(profile, timing=Timing(*(cost_error * s for s in astuple(profile.timing))))
        indexes = range(len(engines.batchers))
        self.model = _model_of(engines, indexes[: len(indexes) - prefill_replicas], settings, believed)
        if prefill_replicas:
            self.model.prefill = _model_of(engines, indexes[-prefill_replicas:], settings, believed)
        self._prefills: dict[StudyRequest, _RemotePrefill] = {}  # by the call to the prefill replica
        admission = self.model.admission
        self._estimators = [FirstTokenEstimator(admission, load) for load in admission.router.all_loads()]
        self._read_at = 0.0
        self._tenant = functools.cache(Tenant)
        self._requests: dict[StudyRequest, _AdmittedCall] = {}
        self._notified: list[StudyRequest] = []
        self._serials = itertools.count()

    def arrive(self, call: StudyRequest, now: float) -> None:
        accounting = RequestAccounting(
            self.model, parse(_CHAT, self._body(call)), self._tenant(call.tenant), now
        )
        reservation = accounting.estimate(call.priority)
        reservation.notify = lambda: self._notified.append(call)
        self._requests[call] = _AdmittedCall(accounting, reservation)
        self.model.admission.offer(reservation, now)
        reservation.notify()
        self._follow(now)

    def first_token(self, call: StudyRequest, now: float) -> None:
        active = self._requests.get(call)
        if active is not None and call.streaming and active.load is not None:
            active.snapshot = LoadSnapshot.of(active.load, now)
            self.model.admission.first_token(active.reservation, now)
            self._follow(now)

    def finish(self, call: StudyRequest, now: float) -> None:
        if call in self._prefills:
            self._transfer(self._prefills.pop(call), now)
            return
        active = self._requests.pop(call)
        reservation, usage = active.reservation, Usage(call.input_tokens, call.output_tokens)
        if active.snapshot is not None and not active.paused:
            self.model.pricing.saw_stream(reservation, active.snapshot, usage, now)
        call.believed_first_token_at = reservation.first_token_of_whole(now) or math.inf
        active.accounting.learn_token_counts(usage, reservation.sequences)
        used = reservation.used_units(self.model.admission.cost, call.input_tokens, call.output_tokens)
        self.model.admission.settle(reservation, used, now)
        self._follow(now)

    def tick(self, now: float) -> None:
        self.model.admission.cost = self.model.pricing.cost()
        if now - self._read_at >= READ_EVERY_S:
            self._read_at, engines = now, self._engines
            for estimator, batcher, first in zip(
                self._estimators, engines.batchers, engines.first_tokens, strict=False
            ):
                if estimator.is_needed(now):
                    estimator.read(EngineCounts(batcher.running, batcher.waiting, *first), now, now)
        self.model.admission.tick(now)
        if self.model.prefill is not None:
            self.model.prefill.admission.tick(now)
        self._follow(now)

    def _follow(self, now: float) -> None:
        """Does what admission has decided."""
        for call in self._notified:  # settling may add to it
            if (active := self._requests.get(call)) is None:
                continue
            if active.reservation.refusal is not None:
                call.refused_at = now
                self.model.admission.settle(self._requests.pop(call).reservation, None, now)
            elif active.reservation.load is not active.load:
                self._move(call, active, now)
        self._notified.clear()

    def _move(self, call: StudyRequest, active: _AdmittedCall, now: float) -> None:
        if active.load is not None and active.job is not None:
            made = self._engines.abort(int(active.load.replica.id), active.job)
            active.generated = min(active.generated + made, call.output_tokens - 1) if call.streaming else 0
            active.paused = True
        active.load = active.reservation.load
        if active.load is None:
            return
        place = None if active.paused else reserve_prefill(self.model, active.reservation, now)
        if place is None or place.load is None:
            active.job = self._engines.send(int(active.load.replica.id), call, active.generated)
            return
        prompt_only = replace(call, output_tokens=1)
        job = self._engines.send(int(place.load.replica.id), prompt_only)
        job.pins_blocks = True
        self._prefills[prompt_only] = _RemotePrefill(call, place, job)

    def _transfer(self, remote: _RemotePrefill, now: float) -> None:
        """A prefill replica has read the prompt."""
        call, place, active = remote.call, remote.place, self._requests[remote.call]
        assert self.model.prefill is not None and place.load is not None and active.load is not None
        admission, decode_index = self.model.prefill.admission, int(active.load.replica.id)
        admission.first_token(place, now)

        def decode() -> None:
            admission.settle(place, place.used_units(admission.cost, call.input_tokens, 1), self._engines.now)
            active.job = self._engines.send(decode_index, call, remote_tokens=call.input_tokens)

        self._engines.transfer(int(place.load.replica.id), remote.job, decode)

    def _body(self, call: StudyRequest) -> bytes:
        """Equal blocks have equal text. A call without blocks shares nothing with any other."""
        length = int(call.input_tokens * call.bytes_per_token)
        block_bytes = int(BLOCK_TOKENS * call.bytes_per_token)
        text = b"".join((b"%d" % block).ljust(block_bytes) for block in call.blocks)
        text = text or (b"call %d" % next(self._serials)).ljust(length)
        return _BODY % (
            (call.adapter or "m").encode(),
            b"true" if call.streaming else b"false",
            text[:length],
        )
