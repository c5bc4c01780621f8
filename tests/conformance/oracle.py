"""What every call must return, in plain NumPy, and how two results are compared."""

import functools
import math

import ml_dtypes
import numpy as np

import pynccl

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FLOATS = [*NARROW, "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
REDUCIBLE = ["bool", *INTEGERS, *FLOATS, *COMPLEX]

UFUNCS = {
    **dict.fromkeys(["sum", "avg", "premul_sum"], np.add),
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS = ["max", "min", "fmax", "fmin"]


def ops_of(dtype):
    name = np.dtype(dtype).name
    if name in COMPLEX:
        return ["sum", "prod", "avg"]
    extras = ["avg", "premul_sum"] if name in FLOATS else ["and", "or", "xor"]
    return ["sum", "prod", *COMPARISONS, *extras]


def name_of(code):
    """The name here of the fold's `Op`, whose MAX skips NaN as NCCL's does."""
    names = {"max": "fmax", "min": "fmin", "maximum": "max", "minimum": "min"}
    return names.get(code.name.lower(), code.name.lower())


def spell(op, scale=0.5):
    """The op as a user passes it."""
    if op == "premul_sum":
        return pynccl.premul_sum(scale)
    return UFUNCS[op] if op in ("fmax", "fmin") else op


@np.errstate(all="ignore")
def fold(xs, op, scales=None):
    """((x0 op x1) op x2) ..., with narrow floats accumulated in float32 and rounded once."""
    dtype, shape = xs[0].dtype, xs[0].shape
    xs = [x.reshape(-1) for x in xs]
    if dtype.kind == "c":
        pairs = [np.ascontiguousarray(x).view(x.real.dtype) for x in xs]
        total = functools.reduce(_multiply_pairs, pairs) if op == "prod" else fold(pairs, op)
        return total.view(dtype).reshape(shape)
    if dtype.kind == "b":
        xs = [x.view(np.uint8) != 0 for x in xs]
    elif dtype.name in FLOATS:
        wide = np.dtype(np.float32) if dtype.name in NARROW else dtype
        xs = [x.astype(wide) for x in xs]
        xs = [np.where(np.isnan(x), np.nan, x) for x in xs]  # C's fmax skips only a quiet NaN
        if op == "premul_sum":
            factors = np.array(scales or [0.5] * len(xs)).astype(dtype).astype(wide)
            xs = [(x * k).astype(dtype).astype(wide) for x, k in zip(xs, factors, strict=False)]
    total = functools.reduce(UFUNCS[op], xs)
    if op == "avg":  # where the sum overflows, it is taken of terms that are 2**32 times smaller
        shrunk = functools.reduce(np.add, [x / 2**32 for x in xs])
        total = np.where(np.isfinite(total), total / len(xs), shrunk / len(xs) * 2**32)
    return total.astype(dtype).reshape(shape)


def _multiply_pairs(a, b):
    """NumPy's own complex product fuses a multiplication and an addition on some processors."""
    real, imaginary = a[::2] * b[::2] - a[1::2] * b[1::2], a[::2] * b[1::2] + a[1::2] * b[::2]
    return np.stack([real, imaginary], axis=1).reshape(-1)


def identity(op, dtype):
    if op in COMPARISONS:
        if dtype.kind == "b":
            low, high = False, True
        elif dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            low, high = (-448, 448) if dtype.name == "float8_e4m3fn" else (-np.inf, np.inf)
        return np.array(low if op.endswith("max") else high, dtype)
    return np.array(UFUNCS[op].identity).astype(dtype)


def any_bits(random, shape, dtype):
    count = math.prod(shape)
    return np.ndarray(shape, dtype, bytearray(random.bytes(count * dtype.itemsize)))


@np.errstate(all="ignore")
def wild(random, shape, dtype):
    """Extremes, NaN, infinities, subnormals, any bits at all, and sums that cancel."""
    values = any_bits(random, shape, dtype)
    if dtype.kind == "c":
        parts = wild(random, (values.size * 2,), values.real.dtype)
        return parts.view(dtype).reshape(shape)
    if dtype.kind == "b":
        specials = np.array([0, 0, 0, 1], bool)
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        specials = np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1], dtype)
    elif dtype.name in FLOATS:
        limits = ml_dtypes.finfo(dtype)
        edges = [limits.max, limits.tiny, limits.smallest_subnormal, 0, 1, np.inf, np.nan]
        edges = np.array([float(edge) for edge in edges])
        ordinary = random.normal(size=50) * 4.0 ** random.integers(-2, 3, 50)
        specials = np.concatenate([edges, -edges, ordinary]).astype(dtype)
    else:
        return values
    chosen = random.random(shape) < 0.7
    values[chosen] = random.choice(specials, np.count_nonzero(chosen))
    return values


@np.errstate(all="ignore")
def tame(random, shape, dtype, op):
    """Floats that reduce exactly in any order, over up to four ranks."""
    if dtype.kind == "c":
        return (random.integers(-2, 3, shape) + 1j * random.integers(-2, 3, shape)).astype(dtype)
    values = random.integers(-2, 3, math.prod(shape)).astype(float)
    if op in ("sum", *COMPARISONS):
        values[::5] *= float(ml_dtypes.finfo(dtype).smallest_subnormal)
    specials = [np.nan, np.inf, -np.inf]
    chosen = random.random(values.shape) < 0.06
    values[chosen] = random.choice(specials, np.count_nonzero(chosen))
    return values.astype(dtype).reshape(shape)


@np.errstate(all="ignore")
def assert_same(got, expected, *, compare="bits", tolerance=0.0):
    """`compare` is "bytes", "bits" (in which all NaN are equal) or "values" (and both zeros)."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape, f"shape {got.shape}, expected {expected.shape}"
    native = got.dtype.newbyteorder("=")
    assert native == expected.dtype, f"dtype {got.dtype}, expected {expected.dtype}"
    if not got.dtype.isnative:
        got = got.astype(native)
    got, expected = np.ascontiguousarray(got).ravel(), np.ascontiguousarray(expected).ravel()
    if got.tobytes() == expected.tobytes():
        return
    if got.dtype.kind == "c":
        got, expected = got.view(got.real.dtype), expected.view(got.real.dtype)
    raw = f"V{got.itemsize}"
    same = got.view(raw) == expected.view(raw)
    if compare != "bytes" and got.dtype.name in FLOATS:
        a, b = got.astype(float), expected.astype(float)
        same |= np.isnan(a) & np.isnan(b)
        if compare == "values":
            same |= abs(a - b) <= tolerance
    wrong = np.flatnonzero(~same)
    assert not wrong.size, (
        f"{wrong.size} of {got.size} {got.dtype} differ, at {wrong[:5]}: "
        f"got {got[wrong[:5]]}, expected {expected[wrong[:5]]}"
    )
