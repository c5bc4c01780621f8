"""A cached program serves only calls that are like the one that it was made for."""

import numpy as np
import pytest

import pynccl

pair = pytest.mark.worlds(sizes=(2,))

RECORD = np.dtype([("a", "u1"), ("b", "i4", 2), ("c", [("d", "u1"), ("e", "c8")], 2)], align=True)


@pair
def test_overlap_is_judged_for_each_placement(comm):
    memory = np.ones(16)
    for _ in range(2):
        comm.all_reduce(memory[:4], out=memory[4:8])
        comm.all_reduce(memory[:4], out=memory[:4])
        with pytest.raises(ValueError, match="overlap"):
            comm.all_reduce(memory[:4], out=memory[1:5])
        comm.all_reduce(memory[8::2], out=memory[9::2])
        with pytest.raises(ValueError, match="overlap"):
            comm.all_reduce(memory[6:14:2], out=memory[8::2])
        apart, tied = ({"a": memory[:2], "b": memory[at : at + 2]} for at in (2, 1))
        comm.all_reduce(apart, "max", out=apart)
        with pytest.raises(ValueError, match="share memory"):
            comm.all_reduce(tied, "max", out=tied)
    assert memory.tolist() == [4] * 8 + [1, 2] * 4


@pair
def test_arguments_count_by_type_and_by_their_present_value(comm):
    class Counts:
        """Hashable and mutable, as a tensor is."""

        def tolist(self):
            return list(listed)

    x, listed, array, other = np.arange(3), [0, 0], np.zeros(2, int), Counts()
    for first in (1, 2, 1):
        listed[:] = array[:] = first, 3 - first
        expected = np.split(x, [first])[comm.rank].tolist()
        for counts in (listed, array, array.astype("i4"), tuple(listed), iter(listed), other):
            assert comm.scatter_v(x, counts).tolist() == expected
    comm.broadcast(x, root=1)
    for root in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="root is"):
            comm.broadcast(x, root=root)
    with pytest.raises(TypeError, match="counts is"):
        comm.scatter_v(x, [True, 2])


@pair
@pytest.mark.parametrize("dtype", ["i2", "f8", "c16", "U3", "M8[s]", RECORD], ids=str)
def test_either_byte_order_in_any_layout(comm, dtype):
    random, native = np.random.default_rng(0), np.dtype(dtype)
    values = random.integers(0, 100, (2, 3, 4)).astype(native)
    for x_order, out_order in ("=S", "S=", "SS"):
        x = values[comm.rank].astype(native.newbyteorder(x_order), order="F")
        out = np.zeros((2, 3, 8), native.newbyteorder(out_order))
        comm.all_gather(x, out=out[..., ::-2])
        assert (out[..., ::-2] == values).all() and (out[..., ::2] == np.zeros((), native)).all()
        assert (comm.all_gather(x) == values).all()


@pair
def test_the_staged_calls_of_a_group_have_scratch_of_their_own(comm):
    matrix = np.arange(300.0 * 6).reshape(300, 6)
    expected = 2 * matrix
    with pynccl.group():
        for column in matrix.T:
            comm.all_reduce(column, out=column)
    assert (matrix == expected).all()
