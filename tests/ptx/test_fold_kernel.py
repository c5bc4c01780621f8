"""The shipped fold.ptx, executed, against NumPy."""

import functools
import itertools
import struct

import ml_dtypes
import numpy as np
import pytest
from conformance import oracle
from ptx.machine import READ, WRITE, Fault, Memory, shipped

from pynccl._plans.dtypes import Type
from pynccl._plans.ops import Op

pytestmark = pytest.mark.thorough

SCALE = 0.3
CODES = {oracle.name_of(code): code for code in Op}


def ops_of(code):
    name = code.dtype.name
    if name in oracle.COMPLEX:
        return ["prod"]  # a sum is planned as one of reals
    if name in oracle.FLOATS:
        return ["sum", "prod", "avg", "scale", *oracle.COMPARISONS]
    return ["fmax", "fmin", "and", "or", "xor", *([] if name == "bool" else ["sum", "prod"])]


def each_case(codes):
    cases = [(code, op) for code in codes for op in ops_of(code)]
    return pytest.mark.parametrize(("code", "op"), cases, ids=[f"{c.name}-{op}" for c, op in cases])


def job(code, op, out, rows, count, stride, n, prefixes=False):
    """`struct fold_job` of src/fold/job.h."""
    return struct.pack("QQQqd4i", out, rows, count, stride, SCALE, n, code, CODES[op], prefixes)


def doubled(x):
    largest = float(ml_dtypes.finfo(x.dtype).max)
    wide = x.astype(float)
    return np.where(np.isfinite(wide), np.clip(2 * wide, -largest, largest), wide).astype(x.dtype)


def to_keys(bits, *, nan_is_largest):
    """Positive floats count up from the middle of the integers, and negative ones down."""
    floats, middle = bits.view(f"f{bits.itemsize}"), 1 << (8 * bits.itemsize - 1)
    magnitude = np.abs(floats).view(bits.dtype)
    keys = np.where(np.signbit(floats), middle - 1 - magnitude, middle + magnitude)
    return np.where(np.isnan(floats), bits.dtype.type((2 * middle - 1) * nan_is_largest), keys)


def from_keys(keys):
    middle = 1 << (8 * keys.itemsize - 1)
    return np.where(keys >= middle, keys - middle, middle + (middle - 1 - keys))


PASSES = {
    "double": doubled,
    "max_key": functools.partial(to_keys, nan_is_largest=True),
    "min_key": functools.partial(to_keys, nan_is_largest=False),
    "from_key": from_keys,
}


@np.errstate(all="ignore")
def expected(rows, op):
    if op in PASSES:
        return PASSES[op](rows[0])
    if op != "scale":
        return oracle.fold(list(rows), op)
    wide = np.promote_types(np.float32, f"f{max(rows.itemsize, 4)}")
    return (oracle.fold(list(rows.astype(wide)), "sum") * wide.type(SCALE)).astype(rows.dtype)


def check(code, op, rows, *, shifts=(0, 0, 0), prefixes=False, onto=None, grid=(2, 3)):
    """`shifts` move the rows, `out` and the stride off 16 bytes. `onto` makes `out` that row."""
    n, count = rows.shape
    stride = -(-rows[0].nbytes // 16) * 16 + 16 + shifts[2]
    start, room = 16 + shifts[0], -(-n * stride // 16) * 16 + 32
    out_start = room + shifts[1] if onto is None else start + onto * stride
    memory, strides = Memory(2 * room), (stride, rows.itemsize)
    memory.array(READ, start, rows.shape, rows.dtype, strides)[...] = rows
    out = memory.array(WRITE, out_start, (n if prefixes else 1, count), rows.dtype, strides)
    if onto is None:
        out.view(np.uint8)[...] = 0x5A

    argument = job(code, op, out_start, start, count, stride, n, prefixes)
    state = shipped("fold").launch(memory, argument, *grid)
    for k, result in enumerate(out, 1 if prefixes else n):
        # NumPy does not say which of two zeros is the larger.
        compare = "values" if op in oracle.COMPARISONS else "bits"
        oracle.assert_same(result, expected(rows[:k], op), compare=compare)
    return state


def random_rows(code, n, count):
    return oracle.wild(np.random.default_rng([code, n, count]), (n, count), code.dtype)


def alignment(code):
    return code.size // 2 if code.dtype.kind == "c" else code.size


@each_case(Type)
def test_every_type_and_operation_in_packets_and_by_elements(code, op):
    unit, count = alignment(code), 1600 // code.size + 3
    for n, prefixes in itertools.product([1, 2, 3, 7], [False, True]):
        rows = random_rows(code, n, count)
        for shifts in (0, 0, 0), (unit, unit, 0), (0, unit, 0):
            check(code, op, rows, shifts=shifts, prefixes=prefixes)


@pytest.mark.parametrize("code", Type, ids=lambda code: code.name)
def test_every_head_and_tail(code):
    op, unit = ops_of(code)[0], alignment(code)
    rows = random_rows(code, 2, 48 // code.size + 1)
    for count in range(1, rows.shape[1] + 1):
        for shift in range(0, 16, unit):
            check(code, op, rows[:, :count], shifts=(shift, shift, 0), grid=(1, 2))
        check(code, op, rows[:, :count], shifts=(0, 0, unit), grid=(1, 2))


@pytest.mark.parametrize("code", Type, ids=lambda code: code.name)
@pytest.mark.parametrize("n", [1, 2, 5])
def test_the_result_may_replace_a_row(code, n):
    op, rows = ops_of(code)[-1], random_rows(code, n, 301)
    for shifts in (0, 0, 0), (8, 0, 0), (0, 0, 8):
        check(code, op, rows, shifts=shifts, onto=0, prefixes=True)
        for row in range(n):
            check(code, op, rows, shifts=shifts, onto=row)


@each_case([Type.BOOL, Type.FLOAT8_E4M3FN, Type.FLOAT8_E5M2, Type.FLOAT16, Type.BFLOAT16])
def test_every_pair_of_bools_and_of_fp8_and_every_16_bit_float(code, op):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    if code.size == 1:
        rows = np.stack([patterns >> 8, patterns & 255]).astype(np.uint8)
    else:
        rows = np.stack([patterns, np.random.default_rng(0).permutation(patterns)])
    check(code, op, rows.view(code.dtype))


@pytest.mark.parametrize("code", [Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64], ids=str)
def test_the_passes_around_a_reduction_of_nccls(code):
    row = random_rows(code, 1, 1003)
    cases = [(code, "double", row)]
    if keys := {4: Type.UINT32, 8: Type.UINT64}.get(code.size):
        cases += [(keys, op, row.view(keys.dtype)) for op in ("max_key", "min_key", "from_key")]
    for case in cases:
        for shifts, onto in itertools.product([(0, 0, 0), (8, 0, 0)], [None, 0]):
            check(*case, shifts=shifts, onto=onto)


@pytest.mark.parametrize("code", [Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64], ids=str)
def test_every_prefix_of_the_largest_floats_has_a_finite_average(code):
    rows = np.full((9, 21), ml_dtypes.finfo(code.dtype).max)
    rows[:, ::2] = -rows[:, ::2]
    assert all(np.isfinite(expected(rows[:k], "avg")).all() for k in range(1, 10))
    check(code, "avg", rows, prefixes=True, onto=0)


@pytest.mark.parametrize("grid", [(1, 1), (3, 32), (2, 256)], ids=str)
def test_any_grid_covers_the_rows(grid):
    for n, count in (1, 70), (1, 20_001), (9, 3_001):
        check(Type.INT16, "sum", random_rows(Type.INT16, n, count), grid=grid)


@pytest.mark.parametrize("code", Type, ids=lambda code: code.name)
def test_aligned_rows_are_read_and_written_once_and_16_bytes_at_a_time(code):
    state = check(code, ops_of(code)[0], random_rows(code, 3, 50 * 16 // code.size))
    assert (list(state.loads), list(state.stores)) == ([0] * 16 + [150], [0] * 16 + [50])


def test_the_pass_over_bools_writes_only_the_packets_that_are_not_yet_0_and_1():
    flags = np.resize(np.uint8([0, 1, 1]), (1, 1600))
    flags[0, [3, 100, 101, 1599]] = 2, 128, 255, 4
    assert sum(check(Type.BOOL, "or", flags.view(bool), onto=0).stores) == 3


@pytest.mark.parametrize("out_shift", [0, 1], ids=["packets", "elements"])
def test_addresses_beyond_4_gib(out_shift):
    """The grid strides 4 GiB. Only its first thread has memory, and the second ends the launch."""
    memory, far, width = Memory(20 << 30), 1 << 32, 1 if out_shift else 16
    start, stride, out_start = 16, far + 64, 3 * far + out_shift
    memory.array(READ, start, (2, 2, width), np.uint8, (stride, far, 1))[...] = [
        [[1], [2]],
        [[10], [20]],
    ]
    out = memory.array(WRITE, out_start, (2, width), np.uint8, (far, 1))
    argument = job(Type.UINT8, "sum", out_start, start, far + 16, stride, 2)
    with pytest.raises(Fault, match=f"forbidden access at address {start + width}$"):
        shipped("fold").launch(memory, argument, far // width // 256, 256)
    assert out.tolist() == [[11] * width, [22] * width]
