"""Replicas that something else runs, known only by their addresses or by a DNS name."""

import asyncio
import time
from collections.abc import Sequence

from fleet.flags import AfterDrain, Flag
from fleet.pool import Pool
from fleet.providers.dns import DnsWatcher, at_addresses, host_of
from fleet.providers.settings import UrlSettings, replica_id
from fleet.providers.unmanaged import UnmanagedProvider
from fleet.replica import Replica, State

_SWEEP_EVERY_S = 0.1


class UrlsProvider(UnmanagedProvider):
    manages = False

    def __init__(self, pool: Pool, urls: Sequence[UrlSettings], version: str) -> None:
        super().__init__("these replicas are listed by URL, so Tidegate cannot start or end them")
        self._pool = pool
        self._urls, self._version = urls, version
        self._leaving: dict[Replica, asyncio.Task[None]] = {}
        self._names: dict[str, DnsWatcher] = {}
        self._found_by: dict[str, str] = {}  # the DNS name behind a replica, by its id

    async def open(self) -> None:
        """Returns after the first look-up of each DNS name, even a failed one."""
        self.update(self._urls, self._version)
        for watcher in list(self._names.values()):
            await watcher.tried.wait()

    def update(self, urls: Sequence[UrlSettings], version: str) -> None:
        """Follows a changed config. A replica that is no longer listed finishes its answers first."""
        self._urls, self._version = urls, version
        self._watch([entry for entry in urls if entry.dns])
        self._follow()

    def _watch(self, entries: Sequence[UrlSettings]) -> None:
        shortest_last = sorted(entries, key=lambda entry: -entry.dns_poll_s)
        polls_s = {host_of(entry): entry.dns_poll_s for entry in shortest_last}
        for host in self._names.keys() - polls_s.keys():
            self._names.pop(host).close()
            self._pool.journal.close_alert(self._alert_source(host))
        for host, poll_s in polls_s.items():
            if host not in self._names:
                self._names[host] = DnsWatcher(host, poll_s, self._follow)
            self._names[host].poll_s = poll_s

    def _follow(self) -> None:
        now = time.monotonic()
        wanted = {replica_id(entry.url): entry for entry in self._urls if not entry.dns}
        self._found_by = {name: host for name, host in self._found_by.items() if name in self._pool.replicas}
        for entry in (entry for entry in self._urls if entry.dns):
            for found in at_addresses(entry, self._names[host_of(entry)].addresses):
                if wanted.setdefault(name := replica_id(found.url), found) is found:
                    self._found_by[name] = host_of(entry)
        for name, entry in wanted.items():
            self._list(name, entry, entry.version or self._version, now)
        # When the config changes to a new name, the replicas that it had serve until that has an address.
        if wanted and all(watcher.tried.is_set() for watcher in self._names.values()):
            for replica in list(self._pool.replicas.values()):
                if replica.id not in wanted and replica not in self._leaving:
                    self._unlist(replica, now)
        self._pool.desired = max(1, len(wanted))
        self._report_look_ups()

    def _report_look_ups(self) -> None:
        journal, model = self._pool.journal, self._pool.model
        for host, watcher in self._names.items():
            source = self._alert_source(host)
            if watcher.problem:
                reason = f"the replicas of {model} stay as they are, because {watcher.problem}"
                journal.open_alert(source, reason, alert="dns_failed")
            elif source in journal.open_alerts:
                journal.close_alert(source)
                journal.record("recovered", f"the look-up of {host} works again", model)

    def _alert_source(self, host: str) -> str:
        return f"{host} of {self._pool.model}"

    def _unlist(self, replica: Replica, now: float) -> None:
        host = self._found_by.get(replica.id)
        reason = f"no longer an address of {host}" if host in self._names else "no longer in the config"
        self._pool.drain(replica, Flag.TERMINATING, AfterDrain.STAY, reason, now)
        self._leaving[replica] = asyncio.create_task(self._remove_when_empty(replica, reason))

    def _list(self, name: str, entry: UrlSettings, version: str, now: float) -> None:
        reason = f"listed under {self._found_by[name]}" if entry.dns else "listed in the config"
        if (replica := self._pool.replicas.get(name)) is None:
            replica = Replica(
                name, entry.url, version, now, capacity=entry.capacity, max_num_seqs=entry.max_num_seqs
            )
            self._pool.add(replica, reason)
            return
        replica.url, replica.version = entry.url, version
        replica.capacity, replica.max_num_seqs = entry.capacity, entry.max_num_seqs
        if leaving := self._leaving.pop(replica, None):
            leaving.cancel()
            self._pool.move(replica, State.STARTING, f"{reason} again", now)
            self._pool.clear(replica, Flag.TERMINATING, f"{reason} again", now)

    async def _remove_when_empty(self, replica: Replica, reason: str) -> None:
        while not replica.empty:
            await asyncio.sleep(_SWEEP_EVERY_S)
        del self._leaving[replica]
        self._pool.remove(replica, reason, time.monotonic())

    async def close(self, keep_replicas: bool) -> None:
        self._watch(())
        for leaving in self._leaving.values():
            leaving.cancel()
        self._leaving.clear()
