"""`split` on every backend."""

import ctypes

import numpy as np
import pytest

import pynccl
from conformance.problems import CALLS, Problem


def test_ranks_of_one_color_are_ordered_by_key(comm):
    members = [rank for rank in reversed(range(comm.size)) if rank % 2 == comm.rank % 2]
    with comm.split(comm.rank % 2 * 2**40, key=-comm.rank * 2**40) as part:
        assert (part.size, part.rank) == (len(members), members.index(comm.rank))
        assert (part.backend, part.device) == (comm.backend, comm.device)
        assert part.all_gather(comm.rank).tolist() == members
        assert part.broadcast(comm.rank, root=0) == members[0]


@pytest.mark.worlds(sizes=(1, 3))
def test_a_color_of_none_gets_none_and_equal_keys_keep_their_order(comm):
    part = comm.split(np.int64(7) if comm.rank else None, key=0)
    if comm.rank == 0:
        assert part is None
        return
    with part:
        assert part.all_gather(comm.rank).tolist() == list(range(1, comm.size))


@pytest.mark.worlds(sizes=(4,))
def test_rows_and_columns_of_a_grid_in_one_group(comm):
    row, column = divmod(comm.rank, 2)
    with comm.split(row) as across, comm.split(column) as down:
        with pynccl.group():
            sums = across.all_reduce([comm.rank]), down.all_reduce([comm.rank])
            beside = across.send_recv([comm.rank], dest=1 - column, source=1 - column)
        assert [each.tolist() for each in sums] == [[4 * row + 1], [2 * column + 2]]
        assert beside.tolist() == [comm.rank ^ 1]
        for call in CALLS:
            problem = Problem(down, call, "int16", (4,), seed=column)
            problem.check(problem.run(problem.x))


@pytest.mark.worlds(sizes=(2,), options={"deterministic": True})
def test_a_part_inherits_the_settings_and_outlives_its_parent(comm):
    with comm.split(0) as parent:
        child = parent.split(0, key=-parent.rank)
    with child:
        assert child.rank == 1 - comm.rank
        assert child.all_reduce(np.float16(60_000), "avg") == 60_000
        assert child._state.deterministic


@pytest.mark.worlds(sizes=(2,))
def test_a_bad_color_or_key(comm):
    for error, color, key in [(ValueError, -1, 0), (TypeError, "a", 0), (TypeError, 0, 0.5)]:
        with pytest.raises(error, match=r"split on rank \d: (color|key) is"):
            comm.split(color, key)
    with pytest.raises(ValueError, match="cannot be in a group"), pynccl.group():
        comm.split(0)


@pytest.mark.worlds(sizes=(2,))
def test_the_handle_is_nccls_own_communicator_until_it_is_closed(comm):
    with comm.split(0, key=-comm.rank) as reverse:
        if comm.backend == "nccl":
            rank = ctypes.c_int()
            pynccl.nccl.load().ncclCommUserRank(reverse.handle, rank)
            assert (type(reverse.handle), rank.value) == (pynccl.nccl.ncclComm_t, 1 - comm.rank)
        else:
            assert reverse.handle is None
    with pytest.raises(ValueError, match=r"handle on rank .* is closed"):
        _ = reverse.handle
