"""Buffer and window registration."""

import weakref

import numpy as np
import pytest
from streams.support import controls, delay, standin_only, total

import pynccl

kinds = pytest.mark.parametrize("symmetric", [False, True], ids=["buffer", "window"])


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))
@kinds
def test_calls_work_before_during_and_after(comm, symmetric):
    x = pynccl.empty(1024, "f4", registrable=True)

    def reduce():
        for _ in range(3):
            x.fill(comm.rank + 1)
            assert (comm.all_reduce(x, out=x) == total(comm)).all()

    reduce()
    with comm.register(x, symmetric=symmetric) as registered:
        assert registered is x
        reduce()
    reduce()


@standin_only(sizes=(2,))
@kinds
def test_the_array_is_registered_and_alive_until_its_calls_are_over(comm, symmetric):
    before = controls().usage().registrations
    with controls().counting() as calls:
        x = pynccl.empty(5000 + 3000 * symmetric, "f4", registrable=True)
        alive = weakref.ref(x)
        with comm.register(x, symmetric=symmetric):
            x.fill(1)
            delay(comm.stream, 10)
            result = comm.all_reduce(x)
            del x
            assert alive() is not None and controls().usage().registrations == before + 1
        assert result.done() and (result == 2).all()
    assert alive() is None and controls().usage().registrations == before
    name = "ncclCommWindowRegister" if symmetric else "ncclCommRegister"
    assert calls[name] == calls["ncclMemAlloc"] == 1


@standin_only(sizes=(2,))
def test_an_exception_or_a_close_ends_a_registration(comm):
    x, before = pynccl.ones(8), controls().usage().registrations
    with pytest.raises(KeyError), comm.register(x):
        raise KeyError
    assert controls().usage().registrations == before
    with comm.split(0) as second, second.register(x):
        second.close()
    assert controls().usage().registrations == before


@standin_only(sizes=(1,))
def test_what_cannot_be_registered_is_refused(comm):
    from standin import Fault

    x = pynccl.empty(2048, "f4", registrable=True)
    with pytest.raises(TypeError, match="host array"):
        comm.register(np.ones(4))
    with pytest.raises(ValueError, match="registrable=True"):
        comm.register(pynccl.empty(1024), symmetric=True)
    with pytest.raises(ValueError, match="4096"):
        comm.register(x[1:], symmetric=True)
    with pytest.raises(ValueError, match="group"), pynccl.group():
        comm.register(x)
    controls().plan(Fault("ncclCommRegister", code=4))
    with pytest.raises(pynccl.NcclError):
        comm.register(x)
    assert not comm._state.engine._connections.registered


@pytest.mark.slow
@pytest.mark.worlds("nccl", sizes=(1,), nccl_version=21803)
def test_an_old_nccl_says_which_version_is_needed(comm):
    with pytest.raises(pynccl.Error, match=r"2\.19"):
        pynccl.empty(4, registrable=True)
    with pytest.raises(pynccl.Error, match=r"2\.19"):
        comm.register(pynccl.ones(4))
