"""Threads, signal handlers and asyncio tasks that share arrays and communicators."""

import asyncio
import contextlib
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
from harness.worlds import ON_GPU
from streams.programs import Program
from streams.support import delay, held, holdable, in_threads, total, warm

import pynccl

everywhere = pytest.mark.worlds("host", "nccl", "mpi", sizes=(2,))


@contextlib.contextmanager
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def meanwhile(function):
    """Another thread calls it again and again."""
    stop, errors = threading.Event(), []

    def loop():
        try:
            while not stop.wait(2e-4):
                function()
        except BaseException as error:
            errors.append(error)

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert errors == []


@contextlib.contextmanager
def signalled(function):
    """A signal handler calls it again and again. It may be refused, in so many words."""
    successes = []

    def handler(*_):
        try:
            successes.append(function())
        except pynccl.Error as error:
            assert "signal handler" in str(error)
        except ValueError as error:
            assert "group" in str(error)
        signal.setitimer(signal.ITIMER_REAL, 5e-4)

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 5e-4)
    try:
        yield successes
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


# Random programs. Each has its own rows of the same arrays, so they share the books on them.


@contextlib.contextmanager
def programs(comm, seeds):
    with contextlib.ExitStack() as stack:
        made = [
            Program([stack.enter_context(comm.split(0))], seed, delays=not ON_GPU) for seed in seeds
        ]
        for index in range(len(made[0].pairs)):
            shared = pynccl.asarray(np.stack([each.pairs[index].array.numpy() for each in made]))
            for program, row in zip(made, shared, strict=True):
                program.pairs[index] = program.pairs[index]._replace(array=row)
        yield made


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(1,))
@pytest.mark.parametrize("seed", [0, pytest.param(10, marks=pytest.mark.slow)])
def test_random_programs_on_several_threads(comm, seed):
    """One rank, since ranks whose threads order shared arrays differently wait for each other."""
    with programs(comm, range(seed, seed + 3)) as made, eager_switching():
        assert in_threads(*(lambda each=each: each.run(150) for each in made)) == [[]] * 3


@everywhere
@pytest.mark.parametrize("by", [meanwhile, signalled], ids=["thread", "signal handler"])
def test_a_random_program_beside_a_reader(comm, by):
    constant, turns = pynccl.full(24, -7, "i4"), itertools.count()

    def read():
        program.pairs[next(turns) % 3].array.copy()
        assert constant.copy().tolist() == [-7] * 24

    with programs(comm, [20]) as (program,), eager_switching(), by(read):
        assert program.run(150) == []
    assert next(turns) > 3


@everywhere
def test_random_programs_as_asyncio_tasks(comm):
    async def run(program):
        for _ in range(12):
            with program.streams[0], pynccl.group(wait=False) as work:
                result = program.comms[0].all_reduce(np.ones(2))
                await asyncio.sleep(0)  # the other task runs while this group is open
            work.wait()
            assert result.tolist() == [2, 2] and program.run(8) == []

    async def both():
        await asyncio.gather(*map(run, made))

    with programs(comm, [30, 31]) as made:
        asyncio.run(both())


# Threads


@everywhere
def test_a_reader_confirms_only_the_calls_that_it_waited_for(comm):
    x, side = pynccl.zeros((2, 64)), pynccl.Stream()
    with meanwhile(x[0].numpy), eager_switching():
        for _ in range(60):
            x[1].fill(1)
            with side:
                for _ in range(3):
                    comm.all_reduce(x[1], out=x[1])
            assert comm.all_reduce(np.full(64, 1000.0))[0] == 2000 and x[1].item(0) == 8


@holdable(sizes=(1,))
def test_a_reader_does_not_vouch_for_a_call_that_fails_after_its_wait_began(comm):
    x, doomed = pynccl.zeros((2, 4)).wait(), comm.split(0)
    warm(doomed, x[1])

    def read():
        with contextlib.suppress(pynccl.Error):
            x[0].numpy()

    with held(doomed.stream):
        with held(pynccl.Stream()) as slow:
            with slow:
                x[0].fill(1)
            (reader := threading.Thread(target=read)).start()
            time.sleep(0.02)
            doomed.all_reduce(x[1], out=x[1])
        time.sleep(0.02)
        doomed._state.fail(pynccl.PeerLostError("a rank was lost."))
    reader.join()
    with pytest.raises(pynccl.PeerLostError):
        x[1].numpy()
    doomed.abort()


@everywhere
def test_a_read_sees_one_state_while_another_thread_writes(comm):
    x = pynccl.zeros(1 << 18, "f4")

    def read():
        assert np.ptp(x.numpy()) == 0

    with meanwhile(read):
        for step in range(40):
            x.fill(step)
            comm.all_reduce(x, out=x).wait()


# Signal handlers


@pytest.mark.worlds("host", "nccl", sizes=(1,))
def test_a_handler_that_copies_an_array_never_shares_memory_with_the_main_thread(comm):
    w = pynccl.full(256, -7.0)
    with signalled(w.copy) as copies:
        for step in itertools.takewhile(lambda _: len(copies) < 150, itertools.count()):
            assert (comm.all_reduce(pynccl.full(256, float(step))).numpy() == step).all()
    assert all((copy.numpy() == -7).all() for copy in copies)


# asyncio


@everywhere
def test_a_group_and_a_stream_belong_to_one_task(comm):
    async def grouping():
        with pynccl.Stream(), pynccl.group():
            await asyncio.gather(asyncio.create_task(calling()), asyncio.sleep(0.01))

    async def calling():
        with pytest.raises(ValueError, match="no current stream"):
            pynccl.Event().record()
        assert comm.all_reduce(np.ones(1), out=np.zeros(1)).tolist() == [2]

    async def both():
        await asyncio.gather(grouping(), calling())

    asyncio.run(both())


@holdable(sizes=(2,))
def test_awaiting_work_lets_the_event_loop_run(comm):
    x, out = np.full(4, comm.rank + 1.0), np.zeros(8)[::2]
    comm.all_reduce(x)

    async def main():
        with contextlib.ExitStack() as stack:
            stack.enter_context(held(comm.stream))
            with pynccl.group(wait=False) as work:
                comm.all_reduce(x, out=out)
            with pytest.raises(TimeoutError):  # cancelling the wait leaves the work running
                await asyncio.wait_for(work, 0.02)
            asyncio.get_running_loop().call_later(0.01, stack.close)
            await work

    asyncio.run(main())
    assert out.tolist() == [total(comm)] * 4


@holdable(sizes=(1,))
def test_awaiting_work_raises_its_failure(comm):
    doomed = comm.split(0)
    doomed.all_reduce(np.ones(1))

    async def main():
        delay(doomed.stream, 200)
        with pynccl.group(wait=False) as work:
            doomed.all_reduce(np.ones(1))
        asyncio.get_running_loop().call_soon(doomed.abort)
        await work

    with pytest.raises(pynccl.Error, match="aborted"):
        asyncio.run(main())
