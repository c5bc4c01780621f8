"""Real PyTorch and JAX, which live in an environment of their own."""

import os
import subprocess
from pathlib import Path

import pytest
from harness.worlds import ROOT

PYTHON = ROOT / ".venv-frameworks" / "bin" / "python"


@pytest.mark.slow
@pytest.mark.deadline(180)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_round_trips_on_the_cpu_make_no_copy(framework):
    if not any(PYTHON.parents[1].glob(f"lib/*/site-packages/{framework}")):
        pytest.skip(f"needs {framework}: make .venv-frameworks/ready")
    command = [PYTHON, Path(__file__).with_name("frameworks.py"), framework]
    environment = os.environ | {"PYNCCL_BACKEND": "host", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
