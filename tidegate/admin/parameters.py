"""What several routes take from a request, and how they refuse a wrong value."""

import time
from typing import Annotated

from fastapi import HTTPException, Query

from fleet.settings import parse_duration
from tidegate.config.model import pool_name
from tidegate.served_model import ServedModel
from tidegate.service import Service

Since = Annotated[str | None, Query(description="How far back, such as `1h` or `7d`.")]
OnlyModel = Annotated[str | None, Query(description="Only this model's.")]


def epoch_of(since: str | None) -> float:
    try:
        return 0.0 if since is None else max(0.0, time.time() - parse_duration(since))
    except ValueError as error:
        raise HTTPException(400, f"since: {error}.") from None


def models_named(service: Service, name: str | None) -> list[ServedModel]:
    """That one, or with no name, all."""
    models = service.models
    if name is None:
        return list(models.values())
    if name not in models:
        raise HTTPException(404, f"There is no model {name!r}. The models are: {', '.join(models)}.")
    return [models[name]]


def pools_named(service: Service, name: str | None) -> list[ServedModel]:
    """A model's name stands for its prefill replicas too."""
    prefill = service.models.get(pool_name(name, "prefill")) if name else None
    return models_named(service, name) + ([prefill] if prefill else [])
