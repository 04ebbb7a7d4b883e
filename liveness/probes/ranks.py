"""Learns how many data-parallel ranks a replica has, and whether a request can name one."""

from collections.abc import Awaitable, Callable

from fleet.endpoint import Engine
from liveness.health_state import ProbeOutcome
from liveness.probes.client import ProbeReply
from liveness.probes.progress import read_progress
from model_units.metrics_page import MOST_DP_RANKS

_CONCLUSIVE = (ProbeOutcome.ANSWERED, ProbeOutcome.REJECTED)


async def find_ranks(
    engine: Engine,
    page: ProbeReply,
    get: Callable[[str], Awaitable[ProbeReply]],
    probe: Callable[[int | str], Awaitable[ProbeReply]],
) -> tuple[int, bool] | None:
    """`page` is its metrics, and `probe` names a rank in the header. None says that a reply was missing.

    A server that reads the header refuses a rank that cannot exist. Pooling routes and older servers do
    not read it. Some SGLang versions do not check a number's range, so SGLang is sent a word.
    """
    if page.outcome not in _CONCLUSIVE:
        return None
    on_page = ranks = len(read_progress(page.body))
    if engine == "sglang" and b'dp_rank="' in page.body:  # its page has only the ranks of its first node
        info = await get("/server_info")
        if info.outcome not in _CONCLUSIVE:
            return None
        states = info.json().get("internal_states")
        if not isinstance(states, list):
            return max(1, on_page), False
        ranks = min(len(states), MOST_DP_RANKS)
    if ranks < 2:
        return 1, False
    reply = await probe("none" if engine == "sglang" else 2**20)
    if reply.outcome not in _CONCLUSIVE:
        return None
    return (ranks, True) if reply.outcome is ProbeOutcome.REJECTED else (max(1, on_page), False)
