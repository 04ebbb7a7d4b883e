import pytest

from tests.vllm.scripted import VENV, ScriptedVllm


@pytest.fixture(scope="session")
def vllm_installed(need):
    need((VENV / "bin/vllm").exists(), f"vLLM is not installed: run .ci/install-vllm {VENV}")


@pytest.fixture(scope="session")
def scripted_vllm(vllm_installed):
    with ScriptedVllm() as launcher:
        yield launcher
