"""Which data-parallel rank gets a sequence."""

from loadtests.engine import params, routes
from loadtests.engine.connection import HttpRequest
from loadtests.engine.core import EngineCore
from loadtests.engine.params import ApiError

_IGNORE_THE_HEADER = (params.RESPONSES, routes.EMBEDDINGS)


class EngineBalancer:
    def __init__(self, cores: list[EngineCore]) -> None:
        self._cores, self._start = cores, 0

    def named_by(self, request: HttpRequest) -> EngineCore | None:
        """The header counts this server's ranks from 0, whatever their global numbers."""
        if request.path in _IGNORE_THE_HEADER:
            return None
        try:
            rank = int(request.headers.get("x-data-parallel-rank", ""))
        except ValueError:
            return None
        if not 0 <= rank < len(self._cores):
            raise ApiError(f"data_parallel_rank {rank} is out of range [0, {len(self._cores)}).")
        return self._cores[rank]

    def least_loaded(self) -> EngineCore:
        """vLLM's own choice. Each search starts one rank later than the last, which settles ties."""
        start, self._start = self._start, (self._start + 1) % len(self._cores)
        return min(self._cores[start:] + self._cores[:start], key=_score)


def _score(core: EngineCore) -> float:
    kv_usage = core.batcher.kv_used_tokens / core.batcher.kv_tokens
    return core.in_flight + core.waiting * 6 * max(0.0, kv_usage - 0.5)
