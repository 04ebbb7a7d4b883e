"""Finds the model that a request names, and lists the models for `GET /v1/models`."""

import time

from gateway.errors import GatewayError
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.resources import reply_json
from gateway.tenants import Tenant


class ModelCatalog:
    def __init__(self, models: dict[str, Model]) -> None:
        self._models = models
        self._aliases: dict[str, str] = {}  # the model of each alias and configured adapter
        self._started_at = int(time.time())

    def index_aliases(self) -> None:
        """Call when the models or their settings have changed."""
        self._aliases = {
            alias: name
            for name, model in self._models.items()
            for alias in (*model.settings.aliases, *model.settings.adapters)
        }

    def find(self, name: str | None, tenant: Tenant) -> Model:
        if not name:  # vLLM has one model, so it lets a request leave the name out
            allowed = self._allowed(tenant)
            if len(allowed) != 1:
                raise GatewayError(400, "missing_model", "Name a `model`. GET /v1/models lists them.")
            return allowed[0]
        model = self.owner_of(name)
        if model is None and self._listers_of(name):
            message = f"Several models have an adapter {name!r}. The config must name one, in `adapters`."
            raise GatewayError(404, "model_not_found", message)
        if model is None:
            known = ", ".join(list(self._names_for(tenant))[:20])
            raise GatewayError(
                404, "model_not_found", f"The model {name[:200]!r} does not exist. The models are: {known}."
            )
        tenant.require_model(_name_for_rights(name, model))
        return model

    def owner_of(self, name: str) -> Model | None:
        """The config's names come before those of adapters that were discovered."""
        model = self._models.get(name) or self._models.get(self._aliases.get(name, ""))
        if model is not None:
            return model
        listers = self._listers_of(name)
        return listers[0] if len(listers) == 1 else None

    async def describe(self, exchange: Exchange, tenant: Tenant, name: str) -> None:
        """One model, or with no name all that the tenant may use."""
        if name:
            reply_json(exchange, self._card(name, self.find(name, tenant)))
        else:
            cards = [self._card(name, model) for name, model in self._names_for(tenant).items()]
            reply_json(exchange, {"object": "list", "data": cards})

    def _listers_of(self, adapter: str) -> list[Model]:
        return [model for model in self._models.values() if adapter in model.adapters.names]

    def _names_for(self, tenant: Tenant) -> dict[str, Model]:
        return {
            name: model
            for model in self._models.values()
            for name in model.names
            if tenant.may_use(_name_for_rights(name, model)) and self.owner_of(name) is model
        }

    def _allowed(self, tenant: Tenant) -> list[Model]:
        return [model for name, model in self._models.items() if tenant.may_use(name)]

    def _card(self, name: str, model: Model) -> dict[str, object]:
        traits = [replica.traits for replica in model.pool.replicas.values()]
        roots = [each.model_root for each in traits if each.model_root]
        parents = [each.model_parent for each in traits if each.model_parent]
        if name in model.adapters.names:
            roots, parents = [name], [model.name]
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "tidegate",
            "root": roots[0] if roots else model.name,
            "parent": parents[0] if parents else None,
            "max_model_len": min([each.max_model_len for each in traits if each.max_model_len], default=None),
        }


def _name_for_rights(name: str, model: Model) -> str:
    """An adapter has rights of its own. An alias has its model's."""
    return name if name in model.adapters.names else model.name
