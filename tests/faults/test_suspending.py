"""A rank that does not come to `suspended`, or does not leave it."""

import pytest
from faults.support import SHORT, gpus, on, raises_at_deadline

import pynccl


@on(gpus())
@pytest.mark.parametrize("late_to", ["enter", "leave"])
def test_the_others_meet_their_deadline(job, late_to):
    comm = job.init(timeout=SHORT)
    if job.last:
        if late_to == "leave":
            block = comm.suspended()
            block.__enter__()
        job.board.read("raised")
        job.die()
    with raises_at_deadline("on rank 0"), comm.suspended():
        pass
    with pytest.raises(pynccl.CommTimeoutError):
        comm.barrier()
    job.board.post("raised")
