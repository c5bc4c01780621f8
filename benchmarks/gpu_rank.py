"""One rank of `benchmarks.gpu`: `gpu_rank EFFORT PEERS BYTES...`."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

import pynccl

from . import bare, timing
from .cases import size_text

LAUNCHES = 32


class Buffer(NamedTuple):
    """One library's array, and the statements that reduce it in place."""

    statements: dict[str, str]
    write: Callable[[np.ndarray], object]
    read: Callable[[], np.ndarray]


Maker = Callable[[int], Buffer]


def ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise SystemExit(f"the CUDA driver failed with {result[0]!r}")
    return result[-1]


def finish() -> None:
    ok(driver.cuCtxSynchronize())


def with_pynccl(comm: pynccl.Communicator, names: dict[str, Any], stack: ExitStack) -> Maker:
    def make(count: int) -> Buffer:
        x = pynccl.zeros(count, "float32")
        names.update(x=x, prepared=comm.prepare("all_reduce", x, out=x))
        statements = {"pynccl": "comm.all_reduce(x, out=x)", "pynccl/prepared": "prepared()"}
        return Buffer(statements, lambda data: x.__setitem__(slice(None), data), x.numpy)

    return make


def with_signatures(comm: pynccl.Communicator, names: dict[str, Any], stack: ExitStack) -> Maker:
    """As if the ranks were on several machines."""
    signed = names["signed"] = stack.enter_context(comm.split(0))
    signed._state.sign_calls()

    def make(count: int) -> Buffer:
        x = names["s"] = pynccl.zeros(count, "float32")
        statements = {"pynccl/signed": "signed.all_reduce(s, out=s)"}
        return Buffer(statements, lambda data: x.__setitem__(slice(None), data), x.numpy)

    return make


def with_ctypes(comm: pynccl.Communicator, names: dict[str, Any], stack: ExitStack) -> Maker:
    names |= bare.connect(
        comm.size, comm.rank, comm.broadcast_object(bare.unique_id() if comm.rank == 0 else None)
    )
    stack.callback(pynccl.nccl.load().ncclCommDestroy, names["bare_comm"])
    names["bare_stream"] = pynccl.Stream()
    names["handle"] = names["bare_stream"].__cuda_stream__()[1]

    def make(count: int) -> Buffer:
        x = pynccl.zeros(count, "float32")
        address = x.__cuda_array_interface__["data"][0]
        names.update(source=address, target=address, count=count)
        statements = {"bare ctypes": bare.STATEMENT}
        return Buffer(statements, lambda data: x.__setitem__(slice(None), data), x.numpy)

    return make


def with_torch(comm: pynccl.Communicator, names: dict[str, Any], stack: ExitStack) -> Maker:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(comm.device.index)
    folder = comm.broadcast_object(stack.enter_context(tempfile.TemporaryDirectory()))
    stack.callback(comm.barrier)
    store = dist.FileStore(os.path.join(folder, "store"), comm.size)
    dist.init_process_group("nccl", store=store, rank=comm.rank, world_size=comm.size)
    stack.callback(dist.destroy_process_group)
    names.update(dist=dist, torch_stream=torch.cuda.current_stream())

    def make(count: int) -> Buffer:
        x = names["tensor"] = torch.zeros(count, dtype=torch.float32, device="cuda")
        statements = {
            "torch.distributed": "dist.all_reduce(tensor)",
            "pynccl/torch_tensor": "comm.all_reduce(tensor, out=tensor, stream=torch_stream)",
        }
        return Buffer(
            statements, lambda data: x.copy_(torch.from_numpy(data)), lambda: x.cpu().numpy()
        )

    return make


def with_cupy(comm: pynccl.Communicator, names: dict[str, Any], stack: ExitStack) -> Maker:
    import cupy
    from cupy.cuda import nccl

    cupy.cuda.Device(comm.device.index).use()
    identity = comm.broadcast_object(nccl.get_unique_id() if comm.rank == 0 else None)
    names["cupy_comm"] = nccl.NcclCommunicator(comm.size, identity, comm.rank)
    stack.callback(names["cupy_comm"].destroy)
    names["cupy_stream"] = cupy.cuda.Stream(non_blocking=True)
    names["cupy_stream"].use()

    def make(count: int) -> Buffer:
        x = names["c"] = cupy.zeros(count, "float32")
        statements = {
            "CuPy unchecked": "cupy_comm.allReduce("
            "c.data.ptr, c.data.ptr, c.size, FLOAT32, SUM, cupy_stream.ptr)",
            "pynccl/cupy_array": "comm.all_reduce(c, out=c, stream=cupy_stream)",
        }
        return Buffer(statements, x.set, x.get)

    return make


def find_peers(wanted: list[str]) -> tuple[list[Any], dict[str, str], list[str]]:
    """Import them before pynccl loads NCCL, so that all share the copy that PyTorch brings."""
    peers, versions, left_out = [], {}, []
    for name, connect, usable in (
        (
            "torch",
            with_torch,
            lambda: importlib.import_module("torch.distributed").is_nccl_available(),
        ),
        ("cupy", with_cupy, lambda: importlib.import_module("cupy.cuda.nccl").available),
    ):
        if name not in wanted:
            continue
        try:
            module = importlib.import_module(name)
            if not usable():
                raise ImportError("it has no NCCL")
        except ImportError as error:
            left_out.append(f"{name}: {error}")
        else:
            peers.append(connect)
            versions[name] = module.__version__
    return peers, versions, left_out


def verify(buffer: Buffer, count: int, comm: pynccl.Communicator, names: dict[str, Any]) -> None:
    pattern = np.resize(np.arange(1, 1022, dtype=np.float32), count)
    for statement in buffer.statements.values():
        buffer.write(pattern + comm.rank)
        finish()
        exec(statement, names)
        finish()
        if not np.array_equal(buffer.read(), pattern * comm.size + sum(range(comm.size))):
            raise SystemExit(f"`{statement}` gave rank {comm.rank} a wrong result")


def main(effort_name: str, wanted: str, *sizes: str) -> None:
    effort = getattr(timing, effort_name)
    peers, versions, left_out = find_peers(wanted.split(","))
    # The ranks keep in step on the CPU, so that only what is timed reaches the GPU.
    with pynccl.init(backend="host") as host, pynccl.init(backend="nccl", timeout=120) as comm:
        stack = ExitStack()  # not closed after an error, when teardown would wait for other ranks
        device = ok(driver.cuDeviceGet(comm.device.index))
        ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(device))))
        team = timing.Team(host.barrier, lambda seconds: float(host.all_reduce(seconds, "max")))
        names: dict[str, Any] = {"comm": comm}
        ways = with_pynccl, with_signatures, with_ctypes, *peers
        makers = [connect(comm, names, stack) for connect in ways]
        versions["NCCL"] = pynccl.nccl.version_text(pynccl.nccl.load().version)
        say = timing.answer if comm.rank == 0 else lambda **fields: None
        say(versions=versions, left_out=left_out)
        for kind, nbytes in [("launch", 8), *(("complete", int(size)) for size in sizes)]:
            buffers = [make(nbytes // 4) for make in makers]
            finish()
            statements = {name: text for each in buffers for name, text in each.statements.items()}
            launches = LAUNCHES if kind == "launch" else None
            times = timing.turn_about(
                statements, names, team, effort, finish=finish, launches=launches
            )
            for buffer in buffers:
                verify(buffer, nbytes // 4, comm, names)
            key = f"{kind}/{size_text(nbytes)}"
            say(key=key, nbytes=nbytes, times=times, statements=statements)
        stack.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
