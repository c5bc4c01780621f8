"""PyTorch on real GPUs. Written from PyTorch's source; the stand-in GPU cannot run it."""

import ml_dtypes
import numpy as np
import pytest
from streams.support import held

import pynccl

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(180), pytest.mark.worlds("nccl", sizes=(2,))]

CYCLES = 50_000_000  # some tens of milliseconds


def library(comm):
    torch = pytest.importorskip("torch", exc_type=ImportError)
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.cuda.set_device(comm.device.index)
    return torch


@pytest.mark.parametrize(
    "name", ["bool", "int16", "float32", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_round_trips_make_no_copy(comm, name):
    torch, values = library(comm), np.array([[0, 1, 2]], getattr(ml_dtypes, name, name))
    if "float8" in name and torch.__version__ < "2.10":
        pytest.skip("this PyTorch may lack DLPack's fp8 types")
    tensor = torch.tensor([[0, 1, 2]]).to(getattr(torch, name)).cuda()
    x = pynccl.from_dlpack(tensor)
    assert (x.dtype, x.device, x.tolist()) == (values.dtype, comm.device, values.tolist())
    back = torch.from_dlpack(x)
    assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())
    assert torch.from_dlpack(comm.all_reduce(x)).cpu().tolist() == (values + values).tolist()
    got = comm.all_reduce(tensor)
    assert (type(got), got.dtype, got.device) == (torch.Tensor, tensor.dtype, tensor.device)
    with pynccl.group():
        grouped = comm.all_reduce(tensor, stream=comm.stream)
    assert grouped.cpu().tolist() == got.cpu().tolist() == (values + values).tolist()
    assert comm.all_reduce(tensor, out=tensor) is tensor
    assert tensor.cpu().tolist() == (values + values).tolist()


def test_pytorch_reads_the_array_interface(comm):
    torch = library(comm)
    result = comm.all_reduce(pynccl.ones(4, "f4"))
    tensor = torch.as_tensor(result, device=str(comm.device))
    assert tensor.data_ptr() == result.__cuda_array_interface__["data"][0]
    assert tensor.tolist() == [2] * 4


@pytest.mark.parametrize("named", [False, True], ids=["blocking", "on its stream"])
@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_a_collective_sees_the_work_of_a_slow_kernel(comm, named, side):
    torch = library(comm)
    stream = torch.cuda.Stream(priority=-1) if side else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        x = torch.zeros(32, device="cuda")
        for step in range(3):
            torch.cuda._sleep(CYCLES)
            x.fill_(step + comm.rank)
            comm.all_reduce(x, out=x, stream=stream if named else None)
            assert x.tolist() == [2 * step + 1] * 32


def test_a_call_on_another_stream_waits_for_the_current_one_and_does_not_hold_it_up(comm):
    torch, stream = library(comm), pynccl.Stream()
    x, other = torch.zeros(32, device="cuda"), torch.ones(1, device="cuda")
    comm.all_reduce(x, out=x)
    torch.cuda._sleep(CYCLES)
    x.fill_(comm.rank + 1)
    with held(stream):
        comm.all_reduce(x, out=x, stream=stream)
        assert other.item() == 1
    stream.wait()
    assert x.tolist() == [3] * 32


def test_a_parameter_is_taken_unless_it_requires_a_gradient(comm):
    torch = library(comm)
    x = torch.nn.Parameter(torch.ones(2, device="cuda"))
    for tracked in (x, x * 1):
        with pytest.raises(ValueError, match="detach"):
            comm.all_reduce(tracked)
    assert comm.all_reduce(x.requires_grad_(False), out=x).tolist() == [2, 2]


@pytest.mark.worlds("nccl", sizes=(1,), gpus=2)
def test_another_gpu_may_be_current(comm):
    torch = library(comm)
    x = torch.nn.Parameter(torch.ones(2, device="cuda"), requires_grad=False)
    with torch.cuda.device(1):
        assert comm.all_reduce(x).tolist() == comm.all_reduce(x.data).tolist() == [1, 1]
        assert torch.cuda.current_device() == 1


def test_a_dropped_tensor_is_not_reused_while_it_is_being_sent(comm):
    torch, stream = library(comm), pynccl.Stream()
    comm.all_reduce(torch.ones(1 << 16, device="cuda"))
    x = torch.full((1 << 16,), 3.0, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.__cuda_stream__()[1])):
        torch.cuda._sleep(CYCLES)
    result = comm.all_reduce(x, stream=stream)
    del x
    other = torch.full((1 << 16,), -1.0, device="cuda")
    assert (result == 6).all() and bool((other == -1).all())


def test_pinned_tensors_are_host_data_and_strided_ones_are_read_by_their_strides(comm):
    torch = library(comm)
    assert comm.all_reduce(torch.ones(2).pin_memory()).tolist() == [2, 2]
    x = torch.arange(4, device="cuda").reshape(2, 2)
    assert comm.all_reduce(x.T).tolist() == [[0, 4], [2, 6]]


def test_a_graph_of_kernels_and_a_collective(comm):
    torch = library(comm)
    x, graph = torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    with comm.split(0) as second:

        def step():
            x.add_(comm.rank + 1)
            second.all_reduce(x, out=x, stream=torch.cuda.current_stream())

        step()  # connects
        with torch.cuda.graph(graph):
            step()
        found = [x[0].item()]
        for _ in range(2):
            graph.replay()
            found.append(x[0].item())
        graph.reset()  # NCCL cannot free a communicator that a graph uses
    assert found == [3, 9, 21]
