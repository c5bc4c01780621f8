"""Round trips with PyTorch or JAX on the CPU. A script, for an environment that has them."""

import sys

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


def with_jax(comm):
    import jax.numpy as jnp

    for dtype in DTYPES.values():
        values = np.array([[0, 1, 2]], dtype)
        theirs = jnp.asarray(values)
        x = pynccl.from_dlpack(theirs)
        assert (x.dtype, x._buffer.address) == (dtype, theirs.unsafe_buffer_pointer())
        assert comm.all_reduce(theirs).tolist() == (values + values).tolist()

        result = comm.all_reduce(x)
        back = jnp.from_dlpack(result)
        assert (back.dtype, back.unsafe_buffer_pointer()) == (dtype, result._buffer.address)
        assert np.asarray(back).tolist() == (values + values).tolist()

        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(values, out=theirs)
        with pytest.raises(ValueError, match="read-only"):
            x.fill(0)

    import jax.experimental

    jitted = jax.jit(
        lambda x: 3 * jax.experimental.io_callback(comm.all_reduce, x, x, ordered=True)
    )
    assert jitted(jnp.ones(2)).tolist() == [6, 6]
    assert comm.all_reduce({"w": [jnp.ones(1)], "b": jnp.ones(())})["w"][0].tolist() == [2]


if __name__ == "__main__":
    pynccl.spawn({"torch": with_torch, "jax": with_jax}[sys.argv[1]], 2, threads=True)
