"""These tests need SGLang, and so an environment of their own: `make check-sglang`."""

import os
import sys
from pathlib import Path

# SGLang reads these as it is imported, and so do the processes that it starts.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    OMP_WAIT_POLICY="passive",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
sys.path.append(str(Path(__file__).with_name("placeholders")))
