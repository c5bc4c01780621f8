"""Random calls: collective x dtype x op x shape x layout x mode, on every number of ranks."""

import contextlib

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.layouts import LAYOUTS, assert_nothing_else_touched, lay_out
from conformance.problems import CALLS, FIXED, REDUCING, Problem


def pick(random, choices):
    return choices[random.integers(len(choices))]


def draw(comm, random):
    """What all ranks must agree on."""
    call, dtype = pick(random, CALLS + REDUCING * 2), pick(random, oracle.REDUCIBLE)
    ops = [op for op in oracle.ops_of(dtype) if (call, op) != ("scan-exclusive", "avg")]
    shape = [pick(random, [0, 1, 1, 2, 2, 3, 3, 5, 7, 16]) for _ in range(random.integers(4))]
    if random.random() < 0.15:
        shape = [int(2 ** random.uniform(6, 15))]
    deterministic, seed = bool(random.integers(2)), int(random.integers(1 << 32))
    op = pick(random, ops)
    problem = Problem(comm, call, dtype, tuple(shape), op, seed=seed, ordered=deterministic)
    return problem, deterministic, random.random() < 0.25


def check_random_calls(comm, seed, count):
    shared = np.random.default_rng([seed, comm.size])
    own = np.random.default_rng([seed, comm.size, comm.rank + 1])
    for _ in range(count):
        problem, deterministic, grouped = draw(comm, shared)
        kinds = [pick(own, [*LAYOUTS, "Array", "Array"]) for _ in range(2)]
        form = pick(own, ["new", "out", "in_place"][: 2 + (problem.call in FIXED)])
        problem.description += f", {form}, {kinds}, {deterministic=}, {grouped=}"
        make_x, make_out = (
            pynccl.asarray if kind == "Array" else lambda x, kind=kind: lay_out(x, kind)
            for kind in kinds
        )
        x, out = problem.in_place(make_x) if form == "in_place" else (make_x(problem.x), None)
        if form == "out":
            out = make_out(np.zeros(problem.out_shape, problem.dtype))
        if grouped:
            problem.tell_counts()
        with (
            pynccl.deterministic(deterministic),
            pynccl.group() if grouped else contextlib.nullcontext(),
        ):
            result = problem.run(x, out=out)
        problem.check(result)
        if form != "in_place":
            oracle.assert_same(x, problem.x, compare="bytes")
        if form == "out" and isinstance(out, np.ndarray):
            assert_nothing_else_touched(out)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(comm, seed):
    check_random_calls(comm, seed, 50)


@pytest.mark.worlds(sizes=(3,), options={"check": True})
def test_random_calls_pass_the_check(comm):
    check_random_calls(comm, 10, 50)


@pytest.mark.parametrize("seed", range(20, 23))
@pytest.mark.worlds("nccl", sizes=(3,), nccl_version=21803)
@pytest.mark.thorough
def test_random_calls_on_nccl_2_18(comm, seed):
    check_random_calls(comm, seed, 50)


@pytest.mark.worlds("nccl", sizes=(2,), nccl_version=22707)
def test_random_calls_on_nccl_2_27(comm):
    check_random_calls(comm, 30, 50)


@pytest.mark.slow
@pytest.mark.deadline(120)
def test_many_more_random_calls(comm):
    check_random_calls(comm, 100, 500)
