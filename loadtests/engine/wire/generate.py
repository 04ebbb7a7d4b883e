"""/inference/v1/generate, which takes token ids and gives token ids."""

from msgspec.json import encode

from loadtests.engine.answers import TokenDelta, WholeChoice
from loadtests.engine.prompts import Json
from loadtests.engine.wire.base import Wire, error_body
from loadtests.engine.wire.openai import DONE


class GenerateWire(Wire):
    id_prefix = "generate-tokens-"

    def opening(self) -> bytes:
        return b""

    def event(self, index: int, delta: TokenDelta) -> bytes:
        return b"data: %b\n\n" % encode(self._response([self._choice(index, [delta])]))

    def closing(self) -> bytes:
        return DONE

    def failure(self, message: str) -> bytes:
        return b"data: %b\n\n%b" % (encode(error_body(500, message)), DONE)

    def whole(self, answers: list[WholeChoice]) -> Json:
        choices = [self._choice(index, answer.deltas) for index, answer in enumerate(answers)]
        return self._response(choices) | {"kv_transfer_params": self.kv_transfer_params}

    def _response(self, choices: list[Json]) -> Json:
        return {"request_id": self.id, "usage": None, "output_mode": "tokens", "choices": choices}

    def _choice(self, index: int, deltas: list[TokenDelta]) -> Json:
        ranks = [
            [
                {"token_id": token, "logprob": logprob, "rank": rank}
                for rank, (token, logprob) in enumerate(ranked, 1)
            ]
            for ranked in (delta.logprobs for delta in deltas)
            if ranked
        ]
        return {
            "index": index,
            "finish_reason": deltas[-1].finish_reason,
            "stop_reason": deltas[-1].stop_reason,
            "token_ids": [delta.token for delta in deltas if delta.token is not None],
            "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in ranks]} if ranks else None,
        }
