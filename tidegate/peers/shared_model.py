"""Merges one model's demand, slots and replica states with those of the other gateways. No I/O."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import fields, replace

from fleet.demand import Demand
from fleet.replica import Replica
from fleet.state_store import StateStore
from gateway.routing.reservation import CLASS_NAMES, Reservation
from rollouts.driver import RolloutUpdate
from tidegate.peers import slots
from tidegate.peers.first_release_orders import infer_orders
from tidegate.peers.membership import Membership, Peer
from tidegate.peers.messages import LeaderPoolStatus, ModelUpdate, PrefixPlacement
from tidegate.peers.relayed import RelayedProvider
from tidegate.peers.shared_replica import SharedReplica, name_of
from tidegate.peers.status_follower import StatusFollower, status_of
from tidegate.served_model import ServedModel
from tidegate.slo import readings

_MOST_PLACEMENTS = 400  # in one heartbeat, which bounds the CPU that peers' traffic costs
_LEVELS = (
    *("queued", "queued_batch", "inflight", "prefill_backlog_s", "kv_replicas"),
    *("deferred_queued", "deferred_inflight", "deferred_replicas"),
)
_TOTALS = tuple(field.name for field in fields(Demand) if field.name not in _LEVELS)


class SharedModel:
    def __init__(self, served: ServedModel, membership: Membership, store: StateStore, now: float) -> None:
        self.served = served
        self.changed = True  # the peers should get a heartbeat soon
        self._pool, self._admission = served.pool, served.model.admission
        self._membership, self._store = membership, store
        self._router = self._admission.router
        self._loads: dict[str, SharedReplica] = {}
        self._names: dict[Replica, list[str]] = {}  # of each one's ranks
        self._follower, self._slot_demand = StatusFollower(self._pool), slots.SlotDemandEstimator()
        self._updated_at, self._refused, self._waited = now, 0, False
        self._costs: object = None
        self._followed = False  # another gateway, since this one last led
        self._router.shared, self._router.affinity.news = True, deque(maxlen=_MOST_PLACEMENTS)
        self._pool.leading = served.rollouts.decides = False  # until it has caught up with its peers
        self._pool.watchers.append(self._on_replica_change)
        for replica in self._pool.replicas.values():
            self._on_replica_change(replica)

    def close(self, now: float) -> None:
        """Gives this gateway all the slots again. Call it after an update that had no peers in it."""
        self._pool.watchers.remove(self._on_replica_change)
        self._router.shared, self._router.affinity.news = False, None
        self.served.rollouts.take_role(not self._pool.following)
        for shared in self._loads.values():
            replica = shared.replica_load.replica
            replica.open_elsewhere = False
            self._router.grant(shared.replica_load, self._pool.slots(replica))
        self._admission.dispatch(now)

    @property
    def has_changes(self) -> bool:
        return self.changed or (self._pool.demand.queued > 0 and not self._waited)

    def apply(self, before: ModelUpdate | None, update: ModelUpdate, sender: Peer) -> None:
        """Only differences are added, so the totals do not step when a gateway joins or leaves."""
        pool = self._pool
        if update.orders:
            self.served.orders.adopt(update.orders)
        if update.rollout:
            self._apply_rollout(before.rollout if before else None, update.rollout)
        if before:
            for name in _TOTALS:
                rise = getattr(update.demand, name) - getattr(before.demand, name)
                setattr(pool.demand_elsewhere, name, getattr(pool.demand_elsewhere, name) + rise)
            counters = self.served.counters_elsewhere
            for name, total in update.counters.items():
                counters[name] = counters.get(name, 0) + max(0, total - before.counters.get(name, 0))
        for name, load in update.loads.items():
            if shared := self._loads.get(name):
                shared.apply(before.loads.get(name) if before else None, load, sender, not pool.following)
        affinity = self._router.affinity
        ours, affinity.news = affinity.news, None
        for seen in update.placements:
            if shared := self._loads.get(seen.replica):
                reservation = Reservation(seen.written_tokens, 0, prefix=seen.prefix, session=seen.session)
                affinity.remember(reservation, shared.replica_load)
        affinity.news = ours

    def follow(self, sender: Peer, now: float) -> None:
        update = sender.heartbeat.models.get(self._pool.model)
        if not (update and (statuses := update.statuses)):
            return
        if isinstance(self.served.provider, RelayedProvider):
            self.served.provider.follow(statuses.replicas, now)
        self._followed = True
        self._follower.copy(statuses.replicas, sender, now)
        self._pool.desired = statuses.desired
        if update.orders is None:
            infer_orders(self.served.orders, statuses)
        if statuses.costs and statuses.costs != self._costs:
            self._costs = statuses.costs
            self._store.put(self.served.model.pricing.key, statuses.costs)
            self.served.model.pricing.load()

    def take_role(self, leading: bool, checks_health: bool, now: float) -> None:
        self._pool.leading, self._pool.following = leading, not checks_health
        self.served.rollouts.take_role(checks_health)
        if leading and self._followed:
            self._followed = False
            self._follower.take_over(now)

    def update(self, now: float, leaving: bool = False) -> ModelUpdate:
        """Recomputes this gateway's share of the slots, and returns the update to send to its peers."""
        pool, self.changed = self._pool, False
        updates = ((name, m.heartbeat.models.get(pool.model)) for name, m in self._membership.members.items())
        others = {name: update for name, update in updates if update}
        for name in _LEVELS:
            setattr(
                pool.demand_elsewhere, name, sum(getattr(update.demand, name) for update in others.values())
            )
        self.served.queued_elsewhere = sum((Counter(update.queued) for update in others.values()), Counter())
        self._update_slot_demand(now, leaving)
        self._share_slots(others, now)
        if pool.demand.queued:
            self._admission.dispatch(now)
        return ModelUpdate(
            replace(pool.demand),
            self._slot_demand.want,
            {name: shared.load(pool.following) for name, shared in self._loads.items()},
            {CLASS_NAMES[priority]: queue.count for priority, queue in self._admission.queues.items()},
            readings.counters(self.served.model),
            self._placements(),
            None if pool.following else self._fleet_status(),
            self.served.orders.current,
            rollout=self._rollout_update() if pool.rolls_out else None,
        )

    def _rollout_update(self) -> RolloutUpdate:
        split = self.served.model.split
        return self.served.rollouts.update(split.take_news() if split else [])

    def _apply_rollout(self, before: RolloutUpdate | None, update: RolloutUpdate) -> None:
        self.served.rollouts.apply(before, update)
        if (split := self.served.model.split) and split.rollout.started_at == update.started_at:
            for key, on_new in update.conversations:
                split.learn(key, on_new)

    def _update_slot_demand(self, now: float, leaving: bool) -> None:
        demand, before = self._pool.demand, self._slot_demand.want
        refused, self._refused = demand.refused - self._refused, demand.refused
        batch = demand.queued_batch + self._admission.running_batch
        prompt = demand.inflight + demand.queued + refused - batch
        self._waited = demand.queued > 0
        # What waits at a gateway that is leaving came before all that waits at its successor.
        starved = self._waited and (leaving or not demand.inflight) and bool(self._router.ready)
        self._slot_demand.update(prompt, batch, starved, now - self._updated_at, leaving)
        self._updated_at = now
        want = self._slot_demand.want
        self.changed |= want.prompt > before.prompt or want.batch > before.batch

    def _share_slots(self, others: Mapping[str, ModelUpdate], now: float) -> None:
        pool, membership = self._pool, self._membership
        ready = {
            name: ours.replica
            for name in sorted(self._loads)
            if (ours := self._loads[name].replica_load).replica.serves_on(ours.dp_rank)
        }
        wants = {name: update.want for name, update in others.items()} | {
            membership.name: self._slot_demand.want
        }
        span = slots.span(membership.name, wants, sum(pool.slots(replica) for replica in ready.values()))
        places = {name: place for place, name in enumerate(ready)}
        agreed, acked_by_all = membership.agreed(), membership.acked_by_all() if membership.joined else 0
        for name, shared in self._loads.items():
            replica, claim = shared.replica_load.replica, shared.claim
            loads = [load for update in others.values() if (load := update.loads.get(name))]
            shared.total_peer_load(loads, acked_by_all, now)
            whole, before = pool.slots(replica), claim.target
            usable = membership.joined and name in places
            target = slots.part(span, whole, places[name], len(ready)) if usable else 0
            unclaimed = whole - sum(load.claim for load in loads)
            claim.update(
                target,
                unclaimed,
                whole - shared.replica_load.inflight_elsewhere,
                agreed,
                membership.sequence + 1,
            )
            self._router.grant(shared.replica_load, claim.limit)
            self.changed |= target != before
            if self.served.liveness and not pool.following and any(load.suspects for load in loads):
                self.served.liveness.probe_now(replica)

    def _placements(self) -> list[PrefixPlacement]:
        affinity = self._router.affinity
        booked, affinity.news = affinity.news or (), deque(maxlen=_MOST_PLACEMENTS)
        return [
            PrefixPlacement(
                name_of(replica_load), list(t.prefix), t.session, int(t.kv_tokens - t.cached_tokens)
            )
            for t, replica_load in booked
            if t.prefix or t.session is not None
        ]

    def _fleet_status(self) -> LeaderPoolStatus:
        pool = self._pool
        replicas = {name: status_of(replica) for name, replica in pool.replicas.items()}
        return LeaderPoolStatus(
            replicas, pool.desired, pool.paused, self._store.get(self.served.model.pricing.key)
        )

    def _on_replica_change(self, replica: Replica) -> None:
        self.changed = True
        self._follower.on_replica_change(replica)
        loads = self._router.loads.get(replica, [])
        for name in self._names.pop(replica, ()):
            shared = self._loads.get(name)
            if shared and shared.replica_load.replica is replica and shared.replica_load not in loads:
                self._loads.pop(name).close()
        for load in loads:
            shared = self._loads.get(name_of(load))
            if shared is None or shared.replica_load is not load:
                shared = self._loads[name_of(load)] = SharedReplica(load)
            shared.changed_in = self._membership.sequence + 1
            self._names.setdefault(replica, []).append(name_of(load))
            replica.open_elsewhere = bool(self._membership.members) or not self._membership.joined
