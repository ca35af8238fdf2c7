"""The command that users run. Unlike the other tests, it starts the engine in a process of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from pretrained import model_folder
from processes import run_python


def answer(port, method, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse().read()


def wait_for(server, port):
    while server.poll() is None:
        try:
            return answer(port, "GET", "/health")
        except OSError:
            time.sleep(1)
    raise AssertionError("the server has ended")


def test_vllm_serve():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")]
    command += ["--attention-backend=ONCHIP", "--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    command += ["--enforce-eager", "--max-model-len=256", f"--kv-cache-memory-bytes={1 << 27}"]
    command += ['--compilation-config={"custom_ops": ["none"]}']
    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            wait_for(server, port)
            request = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
            assert json.loads(answer(port, "POST", "/v1/completions", request))["choices"][0]["text"] == " Paris."
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


def test_the_plugin_only_adds_its_name_until_it_is_chosen():
    program = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
print(AttentionBackendEnum["ONCHIP"].name, "onchip.integrations.vllm._backend" in sys.modules)
"""
    assert run_python("-c", program).split()[-2:] == ["ONCHIP", "False"]
