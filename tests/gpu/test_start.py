"""What every other test on hardware relies on. If one of these fails, look at it first."""

import subprocess
import time

import numpy as np
import pytest
from binding.support import in_wheels
from harness import holds
from streams.support import handle_of, on_gpus, still_pending, total

import pynccl


@on_gpus(sizes=(1, 2, 4))
def test_the_ranks_start_and_add_floats_and_bools(comm):
    for kind in (np.asarray, pynccl.asarray):
        assert comm.all_reduce(kind([comm.rank + 1.0])).tolist() == [total(comm)]
        assert comm.all_reduce(kind([False, comm.rank == 0])).tolist() == [False, True]


@on_gpus(sizes=(2, 4))
def test_the_fold_kernel_runs(comm):
    x = pynccl.full(100_003, 1 << comm.rank, "i4")
    assert (comm.all_reduce(x, "xor") == (1 << comm.size) - 1).all()


@on_gpus(sizes=(1,))
def test_the_elementwise_kernel_runs(comm):
    x = pynccl.full(100_003, 3, "i4").astype("f2")
    x /= 2
    assert (x == 1.5).all()


@on_gpus(sizes=(1,))
def test_a_spinning_kernel_holds_one_stream_until_it_is_released(comm):
    kernels, stream = holds.kernel_holds(), pynccl.Stream()
    with kernels.holding(handle_of(stream)):
        assert pynccl.arange(3).tolist() == [0, 1, 2]
        assert still_pending(stream.record()._task)
    stream.wait()


@on_gpus(sizes=(1,))
def test_a_spinning_kernel_ends_by_itself(comm):
    kernels, stream, began = holds.kernel_holds(), pynccl.Stream(), time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holds, "LONGEST_MS", 50)
        with pytest.raises(AssertionError, match="held stream"), kernels.holding(handle_of(stream)):
            stream.wait()
    assert time.monotonic() - began > 0.045


def test_the_spinning_kernel_assembles(tmp_path):
    ptxas = in_wheels("*/bin/ptxas")
    subprocess.run([ptxas, "-arch=sm_90", holds.PTX, "-o", tmp_path / "hold.cubin"], check=True)
