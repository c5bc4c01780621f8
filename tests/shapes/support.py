"""Arrays of every kind and layout, and communicators that have to cut everything into pieces."""

import contextlib
import dataclasses

import numpy as np
from conformance.layouts import LAYOUTS, lay_out

import pynccl

DTYPES = ["u1", "i2", "f4", "f8", "c16", "?", "S3", np.dtype([("a", "u1"), ("b", "f8")])]
NUMBERS = ["u1", "i2", "i4", "f4", "f8", "c8", "?"]


class GpuView:
    """Another library's GPU array, with the layout that `values` have within their arena."""

    def __init__(self, values):
        self.like, self.before = values, values.base.copy()
        self.arena = pynccl.asarray(values.base).wait()
        self.offset = values.ctypes.data - values.base.ctypes.data
        self.__cuda_array_interface__ = {
            **values.__array_interface__,
            "data": (self.arena.__cuda_array_interface__["data"][0] + self.offset, False),
            "stream": 1,
        }

    def numpy(self):
        """Also checks that nothing outside the view was written."""
        arena, like = self.arena.numpy(), self.like
        now, before = (
            np.ndarray(like.shape, like.dtype, each, self.offset, like.strides)
            for each in (arena, self.before)
        )
        before[...] = now
        assert (arena == self.before).all()
        return now


def values(random, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    numbers = random.integers(0, 2 if dtype == "?" else 20, shape)
    return np.asarray(numbers).astype(dtype)


def given(comm, random, x, kinds=("numpy", "layout", "Array", "view")):
    """The same values as an array of some kind, which may differ between ranks."""
    kind = random.choice(kinds)
    if kind == "numpy" or not x.size:
        return x.copy()
    if kind == "Array":
        return pynccl.asarray(x)
    if kind == "layout" or comm.backend != "nccl":
        return lay_out(x, random.choice(LAYOUTS))
    return GpuView(lay_out(x, random.choice(LAYOUTS[:5])))


def call_somehow(comm, random, name, x, options):
    """Plainly, in a group or prepared, which may differ between ranks."""
    how = random.choice(["plain", "group", "prepared"])
    if how == "prepared":
        return comm.prepare(name, x, **options)()
    with pynccl.group() if how == "group" else contextlib.nullcontext():
        return getattr(comm, name)(x, **options)


def assert_same(got, expected):
    got = got.numpy() if hasattr(got, "numpy") else np.asarray(got)
    np.testing.assert_array_equal(got.astype(got.dtype.newbyteorder("=")), expected, strict=True)


@contextlib.contextmanager
def scratch_of(comm, nbytes):
    """None leaves it as it is."""
    member, before = comm._state, comm._state.engine.capabilities
    settings = {"check": member.options.check, "deterministic": member.deterministic}
    try:
        smaller = dataclasses.replace(before, scratch_bytes=nbytes or before.scratch_bytes)
        member.engine.capabilities = smaller
        member.configure(**settings)
        yield
    finally:
        member.engine.capabilities = before
        member.configure(**settings)


def cases(comm, count):
    """For each case, a generator that all ranks share and one of this rank's own."""
    for seed in range(count):
        with scratch_of(comm, [None, 100, 1500][seed % 3]):
            yield [np.random.default_rng([seed, *own]) for own in ([comm.size], [comm.rank, 1])]


@contextlib.contextmanager
def nothing_sent(comm):
    before = comm._state.issued
    yield
    assert comm._state.issued == before
    assert comm.all_reduce(1) == comm.size
