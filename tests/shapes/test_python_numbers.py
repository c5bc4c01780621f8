"""A Python number comes back as one. An int is exact, or an OverflowError on every rank."""

import enum
import functools
import json
import operator
import random

import numpy as np
import pytest
from shapes.support import nothing_sent

import pynccl

OPS = {"sum": operator.add, "prod": operator.mul, "max": max, "min": min}
OPS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def same(got, expected):
    assert (type(got), got) == (type(expected), expected)


@pytest.mark.worlds(sizes=(3,))
def test_numbers_keep_their_type(comm):
    right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    for x, total in [(True, True), (2, 6), (0.5, 1.5), (1j, 3j), (np.float64(1), np.float64(3))]:
        same(comm.all_reduce(x), total)
        same(comm.reduce(x, root=1), total if comm.rank == 1 else None)
        same(comm.broadcast(x), x)
        same(comm.send_recv(x, dest=right, source=left), x)
        same(type(comm.scan(x)), type(x))
        same(comm.prepare("all_reduce", x)(), total)
        same(comm.all_reduce({"x": x})["x"], total)
        same(comm.prepare("all_reduce", {"x": x, "y": np.ones(2)})()["x"], total)
        assert comm.all_gather(x).dtype == np.asarray(x).dtype
    same(comm.all_reduce(enum.IntEnum("Big", {"A": 2**62}).A), 3 * 2**62)
    same(round(comm.all_reduce(comm.rank**2, "avg"), 12), round(5 / 3, 12))
    same(comm.scan(comm.rank, "avg"), comm.rank / 2)
    assert json.dumps(comm.all_reduce({"n": comm.rank, "x": 0.5}, "avg")) == '{"n": 1.0, "x": 0.5}'
    same(comm.broadcast({"seed": 2**64 - 1})["seed"], 2**64 - 1)


@pytest.mark.worlds(sizes=(1, 3))
def test_ints_are_exact_also_beside_arrays_which_wrap(comm):
    shared, own = random.Random(0), random.Random(comm.rank)
    kinds = [int, int, np.int64, np.array, lambda x: np.array([x]), pynccl.asarray]
    for op in [*OPS] * 4:
        edges = [-(2**63), 2**63 - 1, 2**62, -1, shared.getrandbits(64) - 2**63]
        terms = [shared.choice(edges) for _ in range(comm.size)]
        x = own.choice(kinds)(terms[comm.rank])
        tree = comm.all_reduce({"a": x, "b": np.ones(2, int), "c": np.int64(1), "d": 1}, op)
        assert tree["b"][0] == tree["c"] == tree["d"] == functools.reduce(OPS[op], [1] * comm.size)
        reduced, in_tree = comm.reduce(x, op), comm.reduce({"a": x}, op)
        assert (reduced is None) == (in_tree is None) == bool(comm.rank)
        for got, count in [
            (comm.all_reduce(x, op), comm.size),
            (tree["a"], comm.size),
            (reduced, comm.size * (not comm.rank)),
            (in_tree and in_tree["a"], comm.size * (not comm.rank)),
            (comm.scan(x, op), comm.rank + 1),
            (comm.scan(x, op, exclusive=True), comm.rank),
        ]:
            if count:
                exact = functools.reduce(OPS[op], terms[:count])
                wrapped = (exact + 2**63) % 2**64 - 2**63
                same(*((got, exact) if type(x) is int else (got.item(), wrapped)))
    for x in (5, np.int64(5)):
        assert [comm.scan(x, op, exclusive=True) for op in ("sum", "prod")] == [
            5 * comm.rank,
            5**comm.rank,
        ]


@pytest.mark.worlds(sizes=(3,))
def test_an_int_past_64_bits_raises_on_every_rank(comm):
    x = -(2**70) if comm.rank == 1 else 1
    for call in (comm.all_reduce, comm.reduce, comm.scan, lambda x: comm.reduce({"n": x}, "max")):
        with pytest.raises(OverflowError, match="the int of rank 1 does not fit"):
            call(x)
    for call in (comm.broadcast, comm.all_gather, lambda x: comm.broadcast({"n": x})):
        with nothing_sent(comm), pytest.raises(OverflowError, match="65 bits"):
            call(2**64)


@pytest.mark.worlds(sizes=(3,))
def test_nccls_own_reduction_refuses_an_int_that_could_wrap(comm):
    same(comm.all_reduce(2**61, pynccl.native("sum")), 3 * 2**61)
    same(comm.all_reduce(comm.rank, pynccl.native("avg")), 1.0)
    for x, op in [(2**62, "sum"), (2**21, "prod"), (2**63, "max")]:
        with nothing_sent(comm), pytest.raises(OverflowError, match="could wrap"):
            comm.all_reduce(x, pynccl.native(op))


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.worlds(sizes=(3,))
def test_in_a_group_an_int_fits_or_raises(comm, wait):
    swing = [2**62, 2**62, -(2**62)][comm.rank]
    with pynccl.group(wait=wait) as work:
        total, before = comm.all_reduce(swing), comm.scan(2, exclusive=True)
        with pynccl.group():
            tree = comm.all_reduce({"n": 3})
    work.wait()
    assert (total, before, tree["n"]) == (2**62, 2 * comm.rank, 9)
    for call, x in [(comm.reduce, 2**62), (comm.scan, swing)]:
        with pytest.raises(OverflowError, match="in a group the result is an int64"):
            with pynccl.group(wait=wait) as work:
                call(x)
            assert comm.all_reduce(1) == comm.all_reduce(1) == 3
            work.wait()
    assert comm.all_reduce(1) == 3


@pytest.mark.worlds("host", sizes=(2,))
def test_text_keeps_the_zeros_at_its_end(comm):
    for text in (b"id\0\0", "id\0", b"", b"\0"):
        assert comm.broadcast(text) == text
        assert len(comm.broadcast({"x": text})["x"]) == len(text)


@pytest.mark.worlds("host", sizes=(2,))
def test_a_schedule_treats_numbers_alike(comm):
    ring = pynccl.algorithms.schedule("all_reduce", "ring", 2)
    same(pynccl.algorithms.run(comm, ring, 3), 6)
    same(pynccl.algorithms.run(comm, ring, comm.rank, "avg"), 0.5)
    with pytest.raises(OverflowError, match=str(2**63)):
        pynccl.algorithms.run(comm, ring, 2**62)


@pytest.mark.slow
@pytest.mark.worlds("nccl", library="wheel", sizes=(2,))
def test_on_nvidias_library(comm):
    same(comm.all_reduce(2**62), 2**63)
    assert comm.scan(np.int64(3) if comm.rank else 3) == 3 + 3 * comm.rank
    assert comm.all_reduce({"n": 2**62, "loss": 0.5}) == {"n": 2**63, "loss": 1.0}
