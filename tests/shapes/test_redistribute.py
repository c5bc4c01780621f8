"""`redistribute` against NumPy: uneven, empty and overlapping boxes."""

import numpy as np
import pytest
from shapes.support import DTYPES, assert_same, cases, given, nothing_sent, values

import pynccl


def random_box(random, shape):
    if random.random() < 0.15:
        return None
    ends = [sorted(random.integers(-1, length + 2, 2).clip(0, length).tolist()) for length in shape]
    past = [(a or -n - 2, b + 2**70 * (b == n)) for (a, b), n in zip(ends, shape, strict=True)]
    return tuple(slice(*pair) for pair in (past if sum(shape) % 2 else ends))  # NumPy clips those


@pytest.mark.worlds(sizes=(3,))
def test_random_boxes_give_what_numpy_gives(comm):
    n, rank, refused = comm.size, comm.rank, 0
    for shared, own in cases(comm, 36):
        shape = tuple(shared.integers(1, 9, shared.integers(4)).tolist())
        haves, wants = ([random_box(shared, shape) for _ in range(n)] for _ in "hw")
        if shared.random() < 0.7:
            haves[shared.integers(n)] = tuple(slice(None) for _ in shape)
        # Each rank has other values, which shows who supplied an element.
        dtype = DTYPES[shared.integers(len(DTYPES))]
        copies = [values(shared, shape, dtype) for _ in range(n)]
        whole, known = np.zeros(shape, dtype), np.zeros(shape, bool)
        for copy, have in zip(copies[::-1], haves[::-1], strict=True):
            if have is not None:
                whole[have], known[have] = copy[have], True
        have, want = haves[rank], wants[rank]
        x = None if have is None else given(comm, own, copies[rank][(*have, ...)])
        options, expected = {"have": have, "want": want}, want is not None and whole[(*want, ...)]
        if want is not None and (haves == [None] * n or own.integers(2)):
            options["out"] = given(comm, own, np.zeros_like(expected))
        if not all(known[each].all() for each in wants if each is not None):
            refused += 1
            with pytest.raises(ValueError, match=r"wants \[.*which no rank has"):
                comm.redistribute(x, shape, **options)
            continue
        if shared.integers(2):
            got = comm.redistribute(x, shape, **options)
        else:
            got = comm.prepare("redistribute", x, shape, **options)()
        if want is None:
            assert got is None
        else:
            assert got is options.get("out", got)
            assert_same(got, expected)
    assert 0 < refused < 18


@pytest.mark.slow
@pytest.mark.worlds(sizes=(1, 2, 4))
def test_the_same_with_other_numbers_of_ranks(comm):
    test_random_boxes_give_what_numpy_gives(comm)


@pytest.mark.worlds(sizes=(3,))
def test_a_prepared_call_asks_once_and_can_be_in_a_group(comm):
    whole, r = np.arange(35.0).reshape(5, 7), comm.rank
    have, want = np.s_[[0, 1, 3][r] : [1, 3, 5][r]], np.s_[..., -7 + 2 * r :]
    x = whole[have].copy()
    move = comm.prepare("redistribute", x, whole.shape, have=have, want=want)
    issued = comm._state.issued
    assert_same(move(), whole[want])
    x *= 2
    with pynccl.group():
        got, total = move(), comm.all_reduce(np.ones(1))
    assert_same(got, 2 * whole[want])
    assert (total[0], comm._state.issued) == (3, issued + 3)
    assert [call.name for call in comm.history()[-2:]] == ["redistribute", "all_reduce"]


@pytest.mark.parametrize("make", [np.asarray, pynccl.asarray])
@pytest.mark.worlds(sizes=(2,))
def test_a_rank_without_x_gets_the_kind_and_dtype_of_the_others(comm, make):
    whole = np.arange(4).astype(DTYPES[-1])
    x, have = (make(whole), np.s_[:]) if comm.rank else (None, None)
    got = comm.redistribute(x, 4, have=have, want=np.s_[1:])
    assert type(got) is type(make(whole))
    assert_same(got, whole[1:])


@pytest.mark.worlds(sizes=(2,))
def test_x_and_out_may_overlap(comm):
    x = np.arange(4) + 4 * comm.rank
    have, want = slice(4 * comm.rank, 4 * comm.rank + 4), np.s_[2:6]
    assert comm.redistribute(x, 8, have=have, want=want, out=x).tolist() == [2, 3, 4, 5]


@pytest.mark.worlds(sizes=(2,))
def test_bad_boxes_are_refused_before_anything_is_sent(comm):
    good = {"x": np.zeros((2, 3)), "shape": (4, 3), "have": np.s_[:2], "want": np.s_[:1]}
    for error, words, changes in [
        (ValueError, "step 2", {"want": np.s_[::2]}),
        (ValueError, "has 2 axes", {"want": np.s_[:, :, :]}),
        (TypeError, "pass slices", {"want": np.s_[1]}),
        (TypeError, "an end of want is 1.5", {"want": np.s_[:1.5]}),
        (ValueError, r"x has shape \(2, 3\), but have is \[0:3, 0:3\]", {"have": np.s_[:3]}),
        (TypeError, "x is None", {"x": None}),
        (TypeError, "have is None", {"have": None}),
        (TypeError, "want is None", {"want": None, "out": np.zeros(1)}),
        (ValueError, r"result has shape \(1, 3\)", {"out": np.zeros(3)}),
        (TypeError, "out has dtype int64", {"out": np.zeros((1, 3), int)}),
        (ValueError, r"shape is \(4, -3\)", {"shape": (4, -3)}),
    ]:
        with nothing_sent(comm), pytest.raises(error, match=f"redistribute on rank .*{words}"):
            comm.redistribute(**good | changes)
    with pytest.raises(ValueError, match="prepare it before the group"), pynccl.group():
        comm.redistribute(**good)


@pytest.mark.parametrize("what", ["shape", "dtype"])
@pytest.mark.worlds(sizes=(2,))
def test_different_shapes_or_dtypes_are_a_mismatch(comm, what):
    x = np.zeros(2, "i4" if what == "dtype" and comm.rank else "f4")
    with pytest.raises(pynccl.MismatchError):
        comm.redistribute(x, 2 + (what == "shape") * comm.rank, have=np.s_[:2], want=np.s_[:2])
