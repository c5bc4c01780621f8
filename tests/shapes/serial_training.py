"""The PyTorch or JAX example under a launcher, against a loop without pynccl."""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]


def losses_on(ranks, *arguments):
    command = [sys.executable, "-m", "pynccl", "run", "-n", str(ranks), *map(str, arguments)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    return [float(each) for each in re.findall(r"loss (\S+)", printed)]


def check_torch(script, example):
    import torch

    with tempfile.TemporaryDirectory() as folder:
        options = "--checkpoint", Path(folder) / "model.pt"
        found = losses_on(3, script, "--steps", 12, *options)
        found += losses_on(2, script, "--steps", 30, *options)
        saved = torch.load(options[1])["model"]

    torch.manual_seed(0)
    model, losses, norms = example["Model"](), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(30):
        words, targets = example["batch"](step)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(words), targets)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), example["LARGEST_NORM"]))
        optimizer.step()
        losses.append(loss.item())
    assert min(norms) < example["LARGEST_NORM"] < max(norms)
    torch.testing.assert_close(saved, model.state_dict(), rtol=1e-4, atol=1e-5)
    return found, losses


def check_jax(script, example):
    import jax

    network, losses = example["new_network"](0), []
    for _ in range(example["STEPS"]):
        loss, gradients = example["loss_and_gradients"](network, *example["samples"]())
        network = jax.tree.map(lambda w, g: w - example["RATE"] * g, network, gradients)
        losses.append(float(loss))
    return losses_on(2, script), losses


if __name__ == "__main__":
    script = ROOT / "examples" / f"train_{sys.argv[1]}.py"
    check = {"torch": check_torch, "jax": check_jax}[sys.argv[1]]
    found, expected = check(script, runpy.run_path(str(script)))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-6)
    assert expected[-1] < expected[0] / 4
