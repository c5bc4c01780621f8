"""examples/data_parallel.py reaches the loss of a plain NumPy loop."""

import os
import runpy
import subprocess

import numpy as np
import pytest
from harness.worlds import ON_GPU, ROOT, Place
from streams.support import controls, standin_only

EXAMPLE = str(ROOT / "examples" / "data_parallel.py")
STEPS = 30


def serial_losses(example):
    """Training without pynccl. Returns the loss before and after, and the steps skipped."""
    inputs, targets, weights = example["problem"]()
    forward, scale, skipped = example["forward"], 2.0**18, 0
    first = np.mean((forward(weights, inputs)[-1] - targets) ** 2)
    for _ in range(STEPS):
        with np.errstate(all="ignore"):
            gradients = dict(example["backward"](weights, forward(weights, inputs), targets, scale))
        flat = {(layer, name): x for layer in gradients for name, x in gradients[layer].items()}
        if not all(np.isfinite(gradient).all() for gradient in flat.values()):
            scale, skipped = scale / 2, skipped + 1
            continue
        for (layer, name), gradient in flat.items():
            weights[layer][name] -= example["RATE"] * gradient / scale / len(inputs)
    return first, np.mean((forward(weights, inputs)[-1] - targets) ** 2), skipped


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2, 3))
def test_training_on_several_ranks_reaches_the_same_loss(comm):
    example = runpy.run_path(EXAMPLE)
    loss, skipped = example["train"](comm, STEPS)
    first, last, expected_skips = serial_losses(example)
    assert loss == pytest.approx(last, rel=1e-9) and last < first / 2
    assert 0 < skipped == expected_skips


@standin_only(sizes=(2,))
def test_the_gradients_stay_on_the_device(comm):
    """A step takes its gradients up, and brings only the new weights down."""
    example, before = runpy.run_path(EXAMPLE), controls().usage()
    example["train"](comm, STEPS)
    after = controls().usage()
    model = sum(x.nbytes for layer in example["problem"]()[2] for x in layer.values())
    assert after.bytes_to_device - before.bytes_to_device < (STEPS + 2) * model
    assert after.bytes_to_host - before.bytes_to_host < STEPS * model


@pytest.mark.slow
def test_the_script_runs_under_a_launcher():
    place = Place("nccl" if ON_GPU else "host", 2)
    command = [*place.launcher(), EXAMPLE, "--steps", "10"]
    printed = subprocess.check_output(command, env=os.environ | place.environment(), text=True)
    losses = [line.split("loss ")[1][:10] for line in printed.splitlines() if "loss " in line]
    assert len(losses) == 2 and losses[0] == losses[1]
