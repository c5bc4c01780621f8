"""Classes that are registered with JAX. A script, for an environment that has it."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pynccl


@jax.tree_util.register_pytree_node_class
class Param:
    """Like that of Flax NNX, it also passes for an array."""

    def __init__(self, value, sharding):
        self.value, self.sharding = value, sharding

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value)

    def tree_flatten(self):
        return [self.value], self.sharding

    @classmethod
    def tree_unflatten(cls, sharding, children):
        return cls(*children, sharding)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    step: int
    params: object
    apply: object = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Unsorted(collections.UserDict):
    """JAX sees its children in their order of insertion."""

    def tree_flatten(self):
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, children):
        return cls(zip(keys, children, strict=True))


def main(comm):
    state = TrainState(3, {"kernel": Param(jnp.ones(2), "rows"), "bias": None}, print)
    got = comm.all_reduce(state)
    assert jax.tree.structure(got) == jax.tree.structure(state)
    assert (got.step, got.apply, got.params["kernel"].value.tolist()) == (6, print, [2, 2])
    assert comm.broadcast(state.params["kernel"]).sharding == "rows"
    items = [("a", 1), ("b", 10)]
    got = comm.all_reduce(Unsorted(items[::-1] if comm.rank else items))
    assert (type(got), dict(got)) == (Unsorted, {"a": 2, "b": 20})
    with pytest.raises(TypeError, match=r"x\.params\['f'\]: dtype object"):
        comm.all_reduce(TrainState(0, {"f": print}, None))


if __name__ == "__main__":
    pynccl.spawn(main, 2, threads=True)
