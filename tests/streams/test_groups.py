"""`group(wait=False)`: NumPy and foreign buffers, asynchronously."""

import gc
import weakref

import numpy as np
import pytest
from streams.support import alone, delay, eventually, held, holdable, total

import pynccl


@holdable(sizes=(2,))
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_it_returns_at_once_and_the_work_says_when_the_results_are_there(comm, step):
    x, out = np.full(4, comm.rank + 1.0), np.zeros(8)[: 4 * step : step]
    with held(comm.stream):
        with pynccl.group(wait=False) as work:
            comm.all_reduce(x, out=out)
            gathered = comm.all_gather(x)
            assert not work.done()
        assert not work.done() and not out.any()
        with pytest.raises(pynccl.CommTimeoutError, match="can be waited for again"):
            work.wait(0.01)
    eventually(work.done)
    assert out.tolist() == [total(comm)] * 4
    assert gathered[:, 0].tolist() == [1, 2]
    out[...] = 0
    work.wait()
    assert not out.any()  # a result is delivered once


@holdable(sizes=(2,))
def test_a_later_call_waits_for_the_group_that_has_its_buffer(comm):
    x, other = np.full(8, comm.rank + 1)[::2], pynccl.Stream()
    for _ in range(3):
        comm.all_reduce(x.copy())
    delay(comm.stream, 20)
    with pynccl.group(wait=False):
        comm.all_reduce(x, out=x)
    assert comm.all_reduce(x, stream=other).tolist() == [total(comm) * comm.size] * 4


@holdable(sizes=(2,))
def test_a_new_result_waits_by_itself_when_it_is_read(comm):
    delay(comm.stream, 20)
    with pynccl.group(wait=False):
        result = comm.all_reduce(np.full(3, comm.rank + 1))
    assert result.tolist() == [total(comm)] * 3


@holdable(sizes=(2,))
def test_buffers_live_until_the_work_is_over_and_no_longer(comm):
    x, out = np.full(1 << 12, comm.rank + 1.0), np.zeros(1 << 12)
    alive = weakref.ref(x)
    with held(comm.stream):
        with pynccl.group(wait=False):  # nobody keeps the Work
            comm.all_reduce(x, out=out)
        del x
        gc.collect()
        assert alive() is not None
    comm.barrier()
    comm.barrier()
    assert (out == total(comm)).all() and alive() is None and not comm._state.unfinished


@holdable(sizes=(2,))
def test_closing_delivers_what_nobody_waited_for(comm):
    out = np.zeros(8)[::2]
    with comm.split(0) as second:
        delay(second.stream, 10)
        with pynccl.group(wait=False):
            second.all_reduce(np.full(4, comm.rank + 1.0), out=out)
    assert out.tolist() == [total(comm)] * 4


@alone
def test_an_inner_group_is_launched_with_the_outer_unless_it_raised(comm):
    kept, lost = np.zeros(2), np.zeros(2)
    with pynccl.group():
        with pynccl.group(wait=False) as inner:
            comm.all_reduce(np.ones(2), out=kept)
        with pytest.raises(KeyError), pynccl.group() as dropped:
            comm.all_reduce(np.ones(2), out=lost)
            raise KeyError
        with pytest.raises(ValueError, match="before the group is left"):
            inner.wait()
    assert inner.done() and kept.all() and not lost.any()
    with pytest.raises(pynccl.Error, match="raised an exception"):
        dropped.wait()


@alone
def test_an_array_cannot_be_used_inside_the_group_that_writes_it(comm):
    x = pynccl.ones(4)
    with pynccl.group():
        comm.all_reduce(x[:1], out=x[1:2])
        for use in (x.numpy, x.copy, x.wait, x.done, x.__dlpack__, lambda: x[:1].fill(0)):
            with pytest.raises(ValueError, match="in the same group"):
                use()
        x[2:].fill(5)
    assert x.tolist() == [1, 1, 5, 5]


@pytest.mark.parametrize(("timeout", "error"), [("1", TypeError), (-1, ValueError)])
def test_an_empty_group_is_done_and_checks_its_timeout(timeout, error):
    with pynccl.group(wait=False) as work:
        pass
    assert work.done()
    with pytest.raises(error, match="number of seconds"):
        work.wait(timeout)
