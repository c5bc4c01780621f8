"""The shipped elementwise.ptx, executed, against NumPy."""

import struct

import numpy as np
import pytest
from conformance import oracle
from ptx.machine import READ, WRITE, Fault, Memory, shipped
from values.elementwise import OPERATORS, REALS, cast_case, updated, wild

from pynccl._plans.dtypes import TYPES
from pynccl._plans.steps import Operator

pytestmark = pytest.mark.thorough


def job(out, source, count, scalar, out_dtype, in_dtype, name):
    """`struct elementwise_job` of src/elementwise/job.h."""
    codes = TYPES[out_dtype], TYPES[in_dtype], Operator[name.upper()]
    return struct.pack("3Q8s3i4x", out, source, count, scalar, *codes)


def run(name, x, y, grid=(2, 3)):
    """x after the job. Each array is aligned to its elements and no further."""
    room = 8 * len(x) + 64
    memory, start, source = Memory(2 * room), 16 + x.itemsize, room + y.itemsize
    out = memory.array(WRITE if name == "cast" else READ | WRITE, start, x.shape, x.dtype)
    out[...] = x
    if y is x:
        source = start
    elif y.ndim:
        memory.array(READ, source, y.shape, y.dtype)[...] = y
    scalar = b"" if y.ndim else y.tobytes()
    argument = job(start, source * y.ndim, len(x), scalar, x.dtype, y.dtype, name)
    state = shipped("elementwise").launch(memory, argument, *grid)
    assert state.stores[x.itemsize] == sum(state.stores) == len(x)
    return out


@pytest.mark.parametrize("old", REALS, ids=str)
def test_every_cast(old):
    for new in REALS:
        values, expected = cast_case(np.random.default_rng([old.num, new.num]), 500, old, new)
        oracle.assert_same(run("cast", np.ones_like(expected), values), expected)


def test_a_float_that_fits_no_integer_gives_what_it_does_on_the_cpu():
    for old, new in ("f4", "i4"), ("f8", "i4"), ("f4", "i8"), ("f8", "i8"):
        found = run("cast", np.ones(3, new), np.array([np.nan, np.inf, -1e30], old))
        assert found.tolist() == [np.iinfo(new).min] * 3


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_every_operator_with_an_array_itself_and_scalars(dtype):
    random, is_float = np.random.default_rng(dtype.num), dtype.name in oracle.FLOATS
    scalar_types = {"f8", "f8" if dtype == "f8" else "f4"} if is_float else {dtype}
    names = ["add", "multiply"] if dtype.kind == "b" else list(OPERATORS)[: 3 + is_float]
    for name in names:
        x = wild(random, 1001, dtype)
        scalars = [y for kind in sorted(scalar_types) for y in wild(random, 6, np.dtype(kind))]
        for y in wild(random, 1001, dtype), x, *scalars:
            oracle.assert_same(run(name, x, y), updated(name, x, y))


@pytest.mark.parametrize("grid", [(1, 1), (3, 32), (2, 256)], ids=str)
def test_any_grid_covers_the_array(grid):
    for count in *range(1, 10), 5001:
        x = np.arange(count, dtype="i2")
        oracle.assert_same(run("add", x, x[::-1], grid), np.full(count, count - 1, "i2"))


def test_indices_beyond_32_bits():
    """The grid has 2³² threads. Only its first has memory, and the second ends the launch."""
    memory, far, byte = Memory(5 << 32), 1 << 32, np.dtype("u1")
    out = memory.array(READ | WRITE, 16, 5, byte, (far,))
    with pytest.raises(Fault, match=r"forbidden access at address 17$"):
        argument = job(16, 0, 4 * far + 1, b"\7", byte, byte, "add")
        shipped("elementwise").launch(memory, argument, far // 256, 256)
    assert out.tolist() == [7] * 5
