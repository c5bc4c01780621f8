"""Real PyTorch and JAX, which live in an environment of their own."""

import os
import subprocess

import pytest
from harness.worlds import ROOT

PYTHON = ROOT / ".venv-frameworks" / "bin" / "python"


def run(script, framework, *more):
    if not any(PYTHON.parents[1].glob(f"lib/*/site-packages/{framework}")):
        pytest.skip(f"needs {framework}: make .venv-frameworks/ready")
    command = [PYTHON, ROOT / "tests" / script, framework, *more]
    environment = os.environ | {"PYNCCL_BACKEND": "host", "JAX_PLATFORMS": "cpu"}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.deadline(180)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_round_trips_on_the_cpu_make_no_copy(framework):
    run("streams/frameworks.py", framework)


@pytest.mark.slow
@pytest.mark.deadline(180)
def test_classes_that_are_registered_with_jax_are_trees():
    run("shapes/jax_trees.py", "jax")


@pytest.mark.slow
@pytest.mark.deadline(180)
def test_a_late_peer_inside_torch_compile_and_the_memory_of_tensors_in_objects():
    run("streams/frameworks.py", "torch", "in processes")


@pytest.mark.slow
@pytest.mark.deadline(180)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_its_example_trains_as_one_process_does(framework):
    run("shapes/serial_training.py", framework)
