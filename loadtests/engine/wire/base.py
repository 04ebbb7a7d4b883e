"""What every API's responses have in common."""

import random
import time
from abc import ABC, abstractmethod

from msgspec.json import encode

from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.params import Params
from loadtests.engine.prompts import Json

FINGERPRINT = "vllm-0.32.0-simulated"
ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
_ERROR_TYPES = {400: "BadRequestError", 403: "PermissionDeniedError", 404: "NotFoundError"}


def new_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(64):016x}"


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "InternalServerError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def named_event(payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))


class Wire(ABC):
    """One response. A stream is `opening`, an `event` for each token, then `closing` or `failure`."""

    id_prefix = "chatcmpl-"

    def __init__(self, params: Params, model: str) -> None:
        self.params, self.model = params, model
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self.prompt_tokens = sum(map(len, params.prompts))
        self.cached_tokens = self.output_tokens = 0  # the engine keeps these up to date
        self.metrics: Json | None = None  # of a whole answer, with `--enable-per-request-metrics`
        self.kv_transfer_params: Json | None = None  # of a prefill for another replica

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def event(self, index: int, delta: TokenDelta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, message: str) -> bytes | None:
        """What follows an error in the engine, or None where the connection is just cut."""

    @abstractmethod
    def whole(self, answers: list[WholeChoice]) -> Json:
        """The response to a request that does not stream."""

    @staticmethod
    def error(status: int, message: str, param: str | None = None) -> Json:
        return error_body(status, message, param)
