"""Making a communicator, and closing it while NCCL waits for other ranks or for CUDA graphs."""

import os
import subprocess
import textwrap
import time
import warnings
import weakref

import pytest
from harness.worlds import Place
from streams.support import Graph, controls, cuda, eventually, standin_only, warm

import pynccl

on_two = pytest.mark.worlds("nccl", sizes=(2,))


def captured(comm, x):
    warm(comm, x)
    with Graph(comm.stream) as graph:
        comm.all_reduce(x, out=x)
    return graph


@on_two
def test_a_graph_may_be_destroyed_after_an_abort(comm):
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError), comm.split(0) as second:
        graph = captured(second, pynccl.ones(4).wait())
        comm.barrier()  # or the abort could fail the calls of a slower rank
        raise KeyError
    cuda("cuGraphDestroy", graph.graph)
    assert comm.all_reduce(1) == 2


@on_two
def test_a_close_is_quiet_and_a_live_graph_keeps_its_arrays(comm):
    with warnings.catch_warnings(action="error"), comm.split(0) as second:
        x = pynccl.ones(777).wait()
        graph, allocation = captured(second, x), x._buffer.allocation
        del x
    pynccl.empty_cache()
    assert cuda("cuMemGetAddressRange", allocation.address)
    cuda("cuGraphDestroy", graph.graph)


@on_two
def test_the_arrays_of_a_graph_are_let_go_when_it_is_destroyed(comm):
    class Lender:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    x = Lender(pynccl.ones(4).wait())
    with Graph(comm.stream) as graph:
        comm.all_reduce(x, out=x, stream=comm.stream)
    alive = weakref.ref(x)
    del x
    with graph.replays():
        pynccl.empty_cache()
        assert alive() is not None
    eventually(lambda: not comm._state.engine.has_graphs())
    for _ in range(12):  # by then NCCL has dropped its registration
        comm.barrier()
    eventually(lambda: (pynccl.empty_cache(), alive())[1] is None)


@on_two
def test_a_close_does_not_wait_for_a_rank_that_is_still_busy(comm):
    second = comm.split(0)
    if comm.rank == 0:
        comm.barrier()
    with warnings.catch_warnings(action="error"):
        second.close()
    if comm.rank == 1:
        comm.barrier()


@standin_only(sizes=(1,))
def test_init_makes_its_gpu_the_current_one_whichever_was_before(comm):
    cuda("cuCtxSetCurrent", cuda("cuDevicePrimaryCtxRetain", 1))
    with pynccl.init(device=1) as chosen:
        assert chosen.device.index == int(cuda("cuCtxGetDevice")) == 1
    with pynccl.init() as default:
        assert default.device.index == int(cuda("cuCtxGetDevice")) == 0


@standin_only(sizes=(1,))
def test_the_name_in_the_config_outlives_init(comm):
    with pynccl.init(config={"commName": "trainer" * 9}) as named:
        others = [bytes([number]) * 63 for number in range(200)]
        assert named.all_reduce(len(others)) == 200
    assert controls().take_violations() == []


@pytest.mark.worlds("nccl", sizes=(1,))
def test_min_ctas_needs_no_max_ctas(comm):
    with pynccl.init(config={"minCTAs": 4}) as wide:
        assert wide.all_reduce(1) == 1
    with pytest.raises(ValueError, match="minCTAs is 4, which is more than maxCTAs, 2"):
        pynccl.init(config={"minCTAs": 4, "maxCTAs": 2})


@pytest.mark.parametrize("ending", ["pass", "comm.close()", "comm.abort()"])
@pytest.mark.thorough
def test_a_process_with_a_live_graph_exits_promptly(ending, tmp_path):
    script = tmp_path / "script.py"
    source = f"""
        import time, pynccl
        from streams.support import Graph
        comm = pynccl.init()
        x = comm.all_reduce(pynccl.ones(4)).wait()
        with Graph(comm.stream) as graph:
            comm.all_reduce(x, out=x)
        print(time.time())
        {ending}
    """
    script.write_text(textwrap.dedent(source))
    place = Place("nccl", 2)
    command, variables = [*place.launcher(), script], os.environ | place.environment()
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert time.time() - float(done.stdout.split()[-1]) < 4
