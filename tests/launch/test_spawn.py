import functools
import os
import signal
import socket
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from launch import ranks
from launch.support import all_gone, run, started, wait_until

import pynccl
from pynccl._launch import spawn_processes

pytestmark = pytest.mark.thorough

either_way = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


@either_way
def test_results_come_in_rank_order(threads):
    large = np.arange(500_000.0)  # more than a socket holds
    results = pynccl.spawn(ranks.scale, 3, args=(large,), threads=threads, device="cpu", check=True)
    np.testing.assert_array_equal(results, [large * 3 + rank for rank in range(3)])


@either_way
def test_the_first_cause_is_raised_and_the_others_are_stopped(threads, tmp_path):
    with pytest.raises(KeyError, match="the cause") as caught:
        pynccl.spawn(ranks.one_fails, 3, args=(tmp_path,), threads=threads)
    assert "rank 1 of 3" in caught.value.__notes__[0]
    assert "one_fails" in str(caught.getrepr(style="native"))
    if threads:
        wait_until(lambda: not any("pynccl rank" in each.name for each in threading.enumerate()))
    else:
        assert all_gone([int(path.name) for path in tmp_path.iterdir()])


@either_way
def test_sys_exit_in_a_rank_does_not_end_the_caller(threads):
    with pytest.raises(pynccl.Error, match=r"sys.exit\(4\)"):
        pynccl.spawn(ranks.exits, 1, threads=threads)


def test_a_killed_rank_is_named_rather_than_those_that_lost_it():
    with pytest.raises(pynccl.PeerLostError, match="rank 1 was killed by signal SIGKILL") as caught:
        pynccl.spawn(ranks.one_is_killed, 2)
    assert caught.value.ranks == [1]


def test_a_rank_that_returns_early_is_named():
    with pytest.raises(pynccl.PeerLostError) as caught:
        pynccl.spawn(lambda comm: comm.rank or comm.barrier(), 2, threads=True)
    assert caught.value.ranks == [1]


@pytest.mark.parametrize(
    ("fn", "kind", "message"),
    [
        (functools.partial(print, threading.Lock()), TypeError, "must pickle.*threads=True"),
        (ranks.returns_a_lock, TypeError, "rank 0 returned a lock that does not pickle"),
        (ranks.raises_awkwardly, pynccl.Error, "rank 0 raised .*Awkward: 1 and 2"),
    ],
)
def test_what_does_not_pickle_is_explained(fn, kind, message):
    with pytest.raises(kind, match=message):
        pynccl.spawn(fn, 1)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        ((2, print), {}, TypeError, "fn must be a function"),
        ((print, 0), {}, ValueError, "size must be from 1"),
        ((print, 2.0), {}, TypeError, "size must be an integer"),
        ((print, 2), {"args": "text"}, TypeError, "args must be a tuple"),
        ((print, 2), {"threads": 4}, TypeError, "threads must be True or False"),
        ((print, 2), {"rank": 0}, TypeError, "no option 'rank'"),
        ((print, 2), {"timeout": -1}, ValueError, "spawn: timeout=-1"),
        ((print, 2), {"backend": "mpi"}, ValueError, "an MPI launcher"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        pynccl.spawn(*arguments, **options)


SCRIPT = """
    import dataclasses, sys, threading, pynccl

    LOCK = threading.Lock()  # which does not pickle, so each rank must make its own

    @dataclasses.dataclass
    class Answer:
        size: int
        word: str

    def work(comm):
        with LOCK, pynccl.init() as second:
            return Answer(int(second.all_reduce(1)), sys.argv[1])

    if __name__ == "__main__":
        print(pynccl.spawn(work, 2) == [Answer(2, "word")] * 2)
"""


@pytest.mark.parametrize("how", [["script.py"], ["-m", "script"]], ids=["script", "module"])
def test_functions_and_classes_of_the_main_script_work(script, how):
    result = run([sys.executable, *how, "word"], cwd=script(SCRIPT).parent)
    assert result.stdout == "True\n", result.stderr


def test_a_script_without_the_main_guard_is_told_so(script):
    result = run([sys.executable, script(SCRIPT.replace('__name__ == "__main__"', "True"))])
    assert 'Put the call under `if __name__ == "__main__":`' in result.stderr


def test_closures_lambdas_and_local_classes_go_to_processes_and_back():
    offset = np.arange(2)

    class Local(Exception):
        pass

    def work(comm, scale):
        total = comm.all_reduce(scale(comm.rank + offset))
        return Local(total.tolist()), lambda: total.sum()

    for value, function in pynccl.spawn(work, 2, args=(lambda x: 10 * x,)):
        assert (type(value), value.args, function()) == (Local, ([10, 30],), 40)


NOTEBOOK = """
import dataclasses, pynccl

@dataclasses.dataclass
class Answer:
    rank: int

def helper(comm):
    return Answer(comm.rank * SCALE)

def work(comm):
    return comm.all_gather_object(helper(comm))

SCALE = 3
print(pynccl.spawn(work, 2) == [[Answer(0), Answer(3)]] * 2)
"""


@pytest.mark.parametrize("where", ["prompt", "under the main guard"])
def test_what_no_import_can_reach_is_sent_whole(script, where):
    guarded = 'if __name__ == "__main__":' + textwrap.indent(NOTEBOOK, "    ")
    result = run([sys.executable, *(["-c", NOTEBOOK] if where == "prompt" else [script(guarded)])])
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize(
    ("threads", "number"), [(False, signal.SIGINT), (True, signal.SIGINT), (False, signal.SIGKILL)]
)
def test_no_rank_outlives_an_interrupted_or_killed_caller(script, tmp_path, threads, number):
    path = script(f"""
        import os, time, pynccl

        def work(comm):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(100) if comm.rank else comm.barrier()

        if __name__ == "__main__":
            pynccl.spawn(work, 2, threads={threads})
    """)
    (scratch := tmp_path / "scratch").mkdir()
    with started([sys.executable, path], {"TMPDIR": scratch}) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
        assert parent.wait(5) == -number
        wait_until(lambda: all_gone(pids))
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_spawn_leaves_no_descriptor_or_child():
    def held():
        children = Path(f"/proc/self/task/{os.getpid()}/children")
        return os.listdir("/proc/self/fd"), children.exists() and children.read_text()

    descriptors, children = held()
    pynccl.spawn(ranks.count, 2)
    assert len(held()[0]) <= len(descriptors)
    assert held()[1] == children


@pytest.mark.slow
def test_300_thread_ranks():
    assert pynccl.spawn(ranks.count, 300, threads=True) == [300] * 300


@pytest.mark.slow
@pytest.mark.deadline(300)
@pytest.mark.alone
def test_256_process_ranks():
    assert pynccl.spawn(ranks.count, 256) == [256] * 256


def test_a_default_socket_timeout_does_not_reach_the_ranks():
    large = np.arange(1_000_000.0)
    socket.setdefaulttimeout(5)
    try:
        results = pynccl.spawn(ranks.scale, 2, args=(large,), device="cpu")
    finally:
        socket.setdefaulttimeout(None)
    np.testing.assert_array_equal(results, [large * 2, large * 2 + 1])


def test_a_thread_that_waits_in_a_communicator_of_its_own_is_stopped_too():
    threads = {}

    def work(comm):
        child = comm.split(0)
        threads[comm.rank] = threading.current_thread()
        comm.barrier()
        if comm.rank == 0:
            raise KeyError("first cause")
        child.barrier()

    with pytest.raises(KeyError, match="first cause"):
        pynccl.spawn(work, 2, threads=True, backend="host")
    threads[1].join(10)
    assert not threads[1].is_alive()


@pytest.mark.slow
def test_a_rank_gets_the_timeout_to_exit_and_a_bad_exit_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(spawn_processes, "_LEAST_EXIT_SECONDS", 0.1)
    pynccl.spawn(ranks.saves_after_returning, 1, args=(tmp_path / "checkpoint",))
    assert (tmp_path / "checkpoint").read_text() == "saved"
    with pytest.raises(pynccl.PeerLostError, match="rank 0 exited with code 5 after it returned"):
        pynccl.spawn(ranks.fails_while_exiting, 1)
    with pytest.raises(pynccl.CommTimeoutError, match="rank 0 returned, but had not exited 1 s"):
        pynccl.spawn(ranks.never_exits, 1, timeout=1)
