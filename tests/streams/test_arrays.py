"""`Array`, its makers and `Device`, held against NumPy."""

import copy
import itertools
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from streams.support import alone, held, holdable

import pynccl
from pynccl._arrays.indexing import locate

RECORD = np.dtype([("id", "i2"), ("position", "f8", (3,)), ("tag", "S3")])
DTYPES = [
    *map(np.dtype, ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "m8[s]"]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "S3", "U5", RECORD]),
]


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


@alone
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_makers_give_numpys_values(comm, dtype):
    for shape in [(), 5, (0, 2), [2, 3], (1001,)]:
        for name in ("zeros", "ones"):
            assert_same(getattr(pynccl, name)(shape, dtype), getattr(np, name)(shape, dtype))
        expected = np.full(shape, 3, dtype)
        x = pynccl.full(shape, 3, dtype)
        assert_same(x, expected)
        assert_same(pynccl.asarray(expected), expected)
        assert_same(pynccl.zeros_like(x), np.zeros_like(expected))
        for made in (x, pynccl.empty(shape, dtype), pynccl.empty_like(expected)):
            assert made.device == comm.device
            for name in ("shape", "dtype", "ndim", "size", "nbytes"):
                assert getattr(made, name) == getattr(expected, name)


@alone
def test_makers_choose_dtypes_as_numpy_does(comm):
    for name, *arguments in [
        *(("full", 2, value) for value in (True, 1, 1.5, 1j, "ab", np.float16(2), [1, 2])),
        *(("arange", *limits) for limits in [(5,), (2, 5), (1, 0, -0.3), (0,)]),
        *(("asarray", value) for value in (3, [[1, 2.5]], (True,), range(3), bytearray(b"ab"))),
        ("asarray", [1.7], "i1"),
        ("asarray", np.arange(6).reshape(2, 3).T[::-1]),
        ("zeros", 2),
        ("zeros", 2, "(3,)f4"),
        ("zeros_like", [1, 2], "f4"),
    ]:
        assert_same(getattr(pynccl, name)(*arguments), getattr(np, name)(*arguments))
    assert_same(pynccl.arange(1, stop=4, dtype="u1"), np.arange(1, 4, dtype="u1"))
    assert_same(pynccl.asarray(np.arange(3, dtype=">i4")), np.arange(3, dtype="i4"))
    assert_same(pynccl.full(2, pynccl.asarray(np.float32(3))), np.full(2, 3, "f4"))


@alone
def test_makers_refuse_bad_input(comm):
    for make, error, words in [
        (lambda: pynccl.Array(), TypeError, "not made directly"),
        (lambda: pynccl.empty(-1), ValueError, "negative"),
        (lambda: pynccl.empty(1.5), TypeError, "shape is 1.5"),
        (lambda: pynccl.empty((1 << 40, 1 << 40)), ValueError, "too"),
        (lambda: pynccl.empty((1,) * 65), ValueError, "64"),
        (lambda: pynccl.empty(1, registrable="no"), TypeError, "registrable"),
        (lambda: pynccl.zeros(1, object), TypeError, "Python objects"),
        (lambda: pynccl.asarray({}), TypeError, "Python objects"),
        (lambda: pynccl.asarray(np.ma.array([1])), TypeError, "mask"),
        (lambda: pynccl.asarray([300], "u1"), OverflowError, "300"),
        (lambda: pynccl.full(1, 300, "u1"), OverflowError, "300"),
        (lambda: pynccl.from_dlpack([1]), TypeError, "use asarray"),
        (lambda: pynccl.ones(1, device="tpu"), ValueError, "no device 'tpu'"),
    ]:
        with pytest.raises(error, match=words):
            make()


@alone
def test_copies_are_independent(comm):
    values = np.arange(4)
    x = pynccl.asarray(values)
    assert pynccl.asarray(x) is x and pynccl.asarray(x, x.dtype, device=x.device) is x
    copies = [x.copy(), copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    copies += [pynccl.asarray(x, "f4"), x.numpy(), np.asarray(x)]
    values.fill(-1)
    assert x.tolist() == [0, 1, 2, 3]
    x.fill(9)
    assert [each.tolist() for each in copies] == [[0, 1, 2, 3]] * len(copies)
    assert {each.device for each in copies[:5]} == {comm.device}


@pytest.mark.worlds("nccl", sizes=(1,), gpus=2)
def test_arrays_move_between_devices_only_when_asked(comm):
    x = pynccl.arange(3)
    for device in ("cuda:1", "cpu"):
        moved = pynccl.asarray(x, device=device)
        assert moved.device == pynccl.zeros_like(moved).device == pynccl.Device(device)
        with pytest.raises(ValueError, match=f"on {device}, but the work is on cuda:0"):
            comm.all_reduce(moved)
        moved[1:] = x[:2]
        assert moved.tolist() == [0, 0, 1]


PARTS = [0, -1, 5, None, ..., *(slice(*s) for s in [(None,), (1, 2), (1, None), (2, 1)])]
PARTS += [slice(None, None, step) for step in (2, -1, 9)]


@pytest.mark.parametrize("shape", [(), (3,), (3, 4), (2, 1, 3), (3, 0), (1, 3, 1)], ids=str)
def test_an_index_is_a_view_exactly_where_numpys_is_contiguous(shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for key in itertools.chain(*(itertools.product(PARTS, repeat=n) for n in range(4))):
        try:
            expected = np.asarray(values[key])
        except IndexError:
            expected = None
        if expected is None or not expected.flags.c_contiguous:
            with pytest.raises(IndexError):
                locate(shape, key)
        else:
            assert locate(shape, key) == (expected.shape, expected.flat[0] if expected.size else 0)


@alone
def test_views_share_memory_and_take_assignment(comm):
    expected = np.arange(24, dtype="f4").reshape(2, 3, 4)
    x = pynccl.asarray(expected)
    for view, value in [
        (lambda a: a[1], 7),
        (lambda a: a[0, 1:], [1, 2, 3, 4]),
        (lambda a: a[np.int8(-1), None, 2, ..., 1:3], np.array([0.5, 9], ">f8")),
        (lambda a: a.ravel()[3:11], np.arange(16)[::2]),
        (lambda a: a.reshape(-1, 6)[2], True),
        (lambda a: a.reshape((4, 6))[:1].view("u1")[0, 1:4], 65),
        (lambda a: a.view("c8")[1, 1], 1 - 2j),
        (lambda a: a.view()[0, 0, 0, ...], pynccl.asarray(3)),
        (lambda a: a[2:], 1),
    ]:
        view(x)[...] = value
        view(expected)[...] = value
        assert_same(view(x), view(expected))
        assert_same(x, expected)
    for a in (x.ravel(), expected.ravel()):
        a[2:] = a[:-2]
        a[:-5] = a[5:]
        a[:] = a
        a[3:6] += 1
    assert_same(x, expected)
    assert np.shares_memory(x, x[1]) and not np.may_share_memory(x[0], x[1])
    assert not np.shares_memory(x, expected)


@alone
@pytest.mark.parametrize("dtype", ["i2", "f8", "c16", "S3", "S19", "S40"])
def test_a_fill_writes_its_stretch_and_nothing_else(comm, dtype):
    value = np.frombuffer(bytes(range(1, 41)), dtype, 1)[0]
    for start, stop in [(0, 1), (1, 2), (1, 4), (3, 36), (0, 37)]:
        x, expected = pynccl.zeros(37, dtype), np.zeros(37, dtype)
        x[start:stop].fill(value)
        expected[start:stop] = value
        assert_same(x, expected)


@alone
def test_records_are_filled_from_tuples(comm):
    x, expected = pynccl.zeros(3, RECORD), np.zeros(3, RECORD)
    x[1:] = expected[1:] = (4, [1, 2, 3], b"ab")
    assert_same(x, expected)


@alone
def test_what_cannot_be_a_view_is_refused(comm):
    x = pynccl.zeros((4, 3), "i4")
    for key in [(slice(None), 0), slice(None, None, 2), [0], True, 1.0, "a", x > 0, x[0], 4]:
        with pytest.raises(IndexError):
            x[key]
    for use, error, words in [
        (lambda: x.reshape(5), ValueError, "cannot reshape"),
        (lambda: x.view("f8"), ValueError, "whole number"),
        (lambda: x.ravel()[1:3].view("f8"), ValueError, "aligned"),
        (lambda: x.view(">i4"), TypeError, "native"),
        (lambda: x.view(object), TypeError, "Python objects"),
        (lambda: x.fill([1, 2, 3]), ValueError, "shape"),
        (lambda: x.__setitem__(0, [1, 2]), ValueError, "broadcast"),
        (lambda: len(x[0, 0]), TypeError, "0-d"),
        (lambda: list(x[0, 0]), TypeError, "0-d"),
        (lambda: bool(x), ValueError, "ambiguous"),
        (lambda: hash(x), TypeError, "unhashable"),
    ]:
        with pytest.raises(error, match=words):
            use()


@holdable(sizes=(1,))
def test_shapes_and_views_never_wait(comm):
    with held(pynccl.Stream()) as stream, stream:
        x = pynccl.ones((2, 3)).copy()
        assert (np.shape(x), np.ndim(x), np.size(x), len(x)) == ((2, 3), 2, 6, 2)
        assert [row.view("u1").reshape(-1, 2).shape for row in x] == [(12, 2)] * 2
        assert not x.done()
    assert x.wait() is x and x.done()


@alone
def test_it_converts_and_prints_like_numpy(comm):
    x = pynccl.arange(6, dtype="i4").reshape(2, 3)
    one = x[1, 0]
    assert (x.item(4), x.item(1, 2), one.item(), x.tolist()) == (4, 5, 3, [[0, 1, 2], [3, 4, 5]])
    assert (int(one), float(one), complex(one), "abcd"[one], f"{one:03d}") == (3, 3, 3, "d", "003")
    assert one and not x[0, :1] and 5 in x and 6 not in x
    assert x.ravel()[one].item() == 3
    assert str(x) == str(x.numpy())
    where = f"device='{comm.device}')"
    assert repr(x) == f"Array([[0, 1, 2],\n       [3, 4, 5]], dtype=int32, {where}"
    assert repr(x[:0]) == f"Array([], shape=(0, 3), dtype=int32, {where}"
    assert "..." in repr(pynccl.zeros(2000))


@alone
def test_operators_give_numpys_results(comm):
    values = np.arange(1, 5, dtype="i2").reshape(2, 2)
    x = pynccl.asarray(values)
    names = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor eq ne lt le gt ge"
    for function in [*(getattr(operator, name) for name in names.split()), operator.matmul]:
        for left, right in [(x, x), (x, values), (values, x), (x, [1, 2])]:
            result = function(left, right)
            assert type(result) is np.ndarray
            assert_same(result, function(np.asarray(left), np.asarray(right)))
    for function in (operator.neg, abs, operator.invert, lambda a: 2 * a, lambda a: a / 2.0):
        assert_same(function(x), function(values))


@alone
def test_numpy_functions_read_it_and_write_back(comm):
    def steps(a):
        same = a
        a += 1
        a[1:] *= a[:-1]
        assert a is same and np.sqrt(a, out=a) is a and np.cumsum(a, out=a) is a
        np.add.at(a, [0, 0], 5)
        np.copyto(a[:2], a[2:])
        np.put(a, 3, -1)
        return [a, np.sum(a), np.concatenate([a, a]), np.where(a > 0, a, 0), *np.modf(a)]

    x = pynccl.arange(4.0)
    for found, expected in zip(steps(x), steps(np.arange(4.0)), strict=True):
        assert_same(found, expected)
    with pytest.raises(TypeError, match="cast"):
        x += 1j


@pytest.mark.parametrize(
    ("name", "error"),
    [("gpu", ValueError), ("cuda:x", ValueError), (-1, ValueError), (99, ValueError)]
    + [(bad, TypeError) for bad in (None, True, 0.0)],
)
def test_a_bad_device_is_refused(name, error):
    with pytest.raises(error, match="device"):
        pynccl.Device(name)


@alone
def test_devices_are_values(comm):
    device = comm.device
    spellings = [device, str(device)] + [device.index, "cuda"] * (device.kind == "cuda")
    assert {pynccl.Device(each) for each in spellings} == {pickle.loads(pickle.dumps(device))}
    assert repr(device) == f"Device('{device}')" and device.name and device.memory > 0
    if device.kind == "cuda":
        assert device.index < pynccl.device_count() and device.compute_capability >= 50
        assert device != pynccl.Device("cpu") and len(device.uuid) == 32


@alone
def test_a_view_that_numpy_makes_of_an_array_refuses_writes_that_would_be_lost(comm):
    x = pynccl.zeros((2, 2))
    for view in (np.ravel(x), np.reshape(x, 4), np.split(x, 2)[0], np.transpose(x)):
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 1
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(np.ones(view.shape), out=view)
    assert np.copy(x).flags.writeable and np.sort(x).flags.writeable and (x + 1).flags.writeable
