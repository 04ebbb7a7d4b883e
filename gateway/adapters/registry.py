"""One model's adapters: those of the config, and those that its replicas list. No I/O."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from fleet.pool import RUNNING, Pool
from fleet.replica import Replica, State
from gateway.errors import GatewayError
from gateway.routing.adapters import can_run_adapter
from gateway.routing.reservation import Reservation


class AdapterRegistry:
    def __init__(self, pool: Pool, changed: Callable[[], None]) -> None:
        """`changed` is called after each change of `names`."""
        self._pool, self._changed = pool, changed
        self.names: dict[str, str | None] = {}  # each with its path, if the gateway loads it
        self._configured: Mapping[str, str | None] = {}
        self._taken: Collection[str] = ()
        self._listed: set[str] = set()  # it outlasts the replicas, so that a request can wake a model
        self._conflicts: set[str] = set()
        pool.watchers.append(self._replica_changed)

    def configure(self, adapters: Mapping[str, str | None], taken: Collection[str]) -> None:
        """`taken` are the base model's names."""
        self._configured, self._taken = adapters, taken
        self._index()

    def apply_to(self, reservation: Reservation, name: str) -> None:
        reservation.adapter, reservation.adapter_path = name, self.names[name]
        reservation.loads_adapter = reservation.adapter_path is not None
        salt = zlib.crc32(name.encode())  # each adapter has its own prefix cache
        reservation.prefix = [key ^ salt for key in reservation.prefix]

    def record_listing(self, replica: Replica, paths: dict[str, str]) -> None:
        changed = paths != replica.adapters.paths
        replica.adapters.paths, replica.adapters.listed = paths, True
        if changed or self._conflicts:
            self._settle_conflicts()
        if paths.keys() != self._listed:
            listed = {name for each in self._pool.replicas.values() for name in each.adapters.paths}
            if listed != self._listed:
                self._listed = listed
                self._index()

    def refusal(self, reservation: Reservation) -> GatewayError | None:
        """The error for a request whose adapter no replica can run, unless one may yet list it."""
        replicas, name = list(self._pool.replicas.values()), reservation.adapter or ""
        if any(name in replica.adapters.failures for replica in replicas):  # another will hardly do better
            replicas = self._pool.in_state(State.READY)
        if not replicas or any(_has_unknown_adapters(r) or can_run_adapter(r, reservation) for r in replicas):
            return None
        why = "no replica has it now"
        for replica in replicas:
            if name in replica.adapters.failures:
                why = f"replica {replica.id} could not load it: {replica.adapters.failures[name]}"
            elif name in replica.adapters.paths:
                why = f"replica {replica.id} has other weights under that name, until it is restarted"
        return GatewayError(503, "adapter_unavailable", f"The adapter {name!r} cannot be used: {why}.", 5)

    def _settle_conflicts(self) -> None:
        """A name stands for one set of weights: within a version, the path that most replicas have."""
        running = self._pool.in_state(*RUNNING)
        votes = Counter((r.version, name, path) for r in running for name, path in r.adapters.paths.items())
        winners = {
            (version, name): path for version, name, path in sorted(votes, key=lambda key: (votes[key], key))
        }
        known, self._conflicts = self._conflicts, set()
        for replica in running:
            paths = replica.adapters.paths
            lost = (name for name, path in paths.items() if winners[replica.version, name] != path)
            replica.adapters.conflicting = frozenset(name for name in lost if not self.names.get(name))
            for name in replica.adapters.conflicting - known - self._conflicts:
                used = winners[replica.version, name]
                reason = f"replicas have the adapter {name} from different paths, and only {used} is used"
                self._pool.journal.record("alert", reason, self._pool.model, alert="adapter_conflict")
            self._conflicts |= replica.adapters.conflicting

    def _index(self) -> None:
        listed = dict.fromkeys(sorted(name for name in self._listed if name not in self._taken))
        self.names = listed | dict(self._configured)
        self._changed()

    def _replica_changed(self, replica: Replica) -> None:
        """A new process has lost what was loaded at run time. It is expected to have the others again."""
        if replica.state not in RUNNING and replica.state is not State.ASLEEP:
            adapters = replica.adapters
            adapters.paths = {name: path for name, path in adapters.paths.items() if not self.names.get(name)}
            adapters.failures, adapters.listed = {}, False


def _has_unknown_adapters(replica: Replica) -> bool:
    return replica.state is State.STARTING or (replica.state is State.READY and not replica.adapters.listed)
