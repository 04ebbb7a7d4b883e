"""A target for the time to first token: who can still meet it, and who must wait so that others do."""

from gateway.routing.reservation import BATCH, ReplicaLoad, Reservation
from gateway.routing.router import Router

# How much of the target a replica's unread prompts may take, for a newcomer to be sent there.
_BACKLOG, _BATCH_BACKLOG = 0.4, 0.2

_WIDEST_AIM, _NARROWEST_AIM = 0.9, 0.25
_AFTER_A_MISS = 0.99
_MISSES = 0.02  # the share of late first tokens at which the aim stands still
_AFTER_A_HIT = _AFTER_A_MISS ** (-_MISSES / (1 - _MISSES))


class LatencyTarget:
    """Predictions err, so it aims at a share of the target.

    That share goes by outcomes alone, and so makes up for any cause, from a wrong profile to a slow network.
    """

    def __init__(self, ttft_s: float, router: Router) -> None:
        self.ttft_s = ttft_s
        self._router = router
        self._share = _WIDEST_AIM

    @property
    def aim_s(self) -> float:
        return self.ttft_s * self._share

    def admits(self, reservation: Reservation, load: ReplicaLoad, prefill_units: float, now: float) -> bool:
        """A prompt too long to meet the target anywhere is let through when nothing is ahead of it."""
        delay_s = now - reservation.queued_at + max(0.0, load.prefill_until - now)
        reservation.promised = delay_s + prefill_units / load.replica.capacity <= self.aim_s
        return reservation.promised or delay_s == 0

    def saw_first_token(self, reservation: Reservation, now: float) -> None:
        if reservation.promised:
            reservation.promised = False
            step = _AFTER_A_HIT if now - reservation.queued_at <= self.ttft_s else _AFTER_A_MISS
            self._share = min(_WIDEST_AIM, max(_NARROWEST_AIM, self._share * step))

    def holds_back(self, reservation: Reservation, now: float) -> bool:
        """Whether every replica with a free slot has enough prompts to read.

        Under a target, a replica's time runs out before its slots do. The excess must wait in the
        queue, where classes and tenants take turns, or the first to come would use up the whole target.
        """
        return self._router.all_reading_at(now + self.backlog_s(reservation))

    def backlog_s(self, reservation: Reservation) -> float:
        return (_BATCH_BACKLOG if reservation.priority == BATCH else _BACKLOG) * self.aim_s
