"""On `host`, calls read the other ranks' registered arrays where they lie."""

import contextlib
import gc
import os
import random
import re
import resource
from pathlib import Path

import numpy as np
import pytest
from faults.support import SHORT, host, on, raises_at_deadline, raises_within, registrable
from faults.test_thread_ranks import on_threads

import pynccl

COUNT = 70_001  # of 8 bytes: long enough for every call to use windows, and ragged
NOBODY = 65534

on_host = pytest.mark.worlds("host", sizes=(2, 3))


def ring(comm, x, out):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    return comm.send_recv(x, dest=right, source=left, out=out)


# `x` and `y` have a row for each rank.
CALLS = {
    "all_reduce": lambda comm, x, y: comm.all_reduce(x, out=y),
    "all_reduce in place": lambda comm, x, y: comm.all_reduce(x, "avg", out=x),
    "reduce": lambda comm, x, y: comm.reduce(x, root=1),
    "reduce in place": lambda comm, x, y: comm.reduce(x, "max", out=x),
    "reduce_scatter": lambda comm, x, y: comm.reduce_scatter(x),
    "reduce_scatter in place": lambda comm, x, y: comm.reduce_scatter(x, out=x[comm.rank]),
    "broadcast": lambda comm, x, y: comm.broadcast(x, root=1, out=x),
    "all_gather": lambda comm, x, y: comm.all_gather(x[1]),
    "all_gather in place": lambda comm, x, y: comm.all_gather(x[comm.rank], out=x),
    "gather": lambda comm, x, y: comm.gather(x[0], root=1),
    "scatter": lambda comm, x, y: comm.scatter(x, root=1),
    "all_to_all": lambda comm, x, y: comm.all_to_all(x, out=y),
    "scan": lambda comm, x, y: comm.scan(x, out=y),
    "send_recv": ring,
}
# These go through other memory first.
STAGED = {
    "all_to_all in place": lambda comm, x, y: comm.all_to_all(x, out=x),
    "send_recv in place": lambda comm, x, y: ring(comm, x, x),
    "strided": lambda comm, x, y: comm.all_reduce(x[:, ::2], out=y[:, ::2]),
}


def bytes_read_in_place():
    """How much of other ranks' windows this process has touched. All must be read-only."""
    pattern = r"^\S+ r--s .*/memfd:registrable.*\n(?:.*\n)*?Rss: +(\d+)"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M))) << 10


def mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:registrable")


def files():
    paths = [f"/proc/{os.getpid()}/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return [path for path in paths if "/memfd:registrable" in os.path.realpath(path)]


def gives_the_same_bits(comm, call, window, seed, dtype="float64"):
    """Makes the call on views of the window, and on ordinary memory. The values include NaNs."""
    shape = 2, comm.size, COUNT * 8 // np.dtype(dtype).itemsize
    bits = np.random.default_rng([seed, comm.rank]).integers(-(2**63), 2**63, 2 * comm.size * COUNT)
    views = window[3 : 3 + len(bits)]
    views[:] = bits
    found = call(comm, *views.view(dtype).reshape(shape))
    expected = call(comm, *bits.view(dtype).reshape(shape))
    assert (found is None) == (expected is None)
    assert found is None or np.asarray(found).tobytes() == expected.tobytes()
    assert np.array_equal(views, bits)


def new_window(comm):
    return registrable(2 * comm.size * COUNT + 5)


@on_host
@pytest.mark.parametrize("name", CALLS | STAGED)
def test_every_call_reads_views_in_place_and_keeps_its_bits(comm, name):
    window = new_window(comm)
    with comm.split(0) as new, new.register(window, symmetric=True):
        # A new communicator's third reduction tries the slots.
        for seed, dtype in enumerate(["float64", "float16", "float32"]):
            gives_the_same_bits(new, (CALLS | STAGED)[name], window, seed, dtype)
        assert name in STAGED or comm.all_reduce(bytes_read_in_place()) >= 8 * COUNT
    assert bytes_read_in_place() == 0


@on_host
def test_arrays_on_a_stream_and_in_a_group_are_read_in_place(comm):
    x, y = (pynccl.empty((comm.size, COUNT), "int64", registrable=True) for _ in range(2))
    with comm.register(x, symmetric=True), comm.register(y[1:]):
        x.fill(comm.rank)
        with pynccl.group():
            comm.all_reduce(x[0], "max", out=y[0])
            ring(comm, x[1], y[1])
        assert (y[0] == comm.size - 1).all() and (y[1] == (comm.rank - 1) % comm.size).all()
        assert bytes_read_in_place() >= 8 * COUNT


@on_host
def test_ranks_may_register_and_unregister_as_each_likes(comm):
    window, own = new_window(comm), random.Random(comm.rank)
    for seed, call in enumerate(CALLS.values()):
        with contextlib.ExitStack() as stack:
            for _ in range(own.choice([0, 1, 1, 2])):
                stack.enter_context(comm.register(window[own.randrange(9) :], symmetric=True))
            gives_the_same_bits(comm, call, window, seed)
        window = own.choice([window, new_window(comm)])


@on_host
def test_other_memory_can_be_registered_to_no_effect(comm):
    dates = np.zeros(COUNT, "datetime64[s]")
    for x in (np.ones(COUNT)[::-1], dates, pynccl.ones(COUNT), registrable(9), registrable(0)):
        x[...] = 1
        with comm.register(x, symmetric=True):
            assert (comm.all_gather(x)[0] == x).all() and not bytes_read_in_place()


@on(host(3))
@pytest.mark.parametrize("registered", [(0, 1, 2), (0,)], ids=str)
def test_different_calls_are_found_before_all_have_come_and_change_nothing(job, registered):
    comm, x = job.init(watch=False), registrable(COUNT + 1)
    x.fill(5)
    if not job.last:
        with (
            raises_within(2, pynccl.MismatchError),
            comm.register(x) if job.rank in registered else contextlib.nullcontext(),
        ):
            comm.all_reduce(x[job.rank :], out=x[job.rank :])
    job.meet()
    assert (x == 5).all()


@on(host(2))
@pytest.mark.thorough
def test_a_wait_for_an_offer_ends_at_the_deadline(job):
    comm, x = job.init(timeout=SHORT), registrable(COUNT)
    if not job.last:
        with raises_at_deadline("rank 1"), comm.register(x):
            comm.all_reduce(x, out=x)
    job.meet()


@on(host(2))
@pytest.mark.parametrize("name", ["all_reduce in place", "send_recv"])
def test_the_slots_take_over_if_one_rank_has_no_descriptor_left(job, name):
    comm = job.init()
    window, limits = new_window(comm), resource.getrlimit(resource.RLIMIT_NOFILE)
    gives_the_same_bits(comm, CALLS[name], window, 0)  # whatever it imports
    if job.last:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    with comm.register(window, symmetric=True):
        for seed in range(2):
            gives_the_same_bits(comm, CALLS[name], window, seed)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert not job.last or not bytes_read_in_place()


@on(host(1))
def test_arrays_share_one_descriptor_need_none_and_give_their_memory_back(job):
    arrays = [registrable(1 << 14) for _ in range(2000)]
    (file,) = files()
    for number, x in enumerate(arrays[:100]):
        x.fill(number)
    assert os.stat(file).st_blocks * 512 >= 100 << 17
    del arrays[:99], x
    assert os.stat(file).st_blocks * 512 < 3 << 20
    x = arrays[0]
    assert (x == 99).all()
    del arrays, x
    assert (files(), mappings()) == ([], 0)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    registrable(COUNT).fill(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with pytest.raises(MemoryError, match="registrable"):
        registrable(1 << 57)


@on(host(2))
def test_a_window_keeps_its_array_and_a_close_leaves_nothing(job):
    comm = job.init()
    kept = comm.register(registrable(COUNT))
    for _ in range(5):  # only rank 1 makes new windows, and rank 0 must not collect them
        x = registrable(COUNT) if job.last else kept.__enter__()
        with comm.register(x):
            comm.all_gather(x)
    assert mappings() <= 2
    del x, kept
    assert files()
    comm.close()
    gc.collect()
    assert (files(), mappings()) == ([], 0)


@on(host(1))
@pytest.mark.slow
def test_many_windows_on_many_ranks_leave_mappings_for_the_program(job):
    def work(comm):
        got = np.empty((8, 1 << 14), "int64")
        with contextlib.ExitStack() as stack:
            for number in range(320):  # each is mapped 56 times
                x = stack.enter_context(comm.register(registrable(1 << 14)))
                x[-1] = number
                with pynccl.group():
                    for peer in range(8):
                        comm.send(x, peer)
                        comm.recv(got[peer], peer)
                assert (got[:, -1] == number).all()
            count = mappings()
            comm.barrier()
        return count

    assert 16_000 < max(on_threads(work, 8)) - 8 * 320 < 16_500
    assert mappings() == 0


def in_child(function):
    """Starts a forked child. Returns a function that lets it run, and says whether it succeeded."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reader, 1)
            os._exit(not function())
        finally:
            os._exit(2)
    return lambda: os.write(writer, b"!") and os.waitpid(child, 0)[1] == 0


@on(host(2))
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_neither_write_nor_free_for_each_other(job):
    comm, arrays = job.init(), [registrable(COUNT), registrable(COUNT)]

    def child():
        intact = (arrays[1] == 2).all()
        arrays[0].fill(-1)
        arrays.clear()
        return intact and not files()

    arrays[0].fill(1)
    arrays[1].fill(2)
    with comm.register(arrays[0]):
        comm.all_gather(arrays[0])
        finish = in_child(child)
        del arrays[1]
        assert finish()
        assert (comm.all_gather(arrays[0]) == 1).all()


@on(host(1))
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_another_user_cannot_open_the_memory(job):
    x = registrable(COUNT)
    (file,) = files()

    def as_nobody():
        os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            os.open(file, os.O_RDONLY)
        return True

    assert os.stat(file).st_mode & 0o777 == 0o600 and os.stat(file).st_size >= x.nbytes
    assert in_child(as_nobody)()
