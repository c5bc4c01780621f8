"""One process that drives several ranks."""

import contextlib
import functools

import numpy as np
import pytest
from streams.support import cuda, holdable, in_threads

import pynccl
from pynccl._devices.device import set_default_device

in_one_process = holdable(sizes=(1,), gpus=4)


@contextlib.contextmanager
def ranks(comm, size=3, **options):
    devices = ["cpu"] * size if comm.backend == "host" else range(size, 0, -1)
    comms = pynccl.init_all(devices, timeout=20, **options)
    with contextlib.ExitStack() as stack:
        stack.callback(set_default_device, comm.device)
        assert [each.device for each in comms] == [pynccl.Device(each) for each in devices]
        yield [stack.enter_context(each) for each in comms]


@in_one_process
@pytest.mark.parametrize("check", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize("kind", ["Array", "numpy"])
def test_one_group_holds_native_and_ordered_reductions_and_sends(comm, check, kind):
    values = np.arange(18, dtype="i4").reshape(3, 6) ** 3
    with ranks(comm, check=check) as comms:
        for _ in range(2):
            results = []
            with pynccl.group():
                for each, x in zip(comms, values, strict=True):
                    x = pynccl.asarray(x, device=each.device) if kind == "Array" else x
                    right, left = (each.rank + 1) % 3, (each.rank - 1) % 3
                    results.append(
                        [
                            each.send_recv(x, dest=right, source=left),
                            each.all_reduce(x),
                            each.all_reduce(x, "xor"),
                            each.scan(x),
                            each.all_to_all(x),
                        ]
                    )
            for rank, found in enumerate(results):
                assert [result.tolist() for result in found] == [
                    values[rank - 1].tolist(),
                    values.sum(0).tolist(),
                    np.bitwise_xor.reduce(values).tolist(),
                    values.cumsum(0)[rank].tolist(),
                    values[:, 2 * rank : 2 * rank + 2].ravel().tolist(),
                ]


@in_one_process
def test_a_mismatch_is_found(comm):
    with (
        pytest.raises(pynccl.MismatchError),
        ranks(comm, 2, check=True) as comms,
        pynccl.group(),
    ):
        for each in comms:
            each.all_reduce(np.ones(2 + each.rank))


@in_one_process
def test_each_rank_can_have_a_thread_instead(comm):
    def work(each):
        x = pynccl.full(4, each.rank + 1, device=each.device)
        return each.all_reduce(x, out=x).tolist(), each.all_gather_object(each.rank)

    with ranks(comm) as comms:
        found = in_threads(*(functools.partial(work, each) for each in comms))
    assert found == [([6] * 4, [0, 1, 2])] * 3


@pytest.mark.worlds("host", sizes=(1,))
@pytest.mark.parametrize("op", ["sum", "xor"])
def test_ranks_can_share_the_current_stream_and_the_rows_of_one_array(comm, op):
    with ranks(comm) as comms:
        for stream in (pynccl.Stream(), comms[1].stream):
            with stream:
                x = pynccl.asarray([[1] * 4, [2] * 4, [4] * 4])
                with pynccl.group():
                    for each, row in zip(comms, x, strict=True):
                        each.all_reduce(row, op, out=row)
            stream.wait()
            assert x.done() and (x == 7).all()


@pytest.mark.worlds("standin", sizes=(1,))
def test_the_callers_current_gpu_is_left_alone(comm):
    with ranks(comm) as comms, pynccl.group():
        for each in comms:
            each.all_reduce(pynccl.ones(2, device=each.device))
    assert int(cuda("cuCtxGetDevice")) == comm.device.index
