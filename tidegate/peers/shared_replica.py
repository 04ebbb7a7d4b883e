"""Adds the other gateways' load and signs of life to this gateway's record of a replica. No I/O."""

from collections import Counter
from collections.abc import Sequence

from fleet.replica import State, Work
from gateway.routing.reservation import ReplicaLoad
from tidegate.peers.membership import Peer
from tidegate.peers.messages import PeerLoad
from tidegate.peers.slots import SlotClaim


def name_of(load: ReplicaLoad) -> str:
    """What all gateways call it."""
    return f"{load.replica.id}#{load.dp_rank}" if load.dp_rank else load.replica.id


class SharedReplica:
    """For one of its ranks. What concerns the whole replica goes with the first."""

    def __init__(self, replica_load: ReplicaLoad) -> None:
        self.replica_load, self.claim = replica_load, SlotClaim()
        self.changed_in = 0  # the sequence number of the first heartbeat after its last change of state
        self._seen_life_at = self._known_life_at = 0.0
        self._prefill_units_elsewhere = 0.0
        self._unread_elsewhere: dict[int, list[Work]] = {}  # by the prompt's size
        self._totalled_at: float | None = None

    def apply(self, before: PeerLoad | None, load: PeerLoad, sender: Peer, checks_health: bool) -> None:
        """Applies what happened at another gateway between two of its heartbeats."""
        replica_load, replica = self.replica_load, self.replica_load.replica
        if load.life_at != (before.life_at if before else 0.0):
            self._note_own_evidence()
            replica.saw_life(sender.to_local_time(load.life_at), replica_load.picked_rank)
            self._known_life_at = replica_load.last_life
        if before is None:
            return
        if (units := load.prefill_units - before.prefill_units) > 0:
            self._prefill_units_elsewhere += units
            replica_load.prefill_units += units
            replica_load.prefill_until = (
                max(replica_load.prefill_until, sender.heard_at) + units / replica.capacity
            )
        if not checks_health or replica_load.dp_rank:
            return
        if load.odd_output_at > before.odd_output_at:
            replica.saw_odd_output(sender.heard_at)
        if load.pace[2] > before.pace[2]:
            replica.pace.add(
                load.pace[0] - before.pace[0], load.pace[1] - before.pace[1], load.pace[2] - before.pace[2]
            )

    def total_peer_load(self, others: Sequence[PeerLoad], acked_by_all: float, now: float) -> None:
        replica_load, replica = self.replica_load, self.replica_load.replica
        replica_load.inflight_elsewhere = sum(load.inflight for load in others)
        replica_load.units_elsewhere = sum(load.units for load in others)
        replica_load.adapters_elsewhere = frozenset(name for load in others for name in load.adapters)
        replica_load.draining_elsewhere = frozenset(
            load.draining_adapter for load in others if load.draining_adapter
        )
        if not replica_load.dp_rank:  # call it for each rank in order
            replica.adapters.loading_elsewhere = any(load.loads_adapter for load in others)
            replica.inflight_elsewhere, replica.units_elsewhere, replica.open_elsewhere = 0, 0.0, False
        replica.inflight_elsewhere += replica_load.inflight_elsewhere
        replica.units_elsewhere += replica_load.units_elsewhere
        replica.open_elsewhere |= acked_by_all < self.changed_in or any(load.claim for load in others)
        # Costs are fitted to the batch that a stream really ran in, whoever sent the rest of it.
        elapsed_s, self._totalled_at = now - (self._totalled_at or now), now
        replica_load.sequence_seconds += replica_load.inflight_elsewhere * elapsed_s
        replica_load.kv_token_seconds += sum(load.kv_tokens for load in others) * elapsed_s
        unread = Counter(tokens for load in others for tokens in load.unread)
        unread[0] += replica_load.inflight_elsewhere > 0  # a busy replica is probed sooner than an idle one
        self._set_placeholders(+unread, now)

    def load(self, following: bool) -> PeerLoad:
        replica_load, replica = self.replica_load, self.replica_load.replica
        self._note_own_evidence()
        works = (reservation.work for reservation in replica_load.reservations)
        return PeerLoad(
            claim=max(self.claim.target, replica_load.inflight),
            inflight=replica_load.inflight,
            units=replica_load.units,
            kv_tokens=replica_load.kv_tokens,
            unread=[work.prompt_tokens for work in works if work and work.first_token_at is None],
            prefill_units=round(replica_load.prefill_units - self._prefill_units_elsewhere, 6),
            pace=(replica.pace.observed_s, replica.pace.expected_s, replica.pace.streams),
            life_at=self._seen_life_at,
            odd_output_at=replica.odd_output_at or 0.0,
            suspects=following
            and replica.state is State.SUSPECT
            and not replica.healthy
            and not replica_load.dp_rank,
            adapters=list(replica_load.adapters),
            draining_adapter=replica_load.draining_adapter,
            loads_adapter=replica.adapters.loading > 0,
        )

    def close(self) -> None:
        """The rank is gone."""
        self._set_placeholders(Counter(), 0.0)

    def _note_own_evidence(self) -> None:
        load = self.replica_load
        if load.last_life > self._known_life_at and (load.picked_rank is not None or not load.dp_rank):
            self._seen_life_at = self._known_life_at = load.last_life

    def _set_placeholders(self, unread: Counter[int], now: float) -> None:
        """Lists the peers' unread prompts as work, since their prefill explains a replica's silence too."""
        work = self.replica_load.replica.work
        for tokens in unread.keys() | self._unread_elsewhere.keys():
            placeholders = self._unread_elsewhere.setdefault(tokens, [])
            while len(placeholders) > unread[tokens]:
                del work[placeholders.pop(0)]
            while len(placeholders) < unread[tokens]:
                placeholders.append(Work(tokens, 0, 0.0, now))
                placeholders[-1].dp_rank = self.replica_load.picked_rank
                work[placeholders[-1]] = None
            if not placeholders:
                del self._unread_elsewhere[tokens]
