"""These tests need vLLM, and so an environment of their own: `make check-vllm`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

# vLLM reads these as it is imported, and so do the processes that it starts.
os.environ.update(
    OMP_WAIT_POLICY="passive",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
WITH_GPU = dict(os.environ)
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", PYTHONPATH=str(Path(__file__).parent))


@pytest.fixture(scope="session")
def gpu_environment():
    """The variables for a process that runs vLLM on the GPU, which this one cannot see."""
    if WITH_GPU.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    if set(subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()) != {"9.0"}:
        pytest.skip("needs Hopper, as vLLM's FlashAttention 3 does")
    # Naming the plugins leaves out cpu_platform. FlashInfer would compile its sampler with nvcc.
    return WITH_GPU | {"VLLM_PLUGINS": "onchip", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
