"""Many rounds, many ranks, many elements."""

import contextlib
import gc
import os
import random
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from faults.support import eventually, gpus, host, on, on_wheel, ones, registrable, segments, within

import pynccl

pytestmark = pytest.mark.thorough

COUNTS = [1, 100, 2_000, 40_000]  # for each rank; the last takes several turns of the slots
WINDOW_COUNT = 66_000  # shorter calls may keep to the slots
CALLS = ["all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all", "ring", "split"]


def contribution(rank, step, count):
    """Different for every rank, call and element, so that stale or misplaced data shows."""
    return np.arange(count, dtype=np.int64) * (rank + 1) + step * 1009 + rank


def checked_call(comm, choices, step, window=None):
    rank, size = comm.rank, comm.size
    name, count, root = choices.choice(CALLS), choices.choice(COUNTS), choices.randrange(size)
    count = count if window is None else WINDOW_COUNT
    rows = np.stack([contribution(each, step, count * size) for each in range(size)])
    x = pynccl.asarray(rows[rank]) if choices.random() < 0.5 else rows[rank]
    out = None
    if window is not None:
        x, apart = window[: count * size], window[-count * size :]
        x[:], out = rows[rank], choices.choice([x, apart])
    mine = slice(rank * count, (rank + 1) * count)
    if name == "all_reduce":
        found, expected = comm.all_reduce(x, out=out), rows.sum(0)
    elif name == "all_gather":
        found, expected = comm.all_gather(x), rows
    elif name == "broadcast":
        found, expected = comm.broadcast(x, root=root), rows[root]
    elif name == "reduce_scatter":
        found, expected = comm.reduce_scatter(x, tiled=True), rows.sum(0)[mine]
    elif name == "all_to_all":
        found, expected = comm.all_to_all(x), rows[:, mine].ravel()
    elif name == "ring":
        found = comm.send_recv(x, dest=(rank + 1) % size, source=(rank - 1) % size)
        expected = rows[rank - 1]
    else:
        with comm.split(0, -rank) as mirrored:
            found, expected = np.asarray(mirrored.all_gather(x)), rows[::-1]
    assert np.array_equal(np.asarray(found), expected), (name, count, step)


def rounds(seeds, *marks):
    return [
        pytest.param(place, seed, marks=marks, id=f"{place}-{seed}")
        for seed in seeds
        for place in host(2 + seed % 4)
    ]


@pytest.mark.parametrize(
    ("job", "seed"), rounds(range(4)) + rounds(range(4, 204), pytest.mark.slow)
)
def test_a_rank_killed_at_a_random_moment_causes_no_hang_and_no_wrong_result(job, seed):
    choices, comm = random.Random(seed), job.init()
    victim, moment = choices.randrange(job.size), choices.uniform(0, 0.12)
    if job.rank == victim:
        job.expect_status(-signal.SIGALRM)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the kernel ends it, wherever it is
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + moment)
    with within(4), pytest.raises(pynccl.PeerLostError) as caught:
        for step in range(10**9):
            checked_call(comm, choices, step)
    assert caught.value.ranks
    with comm, comm.shrink([victim]) as survivors:
        choices = random.Random(-seed)
        for step in range(2):
            checked_call(survivors, choices, step)


@pytest.mark.parametrize(("job", "seed"), rounds(range(2)) + rounds(range(2, 62), pytest.mark.slow))
def test_a_rank_that_dies_or_aborts_at_a_random_moment_spoils_no_window(job, seed):
    choices, comm = random.Random(seed), job.init()
    victim, moment = choices.randrange(job.size), 1e-4 + choices.uniform(0, 0.08)
    window, dies = registrable(2 * WINDOW_COUNT * job.size), seed // 4 % 2 == seed % 2
    if job.rank == victim and dies:
        job.expect_status(-signal.SIGALRM)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, moment)
    elif job.rank == victim:
        threading.Timer(moment, comm.abort).start()
    expected = (pynccl.Error, ValueError) if job.rank == victim else pynccl.PeerLostError
    with within(4), pytest.raises(expected):
        for step in range(0, 10**9, 4):
            with comm.register(window, symmetric=True):
                for each in range(4):
                    checked_call(comm, choices, step + each, window)
    window.fill(-1)  # others may still be reading it
    if job.rank != victim:
        spare, choices = registrable(len(window)), random.Random(-seed)
        with comm, comm.shrink([victim]) as survivors, survivors.register(spare, symmetric=True):
            for step in range(2):
                checked_call(survivors, choices, step, spare)
    assert (window == -1).all()


def holdings(job):
    gc.collect()
    pynccl.Stream()  # dropped streams are destroyed when the next one is made
    kinds = {"descriptors": "fd", "threads": "task"}
    counts = {name: len(os.listdir(f"/proc/self/{kind}")) for name, kind in kinds.items()}
    if job.on_gpu:
        counts |= dict(list(job.gpu.usage()._asdict().items())[:11])
    return counts


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@on(host(2), gpus(delay_us=0))
@pytest.mark.parametrize("cycles", [10, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.deadline(240)
def test_init_and_close_leave_memory_descriptors_and_threads_flat(job, cycles):
    def cycle(number):
        options = job.init_options()
        with pynccl.init(**options) as comm:
            assert comm.all_reduce(ones("array")).tolist() == [2] * 8
            assert comm.all_reduce(number) == 2 * number
            if number % 10 == 0:
                comm.barrier()
                job.meet()
                comm.abort()

    for number in range(max(3, cycles // 20)):
        cycle(number)
    stream = pynccl.Stream()  # events are kept for reuse, as many as were ever in flight at once
    [stream.record() for _ in range(16)][-1].wait()
    ones("array").tolist()
    before, memory = holdings(job), resident_bytes()
    for number in range(cycles):
        cycle(number)

    def growth():
        return {name: n - before[name] for name, n in holdings(job).items() if n > before[name]}

    with contextlib.suppress(AssertionError):  # threads take a moment to end
        eventually(lambda: not growth())
    assert growth() == {}
    assert threading.active_count() == 1
    # A sanitizer holds freed memory back. So does malloc, in an arena for each of NCCL's threads.
    if "san.so" not in os.getenv("LD_PRELOAD", "") and not on_wheel():
        assert resident_bytes() - memory < 2 << 20


@on(host(256))
@pytest.mark.slow
@pytest.mark.deadline(240)
@pytest.mark.alone
def test_256_processes_fit_in_64_megabytes_and_survive_a_loss(job):
    comm = job.init(timeout=120)
    (descriptor,) = segments()
    assert os.fstat(descriptor).st_size < 64_000_000
    assert comm.all_reduce(np.True_).tobytes() == b"\1"
    assert comm.all_reduce(np.full(70_000, job.rank)).tolist() == [255 * 128] * 70_000
    assert comm.all_to_all(np.arange(256) + 256 * job.rank).tolist() == [
        job.rank + 256 * other for other in range(256)
    ]
    left, right = (job.rank - 1) % 256, (job.rank + 1) % 256
    assert comm.send_recv(job.rank, dest=right, source=left) == left
    comm.barrier()
    if job.last:
        job.die()
    with pytest.raises(pynccl.PeerLostError) as caught:
        comm.barrier()
    assert caught.value.ranks == [255]
    with comm, comm.shrink([255]) as survivors:
        assert survivors.all_reduce(1) == 255


def available_bytes():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))


@on(host(2))
@pytest.mark.slow
@pytest.mark.deadline(240)
@pytest.mark.skipif(available_bytes() < 6 << 30, reason="needs 6 GiB of memory")
def test_more_elements_than_an_int_can_count_arrive_whole(job):
    comm, count, period = job.init(timeout=120), 2**31 + 1, 251 << 12
    pattern = (np.arange(period) % 251).astype(np.uint8)
    x = np.empty(count, np.uint8)
    pieces = [x[start : start + period] for start in range(0, count, period)]

    def holds(values):
        return all(np.array_equal(piece, values[: len(piece)]) for piece in pieces)

    for piece in pieces:
        piece[:] = (pattern + np.uint8(job.rank))[: len(piece)]
    comm.all_reduce(x, out=x)
    total = 2 * pattern + 1
    assert holds(total)
    if job.rank == 0:
        x.fill(0)
    comm.broadcast(x, root=1, out=x)
    assert holds(total)
    if job.rank == 1:
        x.fill(0)
    comm.recv(x, 0) if job.rank else comm.send(x, 1)
    assert holds(total)
