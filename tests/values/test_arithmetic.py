"""`astype` and the in-place operators of `Array`: NumPy's bits, on the device, in stream order."""

import itertools

import numpy as np
import pytest
from conformance import oracle
from streams.support import alone, controls, held, standin_only
from values.elementwise import OPERATORS, REALS, cast_case, updated, wild

import pynccl

NUMBERS = [*REALS, *map(np.dtype, oracle.COMPLEX)]
PYTHON_SCALARS = [True, 0, 3, -7, 300, 2**62 + 1, 2**70, 0.1, -0.0, 1e-40, 1e300, float("nan"), 2j]


@alone
def test_every_cast_gives_numpys_bits(comm):
    for number, (old, new) in enumerate(itertools.product(REALS, REALS)):
        values, expected = cast_case(np.random.default_rng(number), 1100, old, new)
        oracle.assert_same(pynccl.asarray(values)[1:].astype(new), expected[1:])


@pytest.mark.worlds("host", sizes=(1,))
def test_a_cast_of_many_blocks(comm):
    values = np.arange(3_000_001, dtype="i4")
    for dtype in "f4", "i2":
        oracle.assert_same(pynccl.asarray(values).astype(dtype), values.astype(dtype))


@alone
def test_a_float_that_fits_no_integer_gives_the_same_on_every_device(comm):
    x = pynccl.asarray([np.nan, np.inf, -1e30])
    assert x.astype("int32").tolist() == [-(2**31)] * 3
    assert x.astype("float32").astype("int64").tolist() == [-(2**63)] * 3


def check_update(name, values, other, as_given=None):
    """Both give the same bits or raise the same error."""
    x, given = pynccl.asarray(values), other if as_given is None else as_given
    try:
        expected = updated(name, values, other)
    except (TypeError, OverflowError) as error:
        expected = values
        with pytest.raises(type(error)), np.errstate(all="ignore"):
            OPERATORS[name](x, given)
    else:
        with np.errstate(all="ignore"):
            assert OPERATORS[name](x, given) is x
    oracle.assert_same(x, expected)


@alone
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_every_operator_gives_numpys_bits_or_its_error(comm, name):
    random = np.random.default_rng(len(name))
    for dtype in NUMBERS:
        values, other = wild(random, 1100, dtype), wild(random, 1100, dtype)
        check_update(name, values, other, pynccl.asarray(other))
        for scalar in [*PYTHON_SCALARS, *[wild(random, 1, each)[0] for each in NUMBERS]]:
            check_update(name, values[:270], scalar)


@alone
def test_other_operands_follow_numpys_rules(comm):
    values = np.arange(1, 7, dtype="f4").reshape(2, 3)
    for other in values[0], values.astype("f8") / 7, values.T.copy().T, np.array(0.1), [1, 2, 3]:
        check_update("divide", values, other)
        check_update("divide", values, other, pynccl.asarray(other))
        check_update("divide", values, other, pynccl.asarray(other, device="cpu"))
    for shape in (), (0, 3):
        check_update("add", np.ones(shape), np.ones(shape), pynccl.ones(shape))
        oracle.assert_same(pynccl.ones(shape).astype("i2"), np.ones(shape, "i2"))


@alone
def test_operands_may_overlap(comm):
    def steps(a):
        a += a
        a[1:] -= a[:-1]
        a[:-3] *= a[3:]
        return a

    oracle.assert_same(
        steps(pynccl.arange(3000.0).astype("f4")), steps(np.arange(3000, dtype="f4"))
    )


@alone
def test_they_return_at_once_and_keep_their_order_across_streams(comm):
    x, y = pynccl.ones(5, "f4"), pynccl.full(5, 2, "f4")
    with held(pynccl.Stream()) as first:
        with first:
            x += y
        y *= 10  # after the read of y
        with pynccl.Stream():
            x /= 2
            x -= y
        half = x.astype("bfloat16")
        x.fill(0)
        assert not half.done()
    assert (half.dtype.name, half.tolist()) == ("bfloat16", [-18.5] * 5)


@standin_only(sizes=(1,))
def test_no_byte_passes_through_cpu_memory(comm):
    arrays = [pynccl.ones(1000, name).wait() for name in oracle.FLOATS]
    counts, waves = pynccl.ones(9, "i4").wait(), pynccl.ones(9, "c8").wait()
    before = controls().usage()
    for x in arrays:
        for update, other in itertools.product(OPERATORS.values(), [x, 2, 0.5, np.sqrt(2)]):
            update(x, other)
        x.astype("i1").astype(bool).wait()
    counts *= np.int64(3)
    waves += waves
    counts.wait(), waves.wait()
    after = controls().usage()
    assert after.bytes_to_host == before.bytes_to_host
    assert after.bytes_to_device == before.bytes_to_device


@alone
def test_bad_input_is_refused(comm):
    x = pynccl.ones(4)
    for array, dtype in (x, "c16"), (x, "U3"), (pynccl.ones(2, "c8"), "f4"):
        with pytest.raises(TypeError, match=r"cannot cast .* pynccl\.asarray\(x, dtype\)"):
            array.astype(dtype)
    with pytest.raises(ValueError, match="broadcast"):
        x += pynccl.ones(3)
    other = pynccl.ones(4)
    with pynccl.group():
        comm.all_reduce(x, out=x)
        for early in lambda: x.astype("f4"), lambda: x.__imul__(2), lambda: other.__iadd__(x):
            with pytest.raises(ValueError, match="same group"):
                early()
    frozen = pynccl.from_dlpack(np.broadcast_to(np.ones(4), 4))
    with pytest.raises(ValueError, match="read-only"):
        frozen += 1
    assert x.tolist() == other.tolist() == frozen.tolist() == [1] * 4
