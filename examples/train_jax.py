"""Train a small JAX network, a tree of dataclasses, on several ranks.

    pynccl run -n 2 train_jax.py        (with PYNCCL_BACKEND=host if JAX cannot use your GPUs)

Every rank has the whole network and a share of the samples. A call takes the tree as it is, and
returns one of the same classes with JAX's arrays. It stands between two compiled functions, since
`jax.jit` cannot trace it.
"""

import dataclasses

import jax
import jax.numpy as jnp

import pynccl

SAMPLES, STEPS, RATE = 120, 40, 0.2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    matrix: jax.Array
    bias: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    hidden: Layer
    head: Layer


def new_network(seed):
    first, second = jax.random.normal(jax.random.key(seed), (2, 4, 16)) / 4
    return Network(Layer(first, jnp.zeros(16)), Layer(second[0], jnp.zeros(())))


def samples():
    inputs = jax.random.normal(jax.random.key(100), (SAMPLES, 4))
    return inputs, jnp.sin(inputs[:, 0]) - inputs[:, 1] / 2


def loss_of(network, inputs, targets):
    """These samples' part of the mean squared error, so that shares may differ in size."""
    hidden = jnp.tanh(inputs @ network.hidden.matrix + network.hidden.bias)
    return jnp.sum((hidden @ network.head.matrix + network.head.bias - targets) ** 2) / SAMPLES


loss_and_gradients = jax.jit(jax.value_and_grad(loss_of))


@jax.jit
def descend(network, gradients):
    return jax.tree.map(lambda weight, gradient: weight - RATE * gradient, network, gradients)


def train(comm):
    network = comm.broadcast(new_network(seed=comm.rank))
    inputs, targets = (each[comm.rank :: comm.size] for each in samples())
    for step in range(STEPS):
        loss, gradients = comm.all_reduce(pynccl.tree(loss_and_gradients(network, inputs, targets)))
        network = descend(network, gradients)
        if comm.rank == 0:
            print(f"step {step}: loss {loss:.6f}")
    return network


if __name__ == "__main__":
    with pynccl.init() as comm:
        on_gpu = comm.device.kind == "cuda"
        with jax.default_device(jax.devices("gpu" if on_gpu else "cpu")[comm.device.index]):
            train(comm)
