"""Running programs and in-process ranks for the launch tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REPORT = Path(__file__).with_name("report.py")
MEET = Path(__file__).with_name("meet.py")
SECOND_USER = Path(__file__).with_name("second_user.py")
PYNCCL = [sys.executable, "-m", "pynccl"]
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "--allow-run-as-root", "--oversubscribe"]

ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "PRTE_MCA_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
    "OMPI_MCA_btl": "self,sm",
}


def other_environment(name):
    """The bin folder of a second virtual environment, which `make test-all` creates."""
    folder = ROOT / name / "bin"
    if not (folder / "python").exists():
        pytest.skip(f"needs the environment {name}")
    return folder


@contextlib.contextmanager
def started(command, environment=None, **options):
    """A running program, which does not outlive the block."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, **ON_LOOPBACK, **(environment or {}), "PYTHONPATH": path}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in variables.items()},
        text=True,
        start_new_session=True,
        **streams | options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()  # first, so that an MPI launcher can end its ranks
                try:
                    process.wait(1)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def finish(process, text=None):
    out, err = process.communicate(text, timeout=50)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, environment=None, **options):
    with started(command, environment, **options) as process:
        return finish(process)


def reports(*results):
    """What each rank of report.py printed, in rank order, after checking that it adds up."""
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
    lines = [line for result in results for line in result.stdout.splitlines()]
    found = sorted((json.loads(line) for line in lines if line[:1] == "{"), key=lambda r: r["rank"])
    size = len(found)
    assert [(each["rank"], each["size"]) for each in found] == [(r, size) for r in range(size)]
    assert all(each["total"] == size * (size + 1) // 2 for each in found)
    return found


def assert_second_user_was_refused(*results):
    """Checks what second_user.py printed."""
    assert all(result.returncode == 0 for result in results), results
    lines = sorted(line for result in results for line in result.stdout.splitlines())
    assert lines[:2] == ["the job's users: [0, 0]"] * 2, results
    assert len(lines) == 4, results
    for line in lines[2:]:
        assert line.startswith("user 65534: init: rank 1 was refused") and "PYNCCL_SECRET" in line


def column(found, name):
    return [each[name] for each in found]


def in_threads(*calls):
    """Run the calls at once, and return the result or the exception of each."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
        return [future.exception() or future.result() for future in futures]


def assert_all_raised(results, kind, *phrases):
    for error in results:
        assert isinstance(error, kind), repr(error)
        assert all(phrase in str(error) for phrase in phrases), str(error)


def wait_until(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never became true"
        time.sleep(0.01)


def state_of(pid):
    """The kernel's letter for a process, or "Z" once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def all_gone(pids):
    return all(state_of(pid) == "Z" for pid in pids)


def local_sockets(pid):
    """The abstract names that a process listens on."""
    held = set()
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add(os.readlink(entry))
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return [row[7] for row in rows if row[3] == "00010000" and f"socket:[{row[6]}]" in held]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
