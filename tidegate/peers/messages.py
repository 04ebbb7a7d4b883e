"""The messages between gateways. Two releases share a fleet during an upgrade, so the tags and the field
names on the wire never change, and unknown fields are ignored.

A time is on its sender's monotonic clock, and has meaning only relative to the heartbeat's `sent_at`.
"""

from typing import Any

from msgspec import Struct

from fleet.demand import Demand
from fleet.flags import AfterDrain, Flag, FlagDetail
from fleet.journal import Event
from fleet.orders.standing import OrderList
from fleet.replica import State
from fleet.traits import Traits
from rollouts.driver import RolloutUpdate


class SlotDemand(Struct, frozen=True):
    """The sequences that a gateway could use of one model."""

    prompt: float = 0.0
    batch: float = 0.0


class PeerLoad(Struct, rename={"suspects": "doubts"}):
    """One gateway's load on one rank of a replica, and what it has seen there."""

    claim: int = 0  # the most slots that it will use until it says otherwise
    inflight: int = 0
    units: float = 0.0
    kv_tokens: int = 0
    unread: list[int] = []  # the sizes of the prompts that have had no token yet
    prefill_units: float = 0.0  # a running total, as are the three of `pace`
    pace: tuple[float, float, int] = (0.0, 0.0, 0)
    life_at: float = 0.0  # first-hand only, or gateways would keep a hung replica alive by echoing each other
    odd_output_at: float = 0.0
    suspects: bool = False
    adapters: list[str] = []  # that its requests use
    draining_adapter: str | None = None  # nobody should send more for it, since a request waits for its slot
    loads_adapter: bool = False


class ReplicaStatus(Struct):
    """A replica's state, as the gateway that checks health has it."""

    url: str
    version: str
    state: State
    reason: str
    after_drain: AfterDrain
    evacuate: bool
    ready_at: float | None
    vouched_at: float
    restarts: int
    capacity: float
    max_num_seqs: int | None
    weight: float
    api_blocked: bool
    traits: Traits
    phase: State | None = None  # a gateway of the first release sends neither this nor `flags`
    flags: dict[Flag, FlagDetail] = {}
    answers_wrongly: bool = False


class LeaderPoolStatus(Struct):
    replicas: dict[str, ReplicaStatus]
    desired: int
    paused: bool
    costs: Any


class PrefixPlacement(Struct, array_like=True):
    """A prompt with these prefix hashes was sent to a replica, which now has it cached."""

    replica: str
    prefix: list[int]
    session: int | None
    written_tokens: int


class ModelUpdate(Struct, rename={"placements": "sightings", "statuses": "rulings"}):
    demand: Demand
    want: SlotDemand
    loads: dict[str, PeerLoad]  # by `shared_replica.name_of`
    queued: dict[str, int] = {}  # by class
    counters: dict[str, float] = {}  # running totals, for the service levels
    placements: list[PrefixPlacement] = []  # since the last heartbeat
    statuses: LeaderPoolStatus | None = None
    orders: OrderList | None = None  # a gateway of the first release sends none
    rollout: RolloutUpdate | None = None  # only for a model that has `rollout`


class QuotaUpdate(Struct):
    spent: float
    reserved: float
    used: float  # a running total


class Heartbeat(
    Struct,
    tag="Bulletin",
    rename={"started_at": "born", "sequence": "serial", "acks": "heard", "checks_health": "judging"},
):
    started_at: float  # seconds since the epoch; it tells a restarted gateway from its predecessor
    sequence: int
    sent_at: float
    acks: dict[str, tuple[float, int]] = {}  # the `started_at` and `sequence` of each peer's last heartbeat
    leading: bool = False
    checks_health: bool = False
    urgent: bool = False  # asks the peers to send their next heartbeat early
    models: dict[str, ModelUpdate] = {}
    quotas: dict[str, QuotaUpdate] = {}  # by the names in `Tenant.buckets`
    events: list[Event] = []  # about replicas, since the last heartbeat


class RpcRequest(Struct, tag="Call"):
    number: int
    name: str
    argument: Any


class RpcResponse(Struct, tag="Reply"):
    number: int
    result: Any = None
    error: str | None = None


Message = Heartbeat | RpcRequest | RpcResponse
