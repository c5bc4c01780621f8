"""Exiting, forking, running out of things, and what is left afterwards."""

import code
import contextlib
import gc
import os
import resource
import stat
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from faults.support import (
    eventually,
    gpus,
    host,
    non_blocking,
    on,
    ones,
    raises_within,
    segments,
    warm_up,
    within,
)
from harness.worlds import places
from standin import Fault

import pynccl

pytestmark = pytest.mark.thorough

UNCLOSED = """
import pynccl
comm = pynccl.init()
x = pynccl.ones(1 << 16, "float32")
for _ in range(20):
    comm.all_reduce(x, "max", out=x)
"""

uses_all_address_space = pytest.mark.skipif(
    "san.so" in os.getenv("LD_PRELOAD", ""), reason="a sanitizer cannot run under such a limit"
)


@pytest.mark.parametrize("place", places(sizes=(1,)) + places("mpi", sizes=(2,)), ids=str)
def test_a_script_that_never_closes_exits_quietly(place, tmp_path):
    if reason := place.why_not():
        pytest.skip(reason)
    (script := tmp_path / "unclosed.py").write_text(UNCLOSED)
    command = [*(place.launcher() if place.backend == "mpi" else [sys.executable]), script]
    done = subprocess.run(command, env=os.environ | place.environment(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@on(host(2), gpus(), non_blocking())
def test_exit_finishes_the_work_in_flight(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    if job.last:
        time.sleep(0.2)
        assert comm.all_reduce(x).tolist() == [2] * 8
        assert job.output() == ""
    else:
        comm.all_reduce(x)
    job.expect_status(0)


@on(host(2), gpus())
def test_an_error_that_a_prompt_has_shown_does_not_abort_the_work_in_flight(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    if job.last:
        time.sleep(0.2)
        assert comm.recv(np.zeros(8, "float32"), 0).tolist() == [1] * 8
    else:
        code.InteractiveInterpreter().runsource("1 / 0")
        assert isinstance(sys.last_value, ZeroDivisionError)
        with pynccl.group(wait=False):
            comm.send(x, 1)
    job.expect_status(0)


@on(host(2), gpus())
@pytest.mark.parametrize("connected", [False, True])
def test_exit_does_not_wait_for_a_daemon_thread_that_is_in_a_call(job, connected):
    comm = job.init()
    if connected:
        comm.all_reduce(1.0)
    if job.last:
        pid = job.board.read("pid")
        with within(5):
            eventually(lambda: not os.path.exists(f"/proc/{pid}"))
        return

    def blocked():
        with contextlib.suppress(pynccl.Error):
            comm.all_reduce(1.0)

    threading.Thread(target=blocked, daemon=True).start()
    eventually(lambda: len(comm.history()) > connected)
    time.sleep(0.1)  # so that it is past its launch
    job.expect_status(0)
    job.board.post("pid", os.getpid())


@on(host(2), gpus())
def test_an_uncaught_exception_does_not_wait_for_the_work_in_flight(job):
    comm, x = job.init(), ones("array")
    warm_up(comm, x)
    if job.last:
        pid = job.board.read("pid")
        with within(5):
            eventually(lambda: not os.path.exists(f"/proc/{pid}"))
        return
    comm.all_reduce(x)
    job.expect_status(1)
    job.board.post("pid", os.getpid())
    raise KeyError("on purpose")


def test_a_communicator_that_is_dropped_warns():
    comm = pynccl.init(backend="host")
    member = comm._state
    with pytest.warns(ResourceWarning, match="was never closed"):
        del comm
        gc.collect()
    member.close()


@on(host(2), gpus())
@pytest.mark.parametrize("failed", [False, True])
def test_a_split_that_is_dropped_warns_also_after_a_failure(job, failed):
    comm = job.init()
    part = comm.split(0)
    if failed:
        with contextlib.suppress(pynccl.MismatchError):
            part.all_reduce(1.0, ["sum", "max"][comm.rank])
        assert "failed" in repr(part)
    with pytest.warns(ResourceWarning, match="was never closed"):
        del part
        gc.collect()
    comm.barrier()


def in_child(function):
    """Runs it in a forked child, which then exits in the ordinary way, with all its handlers."""
    if not (pid := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0


@on(host(2), gpus())
def test_a_forked_child_gets_an_error_and_harms_nobody(job):
    comm, x, y = job.init(), ones("array"), ones("numpy")
    warm_up(comm, x)
    warm_up(comm, y)
    prepared = comm.prepare("all_reduce", y, out=y)

    def child():
        calls = [comm.barrier, prepared, lambda: comm.split(0), lambda: comm.shrink([1])]
        for call in [*calls, lambda: comm.all_reduce(x, out=x), lambda: comm.all_reduce(y)]:
            with pytest.raises(pynccl.Error, match="forked from"):
                call()
        comm.close()
        comm.abort()

    if job.last:
        job.meet()
    pending = comm.all_reduce(x)
    if not job.last:
        in_child(child)
        time.sleep(0.1)
        job.meet()
    assert pending.tolist() == [2] * 8
    assert comm.all_reduce(y).tolist() == [2] * 8
    assert job.output() == ""


@on(host(1))
def test_a_forked_child_can_make_communicators_of_its_own(job):
    comm = job.init()
    warm_up(comm, ones("array"))

    def work(comm):
        return comm.all_reduce(ones("array", 1)).item()

    def child():
        assert pynccl.spawn(work, 2, threads=True) == [2, 2]

    in_child(child)
    assert work(comm) == 1


@on(host(2))
def test_shared_memory_has_no_name_and_is_private(job):
    os.umask(0)
    comm = job.init()
    comm.all_reduce(np.ones(1 << 20))
    (descriptor,) = segments()
    status = os.fstat(descriptor)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not os.get_inheritable(descriptor)
    assert status.st_blocks * 512 >= status.st_size  # every page is there, so there is no SIGBUS
    targets = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(entry))
    assert not [target for target in targets if target.startswith(("socket:", "/dev/shm"))]
    comm.close()
    eventually(lambda: not segments())
    assert "memfd:pynccl" not in Path("/proc/self/maps").read_text()


@on(host(2))
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.slow
def test_another_user_cannot_join_even_with_the_id(job):
    options = job.init_options()
    if not job.last:
        with pytest.raises(pynccl.CommTimeoutError, match="Missing: rank 1"):
            pynccl.init(timeout=2, **options)
        return
    pynccl.init(backend="host").close()  # that user may be unable to read the package
    time.sleep(0.5)
    os.seteuid(65534)
    try:
        with pytest.raises(pynccl.Error, match="must run as the same user"):
            pynccl.init(**options)
    finally:
        os.seteuid(0)
    assert not segments()


@contextlib.contextmanager
def limited(what, amount):
    before = resource.getrlimit(what)
    resource.setrlimit(what, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, before)


def address_space():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@on(host(1))
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("FSIZE", r"could not reserve \d+ bytes of shared memory: File too large"),
        ("NOFILE", "could not .* shared memory: Too many open files"),
        pytest.param("AS", "could not map .* Cannot allocate", marks=uses_all_address_space),
    ],
)
def test_shared_memory_that_cannot_be_had_is_an_error(job, limit, message):
    job.init().close()
    options = job.init_options()
    os.close(lowest_free := os.dup(0))
    amount = {"FSIZE": 1 << 16, "NOFILE": lowest_free + 1, "AS": address_space() + (1 << 20)}[limit]
    what = getattr(resource, f"RLIMIT_{limit}")
    with raises_within(2, pynccl.Error, f"init on rank 0: {message}"), limited(what, amount):
        pynccl.init(**options)
    assert not segments()
    assert job.init().all_reduce(1) == 1


@on(host(2))
@uses_all_address_space
def test_a_result_that_cannot_be_allocated_leaves_the_communicator_usable(job):
    comm = job.init()
    for x in (np.empty(1 << 28, "uint8"), pynccl.empty(1 << 28, "uint8")):
        with limited(resource.RLIMIT_AS, address_space() + (1 << 26)), pytest.raises(MemoryError):
            comm.all_gather(x)
    assert comm.all_reduce(1) == 2


@on(gpus(memory=64 << 20))
def test_a_full_gpu_leaves_the_communicator_usable(job):
    comm = job.init()
    with pytest.raises(pynccl.CudaError, match="out of memory") as caught:
        comm.all_gather(pynccl.empty(24 << 20, "uint8"))
    assert caught.value.code == 2
    assert comm.all_reduce(1) == 2


@on(gpus(1), non_blocking(1))
@pytest.mark.parametrize("function", ["ncclCommInitRankConfig", "cuStreamCreateWithPriority"])
def test_an_init_that_fails_leaves_nothing(job, function):
    options = job.init_options()
    job.gpu.plan(Fault(function, code=2))
    with pytest.raises((pynccl.NcclError, pynccl.CudaError), match=function):
        pynccl.init(**options)
    eventually(lambda: (job.gpu.usage().communicators, threading.active_count()) == (0, 1))
    assert job.init().all_reduce(1) == 1


KILLED = """
import os, sys, numpy, pynccl
comm = pynccl.init(rank=int(sys.argv[1]), size=2, unique_id=bytes.fromhex(sys.argv[2]))
x = numpy.ones(1 << 20)
assert comm.all_reduce(x)[-1] == 2
print(flush=True)
while True:
    comm.all_reduce(x)
"""


def test_nothing_is_left_after_every_rank_is_killed(tmp_path):
    identity = bytes(pynccl.unique_id("host")).hex()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", KILLED, str(rank), identity],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * 2
        # Other programs use /dev/shm too, so look at what these processes have mapped.
        maps = "".join(Path(f"/proc/{rank.pid}/maps").read_text() for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.communicate()
    writable = {line.split(maxsplit=5)[5] for line in maps.splitlines() if " rw-s " in line}
    assert writable == {"/memfd:pynccl (deleted)", "/memfd:watch-pynccl (deleted)"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("options", ["size=4k", "size=4k,ro"])
def test_a_job_needs_no_room_in_dev_shm_and_leaves_no_file(options, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "none", "/dev/shm"]).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "job.py").write_text(
        "import numpy, pynccl\nprint(pynccl.init().all_reduce(numpy.ones(1 << 22)).min())\n"
    )
    (tmp_path / "temp").mkdir()
    script = """mount -t tmpfs -o "$1" none /dev/shm && "$0" -m pynccl run -n 4 job.py &&
        ls -A /dev/shm >&2"""
    done = subprocess.run(
        [*private, "sh", "-c", script, sys.executable, options],
        env=os.environ | {"TMPDIR": str(tmp_path / "temp"), "PYNCCL_BACKEND": "host"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.count("4.0"), done.stderr) == (0, 4, "")
    assert list((tmp_path / "temp").iterdir()) == []
