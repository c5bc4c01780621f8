"""Train a small neural network on several ranks, with no framework.

    python data_parallel.py
    pynccl run -n 4 data_parallel.py        (or mpirun, srun, torchrun)

Every rank has the whole network and a share of the samples. Backpropagation finishes the last
layer's gradients first. They are a dict of arrays, which one call sums over the ranks, on a
high-priority stream, while NumPy computes the next layer's. The sums stay on the device, where they
are scaled and subtracted from the weights. At the end, rank 0 trains by itself and compares.

The signals that flow backwards are float16, scaled up so that small ones do not vanish. If one
overflows on any rank, all ranks must skip the step and halve the scale, or their weights would
drift apart. A bool all-reduce decides that.
"""

import argparse
import itertools
import sys

import numpy as np

import pynccl

WIDTHS = (8, 32, 32, 1)
SAMPLES = 240
RATE = 0.05


def problem():
    """The samples and the first weights, the same on every rank."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(SAMPLES, WIDTHS[0]))
    targets = np.sin(inputs[:, :1]) + 0.5 * np.tanh(inputs[:, 1:2] - inputs[:, 2:3])
    weights = [
        {"matrix": random.normal(size=(m, n)) / m**0.5, "bias": np.zeros(n)}
        for m, n in itertools.pairwise(WIDTHS)
    ]
    return inputs, targets, weights


def forward(weights, inputs):
    """Each layer's input, and then the network's output."""
    values = [inputs]
    for layer in weights:
        sums = values[-1] @ layer["matrix"] + layer["bias"]
        values.append(sums if layer is weights[-1] else np.tanh(sums))
    return values


def backward(weights, values, targets, scale):
    """Yield each layer's number and its scaled gradients, from the last layer to the first."""
    signal = scale * (values[-1] - targets)
    for layer in reversed(range(len(weights))):
        signal = signal.astype(np.float16)
        yield layer, {"matrix": values[layer].T @ signal, "bias": signal.sum(0, float)}
        if layer:
            signal = (signal @ weights[layer]["matrix"].T) * (1 - values[layer] ** 2)


def convert(function, layer):
    return {name: function(array) for name, array in layer.items()}


def train(comm, steps):
    """Return the loss over all samples, and the number of steps that were skipped."""
    inputs, targets, weights = problem()
    inputs, targets = inputs[comm.rank :: comm.size], targets[comm.rank :: comm.size]
    on_device = [convert(pynccl.asarray, layer) for layer in weights]
    stream = pynccl.Stream(priority="high")
    scale, skipped = 2.0**18, 0

    for _ in range(steps):
        overflow, sums = False, {}
        with np.errstate(over="ignore", invalid="ignore"):
            for layer, gradients in backward(weights, forward(weights, inputs), targets, scale):
                with stream:  # both lines return at once
                    arrays = convert(pynccl.asarray, gradients)
                    sums[layer] = comm.all_reduce(arrays, out=arrays)
                overflow |= not np.isfinite(gradients["bias"]).all()

        if comm.all_reduce(overflow, "or"):
            scale, skipped = scale / 2, skipped + 1
            continue
        for layer, arrays in sums.items():
            for name, total in arrays.items():  # these return at once too
                total *= RATE / scale / SAMPLES
                on_device[layer][name] -= total
        weights = [convert(np.asarray, layer) for layer in on_device]  # for NumPy's next pass

    errors = forward(weights, inputs)[-1] - targets
    return comm.all_reduce(np.sum(errors**2)) / SAMPLES, skipped


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    with pynccl.init() as comm:
        loss, skipped = train(comm, steps)
        alone = comm.split(0 if comm.rank == 0 else None)
        if alone is None:
            return
        with alone:
            expected, _ = train(alone, steps)
        print(f"{comm.size} rank(s) on {comm.backend}: loss {loss:.9f}, {skipped} steps skipped")
        print(f"one process: loss {expected:.9f}")
    if not np.isclose(loss, expected, rtol=1e-6, atol=0):
        sys.exit("the losses differ")


if __name__ == "__main__":
    main()
