"""Works out, from a replica's metrics, when the answers that do not stream had their first tokens.

vLLM starts requests in order of priority and then of arrival. Its metrics say how many run and wait, how
many have had a first token, and how long those took in sum. Two readings therefore show which requests
began between them, and the mean places each within that interval. The count also includes probes and other
gateways' requests, so a request is taken to have begun only when the count and the mean both allow it.
"""

import math

from gateway.admission.controller import AdmissionController
from gateway.routing.reservation import ReplicaLoad, Reservation
from model_units.metrics_page import EngineCounts

READ_EVERY_S = 0.5
LONGEST_GAP_S = 1.5  # readings that are further apart place no first token well enough

_YOUNGEST_S = 0.25  # an answer that ends sooner costs no reading
_SLACK_S = 0.1  # the replica's clock for a request starts a little after the gateway has sent it


class FirstTokenEstimator:
    """For one rank of a replica."""

    def __init__(self, admission: AdmissionController, load: ReplicaLoad) -> None:
        self._admission, self._load = admission, load
        self._last = EngineCounts(0, 0, 0, 0.0)
        self._last_at = -math.inf
        self._running: set[Reservation] = set()  # at the last reading, with no first token known
        self._counted: set[Reservation] = set()  # only that reading's count said that these had begun
        self._presumed: list[Reservation] = []  # those that were already running at the first reading

    def is_needed(self, now: float) -> bool:
        """A replica that reports each answer's timing does so at its end, too late for a latency target."""
        load = self._load
        reported = load.reports_timing and not self._admission.has_target
        return any(
            not (each.streaming or (reported and each.sequences == 1)) and now - each.sent_at >= _YOUNGEST_S
            for each in load.reservations
        )

    def read(self, counts: EngineCounts, asked_at: float, now: float) -> None:
        last, last_at = self._last, self._last_at
        held = [each for each in self._load.reservations if each.sent_at <= asked_at]
        pending = sorted((each for each in held if not each.first_token_at), key=lambda each: each.priority)
        running = self._those_running(pending, sum(each.sequences for each in held), counts)
        counted, self._counted = self._counted, set()
        if now - last_at > LONGEST_GAP_S or counts.first_tokens < last.first_tokens:
            self._presume(running, now)
        elif new := counts.first_tokens - last.first_tokens:
            self._place(pending, running, new, (counts.first_token_s - last.first_token_s) / new, now)
        else:  # no later first token can be theirs
            for reservation in counted.intersection(running):
                self._admission.found_first_token(reservation, last_at, last_at)
        self._last, self._last_at, self._running = counts, now, set(running)
        tokenless = [each for each in pending if not each.first_token_at and each.first_token_knowable]
        self._admission.found_tokenless(self._load, tokenless, asked_at, now)

    def _those_running(self, pending: list[Reservation], own: int, counts: EngineCounts) -> list[Reservation]:
        """This gateway has `own` sequences there. Beside others, it is taken to have its share of each count.

        A request that has not yet reached the scheduler is in neither of the replica's counts.
        """
        everyones = max(1, own + self._load.inflight_elsewhere, counts.running + counts.waiting)
        waiting, running = round((everyones - counts.running) * own / everyones), list(pending)
        while waiting > 0 and running:
            waiting -= running.pop().sequences
        return running

    def _presume(self, running: list[Reservation], now: float) -> None:
        """With no reading to compare, requests that have just started are given only their prefills."""
        self._presumed, at = [], 0.0
        for reservation in running:
            at = min(now, max(at, reservation.tokenless_at))
            at += reservation.prefill_units / self._load.replica.capacity
            if now - reservation.tokenless_at > LONGEST_GAP_S:
                reservation.first_token_knowable = False  # it may have come at any time in the gap
            elif not reservation.streaming:
                reservation.first_token_at = at
                self._presumed.append(reservation)

    def _place(
        self, pending: list[Reservation], running: list[Reservation], new: int, mean_s: float, now: float
    ) -> None:
        """`new` first tokens have come since the last reading, on average `mean_s` after their requests."""
        since = self._last_at
        self._presumed = [each for each in self._presumed if each.load is self._load]
        for reservation in self._presumed:
            if since - _SLACK_S <= reservation.sent_at + mean_s <= now + _SLACK_S:  # slower than presumed
                reservation.first_token_at = min(now, reservation.sent_at + mean_s)
            if reservation.first_token_at > since:
                new -= reservation.sequences
        for index, reservation in enumerate(pending):
            if not reservation.first_token_knowable:
                continue
            at, is_counted = reservation.sent_at + mean_s, new > 0
            new -= reservation.sequences
            if reservation.streaming:
                continue
            if index < len(running) and at <= now and (is_counted or reservation in self._running):
                self._admission.found_first_token(reservation, max(since, at), now)
            elif is_counted:
                self._counted.add(reservation)
