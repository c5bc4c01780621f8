"""What is particular to a GPU: strided views of other libraries, streams, and graphs."""

import types

import numpy as np
import pytest
from conformance.layouts import LAYOUTS, lay_out
from shapes.support import GpuView, assert_same
from streams.support import Graph, delay

import pynccl

on_gpu = pytest.mark.worlds("nccl", sizes=(2,))


def view(x, layout="strided"):
    return GpuView(lay_out(np.asarray(x), layout))


@on_gpu
@pytest.mark.parametrize("layout", LAYOUTS[1:5])
def test_a_view_of_any_strides_is_an_input_and_an_out(comm, layout):
    whole = np.arange(120, dtype="i2").reshape(2, 3, 4, 5)
    x, out = view(whole + comm.rank, layout), view(0 * whole, layout)
    assert_same(comm.all_reduce(x), 2 * whole + 1)
    assert comm.broadcast(x, root=1, out=out) is out
    assert_same(out, whole + 1)
    comm.send_recv(x, dest=1 - comm.rank, source=1 - comm.rank, out=x)
    assert_same(x, whole + 1 - comm.rank)
    comm.all_reduce(x, "max", out=x)
    assert_same(x, whole + 1)
    assert_same(comm.all_gather_v(x)[0], np.concatenate([whole + 1] * 2))


@on_gpu
def test_columns_of_one_matrix_do_not_race_and_a_row_does(comm):
    matrix = pynccl.ones((4, 3), "i4").wait()
    interface = matrix.__cuda_array_interface__

    def part(offset, length, stride):
        changes = {"shape": (length,), "strides": (stride,)}
        changes["data"] = interface["data"][0] + offset, False
        return type("View", (), {"__cuda_array_interface__": interface | changes})()

    first, second, repeated = part(0, 4, 12), part(4, 4, 12), part(8, 4, 0)
    with pynccl.group():
        comm.all_reduce(first, out=first)
        comm.all_reduce(repeated, out=second)
        with pytest.raises(ValueError, match="in the same group"):
            comm.all_reduce(part(12, 3, 4))
    assert matrix.tolist() == [[2, 2, 1]] * 4
    with pytest.raises(ValueError, match="overlap one another"):
        comm.all_reduce(first, out=repeated)
    with pytest.raises(ValueError, match="overlap without being in place"):
        comm.all_reduce(first, out=part(0, 4, 4))


@pytest.mark.worlds("nccl", sizes=(2,))
def test_views_are_ordered_on_each_stream_of_a_group(comm):
    first, second = pynccl.Stream(), pynccl.Stream()
    x, y = pynccl.ones(2), view(np.zeros(3))
    interface = y.__cuda_array_interface__
    interface["stream"] = second.__cuda_stream__()[1]
    for number in (1.0, 2.0):  # the first time NCCL connects, which blocks
        delay(second, 20)
        with second:
            y.arena[y.offset :][:48].view("f8").fill(number)
        with pynccl.group():
            comm.all_reduce(x, out=x, stream=first)
            comm.all_reduce(y, out=y, stream=second)
        second.wait()
        assert y.arena[y.offset :][:48].view("f8").tolist() == [2 * number, number] * 3


@on_gpu
def test_trees_boxes_halos_and_other_axes_can_be_captured(comm):
    stream, r = pynccl.Stream(), comm.rank
    tree = {"a": pynccl.ones(2), "b": pynccl.ones(3)}
    u, row, rows = pynccl.full((3, 4), r), pynccl.full((1, 2), r), pynccl.empty((1, 4), int)
    square, wide, column = pynccl.ones((2, 2)), pynccl.ones((2, 4)), view(np.ones(3))
    moved = pynccl.empty((1, 2), int)
    with comm.grid(2) as grid:
        calls = [
            comm.prepare("all_reduce", tree, out=tree),
            comm.prepare(
                "redistribute", row, (2, 2), have=np.s_[r : r + 1], want=np.s_[:1], out=moved
            ),
            lambda: grid.exchange(u),
            lambda: comm.all_gather(row, axis=1, tiled=True, out=rows),
            lambda: comm.all_reduce(tree, "prod", out=tree),
            lambda: comm.all_gather(square, axis=1, tiled=True, out=wide),
            lambda: comm.all_reduce(column, out=column),
        ]
        with stream:
            for call in calls:
                call()
            square.fill(r + 2), row.fill(r + 5), u[1].fill(r + 7)
        stream.wait()
        with Graph(stream) as graph, stream:
            for call in calls:
                call()
            with pytest.raises(ValueError, match="prepare it"):
                comm.redistribute(row, (1, 2), have=..., want=...)
        with graph.replays() as replay:
            replay()
            assert (tree["b"].tolist(), rows.tolist()) == ([64] * 3, [[5, 5, 6, 6]])
            assert wide.tolist() == [[2, 2, 3, 3]] * 2
            stream.wait()
            assert column.arena[column.offset :][:48].view("f8").tolist()[::2] == [4] * 3
            assert (moved.tolist(), u[2 - 2 * r].tolist()) == ([[5, 5]], [8 - r] * 4)


@pytest.mark.worlds("nccl", sizes=(1,))
def test_a_reversed_view_is_copied_into_the_memory_right_behind_it(comm):
    whole = pynccl.arange(8, dtype="i4")
    interface = whole[3:4].__cuda_array_interface__ | {"shape": (4,), "strides": (-4,)}
    comm.all_reduce(types.SimpleNamespace(__cuda_array_interface__=interface), out=whole[4:])
    assert whole.tolist() == [0, 1, 2, 3, 3, 2, 1, 0]
