"""Finds the replicas behind a DNS name, with the system's resolver."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from fleet.provider import ProviderError
from fleet.providers.settings import UrlSettings
from fleet.providers.threads import in_thread

MOST_ADDRESSES = 1000
LOOK_UP_TIMEOUT_S = 5.0

# Any other error leaves it unknown whether the name has addresses of that family.
_NO_ADDRESS = {getattr(socket, name, None) for name in ("EAI_NONAME", "EAI_NODATA", "EAI_ADDRFAMILY")}


def host_of(entry: UrlSettings) -> str:
    return urlsplit(entry.url).hostname or ""


def at_addresses(entry: UrlSettings, addresses: Iterable[str]) -> list[UrlSettings]:
    """The entry once for each address, as if it had been listed so."""
    parts = urlsplit(entry.url)
    port = f":{parts.port}" if parts.port else ""
    hosts = (f"[{address}]" if ":" in address else address for address in addresses)
    return [entry.model_copy(update={"url": f"http://{host}{port}{parts.path}"}) for host in hosts]


def start_look_up(name: str) -> asyncio.Task[list[str]]:
    return asyncio.create_task(in_thread(lambda: _addresses_of(name)))


async def finish_look_up(name: str, look_up: asyncio.Task[list[str]]) -> list[str]:
    """Raises ProviderError unless there is an address. After a timeout, the look-up is still running."""
    if not (await asyncio.wait([look_up], timeout=LOOK_UP_TIMEOUT_S))[0]:
        raise ProviderError(f"the look-up of {name} got no answer in {LOOK_UP_TIMEOUT_S:g} s")
    return look_up.result()


class DnsWatcher:
    """Looks one name up again and again. After a failure, `addresses` keeps its last contents."""

    def __init__(self, name: str, poll_s: float, on_result: Callable[[], None]) -> None:
        self.addresses: list[str] = []
        self.problem: str | None = None
        self.tried = asyncio.Event()
        self.poll_s = poll_s
        self._name, self._on_result = name, on_result
        self._task = asyncio.create_task(self._follow())

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        look_up = start_look_up(self._name)
        try:
            while True:
                try:
                    self.addresses, self.problem = await finish_look_up(self._name, look_up), None
                except ProviderError as error:
                    self.problem = str(error)
                self.tried.set()
                self._on_result()
                if look_up.done():  # or else a resolver that hangs would get more and more threads
                    await asyncio.sleep(self.poll_s)
                    look_up = start_look_up(self._name)
        finally:
            look_up.cancel()


def _addresses_of(name: str) -> list[str]:
    """Of one family only, since nothing tells which IPv4 and IPv6 addresses are the same server's."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            answers = socket.getaddrinfo(name, None, family, socket.SOCK_STREAM)
        except OSError as error:
            if isinstance(error, socket.gaierror) and error.errno in _NO_ADDRESS:
                continue
            raise ProviderError(f"the look-up of {name} failed: {error.strerror or error}") from None
        found = {ipaddress.ip_address(answer[4][0]) for answer in answers}
        usable = [
            each for each in found if not (each.is_unspecified or (each.version == 6 and each.is_link_local))
        ]
        if len(usable) > MOST_ADDRESSES:
            raise ProviderError(f"{name} has {len(usable):,} addresses, and the limit is {MOST_ADDRESSES:,}")
        if usable:
            return [str(each) for each in sorted(usable, key=int)]
    raise ProviderError(f"{name} has no address")
