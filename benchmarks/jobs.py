"""Starting the measuring processes, each peer under its own launcher and on loopback."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .timing import MARK

ROOT = Path(__file__).resolve().parent.parent
DEADLINE = 280  # seconds for one job
MPIS = ("Open MPI", "MPICH")
FOLDERS = {
    "pynccl": Path(sys.executable).parent,
    "Open MPI": Path(sys.executable).parent,
    "MPICH": ROOT / ".venv-mpich" / "bin",
    "Gloo": ROOT / ".venv-frameworks" / "bin",
}
YIELDING = {  # flags of mpiexec, for more ranks than cores
    "Open MPI": ["--mca", "mpi_yield_when_idle", "1"],
    "MPICH": [
        *("-genv", "MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"),
        *("-genv", "MPIR_CVAR_POLLS_BEFORE_YIELD", "1"),
    ],
}
LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "PRTE_MCA_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
}


class Failed(Exception):
    """A job crashed, hung or got a wrong result."""


def installed(library: str) -> bool:
    return (FOLDERS[library] / ("mpiexec" if library in MPIS else "python")).exists()


def launcher(library: str, ranks: int, *, crowded: bool = False) -> list[str]:
    """The start of a command that goes on with a script, or with -m and a module.

    The MPIs keep their own binding and copy mechanisms. With more ranks than cores they are told
    to yield, because by spinning they would lose many times over.
    """
    if library not in MPIS:
        return [python(library), "-m", "pynccl", "run", "-n", str(ranks)]
    if library == "Open MPI":
        flags = ["--allow-run-as-root", "--oversubscribe"]
        if crowded:
            flags += ["--bind-to", "none"]
        elif _cores() < ranks:  # it would take two threads of a core for one slot, and yield
            flags += ["--use-hwthread-cpus"]
    else:
        flags = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    flags += YIELDING[library] if crowded else []
    return [str(FOLDERS[library] / "mpiexec"), *flags, "-n", str(ranks), python(library)]


def python(library: str) -> str:
    folder = FOLDERS[library]
    return sys.executable if folder == FOLDERS["pynccl"] else str(folder / "python")


def _cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except OSError:
        return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def started(
    command: list[str], variables: dict[str, str] | None = None, *, cores: int | None = None
) -> Iterator[subprocess.Popen[str]]:
    """A running job, held to `cores` CPUs if given. Leaving early stops it."""
    # Settings such as PYNCCL_CHECK would change what "default" means.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PYNCCL_") or name == "PYNCCL_NCCL_LIBRARY"
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        process = subprocess.Popen(
            command,
            env={**environment, **LOOPBACK, "PYTHONPATH": path, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    finally:
        os.sched_setaffinity(0, allowed)
    with process:
        try:
            yield process
        finally:
            process.terminate()  # a launcher takes its ranks with it


def output_of(process: subprocess.Popen[str], deadline: float = DEADLINE) -> str:
    """Wait for a job, and return the rest of what it printed."""
    command = " ".join(process.args)[:300]
    try:
        output = process.communicate(timeout=deadline)[0]
    except subprocess.TimeoutExpired as late:
        said = (late.output or b"").decode(errors="replace")[-1000:]
        raise Failed(f"`{command}` did not end within {deadline} s:\n{said}") from None
    if process.returncode:
        said = "\n".join(line for line in output.splitlines() if not line.startswith(MARK))
        raise Failed(f"`{command}` ended with code {process.returncode}:\n{said[-4000:]}")
    return output


def answers(
    command: list[str],
    variables: dict[str, str] | None = None,
    *,
    cores: int | None = None,
    deadline: float = DEADLINE,
) -> list[dict[str, Any]]:
    """Run a job, and return what it passed to `timing.answer`."""
    with started(command, variables, cores=cores) as process:
        lines = output_of(process, deadline).splitlines()
    return [json.loads(line[len(MARK) :]) for line in lines if line.startswith(MARK)]
