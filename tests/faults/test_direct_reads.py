"""The host engine reads long messages straight from their rank where it may, and else does not."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from faults.support import host, on
from standin import compiler

from pynccl._plans.steps import FUNCTIONS

HERE = Path(__file__).resolve().parent
CALLS = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "send"]
PR_SET_DUMPABLE, NOBODY = 4, 65534

pytestmark = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="ranks that share a processor keep to the slots"
)


def build(name):
    with compiler.build_lock():
        objects = compiler.compile_all(
            compiler.SOURCE / "fold", compiler.SOURCE / "host" / "engine"
        )
        sources = [HERE / f"{name}.c", *objects, "-lm"]
        return compiler.make(compiler.OUTPUT / name, sources, [HERE / "check.h"])


def test_the_engine_and_its_copies_work_without_python():
    done = subprocess.run([build("engine_check")], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def count_reads():
    program = build("direct_check")

    def count_reads(scenario, call, **variables):
        command = [program, scenario, str(list(FUNCTIONS).index(call))]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return int(done.stdout)

    return count_reads


@pytest.mark.parametrize("call", CALLS)
def test_direct_reads_are_tried_and_can_be_turned_off(count_reads, call):
    assert count_reads("allowed", call) >= 2
    assert count_reads("allowed", call, PYNCCL_SINGLE_COPY="0") == 0


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("scenario", ["refused", "refused to one", "cut short"])
def test_after_one_refusal_the_slots_take_over(count_reads, scenario, call):
    assert 1 <= count_reads(scenario, call) <= 2


@pytest.mark.parametrize("call", CALLS)
def test_what_is_read_after_its_rank_gave_up_is_not_a_result(count_reads, call):
    assert count_reads("lender gives up", call) >= 1


@pytest.mark.parametrize("call", [*CALLS, "all_reduce", "reduce", "reduce_scatter"])
def test_a_window_that_is_read_after_its_rank_gave_up_gives_no_result_and_no_crash(call):
    command = [build("window_check"), str(list(FUNCTIONS).index(call))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_all_to_all_in_place_keeps_to_the_slots(count_reads):
    assert count_reads("in place", "all_to_all") == 0


@on(host(2))
@pytest.mark.parametrize("guarded", [False, True], ids=["as it is", "guarded"])
def test_processes_get_right_results_whatever_the_kernel_allows(job, guarded):
    comm, peer = job.init(), 1 - job.rank
    for call in range(8):
        if guarded and call == 3:  # now no other process may look into this one
            comm.all_reduce(1)
            user = os.geteuid()
            os.seteuid(user or NOBODY)
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
        xs = [np.arange(100_002.0) * (rank + 1) + call for rank in range(2)]
        x = xs[job.rank]
        np.testing.assert_array_equal(comm.all_gather(x), xs)
        np.testing.assert_array_equal(comm.send_recv(x, dest=peer, source=peer), xs[peer])
    if guarded:
        os.seteuid(user)
