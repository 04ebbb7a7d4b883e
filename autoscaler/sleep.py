"""vLLM's sleep mode: the weights move to host memory, from where they return in seconds."""

import httpx

from fleet.endpoint import Endpoint, cached_tls
from fleet.provider import ProviderError

_TIMEOUT_S = 120.0


async def put_to_sleep(url: str, endpoint: Endpoint) -> None:
    await _post(url, "/sleep?level=1", endpoint)


async def wake(url: str, endpoint: Endpoint) -> None:
    await _post(url, "/wake_up", endpoint)


async def _post(url: str, route: str, endpoint: Endpoint) -> None:
    try:
        verify = cached_tls(endpoint) if url.startswith("https:") else False  # loading CAs stalls the loop
        async with httpx.AsyncClient(verify=verify, timeout=_TIMEOUT_S, trust_env=False) as client:
            response = await client.post(url.rstrip("/") + route, headers=endpoint.headers())
    except (httpx.HTTPError, OSError) as error:
        raise ProviderError(f"POST {route} failed: {error!r}") from error
    if response.status_code == httpx.codes.NOT_FOUND:
        raise ProviderError(
            f"it has no {route}: start vLLM with --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1"
        )
    if not response.is_success:
        raise ProviderError(f"POST {route} was answered with {response.status_code}")
