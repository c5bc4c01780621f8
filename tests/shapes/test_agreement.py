"""Ranks must agree on shapes, but for axes of length 1. An empty list agrees with any rows."""

import ml_dtypes
import numpy as np
import pytest
from shapes.support import DTYPES, assert_same

import pynccl
from pynccl import algorithms


def transfer(comm, x):
    comm.recv(x, 0) if comm.rank else comm.send(x, 1)


CALLS = {
    "all_reduce": lambda comm, x: comm.all_reduce(x),
    "recv": transfer,
    "rows": lambda comm, x: comm.all_gather_v(x[None])[0],
    "broadcast": lambda comm, x: comm.broadcast(x),
    "all_gather": lambda comm, x: comm.all_gather(x),
    "scan": lambda comm, x: comm.scan(x),
    "scatter": lambda comm, x: comm.scatter(np.stack([x, x])),
    "send_recv": lambda comm, x: comm.send_recv(x, dest=1 - comm.rank, source=1 - comm.rank),
    "counted rows": lambda comm, x: comm.all_to_all_v(np.stack([x, x]), [1, 1], recv_counts=[1, 1]),
    "reduced rows": lambda comm, x: comm.reduce_scatter_v(x[None], [1, 0]),
    "tree": lambda comm, x: comm.all_reduce({"x": x, "y": x.copy()}),
    "schedule": lambda comm, x: algorithms.run(
        comm, algorithms.schedule("all_reduce", "ring", 2), x
    ),
}
QUICK = ("all_reduce", "recv", "rows")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CALLS]
)
@pytest.mark.worlds(sizes=(2,))
def test_a_transposed_array_is_a_mismatch(comm, name):
    x = np.arange(6.0).reshape(2, 3)
    shown = "tree of 2 arrays" if name == "tree" else r"2, 3\)(?s:.*)3, 2\)"
    with pytest.raises(pynccl.MismatchError, match=shown):
        CALLS[name](comm, x.T if comm.rank else x)
        comm.barrier()  # a sender's own part may have been over


@pytest.mark.worlds(sizes=(2,))
def test_axes_of_length_1_do_not_count(comm):
    x = np.arange(6.0).reshape((1, 2, 1, 3) if comm.rank else (2, 3))
    for call in CALLS.values():
        call(comm, x)
    assert_same(comm.all_reduce(x), 2 * x)
    assert comm.all_reduce([1.5] if comm.rank else 1.5) == 3
    y = x.reshape((2, 3, 1) if comm.rank else (2, 3))
    assert_same(comm.all_gather(y, axis=1, tiled=True), np.concatenate([y, y], 1))


@pytest.mark.parametrize("rows", [2, 3000], ids=["enclosed", "second exchange"])
@pytest.mark.worlds(sizes=(3,))
def test_an_empty_list_takes_the_rows_of_the_others(comm, rows):
    nested = np.dtype([("a", "u1"), ("b", [("c", "f4", (2,))])], align=True)
    for number, dtype in enumerate([*DTYPES, ml_dtypes.bfloat16, "M8[s]", nested]):
        blank, root = number % 3, number % 2
        block = (np.arange(rows * 6).reshape(rows, 2, 3) % 2).astype(dtype)
        x, counts = [] if comm.rank == blank else block, [rows * (r != blank) for r in range(3)]
        whole = np.concatenate([block, block])
        got, told = comm.all_gather_v(x)
        assert_same(got, whole)
        assert told.tolist() == counts
        got, _ = comm.gather_v(x, root=root)
        if comm.rank == root:
            assert_same(got, whole)
        got, _ = comm.all_to_all_v(x, [len(x) * (r == blank) for r in range(3)])
        assert_same(got, whole if comm.rank == blank else whole[:0])


@pytest.mark.worlds(sizes=(3,))
def test_empty_lists_beside_lists_arrays_and_each_other(comm):
    assert_same(comm.all_gather_v([[3, 4], [], [5]][comm.rank])[0], np.array([3, 4, 5]))
    assert_same(comm.all_gather_v(())[0], np.zeros(0))
    x = [] if comm.rank else pynccl.ones((2, 2), "i2")
    assert_same(comm.all_gather_v(x)[0], np.ones((2, 2), "i2"))
    for counts in (None, [2, 0, 0]):
        out = np.zeros((2, 2), "i2")
        assert comm.all_gather_v(x, recv_counts=counts, out=out)[0].all()


@pytest.mark.worlds(sizes=(3,))
def test_an_empty_list_does_not_hide_a_mismatch(comm):
    with pytest.raises(pynccl.MismatchError, match=r"rank 0: .*int64.*\n +rank 2: .*float64"):
        comm.all_gather_v([[3], [], [0.5]][comm.rank])


@pytest.mark.slow
@pytest.mark.worlds("nccl", library="wheel", sizes=(2,))
def test_on_nvidias_library(comm):
    assert_same(comm.all_gather_v([] if comm.rank else [3, 4])[0], np.array([3, 4]))
    test_a_transposed_array_is_a_mismatch(comm, "all_reduce")
