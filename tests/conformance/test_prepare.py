"""A prepared call repeats on the same buffers, and sees what is in them now."""

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.layouts import lay_out
from conformance.problems import CALLS, COUNTED, Problem, maker


@pytest.mark.parametrize("kind", ["numpy", "Array", "strided"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.worlds(sizes=(2,))
def test_every_call(comm, call, kind):
    make = (lambda values: lay_out(values, kind)) if kind == "strided" else maker(kind)
    problem = Problem(comm, call, "int32", (4, 3), seed=1).tell_counts()
    for out in (None, make(np.zeros(problem.out_shape, "int32"))):
        x, last = make(problem.x), comm.history()[-1:]
        prepared = comm.prepare(problem.name, x, *problem.arguments, **problem.options, out=out)
        assert [each.sequence for each in comm.history()[-1:]] == [each.sequence for each in last]
        for factor in (1, 0, 1, 0, 1):
            x[...] = problem.x * factor
            result = problem.unpack(prepared())
            if factor:
                problem.check(result)
            elif result is not None:
                assert not np.asarray(result).any()
            out = result if out is None else out
            assert result is None or result is out


@pytest.mark.parametrize("kind", ["numpy", "Array"])
@pytest.mark.worlds(sizes=(2,))
def test_send_recv_and_barrier_alone_and_in_a_group(comm, kind):
    x, out, peer = maker(kind)([0, 0]), maker(kind)([0, 0]), 1 - comm.rank
    send, recv = comm.prepare("send", x, peer), comm.prepare("recv", out, peer)
    barrier = comm.prepare("barrier")
    for step in range(5):
        x.fill(10 * step + comm.rank)
        if step == 3:
            with pynccl.group():
                results = send(), recv()
        else:
            results = (send(), recv()) if comm.rank else (recv(), send())[::-1]
        assert results[0] is None
        assert results[1] is out
        assert out.tolist() == [10 * step + peer] * 2
        assert barrier() is None


@pytest.mark.worlds(sizes=(2,))
def test_in_place_scalars_lists_and_ordered_ops(comm):
    x, values = np.ones(3, "int16"), [1]
    double, scalar = comm.prepare("all_reduce", x, out=x), comm.prepare("all_reduce", 1.5)
    listed = comm.prepare("all_reduce", values, "or")
    for step in range(1, 5):
        values[0] = step << comm.rank
        assert double() is x
        oracle.assert_same(x, np.full(3, 2**step, "int16"))
        assert (type(scalar()), scalar()) == (float, 3.0)
        assert listed().tolist() == [step | step << 1]


@pytest.mark.worlds(sizes=(2,))
def test_bad_arguments_raise_while_preparing(comm):
    with pytest.raises(ValueError, match="name is 'close'; pass one of all_reduce"):
        comm.prepare("close")
    with pytest.raises(ValueError, match="out has shape"):
        comm.prepare("all_reduce", np.ones(2), out=np.ones(3))
    with pytest.raises(TypeError, match="tiled"):
        comm.prepare("all_reduce", np.ones(2), tiled=True)
    for name in COUNTED:
        with pytest.raises(ValueError, match="without recv_counts="):
            comm.prepare(name, np.ones(2), *[[1, 1]] * (name == "all_to_all_v"))
