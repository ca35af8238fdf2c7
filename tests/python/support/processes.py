import os
import subprocess
import sys


def run_python(*arguments, **environment):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout
