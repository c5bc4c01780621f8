"""Exchange with libraries on the CPU, by DLPack and the buffer protocol."""

import array
import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from harness.worlds import Place
from streams.support import alone, delay, run_script, total

import pynccl
from pynccl import _glue

on_cpu = pytest.mark.worlds("host", sizes=(1,))
NUMPYS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
CODES = {  # from dlpack.h
    np.dtype(bool): (6, 8, 1),
    np.dtype(ml_dtypes.bfloat16): (4, 16, 1),
    np.dtype(ml_dtypes.float8_e4m3fn): (10, 8, 1),
    np.dtype(ml_dtypes.float8_e5m2): (12, 8, 1),
}


class Versioned:
    """An array of a library that pynccl has never heard of."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


class Old(Versioned):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


forms = pytest.mark.parametrize("form", ["Versioned", "Old"])


@on_cpu
@forms
def test_numpy_and_an_array_share_memory_both_ways(comm, form):
    wrap = globals()[form]
    for dtype in NUMPYS:
        for shape in [(), (2, 3), (0, 3)]:
            values = np.ones(shape, dtype)
            x = pynccl.from_dlpack(wrap(values))
            back = np.from_dlpack(wrap(x))
            assert (back.shape, back.dtype) == (x.shape, x.dtype) == (shape, dtype)
            assert np.shares_memory(back, values) or not values.size
            x.fill(0)
            assert not values.any()


@alone
@forms
@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_types_that_numpys_dlpack_lacks_have_their_codes(comm, form, dtype):
    x = pynccl.asarray([0, 1, 2], dtype)
    assert _glue.import_dlpack(x.__dlpack__())[4] == CODES[dtype]
    back = pynccl.from_dlpack(globals()[form](x))
    assert (back.dtype, back._buffer.address, back.tolist()) == (
        dtype,
        x._buffer.address,
        x.tolist(),
    )


@alone
def test_the_capsule_has_the_form_that_the_consumer_asks_for(comm):
    x = pynccl.ones(2)
    for version, name in [(None, ""), ((0, 8), ""), ((1, 0), "_versioned"), ((2, 0), "_versioned")]:
        capsule = x.__dlpack__(max_version=version)
        assert f'"dltensor{name}"' in repr(capsule)
        _glue.import_dlpack(capsule)
        assert f'"used_dltensor{name}"' in repr(capsule)
        with pytest.raises(ValueError, match="not an unused"):
            _glue.import_dlpack(capsule)
    with pytest.raises(BufferError, match="view it as uint8"):
        pynccl.zeros(2, "S3").__dlpack__()
    with pytest.raises(BufferError, match="not on DLPack device"):
        x.__dlpack__(dl_device=(2, 77))


@alone
def test_numpy_gets_a_copy_if_it_asks_for_one(comm):
    x = pynccl.arange(3)
    for values in (np.from_dlpack(x, device="cpu", copy=True), np.array(x), np.asarray(x, "f4")):
        values += 1
        assert values.tolist() == [1, 2, 3]
    if comm.device.kind == "cuda":
        with pytest.raises(ValueError, match="only have a copy"):
            np.asarray(x, copy=False)
        with pytest.raises(BufferError):
            np.from_dlpack(x, device="cpu", copy=False)


@on_cpu
@forms
def test_each_side_keeps_the_other_alive_and_lets_go_once(comm, form):
    wrap, values = globals()[form], np.arange(3)
    references = sys.getrefcount(values)
    view = pynccl.from_dlpack(wrap(values))[1:]
    assert sys.getrefcount(values) == references + 1
    del view
    assert sys.getrefcount(values) == references

    x = pynccl.arange(3)
    alive = weakref.ref(x._buffer.allocation.memory)
    unused, back = wrap(x).__dlpack__(), np.from_dlpack(wrap(x))
    del x, unused
    gc.collect()
    assert alive() is not None and back.tolist() == [0, 1, 2]
    del back
    assert alive() is None


@pytest.mark.worlds("host", "mpi", sizes=(2,))
@pytest.mark.parametrize("lend", ["dlpack", "asarray"])
def test_memory_that_numpy_can_see_is_never_left_in_flight(comm, lend):
    x = pynccl.full(4, comm.rank + 1)
    delay(comm.stream, 10)
    comm.all_reduce(x, out=x)
    view = np.from_dlpack(x) if lend == "dlpack" else np.asarray(x, copy=False)
    assert (view == total(comm)).all()
    if lend == "dlpack" and np.lib.NumpyVersion(np.__version__) < "2.2.5":
        return  # whose from_dlpack gives only read-only arrays
    for _ in range(3):
        view[...] = comm.rank + 1
        delay(comm.stream, 5)
        comm.all_reduce(x, out=x)
        assert (view == total(comm)).all()


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))
@forms
def test_a_foreign_host_array_goes_in_and_takes_the_result_in_any_layout(comm, form):
    wrap, values, out = globals()[form], np.arange(12.0).reshape(3, 4), np.zeros((4, 6))
    result = comm.all_reduce(wrap(values.T))
    assert type(result) is np.ndarray and np.array_equal(result, 2 * values.T)
    wrapped = wrap(out[:, ::2])
    assert comm.all_reduce(wrap(values.T), out=wrapped) is wrapped
    assert np.array_equal(out[:, ::2], 2 * values.T) and not out[:, 1::2].any()


@alone
def test_objects_with_the_buffer_protocol_are_written_in_place(comm):
    numbers, text = array.array("i", [0, 0]), bytearray(2)
    comm.all_reduce(array.array("i", [3, 4]), out=numbers)
    comm.broadcast(memoryview(b"ab"), out=text)
    assert (numbers.tolist(), text) == ([3, 4], b"ab")


@alone
def test_nothing_is_written_into_a_read_only_array(comm):
    values = np.ones(3)
    values.flags.writeable = False
    old = Old(np.ones(3))  # its capsule cannot say so
    old.__array_interface__ = values.__array_interface__
    for out in (values, Versioned(values), old, memoryview(values)):
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(np.zeros(3), out=out)
        assert comm.all_reduce(out).tolist() == [1] * 3

    x = pynccl.from_dlpack(values)
    for write in (lambda: x.fill(0), lambda: x[1:].view("u1").fill(0), lambda: x.__iadd__(1)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert not np.from_dlpack(x).flags.writeable and not np.asarray(x, copy=False).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__()
    x.copy().fill(0)
    assert values.all() and old.inner.all()


@on_cpu
def test_what_cannot_be_shared_is_refused(comm):
    def on(device):
        foreign = Versioned(np.ones(2))
        foreign.__dlpack_device__ = lambda: device
        return foreign

    with pytest.raises(ValueError, match="on cuda:3, but the work is on cpu"):
        comm.all_reduce(on((2, 3)))
    with pytest.raises(ValueError, match="device type 10"):
        comm.all_reduce(on((10, 0)))
    with pytest.raises(ValueError, match="ascontiguousarray"):
        pynccl.from_dlpack(np.ones(4)[::2])
    with pytest.raises(ValueError, match="cannot be shared"):
        comm.all_reduce(Versioned(np.ones(2, "S3")))
    with pytest.raises(ValueError, match="on the CPU"):
        pynccl.ones(2).__dlpack__(stream=1)
    assert not hasattr(pynccl.ones(2), "__cuda_array_interface__")


def test_no_framework_is_imported_or_even_looked_for():
    script = """
        import sys
        asked = set()
        class Spy:
            def find_spec(self, name, path=None, target=None):
                asked.add(name.partition(".")[0])
        sys.meta_path.insert(0, Spy())
        import numpy as np, pynccl
        class Foreign:
            def __init__(self, x):
                self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__
        class Described:
            def __init__(self, x):
                self.x, self.__cuda_array_interface__ = x, x.__cuda_array_interface__
        with pynccl.init() as comm:
            x = pynccl.ones(2)
            for each in (x, [1], Foreign(np.ones(2)), Foreign(x), Described(x)):
                comm.all_reduce(pynccl.asarray(each)), comm.all_reduce(each, stream=0)
        assert "cuda" in asked
        assert not asked & {"torch", "cupy", "jax", "jaxlib", "numba", "tensorflow"}, asked
    """
    run_script(script, Place("nccl", 1).environment())
