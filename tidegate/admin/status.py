"""The document at /api/status."""

import time
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fleet.gpus.status import gpu_status
from fleet.replica import Replica, State
from tidegate.admin.possible_actions import orders_about, possible_actions
from tidegate.admin.rollouts import rollout_status
from tidegate.peers.group import PeerGroup
from tidegate.problems.problem import headline
from tidegate.served_model import ServedModel
from tidegate.service import Service

VERSION = version("tidegate")


def status(service: Service) -> dict[str, Any]:
    peers, problems = service.peers, service.problems.open()
    ready = sum(len(served.pool.in_state(State.READY)) for served in service.models.values())
    return {
        "headline": asdict(headline(problems, len(service.gateway.models), ready)),
        "open_problems": [asdict(problem) for problem in problems],
        "version": VERSION,
        "started_at": service.started_at,
        "draining": service.gateway.listener.draining,
        "problems": [
            *filter(None, [service.state_file.problem]),
            *service.gpu_controller.problems().values(),
            *(peers.problems if peers else ()),
        ],
        "gateways": _gateways(peers) if peers and peers.active else [],
        "models": {name: _model(service, served) for name, served in service.models.items()},
        "gpus": gpu_status(service.gpu_controller),
        "unknown_gpu_nodes": service.gpu_controller.unknown_nodes(),
    }


def _gateways(peers: PeerGroup) -> list[dict[str, Any]]:
    leader, silent = peers.leader, peers.silent
    return [
        {"name": name, "leader": name == leader, "silent": name in silent}
        for name in sorted({peers.local.name, *peers.others, *silent})
    ]


def _model(service: Service, served: ServedModel) -> dict[str, Any]:
    pool, model, now = served.pool, served.model, time.monotonic()
    return {
        "role": pool.role,
        "desired": pool.desired,
        "queued": pool.demand.queued + pool.demand_elsewhere.queued,
        "queued_by_class": served.queued_by_class,
        "paused": pool.paused,
        "orders": orders_about(served),
        "rollout": rollout_status(served),
        "hosted": model.provider and model.provider.name,
        "scale": _scale(service, served) if served.provider else None,
        "problems": getattr(served.provider, "problems", []),
        "replicas": [_replica(service, served, replica, now) for replica in pool.replicas.values()],
    }


def _scale(service: Service, served: ServedModel) -> dict[str, Any]:
    limits = served.settings.scale.model_dump(include={"min", "max", "on_time"})
    return asdict(service.autoscaler.status(served.name)) | limits


def _replica(service: Service, served: ServedModel, replica: Replica, now: float) -> dict[str, Any]:
    kept_out = replica.state is State.READY and not served.pool.versions.may_serve(replica.version)
    return {
        "id": replica.id,
        "url": replica.url,
        "state": str(replica.state),
        "reason": f"its version, {replica.version}, gets no requests" if kept_out else replica.reason,
        "inflight": replica.inflight + replica.inflight_elsewhere,
        "units": round(replica.units + replica.units_elsewhere, 6),
        "restarts": replica.restarts,
        "slots": served.pool.slots(replica) * replica.traits.dp_ranks,
        "role": served.pool.role,
        "adapters": sorted(replica.adapters.paths),
        "dp_ranks": replica.traits.dp_ranks,
        "state_for_s": round(now - replica.since, 1),
        "version": replica.version,
        "node": replica.node,
        "gpus": list(replica.gpus),
        "workers": [asdict(worker) for worker in replica.workers],
        "gpu_type": replica.gpu_type or None,
        "prefill_tokens_per_s": replica.traits.prefill_tokens_per_s,
        "cache": asdict(served.model.kv_events.status(replica)),
        "orders": orders_about(served, replica),
        "actions": possible_actions(service, served, replica),
    }
