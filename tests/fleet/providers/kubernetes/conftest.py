import asyncio
import time

import pytest

from autoscaler.driver import Autoscaler
from autoscaler.settings import ScaleSettings
from fleet.endpoint import Endpoint
from fleet.gpus.controller import GpuController
from fleet.gpus.layout import WatchedModel
from fleet.gpus.settings import GpuHealthSettings
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.providers.command.gpus import GpuAllocator
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.provider import KubernetesProvider
from fleet.providers.settings import KubernetesSettings
from fleet.state_store import StateStore
from gpu_health.verdict import Action, Finding, Gpu, Layer, Report
from liveness.driver import LivenessDriver
from liveness.settings import LivenessSettings
from tests.cluster.rig import NODES, kubelet, namespace, plane  # noqa: F401
from tests.fleet.providers.kubernetes.workloads import Site


@pytest.fixture
def site(plane, kubelet, namespace, tmp_path):  # noqa: F811
    return Site(plane, kubelet, namespace, tmp_path)


@pytest.fixture
async def connect(site):
    """A gateway's connection, with only the rights that the manual lists."""
    clusters = []

    async def connect(account="tidegate", port=None):
        clusters.append(await Cluster.connect(Journal(), site.kubeconfig(account, port)))
        return clusters[-1]

    await site.grant_rights()
    yield connect
    for cluster in clusters:
        cluster.close()


@pytest.fixture
async def provide(connect):
    providers = []

    async def provide(cluster=None, leading=lambda: True, rollout=lambda pool: None, **settings):
        cluster = cluster or await connect()
        pool = Pool("sim", Endpoint("sim"), cluster.journal)
        rollout(pool)
        settings = KubernetesSettings(**settings or {"deployment": "model"})
        providers.append(KubernetesProvider(pool, settings, cluster, leading))
        await providers[-1].open()
        return pool, providers[-1]

    yield provide
    for provider in providers:
        await provider.close(keep_replicas=False)


@pytest.fixture
async def background(connect):
    tasks = []

    def background(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield background
    for task in reversed(tasks):
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()


@pytest.fixture
def control(site, connect, provide, background):
    """Gives the pool, and a set to which the test adds the nodes whose first GPU is faulty."""

    async def control(scale, kind="deployment", **settings):
        cluster, store, faulty = await connect(), StateStore(), set()
        pool, provider = await provide(cluster, **{kind: "model"})
        pool.journal.readers.append(lambda event: print(event.kind, event.replica, event.reason))
        autoscaler = Autoscaler(store)
        autoscaler.add(pool, provider, ScaleSettings(**scale))
        controller = GpuController(
            GpuHealthSettings(**settings),
            pool.journal,
            store,
            GpuAllocator(),
            lambda: asyncio.sleep(0, cluster),
        )
        controller.models["sim"] = WatchedModel(pool, provider, "kubernetes", lambda: False)

        async def read(agent):
            [name] = (name for name, each in controller.agents.nodes.items() if each is agent)
            gpus = tuple(Gpu(index, f"GPU-{name}-{index}") for index in range(NODES[name]))
            fault = Finding(gpus[0].uuid, "xid", Action.REBOOT, Layer.GPU, "Xid 79", time=time.time())
            agent.report, agent.error = Report((fault,) if name in faulty else (), gpus), None

        controller.agents.read = read
        background(LivenessDriver(pool, provider, LivenessSettings(), store).run())
        background(autoscaler.run())
        background(controller.run())
        return pool, faulty

    return control
