"""Records with gaps arrive whole, and the bytes in the gaps of a view are left alone."""

import numpy as np
import pytest
from conformance.oracle import any_bits

import pynccl
from pynccl._glue import owns_padding

PAIR = np.dtype("u1,i4", align=True)
WIDE = np.dtype(
    [("a", "u1"), ("b", "i2"), ("c", PAIR, (2,)), ("d", "U3"), ("e", "f8"), ("f", PAIR, (9,))],
    align=True,
)
SUBSETS = [["a"], ["a", "e"], ["e", "b"], ["b", "c", "d"], ["a", "f"], list(WIDE.names)]


def records(seed, shape):
    array = np.empty(shape, WIDE)
    array.reshape(-1).view("u1")[:] = any_bits(
        np.random.default_rng(seed), (array.nbytes,), np.dtype("u1")
    )
    array["d"], array["e"] = f"#{seed}", seed
    return array


@pytest.mark.worlds(sizes=(2,))
@pytest.mark.parametrize("fields", SUBSETS, ids="".join)
@pytest.mark.parametrize("step", [1, 2])
def test_only_the_fields_of_out_are_written(comm, fields, step):
    xs = [records(rank, 5 * step)[fields][::step] for rank in range(2)]
    for x in xs[comm.rank], pynccl.asarray(xs[comm.rank]).numpy():
        whole, expected = records(9, (2, 5 * step)), records(9, (2, 5 * step))
        for rank in range(2):
            expected[fields][rank, ::step] = xs[rank]
        comm.all_gather(x, out=whole[fields][:, ::step])
        assert (whole == expected).all()
        assert (comm.all_gather(x) == expected[fields][:, ::step]).all()


@pytest.mark.worlds(sizes=(2,))
@pytest.mark.parametrize("call", ["all_gather", "all_gather_v", "all_to_all_v"])
@pytest.mark.parametrize("count", [1, 1000])
def test_records_in_borrowed_memory_keep_the_bytes_between_their_fields(comm, call, count):
    memory = bytearray(b"\xee" * 16 * count)
    x, out = np.array([(comm.rank, -1)] * count, PAIR), np.frombuffer(memory, PAIR)
    if call == "all_to_all_v":
        comm.all_to_all_v(np.tile(x, 2), [count] * 2, out=out)
    else:
        getattr(comm, call)(x, out=out.reshape(2, -1) if call == "all_gather" else out)
    assert memory.hex() == "00eeeeeeffffffff" * count + "01eeeeeeffffffff" * count


@pytest.mark.worlds("host", sizes=(1,))
def test_padding_is_free_only_in_memory_that_was_made_for_those_records(comm):
    array = np.zeros(6, PAIR)
    assert all(map(owns_padding, [array, array[2:], array[::-2], array.reshape(2, 3).T]))
    assert not owns_padding(array[["f1"]])
    assert not owns_padding(array.view("u1")[4:-4].view(PAIR))
    assert not owns_padding(np.ndarray(3, PAIR, array, strides=(12,)))
    assert not owns_padding(np.zeros(6, "i8").view(PAIR))
    assert not owns_padding(np.frombuffer(bytearray(16), PAIR))
