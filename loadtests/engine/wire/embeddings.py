"""/v1/embeddings, which never streams."""

import base64
import random
from array import array
from zlib import crc32

from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.fake_model import fingerprint
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import Wire

_DIMENSIONS = 16


class EmbeddingsWire(Wire):
    id_prefix = "embd-"

    def opening(self) -> bytes:
        return b""

    def event(self, index: int, delta: TokenDelta) -> bytes:
        return b""

    def closing(self) -> bytes:
        return b""

    def failure(self, message: str) -> None:
        return None

    def whole(self, answers: list[WholeChoice]) -> Json:
        data = [
            {"index": index, "object": "embedding", "embedding": self._vector(answer.prompt_token_ids)}
            for index, answer in enumerate(answers)
        ]
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.model,
            "data": data,
            "usage": {**usage, "completion_tokens": 0, "prompt_tokens_details": None},
        }

    def _vector(self, prompt: list[int]) -> list[float] | str:
        adapter = self.params.adapter
        rng = random.Random(fingerprint(prompt, crc32(adapter.path.encode()) if adapter else 0))
        vector = array("f", (rng.gauss(0, _DIMENSIONS**-0.5) for _ in range(_DIMENSIONS)))
        if self.params.body.get("encoding_format") == "base64":
            return base64.b64encode(vector).decode()
        return vector.tolist()
