import logging

from tests.fleet.waiting import until
from tidegate.config.schema import LogSettings
from tidegate.logs import RequestLog


async def test_a_flood_of_refusals_is_logged_in_part_and_counted(caplog):
    caplog.set_level(logging.INFO, "tidegate")
    requests = RequestLog(LogSettings)
    assert not requests.wants(troubled=False)
    assert sum(requests.wants(troubled=True) for _ in range(1000)) == 50
    await until(lambda: "950 more requests" in caplog.text)
    assert requests.wants(troubled=True)
