"""Round trips with PyTorch or JAX on the CPU. A script, for an environment that has them."""

import contextlib
import itertools
import pathlib
import pickle
import re
import sys
import time
import warnings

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
    tied_weights(comm, torch)
    tensors_in_objects(comm, torch)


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
    leaf = torch.ones(2, 2)
    tree = {"leaf": leaf}
    for repeat in (comm.prepare("all_reduce", y, out=y) for y in (leaf, tree)):
        leaf.data = torch.ones(2, 2)  # as `model.to` does
        repeat()
        leaf.resize_(1000).fill_(3)
        repeat()
        assert leaf.tolist() == [6] * 1000
    repeat = comm.prepare("all_reduce", tree, out=tree)
    assert repeat()["leaf"].unique().tolist() == [12]
    leaf.requires_grad_()
    with pytest.raises(ValueError, match="no_grad"):
        repeat()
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


def tied_weights(comm, torch):
    model = torch.nn.Sequential(torch.nn.Embedding(3000, 8), torch.nn.Linear(8, 3000))
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, comm.rank + 1)
    state = model.state_dict()
    comm.all_reduce(state, out=state)
    assert model[1].weight.unique().tolist() == [3]
    named = dict(model.named_parameters(remove_duplicate=False))
    with pytest.raises(ValueError, match=r"x\['0.weight'\]: .* torch.no_grad"):
        comm.all_reduce(named, out=named)
    with torch.no_grad():
        comm.all_reduce(named, out=named)
    assert model[0].weight.unique().tolist() == [6]


def tensors_in_objects(comm, torch):
    matrix = torch.arange(300.0 * 400).reshape(300, 400)
    marked = matrix.clone()
    marked.note = "kept"
    sent = [matrix.T, matrix[1:, ::2], matrix.bfloat16(), matrix > 7, torch.nn.Parameter(matrix)]
    sent += [matrix.clone().requires_grad_(), (matrix * 1j).conj(), matrix[0, :2], marked]
    for x, y in zip(sent, comm.broadcast_object(sent), strict=True):
        facts = [(type(t), t.dtype, t.stride(), t.requires_grad, vars(t)) for t in (x, y)]
        assert facts[0] == facts[1] and y.is_leaf and y.equal(x) and y.data_ptr() != x.data_ptr()
    assert comm.broadcast_object(matrix.to_sparse()).to_dense().equal(matrix)


def peak_bytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def in_processes(comm):
    """What must not share a process with another rank."""
    import jax.numpy as jnp
    import torch

    kept, count = [], 32 << 20
    for make in (
        lambda: torch.ones(count, dtype=torch.bfloat16),
        lambda: np.ones(count, ml_dtypes.bfloat16),
        lambda: jnp.ones(count, jnp.bfloat16).block_until_ready(),
    ):
        x = make()
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        before = peak_bytes()
        got = comm.broadcast_object({"x": x})["x"]
        assert (type(got), got.dtype, float(got[-1])) == (type(x), x.dtype, 1)
        assert peak_bytes() - before < 1.4 * x.nbytes, type(x)
        kept += x, got

    @torch.compile(backend="eager")
    def step(x):
        x = comm.all_reduce(x * 2) + 1
        with pynccl.group():
            total = {"x": comm.all_reduce(x), "y": comm.all_reduce(x + 1)}
        return total["x"] * len(comm.all_gather_object(None))

    with warnings.catch_warnings(action="error", category=UserWarning):  # Dynamo's, if it traces
        for late in (0, 0.4):
            time.sleep(late * comm.rank)
            assert step(torch.ones(2)).tolist() == [20, 20]
        double = torch.compile(lambda x: 2 * x, backend="eager")
        for late in (0.4, 0, 0.4):
            time.sleep(late * comm.rank)
            with pynccl.group(wait=False):
                pending = comm.all_reduce(torch.ones(2))
            assert double(pending).tolist() == [4, 4]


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
    if sys.argv[1:] == ["torch", "in processes"]:
        pynccl.spawn(in_processes, 2)
    else:
        pynccl.spawn({"torch": with_torch, "jax": with_jax}[sys.argv[1]], 2, threads=True)
