"""What a failed call leaves in an array is never taken for a result."""

import numpy as np
import pytest
from harness.worlds import Place
from streams.support import held, holdable, meet, run_script, warm

import pynccl


@holdable(sizes=(1,))
@pytest.mark.parametrize("repeat", [False, True], ids=["first", "repeat"])
def test_garbage_raises_wherever_it_went_until_it_is_overwritten(comm, repeat):
    x, out, passed_on = (pynccl.ones(4).wait() for _ in range(3))
    doomed = comm.split(0)
    warm(comm, x)
    if repeat:
        warm(doomed, x)
    with held(doomed.stream):
        doomed.all_reduce(x, out=out)
        copy, cast, total = out.copy(), out.astype("f4"), pynccl.ones(4)
        total += out
        total *= 2
        out += x
        comm.all_reduce(out, out=passed_on)
        event = doomed.stream.record()
        doomed._state.fail(pynccl.Error("it was aborted."))
    doomed.abort()

    uses = [out.numpy, out.wait, out[1:].copy, out.__dlpack__, copy.tolist, passed_on.numpy]
    uses += [cast.numpy, total.numpy, lambda: out.__imul__(0), lambda: x.__iadd__(out)]
    for use in [*uses, event.wait, out.done, lambda: comm.all_reduce(out), lambda: out + 1]:
        with pytest.raises(pynccl.Error, match="aborted"):
            use()
    assert comm.all_reduce(x).tolist() == [1] * 4  # the input and the other communicator are good

    out[:2].fill(5)
    assert out[:2].tolist() == [5, 5]
    with pytest.raises(pynccl.Error, match="aborted"):
        out.numpy()
    out[2:] = np.array([6, 7])
    assert out.tolist() == [5, 5, 6, 7]
    assert comm.all_reduce(x, out=passed_on).tolist() == [1] * 4


@pytest.mark.parametrize("backend", ["host", "nccl"])
def test_a_script_that_never_waits_or_closes_exits_with_0(backend):
    script = """
        import numpy as np, pynccl
        comm, x = pynccl.init(), pynccl.ones(1 << 20)
        capsule = pynccl.ones(2).__dlpack__()
        with pynccl.Stream():
            for _ in range(5):
                x = comm.all_reduce(x).copy()
        with pynccl.group(wait=False):
            comm.all_reduce(np.ones(8)[::2])
        print("launched")
    """
    assert "launched" in run_script(script, Place(backend, 1).environment()).splitlines()


@pytest.mark.worlds("nccl", sizes=(2,))
def test_a_deadline_ends_a_call_that_is_running_on_the_gpu(comm):
    """It needs no control over the stand-in, so that it meets the real NCCL too."""
    other = pynccl.init(timeout=600)
    beside = comm.split(0)  # after what other tests did to `comm`, its launches may block
    x = pynccl.ones(1024, "float32")
    for _ in range(3):
        other.all_reduce(x, out=x)
    x.wait()
    meet(beside)
    other._state.timeout = 0.5  # only now, because connecting may take longer
    if comm.rank == 0:
        other.all_reduce(x, out=x)
        with pytest.raises(pynccl.CommTimeoutError, match="call 4, all_reduce"):
            x.numpy()
    meet(beside)
    other.abort()
    beside.close()
    assert comm.all_reduce(1) == 2
