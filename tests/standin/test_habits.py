"""The stand-in NCCL reorders, blocks and frees where NCCL's source does."""

from standin.children import in_children
from standin.toolkit import MAX, SUCCESS, SUM, Buffer

# ---- Order ----


@in_children(2)
def test_ranks_that_group_differently_exchange_the_wrong_buffers(gpu):
    comm = gpu.init()
    assert comm.reduced([1]) == [2]
    calls = [(Buffer([gpu.rank + 1]), SUM), (Buffer([100 * (gpu.rank + 1)]), MAX)]
    if gpu.rank == 0:
        assert gpu.group(lambda call: comm.all_reduce(*call), calls) == SUCCESS
    else:
        assert [comm.all_reduce(*call) for call in calls] == [SUCCESS] * 2
    comm.wait()
    assert [buffer.read() for buffer, _ in calls] == [[[201], [100]], [[102], [200]]][gpu.rank]


@in_children(2)
def test_calls_of_one_kind_run_from_small_to_large(gpu):
    comm = gpu.init()
    assert comm.reduced([1]) == [2]
    large, small = Buffer([1] * 1024), Buffer([10])
    if gpu.rank == 0:
        assert gpu.group(comm.all_reduce, [large, small]) == SUCCESS
    else:
        assert [comm.all_reduce(small), comm.all_reduce(large)] == [SUCCESS] * 2
    comm.wait()
    assert (large.read(), small.read()) == ([2] * 1024, [20])
