"""GPU health probes for serving and training.

The names here are the whole Python API. Every module is private, and so is what a docstring calls private.
"""

from gpu_health.api import check, preflight
from gpu_health.training.guard import Guard, NonFiniteLoss
from gpu_health.verdict import Finding, Report, Verdict

__all__ = ["Finding", "Guard", "NonFiniteLoss", "Report", "Verdict", "check", "preflight"]
