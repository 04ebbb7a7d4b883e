"""Whether the kubelet would kill a healthy replica, going by its container's probes."""

from fleet.providers.kubernetes.cluster import Json
from tidegate.doctor.finding import Check, Result

_BLOCKED_S = 120  # vLLM's API loop can block for 40 s on a heavy request, and such requests come in runs
_LOADING_S = 600
_INFERENCE = ("/v1/completions", "/v1/chat", "generate")
_REMOVE = "Remove the livenessProbe: Tidegate finds hangs itself."


def judge_probes(container: Json) -> list[Check]:
    liveness, startup = container.get("livenessProbe"), container.get("startupProbe")
    findings = [_judge_liveness(liveness)] if liveness else []
    if first := startup or liveness:
        outage_s = first.get("initialDelaySeconds", 0) + _tolerated_outage_s(first)
        if outage_s < _LOADING_S:
            evidence = f"the kubelet kills it if it has not loaded {outage_s} s after its start"
            remedy = "Give it a startupProbe with `periodSeconds: 10` and `failureThreshold: 180`."
            findings.append(Check("kubelet", Result.WARNING, evidence, remedy))
    faults = [finding for finding in findings if finding.result is not Result.OK]
    return faults or [Check("kubelet", Result.OK, "no probe of the kubelet's would kill it under load")]


def judge_worker_probes(container: Json) -> list[Check]:
    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    over_http = [name for name in probes if "httpGet" in container.get(name, {})]
    evidence = f"its workers have an HTTP {' and '.join(over_http)}, which a headless worker never passes"
    remedy = "Put the probes in a `leaderTemplate`, and give the `workerTemplate` none."
    return [Check("kubelet", Result.WARNING, evidence, remedy)] if over_http else []


def _judge_liveness(probe: Json) -> Check:
    asks = " ".join([probe.get("httpGet", {}).get("path", ""), *probe.get("exec", {}).get("command", ())])
    if any(word in asks for word in _INFERENCE):
        evidence = "its livenessProbe waits for the engine, so a long prefill or a queue gets it killed"
        return Check("kubelet", Result.PROBLEM, evidence, _REMOVE)
    # The kernel accepts a TCP connection even while the process is blocked.
    if "tcpSocket" not in probe and (outage_s := _tolerated_outage_s(probe)) < _BLOCKED_S:
        evidence = (
            f"its livenessProbe kills it after {outage_s} s with no answer, "
            "and one heavy request can block a healthy vLLM's API for 40 s"
        )
        remedy = f"{_REMOVE} Or set `periodSeconds: 10`, `timeoutSeconds: 10` and `failureThreshold: 30`."
        return Check("kubelet", Result.PROBLEM, evidence, remedy)
    return Check("kubelet", Result.OK, "its livenessProbe allows a long enough pause")


def _tolerated_outage_s(probe: Json) -> int:
    """The shortest outage that fails it. Its first failure may come at once."""
    period_s, timeout_s = probe.get("periodSeconds", 10), probe.get("timeoutSeconds", 1)
    return int((probe.get("failureThreshold", 3) - 1) * max(period_s, timeout_s) + timeout_s)
