"""Tenants: their API keys, permissions, quotas and usage."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from gateway.errors import GatewayError
from gateway.quota import Quota
from gateway.rate_limits import RateLimits
from gateway.routing.reservation import INTERACTIVE, PRIORITIES
from gateway.settings import TenantSettings
from model_units.estimate import TokenEstimator

ANONYMOUS = "anonymous"


def hash_key(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()


@dataclass(slots=True)
class TenantUsage:
    """One tenant's use of one model since the gateway started."""

    estimator: TokenEstimator
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    units: float = 0.0


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    models: frozenset[str] | None = None
    best_priority: int = INTERACTIVE
    weight: float = 1.0
    quota: Quota | None = None
    rate_limits: RateLimits | None = None
    accounts: dict[str, TenantUsage] = field(default_factory=dict)

    def buckets(self) -> dict[str, Quota]:
        """By names that all gateways agree on. No tenant's name has a control character."""
        named = {self.name: self.quota}
        if (limits := self.rate_limits) is not None:
            named |= {f"{self.name}\nrequests": limits.requests, f"{self.name}\ntokens": limits.tokens}
        return {name: bucket for name, bucket in named.items() if bucket is not None}

    def require_model(self, model: str) -> None:
        if not self.may_use(model):
            raise GatewayError(403, "model_not_allowed", f"This key may not use the model {model!r}.")

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


def _resized(bucket: Quota | None, per_minute: float | int | None) -> Quota | None:
    if per_minute is None:
        return None
    bucket = bucket or Quota(0.0)
    bucket.units_per_minute = float(per_minute)
    return bucket


class Tenants:
    def __init__(self, settings: Mapping[str, TenantSettings]) -> None:
        self.by_name: dict[str, Tenant] = {}
        self.current: dict[str, Tenant] = {}  # without those that a reload has removed
        self._by_digest: dict[bytes, tuple[bytes, Tenant]] = {}
        self.generation = 0  # rises with each change of settings
        self.configure(settings)

    def configure(self, settings: Mapping[str, TenantSettings]) -> None:
        """Tenants keep their usage, and what they have spent, through a change of settings."""
        self._by_digest = {}
        self.generation += 1
        for name, given in settings.items():
            tenant = self.by_name.setdefault(name, Tenant(name))
            tenant.models = None if given.models is None else frozenset(given.models)
            tenant.best_priority, tenant.weight = PRIORITIES[given.priority], given.weight
            tenant.quota = _resized(tenant.quota, given.quota)
            before = tenant.rate_limits or RateLimits(None, None)
            requests = _resized(before.requests, given.requests_per_minute)
            tokens = _resized(before.tokens, given.tokens_per_minute)
            tenant.rate_limits = RateLimits(requests, tokens) if requests or tokens else None
            for key in given.keys:
                digest = bytes.fromhex(key.removeprefix("sha256:"))
                self._by_digest[digest[:16]] = (digest, tenant)
        if not settings:
            self.by_name.setdefault(ANONYMOUS, Tenant(ANONYMOUS))
        self.current = {name: self.by_name[name] for name in list(settings) or [ANONYMOUS]}

    def authenticate(self, headers: Mapping[bytes, bytes]) -> Tenant:
        if not self._by_digest:
            return self.by_name[ANONYMOUS]
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = [key for key in (scheme.lower() == b"bearer" and bearer, headers.get(b"x-api-key")) if key]
        for key in keys:
            # The look-up's timing depends on a hash, which tells a guesser nothing about any key.
            digest = hashlib.sha256(key.strip()).digest()
            known = self._by_digest.get(digest[:16])
            if known is not None and hmac.compare_digest(known[0], digest):
                return known[1]
        if keys:
            raise GatewayError(401, "invalid_api_key", "The API key is not one that this gateway knows.")
        raise GatewayError(
            401, "missing_api_key", "Send an API key, as `Authorization: Bearer KEY` or `x-api-key`."
        )
