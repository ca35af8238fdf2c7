"""These tests need vLLM, and so an environment of their own: `make check-vllm`."""

import os
from pathlib import Path

# vLLM reads these as it is imported, and so do the processes that it starts.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    OMP_WAIT_POLICY="passive",
    PYTHONPATH=str(Path(__file__).parent),
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
