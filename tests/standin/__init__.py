"""A stand-in GPU: a `libcuda.so.1` and a `libnccl.so.2` that run on CPUs, for tests only.

The product cannot tell them from the real ones, and they are harsher than hardware: what CUDA or
NCCL may do to a careless program, they do every time, but for the leniencies below. They execute no
PTX and say nothing about speed.

    subprocess.run(command, env=os.environ | standin.environment(devices=2))   # in the parent
    gpu = standin.Controls()                                                   # in the child

The driver (cuda/):

- Streams run later, on threads, after seeded delays. A queue holds 1024 entries, then blocks.
- Device memory faults when the host touches it, and starts as garbage. A range that is freed, too
  long or on another device is an error; only `cuMemcpyPeerAsync` crosses devices. Work that finds
  its memory gone breaks the context.
- Creating, queueing and freeing need the right current context. Querying, waiting for and
  destroying a stream or an event need none, as on hardware.
- A free waits for every device of the process, a module load for its own, and a pageable copy for
  its stream.
- A capture is invalidated as on hardware, and each branch of a graph runs on its own stream.
- A forked child cannot use it.

NCCL (nccl/), which is the host backend's engine behind address translation:

- Work reaches the stream at the outermost `ncclGroupEnd`; a one-rank collective, at once.
- The first use of a collective in a size class (count times item size: below 64 KiB, below 4 MiB,
  the rest), and of a peer in a direction, blocks the calling thread until the peers come.
- With compute capability 90, as with NVLS, every all-reduce, reduce-scatter and all-gather blocks
  so if it is captured or on registered memory; from 2.19 to 2.23, on any memory. A float sum or an
  all-gather on windows does not, and connects nothing for other memory.
- The end of a group blocks while the work FIFO is full, at about 8,800 operations of large groups.
  The first after a large graph is destroyed waits for the device.
- CUDA_LAUNCH_BLOCKING, NCCL_CHECK_MODE and NCCL_CHECK_POINTERS block and refuse as they really do.
- A group's collectives are sorted by size and binned by kind, before its sends and receives.
- A device runs one communicator's kernels at a time, whichever is ready first. With the implicit
  launch order they start in that order, and two threads must not launch at once.
- A dead peer or a mismatch gives silence until an abort or a revocation, and then garbage. Calls
  that differ only in their operator give wrong numbers at once.
- Destroy waits for the other processes of the machine. It and abort wait for captured graphs, but
  not after a revocation: destroying the graph is then a violation, where NCCL crashes.
- `commName` is kept by pointer. Floats round at each hop, in an order that depends on the size.
- Non-blocking communicators launch late, from another thread.
- It lacks the one-sided, device, grow, parameter and per-call config functions.

Leniencies, where hardware can hurt and the stand-in does not:

- Every collective waits for all ranks, and a send for its receive. A real root or sender may finish
  early, and its data may still be on the way when it exits.
- Calls that differ in kind, count or type hang. Real ones may also crash or give wrong numbers.
- All-to-all, gather and scatter never meet the program's own sends, as they can in NCCL.
- Kernels in the implicit order always have room to run together, and those of graphs are neither
  ordered nor short of room. Streams never share a hardware queue.
- Abort and revoke do not wait for other ranks, nor abort for kernels that have yet to start. Every
  wait inside NCCL hears an abort, which the real one for NVLS does not.
- NCCL allocates and frees no GPU memory of its own, so connecting and destroying never wait for
  the device. Nor does allocating.
- The driver does not block under CUDA_LAUNCH_BLOCKING, and NCCL_LAUNCH_MODE=GROUP does nothing.
- A size always gets the same algorithm, which a tuner plugin need not do.
- Variables are read anew for each communicator. NCCL reads most of them once for the process.

`environment(library="wheel")` puts NVIDIA's own libnccl in place of that one: see wheel/.

A *violation* is a mistake that hardware might let pass. The call fails where it can, a line goes
to stderr, and `Controls.take_violations` returns it.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import wheel
from .choice import Choice, choose, skip
from .compiler import build, build_driver, build_nccl, sanitizer_environment
from .controls import Controls, Fault, NcclCall, Usage

__all__ = ["Controls", "Fault", "NcclCall", "Usage", "build", "environment", "why_not"]


def why_not(**options: Any) -> str | None:
    """The reason for which `environment(**options)` would skip the test, or None."""
    return choose(**options).why_not


def environment(
    *,
    library: str | None = None,
    peer_access: bool | None = None,
    sockets: bool | None = None,
    devices: int = 4,
    seed: int = 0,
    delay_us: int = 20,
    nccl_version: int | None = None,
    compute_capability: int = 90,
    memory: int | None = None,
    driver_version: int = 13000,
    remote_errors: bool = False,
    faults: Iterable[Fault] = (),
) -> dict[str, str]:
    """Builds the libraries and returns the variables that give a child process the stand-in.

    library: "standin", or "wheel" for NVIDIA's own libnccl. The default is "standin", unless
        PYNCCL_TEST_NCCL says otherwise (see choice.py). If it cannot run so, the test skips.
    peer_access, sockets: how the wheel's ranks on one machine reach each other. By default they
        have peer access; without it NCCL uses shared memory; `sockets=True` forbids both.
    devices: how many are installed; `CUDA_VISIBLE_DEVICES` chooses among them.
    seed, delay_us: the seed and the mean of the delay before each piece of stream work.
    nccl_version: a code such as 21803. That library lacks newer functions, types and habits.
        The default is the version of the installed `nccl.h`. The wheel may also be 22809.
    memory: bytes on each device, as each process sees it; 16 GiB by default.
    remote_errors: a dead or disagreeing peer gives `ncclRemoteError`, as over sockets, instead of
        silence. The stream still hangs until the abort.
    faults: planned from the start of the process, in every process that gets these variables.

    With STANDIN_SANITIZE=1 in this process's environment, the child runs under ASan and UBSan.
    """
    faults = tuple(faults)
    choice = choose(
        library=library,
        peer_access=peer_access,
        sockets=sockets,
        nccl_version=nccl_version,
        remote_errors=remote_errors,
        faults=faults,
    )
    if choice.why_not:
        skip(choice.why_not)
    path, variables = library_of(choice)
    search_path: list[Path | str | None] = [
        build_driver().parent,
        path.parent,
        os.getenv("LD_LIBRARY_PATH"),
    ]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(str(entry) for entry in search_path if entry),
        "PYNCCL_NCCL_LIBRARY": str(path),
        "STANDIN_LIBRARY": choice.library,
        "STANDIN_DEVICES": str(devices),
        "STANDIN_SEED": str(seed),
        "STANDIN_DELAY_US": str(delay_us),
        "STANDIN_COMPUTE_CAPABILITY": str(compute_capability),
        "STANDIN_MEMORY": str(16 << 30 if memory is None else memory),
        "STANDIN_DRIVER_VERSION": str(driver_version),
        "STANDIN_REMOTE_ERRORS": str(int(remote_errors)),
        "STANDIN_FAULTS": " ".join(fault.encode() for fault in faults),
        **variables,
        **sanitizer_environment(),
    }


def library_of(choice: Choice) -> tuple[Path, dict[str, str]]:
    if choice.library == "standin":
        return build_nccl(choice.version), {}
    variables = wheel.variables(peer_access=choice.peer_access, sockets=choice.sockets)
    return wheel.build(choice.version or wheel.PINNED), variables
