"""Builds a running gateway from its parts, and applies a new config to them."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from autoscaler.driver import Autoscaler
from autoscaler.lending.command_borrower import CommandBorrower
from autoscaler.lending.deployment_borrower import DeploymentBorrower
from autoscaler.lending.lending_policy import GpuBorrower
from autoscaler.settings import LendSettings
from fleet.gpus.controller import GpuController
from fleet.journal import Journal
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.command.orphans import end_orphans
from fleet.providers.command.ports import PortAllocator
from fleet.providers.kubernetes.cluster import Cluster
from fleet.store import AsyncStateFile
from gateway.batches.api import BatchesApi
from gateway.batches.runner import BatchRunner
from gateway.gateway import Gateway
from gateway.http.cors import CorsPolicy
from gateway.settings import BatchSettings
from tidegate import logs
from tidegate.config.file import ConfigError
from tidegate.config.gpu_use import check_gpu_ids
from tidegate.config.model import pool_name
from tidegate.config.reloadable import gpu_ids, require_reloadable
from tidegate.config.schema import Config
from tidegate.history import HistoryWriter
from tidegate.peers import client_calls
from tidegate.peers.group import PeerGroup
from tidegate.peers.merged_history import MergedHistory
from tidegate.peers.pod_peer import PodPeer
from tidegate.problems.facts import ProblemInputReader
from tidegate.problems.tracker import ProblemTracker
from tidegate.problems.webhook import Webhook
from tidegate.served_model import ServedModel, SharedServices
from tidegate.slo.first_token_poller import FirstTokenPoller
from tidegate.slo.recorder import SloRecorder
from tidegate.tls import ServerTls
from tidegate.workers.worker_peer import WorkerPeer


class Service:
    def __init__(self, config: Config, worker: WorkerPeer | None = None) -> None:
        """With a `worker`, the caller holds the lock on `state_dir`."""
        self.config = config
        self.admin_tokens = config.callers_by_token()
        self.started_at = time.time()
        self.journal = Journal()
        self.journal.readers.append(logs.log_event)
        self.state_file = AsyncStateFile(
            config.state_dir, self.journal, config.retention_s, config.retention_size_bytes, lock=not worker
        )
        self._taking_over = bool(worker and worker.first and not worker.leading)
        if self._taking_over:
            self.state_file.stop_saving_store()
        store = self.state_file.store
        self.gateway = Gateway(config.limits, config.tenants, len(worker.addresses) if worker else 1)
        self.gateway.observers.append(logs.RequestLog(lambda: self.config.log))
        self.autoscaler = Autoscaler(store, config.gpus)
        self.models: dict[str, ServedModel] = {}
        self.history = HistoryWriter(self.state_file, self.models, self.gateway.tenants, self.autoscaler)
        self.slos = SloRecorder(self.state_file, self.journal, self.models, self.autoscaler)
        self.worker = worker
        local = PodPeer(config.gateways, self._connect, store) if config.gateways else worker
        single = bool(worker and worker.single)
        self.peers = PeerGroup(local, self.journal, store, self.gateway.tenants, single) if local else None
        self.tls = ServerTls(config.tls) if config.tls else None
        self._batch_runner = self._set_up_client_port(config)
        self.merged_history = MergedHistory(
            self.state_file,
            self.history.write_usage,
            self.peers,
            lambda name: bool(worker and worker.of_another_generation(name)),
        )
        gpus = GpuAllocator.discover()
        gpus.set_types(gpu_ids(config))
        self.gpu_controller = GpuController(config.gpu_health, self.journal, store, gpus, self._connect)
        self.shared = SharedServices(
            self.journal,
            store,
            config.state_dir,
            gpus,
            PortAllocator(config.replica_ports),
            self.gpu_controller,
            local,
            self.autoscaler,
            self._connect,
        )
        self.problems = ProblemTracker(
            ProblemInputReader(
                self.models, self.autoscaler, self.slos, self.gpu_controller, self.state_file, self.journal
            ),
            self.peers,
            Webhook(lambda: self.config.webhook, self.state_file.store, self.journal),
            lambda: self.gateway.listener.draining,
        )
        self._cluster: Cluster | None = None
        self._loops: list[asyncio.Task[None]] = []
        self._retiring: dict[str, asyncio.Task[None]] = {}
        self._configuring = asyncio.Lock()
        self._holds_config = False  # for a takeover
        self._recording_slos: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        """Opens the models. In a takeover the running gateway is still in charge, so this changes nothing."""
        await self.slos.open()
        await self.merged_history.open(self.config, len(self.worker.addresses) if self.worker else 1)
        if self.peers:
            self.peers.listeners.append(self.slos.read)
            await self.peers.open()
        if not self._taking_over:
            await end_orphans(self.config.state_dir, self.config.pools(), self.shared.gpus, self.journal)
        self._require_gpus(self.config)
        for name in self.config.pools():
            await self._add(name, self.config)
        self._link_models(self.config)
        if self.peers:
            self.keep_running(self.peers.run())
        self.keep_running(self.gateway.run())
        self.keep_running(self.gateway.adapter_discovery.run())

    async def start(self) -> None:
        """Starts the loops that act and record. Open the listener after it."""
        if self.config.gpus.lend:
            self.autoscaler.borrower = await self._open_borrower(self.config.gpus.lend)
        for loop in (self.autoscaler.run(), self.history.run()):
            self.keep_running(loop)
        self._recording_slos = self.keep_running(self.slos.run())
        self.keep_running(self.gpu_controller.run())
        self.keep_running(self.problems.run())
        self.keep_running(FirstTokenPoller(self.gateway.models).run())
        if self.tls:
            self.keep_running(self.tls.follow_files(self.journal))
        if self._batch_runner:
            self.keep_running(self._batch_runner.run())

    def keep_running(self, loop: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs a loop until the service closes."""
        self._loops.append(task := asyncio.create_task(loop))
        return task

    async def broken(self) -> None:
        """Raises the error that ended one of the loops, so that the gateway exits instead of running on."""
        done, _ = await asyncio.wait(self._loops, return_when=asyncio.FIRST_EXCEPTION)
        for loop in done:
            loop.result()

    async def configure(self, config: Config) -> None:
        """Takes a new config, all of it or none. No request is dropped."""
        async with self._configuring:
            self._require_reloadable(config)
            self._require_gpus(config)
            admin_tokens = config.callers_by_token()
            if self.worker is None or self.worker.leading:  # the others take what the first has accepted
                self._require_still_closed(config, bool(admin_tokens))
            added: list[str] = []
            pools = config.pools()
            try:
                for name in pools.keys() - self.models.keys():
                    await self._add(name, config)
                    added.append(name)
            except Exception:
                for name in added:
                    self._retire(name)
                raise
            for name in self.models.keys() - pools.keys():
                self._retire(name)
            for name in self.models.keys() - added:
                self.models[name].types = config.replica_types(name)
                self.models[name].configure(pools[name])
            self._link_models(config)
            self.gateway.configure_tenants(config.tenants)
            self._configure_client_port(config)
            self.autoscaler.budget, self.shared.ports.ports = config.gpus, config.replica_ports
            self.gpu_controller.configure(config.gpu_health)
            self.config, self.admin_tokens = config, admin_tokens

    async def suspend(self) -> None:
        """Stops reloading and acting on replicas, so that a successor can adopt them. Traffic goes on."""
        assert self.worker and self.peers
        self._holds_config = await self._configuring.acquire()
        if self._retiring:
            await asyncio.wait(self._retiring.values())
        self.autoscaler.save()
        self.worker.leading, self.peers.handing_over = False, True
        self.peers.activate()
        await asyncio.gather(*(served.suspend() for served in self.models.values()))

    async def save_for_successor(self) -> None:
        """Writes all that the successor will read. From here on the successor saves the state store."""
        self.slos.save()
        self.state_file.stop_saving_store()
        await self.state_file.store.flush()

    def resume(self) -> None:
        """Undoes as much of `suspend` and `save_for_successor` as was done."""
        if self._holds_config:
            self._holds_config = False
            self._configuring.release()
        self._lead(self.state_file.store.values)
        for served in self.models.values():
            served.resume()

    def take_over(self, store: dict[str, Any], predecessor_pid: int) -> None:
        for served in self.models.values():
            served.counters_elsewhere.clear()  # the predecessor has recorded its service levels up to now
        self._lead(store)
        self.journal.record("gateway", f"this gateway has taken over from process {predecessor_pid}")

    async def hand_over(self) -> None:
        """A successor leads, and records the whole fleet's figures. This gateway only follows it now."""
        assert self.peers and self._recording_slos
        self.peers.leaving, self.history.records_demand = True, False
        self._recording_slos.cancel()
        if isinstance(self.autoscaler.borrower, CommandBorrower):
            self.autoscaler.borrower.hand_over()
            self.autoscaler.borrower = None
        await asyncio.gather(*(served.hand_over() for served in self.models.values()))

    async def drain(self) -> None:
        await self.gateway.drain(self.config.drain_timeout_s)
        worker, peers = self.worker, self.peers
        while worker and worker.first and worker.leading and peers and peers.membership.members:
            await asyncio.sleep(0.05)  # the other workers, and any predecessor, still need the replicas

    async def close(self, keep_replicas: bool) -> None:
        for task in (*self._loops, *self._retiring.values()):
            task.cancel()
        await asyncio.gather(*self._loops, *self._retiring.values(), return_exceptions=True)
        await self.gateway.close()
        if self.peers:
            await self.peers.close()
        closing = [served.close(keep_replicas) for served in self.models.values()]
        if self.autoscaler.borrower:
            closing.append(self.autoscaler.borrower.close())
        await asyncio.gather(*closing)
        await self.merged_history.close()
        await asyncio.to_thread(self.state_file.close)

    def _set_up_client_port(self, config: Config) -> BatchRunner | None:
        gateway, runner = self.gateway, None
        gateway.listener.tls = self.tls.context if self.tls else None
        gateway.responses.store.open(config.responses, self.journal)
        self._configure_client_port(config)
        if config.batches:
            BatchesApi(gateway.resources, self._batch_settings)
            runner = BatchRunner(gateway, self._batch_settings, self.journal)
        if self.peers:
            self.peers.use_tls(self.tls)
            client_calls.connect(gateway.others, self.peers)
        return runner

    def _configure_client_port(self, config: Config) -> None:
        gateway = self.gateway
        gateway.listener.configure(config.limits)
        gateway.cors = CorsPolicy(config.cors.origins) if config.cors.origins else None
        gateway.responses.store.settings, gateway.streams.held.settings = config.responses, config.streams

    def _batch_settings(self) -> BatchSettings:
        assert self.config.batches
        return self.config.batches

    def _lead(self, store: dict[str, Any]) -> None:
        assert self.worker and self.peers
        self.state_file.start_saving_store(store)
        self.worker.leading, self.peers.handing_over = True, False
        self.peers.announce()

    def _require_reloadable(self, config: Config) -> None:
        require_reloadable(self.config, config)
        if returning := config.pools().keys() & self._retiring.keys():
            raise ConfigError(
                f"models.{min(returning)} is still finishing its last answers: reload again later"
            )

    def _require_gpus(self, config: Config) -> None:
        local = [model for model in config.pools().values() if model.replicas and model.replicas.command]
        try:
            check_gpu_ids(config.gpus, {name for model in local for name in model.profiles}, self.shared.gpus)
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _require_still_closed(self, config: Config, has_admin_token: bool) -> None:
        if self.config.tenants and not (config.tenants or config.allow_anonymous_clients):
            raise ConfigError(
                "it removes the last tenant, so anyone could call, even with a revoked key: "
                "keep a tenant, or set `allow_anonymous_clients: true`"
            )
        if self.admin_tokens and not (has_admin_token or config.allow_anonymous_admin):
            raise ConfigError(
                "it removes the last admin token, so anyone could give orders: "
                "keep a token, or set `allow_anonymous_admin: true`"
            )

    async def _add(self, name: str, config: Config) -> None:
        served = ServedModel(
            name, config.pools()[name], self.shared, "decode" if name in config.models else "prefill"
        )
        served.types = config.replica_types(name)
        if self.peers:
            self.peers.share(served)
        try:
            await served.open()
        except Exception:
            if self.peers:
                self.peers.forget(served)
            raise
        self.models[name] = served
        (self.gateway.models if name in config.models else self.gateway.prefill_pools)[name] = served.model

    def _link_models(self, config: Config) -> None:
        self.gateway.catalog.index_aliases()
        for name, settings in config.models.items():
            model = self.gateway.models[name]
            model.prefill = self.gateway.prefill_pools.get(pool_name(name, "prefill"))
            model.kv_events.prefill = model.prefill.kv_events if model.prefill else None
            model.kv_transfer, pairing = settings.prefill, model.prefill_pairing
            pairing.shares_versions = settings.has_only_urls
            pairing.compares_answers = settings.liveness.check_answers_every_s > 0

    def _retire(self, name: str) -> None:
        """Stops a model's new requests, and closes it once those in flight have ended."""
        served = self.models.pop(name)
        self.gateway.retire(name)

        async def finish() -> None:
            try:
                while served.model.requests or (served.pool.demand + served.pool.demand_elsewhere).inflight:
                    await asyncio.sleep(0.1)
            finally:
                if self.peers:
                    self.peers.forget(served)
                await served.close(keep_replicas=False)
                del self._retiring[name]

        self._retiring[name] = asyncio.create_task(finish())

    async def _open_borrower(self, lend: tuple[LendSettings, ...]) -> GpuBorrower:
        if lend[0].kubernetes:
            return DeploymentBorrower(lend, self._connect, self.journal, self.autoscaler.may_change_shared)
        borrower = CommandBorrower(lend, self.config.state_dir, self.shared.gpus, self.journal)
        await borrower.open()
        return borrower

    async def _connect(self) -> Cluster:
        if self._cluster is None:
            self._cluster = await Cluster.connect(self.journal)
        return self._cluster
