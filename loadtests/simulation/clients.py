"""The traffic: requests that arrive at random, and that leave a replica when it fails."""

import itertools

from fleet.replica import Replica
from gateway.routing.reservation import Reservation
from loadtests.simulation.requests import SimulatedProxy, SimulatedRequest

# Long answers, as a reasoning model's: they hold slots for minutes, and cost little to simulate.
_ANSWER_S = 180.0
_LONG_PROMPTS = 0.05
_STREAMING = 0.8
_OVERLOAD = 10.0


class SimulatedClients:
    def __init__(self, proxy: SimulatedProxy, pooling: bool) -> None:
        self._proxy, self._sim, self._counts = proxy, proxy.sim, proxy.counts
        self._decode = decode = proxy.decode
        self._answer_tokens = 0.0 if pooling else _ANSWER_S / decode.hardware.timing.step_s(3, 6000)
        self._slots = decode.pool.slots() * len(decode.machines) * decode.layout.dp_ranks
        # By Zipf's law, with the base model as popular as the first adapter.
        self._names = [None, *decode.model.adapters.names]
        self._popularity = list(itertools.accumulate(1 / max(1, n) for n in range(len(self._names))))
        self._load = 0.0  # as a share of the slots
        self._load_version = 0  # a change of load makes the next arrival void
        self._ticking = False
        after, in_gateway = self._sim.after, self._sim.in_gateway
        decode.pool.watchers.append(lambda replica: after(0, in_gateway, self._review_on, replica))
        if proxy.prefill:
            proxy.prefill.pool.watchers.append(lambda _: after(0, in_gateway, self._review_remote_prefills))

    def set_load(self, load: float) -> None:
        self._load, self._load_version = load, self._load_version + 1
        self._await_arrival()

    def overload(self, seconds: float) -> None:
        if self._load < _OVERLOAD:
            self._counts.troubles["overloads"] += 1
            self._sim.after(seconds, self.set_load, self._load)
            self.set_load(_OVERLOAD)

    def _await_arrival(self) -> None:
        if self._load:
            rate = self._load * self._slots / _ANSWER_S
            self._sim.after(self._sim.random.expovariate(rate), self._arrive, self._load_version)

    def _arrive(self, load_version: int) -> None:
        if load_version == self._load_version:
            self._sim.in_gateway(self._offer)
            self._await_arrival()

    def _offer(self) -> None:
        rng, longest = self._sim.random.random, self._decode.hardware.longest_prompt
        if rng() < _LONG_PROMPTS:
            prompt_tokens = int(longest * (0.25 + 0.75 * rng()))
            self._counts.troubles["long_prefills"] += 1
        else:
            prompt_tokens = int(20 + longest / 32 * rng() ** 2)
        output_tokens = 1 + int(2 * self._answer_tokens * rng())
        # The gateway does not tokenise, so what it believes of a prompt is off by up to 40%.
        believed = int(prompt_tokens * (0.6 + 0.8 * rng()))
        streaming = self._answer_tokens > 0 and rng() < _STREAMING
        reservation = Reservation(believed, self._answer_tokens, streaming=streaming)
        if adapter := self._sim.random.choices(self._names, cum_weights=self._popularity)[0]:
            self._decode.model.adapters.apply_to(reservation, adapter)
        request = SimulatedRequest(self._proxy, reservation, prompt_tokens, output_tokens)
        self._counts.requests += 1
        self._decode.admission.offer(reservation, self._sim.now)
        request.follow()
        self._keep_ticking()

    def _review_on(self, replica: Replica) -> None:
        requests = [each for each in self._proxy.placed if each.load and each.load.replica is replica]
        heaviest = max(requests, key=lambda request: request.prompt_tokens, default=None)
        for request in requests:
            request.review(may_be_blocking=replica.api_blocked and request is heaviest)
        self._keep_ticking()

    def _review_remote_prefills(self) -> None:
        for request in list(self._proxy.placed):
            request.review_remote_prefill()

    def _keep_ticking(self) -> None:
        if self._decode.pool.demand.queued and not self._ticking:
            self._ticking = True
            self._sim.after(2.0, self._sim.in_gateway, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self._decode.admission.tick(self._sim.now)
        self._keep_ticking()
