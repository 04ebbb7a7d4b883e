import pytest

from fleet.endpoint import Endpoint
from fleet.journal import Journal
from fleet.pool import Pool
from fleet.provider import ProviderError
from fleet.providers.settings import UrlSettings
from fleet.providers.urls import UrlsProvider
from fleet.replica import State
from tests.fleet.waiting import until

A, B, C = (UrlSettings(url=f"http://{host}:1") for host in "abc")


@pytest.fixture
def pool():
    return Pool("m", Endpoint("m"), Journal())


@pytest.fixture
async def provider(pool):
    provider = UrlsProvider(pool, [A, UrlSettings(url=B.url, capacity=2, max_num_seqs=8)], "v1")
    await provider.open()
    yield provider
    await provider.close(keep_replicas=False)


async def test_each_url_is_a_replica_that_is_not_ours_to_end(pool, provider):
    assert [(r.id, r.url, r.state, r.capacity, pool.slots(r)) for r in pool.replicas.values()] == [
        ("a:1", "http://a:1", State.STARTING, 1, 255),
        ("b:1", "http://b:1", State.STARTING, 2, 7),
    ]
    assert pool.desired == 2 and not provider.manages
    with pytest.raises(ProviderError, match="listed by URL"):
        await provider.kill(pool.replicas["a:1"])


async def test_a_reload_keeps_what_stays_and_lets_what_goes_finish(pool, provider):
    a, b = pool.replicas.values()
    pool.move(a, State.READY, "answered", 0)
    b.inflight = 1
    provider.update([A, C], "v2")
    await until(lambda: b.state is State.DRAINING)
    assert list(pool.replicas) == ["a:1", "b:1", "c:1"]
    assert (a.state, a.version, b.version) == (State.READY, "v2", "v1")
    b.inflight = 0
    await until(lambda: list(pool.replicas) == ["a:1", "c:1"])


async def test_a_url_that_comes_back_while_draining_stays(pool, provider):
    a, b = pool.replicas.values()
    provider.update([A], "v1")
    provider.update([B], "v1")
    await until(lambda: a.id not in pool.replicas)
    assert pool.replicas == {"b:1": b} and b.state is State.STARTING
