"""Another library's array gives an array of that library. streams/frameworks.py has real ones."""

import contextlib
import sys
import types
from unittest import mock

import numpy as np
import pytest
from streams.producers import Versioned
from streams.support import delay, raw_stream, standin_only

import pynccl
from pynccl import _glue


class Wrapped:
    """An array in CPU memory, of a library that follows the array API."""

    def __init__(self, values):
        self.values = values
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    def __array_namespace__(self):
        return sys.modules[__name__]


def from_dlpack(x):
    return Wrapped(np.from_dlpack(x, copy=False))


def calls_of(comm):
    n = comm.size
    ring = {"dest": (comm.rank + 1) % n, "source": (comm.rank - 1) % n}
    plain = "all_reduce reduce broadcast all_gather gather reduce_scatter scatter all_to_all scan"
    return [
        *((name, (), {}) for name in [*plain.split(), "all_gather_v", "gather_v"]),
        *((name, ([1] * n,), {}) for name in ("all_to_all_v", "scatter_v", "reduce_scatter_v")),
        ("all_gather_v", (), {"recv_counts": [n] * n}),
        ("send_recv", (), ring),
    ]


@pytest.mark.parametrize("width", [0, 3, 2000])
@pytest.mark.worlds(sizes=(2,))
def test_every_call_returns_an_array_of_the_library(comm, width):
    x = np.arange(comm.size * width, dtype="f4").reshape(comm.size, width) + comm.rank
    boxes = {"have": np.s_[2 * comm.rank : 2 * comm.rank + 2], "want": np.s_[1:3]}
    for name, arguments, options in [*calls_of(comm), ("redistribute", ((4, width),), boxes)]:
        got, expected = (getattr(comm, name)(y, *arguments, **options) for y in (Wrapped(x), x))
        if isinstance(expected, tuple):
            got, expected = got[0], expected[0]
        assert type(got) is (type(None) if expected is None else Wrapped), name
        if expected is not None:
            np.testing.assert_array_equal(got.values, expected, strict=True)
            assert not width or got.values.ctypes.data % 64 == 0


@pytest.mark.worlds(sizes=(2,))
def test_each_leaf_keeps_its_library_and_a_prepared_call_makes_new_results(comm):
    x = {"theirs": Wrapped(np.ones(())), "numpy": np.ones(2), "ours": pynccl.ones(2), "n": 1}
    assert list(map(type, comm.all_reduce(x).values())) == list(map(type, x.values()))
    repeat = comm.prepare("all_reduce", x["theirs"])
    first = repeat()
    x["theirs"].values[...] = 5
    assert (repeat().values, first.values) == (10, 2)


@pytest.mark.worlds(sizes=(2,))
def test_in_a_group_a_library_that_could_read_too_early_gets_nothing(comm):
    with pynccl.group():
        got = comm.all_reduce(Wrapped(np.ones(2)))
        with pytest.raises(ValueError, match="after the `with` block"):
            from_dlpack(got)
    assert (type(got), got.tolist()) == (np.ndarray, [2, 2])


@contextlib.contextmanager
def gpu_library(name, its_array):
    """Poses as that library, which works on one stream. Gives an array of it, filled with 1."""

    def from_dlpack(x):
        capsule = x.__dlpack__(stream=stream) if hasattr(x, "__dlpack__") else x
        made = object.__new__(kind)
        made.stream, (made.owner, made.address, *_) = stream, _glue.import_dlpack(capsule)
        return made

    kind, library = type(its_array, (Versioned,), {}), types.ModuleType(name)
    vars(library).update({its_array: kind, "from_dlpack": from_dlpack})
    with raw_stream() as stream, mock.patch.dict(sys.modules, {name: library}):
        x = kind(stream)
        x.fill(1)
        yield x


@standin_only(sizes=(2,))
def test_on_a_gpu_the_librarys_stream_waits_for_the_result(comm):
    with gpu_library("cupy", "ndarray") as x:
        side = pynccl.Stream()
        repeat = comm.prepare("all_reduce", x, stream=side)
        assert comm.all_reduce(x).read() == [2] * 4
        for value, make in enumerate([lambda: comm.all_reduce(x, stream=side), repeat, repeat]):
            x.fill(value)
            delay(side, 30)
            got = make()
            assert (type(got), got.read()) == (type(x), [2 * value] * 4)
        assert repeat() is got
        with pynccl.group():
            got = comm.all_reduce(x)
        assert (type(got), got.tolist()) == (pynccl.Array, [4] * 4)
        side.wait()


@standin_only(sizes=(2,))
def test_so_it_does_for_a_tensor_that_a_group_returns(comm):
    with gpu_library("torch", "Tensor") as x:
        side = pynccl.Stream()
        comm.all_reduce(x, stream=side).read()
        for value, waits in enumerate([True, False]):
            x.fill(value)
            delay(side, 30)
            with pynccl.group(wait=waits) as work:
                got = comm.all_reduce(x, stream=side)
                assert isinstance(got, type(x)) and hasattr(got, "__torch_function__")
            if not waits:
                work.wait()
            assert (type(got), got.read()) == (type(x), [2 * value] * 4)
