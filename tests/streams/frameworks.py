"""Round trips with PyTorch or JAX on the CPU. A script, for an environment that has them."""

import contextlib
import itertools
import pickle
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import pynccl

NAMES = ["bool", "uint8", "int16", "int32", "float16", "float32", "complex64"]
NAMES += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in NAMES}


def with_torch(comm):
    import torch

    for name, dtype in DTYPES.items():
        values = np.array([[0, 1, 2]], dtype)
        tensor = torch.tensor([[0, 1, 2]]).to(getattr(torch, name))
        x = pynccl.from_dlpack(tensor)
        back = torch.from_dlpack(x)
        assert (x.dtype, x.tolist()) == (dtype, values.tolist())
        assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
        assert back.data_ptr() == tensor.data_ptr()
        for got in (comm.all_reduce(tensor), comm.all_to_all_v(tensor.T, [1, 2])[0]):
            assert (type(got), got.dtype) == (torch.Tensor, tensor.dtype)
        assert got.tolist() == values.T[[[0, 0], [1, 2, 1, 2]][comm.rank]].tolist()
        assert comm.all_reduce(tensor, out=tensor) is tensor
        assert x.tolist() == back.tolist() == (values + values).tolist()

    comm.barrier()
    with pytest.MonkeyPatch.context() as patch:  # DLPack's table of C functions is enough
        if comm.rank == 0:  # the ranks are threads
            patch.setattr(torch.Tensor, "__dlpack__", None)
        comm.barrier()
        assert comm.all_reduce(torch.ones(2)).tolist() == [2, 2]
        comm.barrier()
    comm.barrier()
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    assert comm.all_reduce(frozen, out=frozen).tolist() == [2, 2]

    matrix = torch.arange(6.0).reshape(2, 3)
    comm.all_reduce(matrix[:, 1], out=matrix[:, 1])
    assert matrix.tolist() == [[0, 2, 2], [3, 8, 5]]
    assert comm.all_gather(matrix.T).tolist() == [matrix.T.tolist()] * 2

    ours = pynccl.ones(3, "f4")
    theirs = torch.from_dlpack(comm.all_reduce(ours, out=ours))
    theirs += 1
    assert ours.tolist() == [3] * 3

    conjugate = torch.tensor([1 + 2j]).conj()
    for lazy, remedy in [
        (torch.ones(2, requires_grad=True), "detach"),
        (conjugate, "conjugate"),
        (torch.ones(2).to_sparse(), "layout"),
        (torch.ones(2, device="meta"), "meta"),
        (conjugate.imag, "resolve_neg"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            comm.all_reduce(lazy)
    with pytest.raises(ValueError, match="overlap one another"):
        comm.all_reduce(torch.ones(3), out=torch.ones(1).expand(3))

    tensors_come_back(comm, torch)
    tensors_in_groups(comm, torch)


def tensors_come_back(comm, torch):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2) * comm.rank).sum().backward()
    model.weight.grad = comm.all_reduce(model.weight.grad)
    assert model.weight.grad.tolist() == [[1, 1], [1, 1]]
    model.load_state_dict(comm.broadcast(model.state_dict()))
    with torch.no_grad():
        both = comm.all_gather(model.bias)
        comm.all_reduce(pynccl.tree([*model.parameters()]), out=[*model.parameters()])
    assert (type(both), both.requires_grad) == (torch.Tensor, False)
    assert torch.equal(both[0] * 2, model.bias) and torch.equal(both[1] * 2, model.bias)
    assert comm.all_reduce(torch.tensor(3)).equal(torch.tensor(6))
    assert comm.all_gather(torch.ones(0, 3)).shape == (2, 0, 3)

    x = torch.ones(2, dtype=torch.bfloat16)
    for given, pick in [(x, lambda got: got), ({"x": x, "y": np.ones(1)}, lambda got: got["x"])]:
        repeat, x[:] = comm.prepare("all_reduce", given), 1
        first = pick(repeat())
        x += 1
        assert pick(repeat()) is first and first.equal(2 * x)
    rows, counts = comm.prepare("all_gather_v", x, recv_counts=[2, 2])()
    assert rows.equal(x.repeat(2)) and counts.tolist() == [2, 2]


def tensors_in_groups(comm, torch):
    x = torch.ones(2)
    repeat = comm.prepare("all_reduce", x)
    readers = [repr, sum, np.asarray, torch.from_dlpack, pickle.dumps, comm.all_reduce, x.add]
    readers += [lambda y: torch.cat([x, y]), lambda y: y.data, lambda y: torch.add(x, other=y)]
    with pynccl.group():
        results = comm.all_reduce({"x": x})["x"], repeat()
        for got, read in itertools.product(results, readers):
            assert (got.shape, got.dtype, len(got)) == ((2,), x.dtype, 2)
            with pytest.raises(ValueError, match="after the `with` block"):
                read(got)
    assert [(type(got), vars(got), got.tolist()) for got in results] == [
        (torch.Tensor, {}, [2, 2])
    ] * 2

    time.sleep(0.1 * comm.rank)
    with pynccl.group(wait=False):
        first = comm.all_reduce(x)
    with pynccl.group(wait=False):
        second = comm.all_reduce(first)
    assert (second + 1).tolist() == [5, 5] and type(second) is torch.Tensor
    with contextlib.suppress(KeyError), pynccl.group():
        never = comm.all_reduce(x)
        raise KeyError
    with pytest.raises(pynccl.Error, match="no results"):
        never.sum()


def with_jax(comm):
    import jax
    import jax.numpy as jnp

    for dtype in DTYPES.values():
        values = np.array([[0, 1, 2]], dtype)
        theirs = jnp.asarray(values)
        x = pynccl.from_dlpack(theirs)
        assert (x.dtype, x._buffer.address) == (dtype, theirs.unsafe_buffer_pointer())
        got = comm.all_reduce(theirs)
        assert isinstance(got, jax.Array) and got.dtype == dtype
        assert got.tolist() == (values + values).tolist()

        result = comm.all_reduce(x)
        back = jnp.from_dlpack(result)
        assert (back.dtype, back.unsafe_buffer_pointer()) == (dtype, result._buffer.address)
        assert np.asarray(back).tolist() == (values + values).tolist()

        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(values, out=theirs)
        with pytest.raises(ValueError, match="read-only"):
            x.fill(0)

    second = jax.device_put(jnp.ones(2), jax.devices()[1])
    assert comm.all_gather_v(second)[0].device == comm.all_reduce(second).device == second.device
    repeat = comm.prepare("all_reduce", {"x": second})
    results = [repeat()["x"], repeat()["x"]]
    assert len({each.unsafe_buffer_pointer() for each in results}) == 2

    import jax.experimental

    jitted = jax.jit(
        lambda x: 3 * jax.experimental.io_callback(comm.all_reduce, x, x, ordered=True)
    )
    assert jitted(jnp.ones(2)).tolist() == [6, 6]
    assert comm.all_reduce({"w": [jnp.ones(1)], "b": jnp.ones(())})["w"][0].tolist() == [2]


if __name__ == "__main__":
    pynccl.spawn({"torch": with_torch, "jax": with_jax}[sys.argv[1]], 2, threads=True)
