"""Ctrl-C at any line of the work on an array leaves no write that pynccl does not know of."""

import ctypes
import functools
import itertools
import signal
import sys

import numpy as np
import pytest
from streams.support import held, holdable, spoil_when_freed, warm

import pynccl
from pynccl._glue import current_scope

PACKAGE = pynccl.__path__[0]


def interrupted(function, at):
    """Raise KeyboardInterrupt at one of the points where Python runs signal handlers.

    Those are where a function begins and where a built-in one returns. Returns whether the
    function got that far.
    """
    points = itertools.count()

    def profile(frame, event, argument):
        code, caller = frame.f_code, frame.f_back.f_code
        # Python swallows an exception in a finalizer. These hold no data.
        lost = {"Stamp.__del__", "Queue.__del__", "Communicator.__del__"}
        lost &= {code.co_qualname, caller.co_qualname}
        ours = code.co_filename.startswith(PACKAGE) and not lost
        if event in ("call", "c_return") and ours and next(points) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@holdable(sizes=(1,))
@pytest.mark.parametrize("write", ["fill", "copy", "upload"])
def test_an_interrupted_write_is_either_not_queued_or_known(comm, write):
    source, stream = pynccl.full(4, 7, "i4").wait(), pynccl.Stream()
    value = {"fill": 7, "copy": source, "upload": np.full(4, 7, "i4")}[write]
    for at in itertools.count():
        x = pynccl.zeros(4, "i4").wait()
        with held(stream):
            with stream:
                reached = interrupted(lambda x=x: x.__setitem__(..., value), at)
            known = not x.done()
        stream.wait()
        assert x.tolist() in ([[7] * 4, [0] * 4] if known else [[0] * 4]), at
        if not reached:
            break
    assert at > 20 and x.tolist() == [7] * 4


@holdable(sizes=(1,))
def test_an_interrupted_group_is_closed_and_its_communicator_works_or_says_why_not(comm):
    def calls():
        with pynccl.group():
            second.all_reduce(x, out=out)

    second, x = comm.split(0), pynccl.full(4, 7, "i4")
    for at in itertools.count():
        out = pynccl.zeros(4, "i4")
        reached = interrupted(calls, at)
        assert current_scope().group is None, at
        try:
            assert second.all_reduce(x).tolist() == [7] * 4
            assert out.tolist() in ([7] * 4, [0] * 4)
        except pynccl.Error as error:
            assert "interrupted" in str(error)
            second.abort()
            second = comm.split(0)
        if not reached:
            break
    second.close()
    assert at > 20


@holdable(sizes=(1,))
@pytest.mark.parametrize("wait", ["array", "stream", "work"])
def test_an_interrupted_wait_can_be_made_again(comm, wait):
    x, out = pynccl.ones(4), np.zeros(8)[::2]
    warm(comm, x)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with held(comm.stream):
        with pynccl.group(wait=False) as work:
            result = comm.all_reduce(x)
            comm.all_reduce(x, out=out)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            {"array": result, "stream": comm.stream, "work": work}[wait].wait()
    signal.signal(signal.SIGALRM, before)
    work.wait()
    assert result.tolist() == out.tolist() == [1] * 4


@holdable(sizes=(1,))
def test_a_buffer_that_is_dropped_during_ctrl_c_outlives_its_work(comm):
    arrays, out = [pynccl.arange(200, dtype="i4").wait()], pynccl.zeros(200, "i4").wait()
    spoil_when_freed(arrays[0])
    with held(pynccl.Stream()) as stream:
        with stream:
            out[...] = arrays[0]
        interrupted(arrays.clear, 0)
        assert not arrays
        others = [pynccl.full(200, -1, "i4").wait() for _ in range(20)]
    assert out.tolist() == list(range(200))
    assert all((other == -1).all() for other in others)


def test_ctrl_c_in_a_raw_call_is_not_taken_for_a_bad_argument():
    library, version = pynccl.nccl.load_host(), ctypes.c_int()
    for argument in (version, ctypes.byref(version), ctypes.addressof(version)):
        call = functools.partial(library.ncclGetVersion, argument)
        at = next(at for at in itertools.count() if not interrupted(call, at))
        assert at > 0 and version.value == library.version
