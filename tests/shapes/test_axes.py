"""Collectives along any axis, and the uneven ones in place, against NumPy."""

import itertools

import numpy as np
import pytest
from shapes.support import (
    DTYPES,
    NUMBERS,
    assert_same,
    call_somehow,
    cases,
    given,
    nothing_sent,
    values,
)

import pynccl
from pynccl._engines import host, mpi, nccl
from pynccl._plans.axes import Axes
from pynccl._plans.collectives import Plans
from pynccl._plans.steps import X
from pynccl._plans.views import View

NAMES = ["all_gather", "gather", "reduce_scatter", "scatter", "all_to_all"]


def problem(name, random, n, rank):
    """Every rank's x, the options, and this rank's result."""
    shape = random.choice([0, 1, 2, 3, 7], random.integers(1, 5), p=[0.04, 0.16, 0.3, 0.3, 0.2])
    dtypes = NUMBERS if name == "reduce_scatter" else DTYPES
    dtype, tiled = dtypes[random.integers(len(dtypes))], bool(random.integers(2))
    stacks = name.endswith("gather") and not tiled
    axis, other = random.integers(-len(shape) - stacks, len(shape) + stacks, 2).tolist()
    if not name.endswith("gather"):
        shape[axis] = n * (shape[axis] if tiled or name == "all_to_all" else 1)
    xs, root = [values(random, shape, dtype) for _ in range(n)], int(random.integers(n))
    options = {"axis": axis, "tiled": tiled} | ({"root": root} if name in NAMES[1::2] else {})
    if name == "all_to_all":
        mine = [np.split(x, n, axis)[rank] for x in xs]
        return xs, {"split_axis": axis, "concat_axis": other}, np.concatenate(mine, other)
    if name.endswith("gather"):
        whole = (np.concatenate if tiled else np.stack)(xs, axis)
        return xs, options, whole if name == "all_gather" or rank == root else None
    whole = xs[root] if name == "scatter" else np.sum(xs, 0, dtype)
    return xs, options, np.split(whole, n, axis)[rank] if tiled else np.take(whole, rank, axis)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.worlds(sizes=(3,))
def test_any_axis_gives_what_numpy_gives(comm, name):
    for shared, own in cases(comm, 15):
        xs, options, expected = problem(name, shared, comm.size, comm.rank)
        x = given(comm, own, xs[comm.rank])
        if expected is not None and own.integers(2):
            options["out"] = given(comm, own, np.zeros_like(expected))
            x = None if name == "scatter" and options["root"] != comm.rank else x
        got = call_somehow(comm, own, name, x, options)
        if expected is None:
            assert got is None
        else:
            assert got is options.get("out", got)
            assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.worlds(sizes=(1, 2, 4))
def test_the_same_with_other_numbers_of_ranks(comm, name):
    test_any_axis_gives_what_numpy_gives(comm, name)


@pytest.mark.worlds(sizes=(3,))
def test_in_place_along_an_axis(comm):
    n, r = comm.size, comm.rank
    whole = np.arange(4 * n * 2 * n).reshape(4 * n, 2 * n)
    out = np.where(np.arange(2 * n) // 2 == r, whole, -1)
    comm.all_gather(out[:, 2 * r : 2 * r + 2], axis=1, tiled=True, out=out)
    assert_same(out, whole)
    x = pynccl.asarray(np.split(whole, n)[r])
    comm.all_to_all(x, split_axis=1, out=x.reshape(4 * n, 2))
    assert_same(x.reshape(4 * n, 2), np.split(whole, n, 1)[r])


@pytest.mark.parametrize("kind", ["numpy", "strided", "Array"])
@pytest.mark.worlds(sizes=(1, 3))
def test_uneven_calls_work_in_place(comm, kind):
    counts = [2, 0, 3][: comm.size]
    mine = slice(sum(counts[: comm.rank]), sum(counts[: comm.rank + 1]))
    whole, root = np.arange(3.0 * sum(counts)).reshape(-1, 3), comm.size - 1
    make = {"numpy": np.array, "strided": np.asfortranarray, "Array": pynccl.asarray}[kind]
    for name, options in [("all_gather_v", {}), ("gather_v", {"root": root})]:
        out = make(np.zeros_like(whole))
        out[mine] = whole[mine]
        got, _ = getattr(comm, name)(out[mine], recv_counts=counts, out=out, **options)
        if got is not None:
            assert_same(out, whole)
    x = make(whole * (comm.rank == root))
    assert_same(comm.scatter_v(x, counts, root=root, out=x[mine]), whole[mine])
    x = make(whole.copy())
    assert_same(comm.reduce_scatter_v(x, counts, out=x[mine]), whole[mine] * comm.size)
    if comm.size > 1 and counts[comm.rank]:
        with pytest.raises(ValueError, match="overlap"):
            comm.reduce_scatter_v(x, counts, out=x[1 : 1 + counts[comm.rank]])


@pytest.mark.worlds(sizes=(2,))
def test_broadcast_needs_no_x_off_the_root(comm):
    out = np.zeros(3)
    assert comm.broadcast(None if comm.rank else np.ones(3), out=out) is out
    assert out.tolist() == [1, 1, 1]
    with nothing_sent(comm), pytest.raises(TypeError, match="x is None"):
        comm.broadcast(None, root=comm.rank, out=out)


@pytest.mark.worlds(sizes=(2,))
def test_bad_axes_are_refused_before_anything_is_sent(comm):
    x = np.zeros((2, 3))
    comm.all_gather(x, axis=1)  # so that its plan is remembered
    for error, words, name, options in [
        (ValueError, "axis is 3.*adds an axis.*-3 to 2", "all_gather", {"axis": 3}),
        (ValueError, r"axis is -3.*\(2, 3\).*-2 to 1", "gather", {"axis": -3, "tiled": True}),
        (TypeError, "axis is True", "all_gather", {"axis": True}),
        (TypeError, "axis is 1.0", "all_gather", {"axis": 1.0}),
        (TypeError, "axis is None", "scatter", {"axis": None}),
        (TypeError, r"axis is \[1\]", "scatter", {"axis": [1]}),
        (TypeError, "tiled is 'yes'", "scatter", {"axis": 1, "tiled": "yes"}),
        (ValueError, "3 of axis 1 do not divide", "reduce_scatter", {"axis": 1, "tiled": True}),
        (ValueError, "concat_axis is 2", "all_to_all", {"concat_axis": 2}),
        (ValueError, r"result has shape \(1, 6\)", "all_to_all", {"concat_axis": 1, "out": x.T}),
    ]:
        with nothing_sent(comm), pytest.raises(error, match=f"{name} on rank .*{words}"):
            getattr(comm, name)(x, **options)


@pytest.mark.worlds(sizes=(2,))
def test_different_axes_are_a_mismatch(comm):
    with pytest.raises(pynccl.MismatchError, match="axis=1"):
        comm.all_gather(np.zeros((2, 2)), axis=comm.rank, tiled=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("can", [host.CAPABILITIES, mpi.CAPABILITIES, nccl.capabilities(22803, 90)])
def test_scratch_is_bounded_whatever_the_size(name, can):
    axes = Axes(True, 1, 2)
    plan = Plans(can, 0, 4).fixed(name, "sum", 0, axes, (100, 1000, 500), np.dtype("f4"))
    ordered_too = name == "reduce_scatter" and can is mpi.CAPABILITIES  # which has its own
    assert 0 < plan.steps.scratch_bytes <= (1 + ordered_too) * can.scratch_bytes


def test_a_window_is_exactly_those_bytes():
    view = View(X.plus(500), (3, 2, 4, 2), (100, -30, 5, 1))

    def addresses(part):
        return (part.place.offset + np.indices(part.shape).T @ part.strides).T.ravel().tolist()

    for start, stop in itertools.combinations_with_replacement(range(-1, 51), 2):
        found = [at for part in view.window(start, stop) for at in addresses(part)]
        assert found == addresses(view)[max(start, 0) : max(stop, 0)]
