"""The requests and replies of vLLM's NixlConnector."""

import msgspec
from msgspec import Raw

from gateway.apis.request import Edits, Request

_PATHS = (b"/v1/chat/completions", b"/v1/completions")
# These need the prompt's logits, use its blocks more than once, or make the prompt depend on `max_tokens`.
_NOT_TRANSFERRED = ("echo", "prompt_logprobs", "use_beam_search", "truncate_prompt_tokens")

ONE_TOKEN: Edits = {
    "max_tokens": 1,
    "max_completion_tokens": None,
    "min_tokens": None,
    "stream": False,
    "stream_options": None,
}
PREFILL_EDITS: Edits = {
    **ONE_TOKEN,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
}


class _RemoteBlocks(msgspec.Struct):
    """A decode replica's engine crashes on parameters that lack one of these."""

    do_remote_prefill: bool
    remote_block_ids: list[object]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: int


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: Raw


def can_transfer(request: Request) -> bool:
    asks_for_more = any(
        bytes(request.fields.get(name, b"null")) not in (b"null", b"false") for name in _NOT_TRANSFERRED
    )
    return request.route.path in _PATHS and not asks_for_more


def transfer_params(reply: bytes) -> Raw | None:
    """What the decode replica needs to fetch the blocks. It may be used once, and only within their lease.

    Nothing checks that: a decode replica that fetches freed blocks answers from another prompt's cache.
    """
    try:
        params = msgspec.json.decode(reply, type=_PrefillReply).kv_transfer_params
        blocks = msgspec.json.decode(params, type=_RemoteBlocks)
    except (ValueError, RecursionError):
        return None
    return params.copy() if blocks.do_remote_prefill and blocks.remote_block_ids else None


def release_request(model: str, params: Raw) -> tuple[bytes, bytes]:
    """A path and a body that a decode replica refuses. It then has the prefill replica free the blocks."""
    body = {"model": model, "prompt": "x", "max_tokens": 0, "kv_transfer_params": params}
    return b"/v1/completions", msgspec.json.encode(body)
