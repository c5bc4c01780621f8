"""With default settings the ranks name the culprit, on every backend, and raise no false alarm."""

import _thread
import asyncio
import contextlib
import os
import random
import resource
import socket
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from faults import matrix
from faults.support import (
    SHORT,
    Board,
    gpus,
    host,
    mpi,
    on,
    ones,
    soon,
    warm_up,
)
from harness.worlds import ROOT, Place, mpiexec
from launch.hosts import INTERFACE, remote_shell, two_hosts
from launch.support import finish, started

import pynccl
from pynccl._errors import Names, side_by_side
from pynccl._watch import circles, comm_log, words
from pynccl._watch.status import PRESENT, Entry, Status

slow = pytest.mark.slow


def cases(*lists, quick=matrix.FAULTS):
    """MPI's launcher ends a job that loses a process, so there is nothing for pynccl to notice."""
    return pytest.mark.parametrize(
        ("job", "fault"),
        [
            pytest.param(
                place, fault, id=f"{place}-{fault}", marks=[] if fault in quick else [slow]
            )
            for places in lists
            for place in places
            for fault in matrix.FAULTS
            if (place.backend, fault) != ("mpi", "dies")
        ],
    )


@cases(host(), gpus(3))
def test_on_one_machine(job, fault):
    matrix.run(job, fault, across=False)


@cases(mpi(3), quick=["differ in an empty list's sum", "closes", "wait in a circle"])
@pytest.mark.thorough
def test_on_one_machine_with_mpi(job, fault):
    matrix.run(job, fault, across=False)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair


@cases(gpus(3))
@pytest.mark.thorough
def test_across_machines(job, fault):
    job.move_to(int(job.last))
    matrix.run(job, fault, across=True)


@slow
@pytest.mark.parametrize(
    "fault", ["differ in op", "closes", "is late", "collective meets recv", "wait in a circle"]
)
def test_across_network_namespaces_with_mpi(hosts, tmp_path, fault):
    Board(tmp_path).post("place", Place("mpi", 3))
    command = [mpiexec(), "--allow-run-as-root", "--bind-to", "none", "--host", "alpha:2,beta:1"]
    command += ["-x", "NCCL_SOCKET_IFNAME", "-x", "PYTHONPATH", "-x", "PYNCCL_BACKEND"]
    variables = {
        "PYNCCL_BACKEND": "mpi",
        "NCCL_SOCKET_IFNAME": INTERFACE,
        "PRTE_MCA_plm_ssh_agent": remote_shell(tmp_path, hosts),
        "PRTE_MCA_if_include": INTERFACE,
        "OMPI_MCA_btl": "self,sm,tcp",
        "OMPI_MCA_btl_tcp_if_include": INTERFACE,
    }
    command += [sys.executable, "-m", "faults.matrix", tmp_path, fault]
    with started(hosts[0].command(*command, folder=ROOT), variables) as process:
        result = finish(process)
    assert all(Board(tmp_path).has(f"passed-{rank}") for rank in range(3)), result.stderr


# Grouping


def group_on_rank_0(comm, *calls):
    with pynccl.group() if comm.rank == 0 else contextlib.nullcontext():
        return [call() for call in calls]


def sum_and_max(comm):
    x, y = np.full(4, comm.rank + 1.0), np.full(4, 100.0 * (comm.rank + 1))
    return group_on_rank_0(comm, lambda: comm.all_reduce(x), lambda: comm.all_reduce(y, "max"))


@pytest.mark.worlds("nccl", sizes=(2,))
def test_on_nccl_ranks_must_group_alike(comm):
    with pytest.raises(pynccl.MismatchError, match="grouped their calls differently") as caught:
        sum_and_max(comm)
    table = matrix.rows(caught.value)
    assert table[0].endswith("first in a group") and table[1].endswith("alone")


@pytest.mark.worlds("host", "mpi", sizes=(2,))
def test_elsewhere_unequal_groups_work_and_warn_once(comm):
    with warnings.catch_warnings(record=True, action="always") as shown, comm.split(0) as twin:
        for _ in range(3):
            assert [each[0] for each in sum_and_max(twin)] == [3, 200]
    texts = [
        text for each in comm.all_gather_object([str(w.message) for w in shown]) for text in each
    ]
    assert len(texts) == 1 and "MismatchError on the nccl backend" in texts[0]
    assert "test_watch.py" in matrix.rows(texts[0])[0]


@pytest.mark.worlds("nccl", sizes=(2,))
def test_a_send_never_meets_the_recv_inside_a_collective(comm):
    letter = np.zeros(4)
    with pytest.raises(pynccl.MismatchError, match="a send and its recv differ"):
        group_on_rank_0(
            comm,
            lambda: comm.recv(letter, 0) if comm.rank else comm.send(np.full(4, 777.0), 1),
            lambda: comm.scan(np.ones(4)),
        )
    assert not letter.any()


@pytest.mark.worlds("nccl", sizes=(2,), options={"check": True})
def test_wrong_recv_counts_are_a_mismatch(comm):
    told = [1, 1] if comm.rank else [1, 2]
    with pytest.raises(pynccl.MismatchError, match="counts of a _v call"):
        comm.all_to_all_v(np.ones(2), [1, 1], recv_counts=told)


# No false alarms


def random_traffic(comm, seed, steps):
    """Ranks sleep at random and run far ahead, in two communicators and with sends among them."""
    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
    with comm.split(0, key=-comm.rank) as twin:
        x, y = pynccl.zeros(4, "i4"), pynccl.zeros(4, "i4")
        for _ in range(steps):
            if own.random() < 0.1:
                time.sleep(own.choice([0.02, 0.3, 0.8]))
            each, kind = shared.choice([comm, twin]), shared.randrange(5)
            root, other = shared.sample(range(comm.size), 2)
            for _ in range(shared.choice([1, 1, 1, 300])):
                if kind == 0:
                    each.broadcast(x, root=root, out=y)
                elif kind == 1:
                    each.reduce(x, root=root, out=y)
                elif kind == 2 and each.rank in (root, other):
                    each.send(x, other) if each.rank == root else each.recv(y, root)
            if kind == 3:
                assert each.all_reduce(1) == comm.size
            elif kind == 4:
                assert each.scan(1) == each.rank + 1
    comm.barrier()


@on(host(), gpus(3, delay_us=0), mpi(3))
@pytest.mark.deadline(200)
@pytest.mark.parametrize("steps", [12, pytest.param(80, marks=slow)])
def test_ranks_that_are_slow_or_far_ahead_raise_no_alarm(job, steps):
    if job.backend != "host" and steps > 12:
        job.move_to(int(job.last))
    with warnings.catch_warnings(action="error"), job.init() as comm:
        random_traffic(comm, steps, steps)


@pytest.mark.thorough
def test_hundreds_of_waiting_threads_do_not_starve_the_rank_that_they_wait_for():
    def work(comm):
        if comm.rank == 0:
            for _ in range(500):  # each sleep gives up the GIL
                time.sleep(0.001)
        return comm.all_reduce(1)

    assert pynccl.spawn(work, 256, threads=True, backend="host", timeout=30) == [256] * 256


@on(host(1), gpus(1))
def test_a_circle_of_threads_across_communicators_is_found(job):
    unique_id, messages = pynccl.unique_id(), []

    def work(rank):
        comm = pynccl.init(rank=rank, size=2, unique_id=unique_id, timeout=20)
        other = comm.split(0)
        try:
            (other if rank else comm).all_reduce(1)
        except pynccl.MismatchError as error:
            messages.append(str(error))
        other.abort(), comm.abort()

    thread = threading.Thread(target=work, args=(1,))
    thread.start()
    work(0)
    thread.join()
    assert ["in this circle" in each for each in messages] == [True, True]


@on(host(2), gpus())
@pytest.mark.parametrize("by", ["thread", "bare thread", "asyncio", "a wait with a timeout"])
def test_it_is_no_circle_if_the_process_can_still_make_the_call(job, by):
    first = job.init()
    second, x = first.split(0), pynccl.ones(4)
    warm_up(first, x), warm_up(second, x)
    if job.rank == 0:
        assert first.all_reduce(1.0) == second.all_reduce(x)[0] == 2
        return
    with pynccl.group(wait=False) as work:
        second.all_reduce(x, out=x)

    async def both():
        asyncio.get_running_loop().call_later(1.5, first.all_reduce, 1.0)
        await work

    if by == "thread":
        soon(first.all_reduce, 1.0, seconds=1.5)
    elif by == "bare thread":
        _thread.start_new_thread(lambda: (time.sleep(1.5), first.all_reduce(1.0)), ())
        time.sleep(0.01)
    elif by == "asyncio":
        asyncio.run(both())
    else:
        with pytest.raises(pynccl.CommTimeoutError, match="it goes on"):
            work.wait(1.5)
        first.all_reduce(1.0)
    assert x.tolist() == [2] * 4
    time.sleep(0.1)  # for the other thread's call to return


@on(host(2), gpus(), mpi())
@pytest.mark.parametrize("kind", ["numpy", "array"])
def test_a_job_that_was_suspended_as_a_whole_goes_on(job, kind):
    comm, x = job.init(timeout=2 * SHORT), ones(kind)
    warm_up(comm, x)
    pids = comm.all_gather(os.getpid()).tolist()
    if job.last:
        time.sleep(0.2)  # the other is waiting by then
        ranks = " ".join(map(str, pids))
        subprocess.run(f"kill -STOP {ranks}; sleep {2.5 * SHORT}; kill -CONT {ranks}", shell=True)
    assert comm.all_reduce(x).tolist() == [2] * 8


@on(host(), gpus(3))
def test_communicators_of_two_inits_are_told_apart(job):
    """Rank 1 is in both, as in a weight sync. It waits for a slow rank 2, and rank 0 for it."""
    options = [job.init_options() for _ in range(2)]
    comms = [
        pynccl.init(**options[first] | {"rank": job.rank - first, "size": 2})
        for first in (0, 1)
        if job.rank - first in (0, 1)
    ]
    time.sleep(1.5 * job.last)
    assert [comm.all_reduce(1) for comm in reversed(comms)] == [2] * len(comms)


@on(gpus(3))
def test_a_thread_that_is_connecting_is_not_blocked_on_its_earlier_calls(job):
    first, x = job.init(), pynccl.ones(1 << 16)
    identity = first.broadcast_object(pynccl.unique_id("host"))
    second = pynccl.init(backend="host", rank=job.rank, size=3, unique_id=identity)
    if job.rank < 2:  # so that these two have connected
        first.recv(x, 0) if job.rank else first.send(x, 1)
    first.barrier()
    if job.rank == 0:
        first.send(x, 1), first.send(x, 2), second.send(1, 1)
    elif job.rank == 1:
        second.recv(np.empty((), int), 0), first.recv(x, 0).wait()
    else:
        time.sleep(1.5)
        first.recv(x, 0)
    assert first.all_reduce(1) == 3


@on(gpus())
def test_with_an_idle_thread_a_circle_shows_at_the_deadline(job):
    first = job.init()
    second = first.split(0)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    warm_up(first, ones("numpy")), warm_up(second, ones("numpy"))
    first._state.timeout = SHORT
    if job.rank == 0:
        with pytest.raises(pynccl.CommTimeoutError, match="Who waits for whom") as caught:
            first.all_reduce(ones("numpy"))
        table = matrix.rows(str(caught.value).partition("Who waits")[2])
        assert table[0].endswith("waits for rank 1") and table[1].endswith("waits for rank 0")
    else:
        with pytest.raises(pynccl.PeerLostError):
            second.all_reduce(ones("numpy"))


@on(host(2), gpus(), mpi())
@pytest.mark.parametrize("then", ["waits with a timeout", "sleeps"])
def test_a_wait_that_is_over_makes_no_circle_at_a_deadline(job, then):
    first = job.init()
    second, x = first.split(0), ones("numpy")
    warm_up(second, x)
    time.sleep(0.5 * (job.rank == 0))  # so the other rank says that it is blocked on `first`
    first.all_reduce(x)
    if job.rank == 0:
        second._state.timeout = 0.7
        with pytest.raises(pynccl.CommTimeoutError):
            second.all_reduce(ones("array")).wait()
        job.board.post("timed out")
    elif then == "sleeps":
        job.board.read("timed out")
    with pynccl.group(wait=False) as work:
        total = first.all_reduce(x)
    work.wait(50)
    assert total.tolist() == [2] * 8


@on(gpus())
def test_a_rank_without_file_descriptors_still_waits_for_a_slow_one(job):
    comm = job.init()
    comm.barrier()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    time.sleep(0.5 * job.last)
    assert comm.all_reduce(1) == 2
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


# Setting it up


@on(gpus())
@pytest.mark.parametrize("obstacle", ["no file", "no interface"])
def test_a_job_that_cannot_watch_runs_and_says_so_once(job, obstacle):
    if obstacle == "no interface":
        job.gpu.need_standin_nccl()  # NVIDIA's needs one too
        job.move_to(job.rank)
        os.environ["NCCL_SOCKET_IFNAME"] = "=absent" if job.last else "lo"
    elif job.last:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, -1))
    with warnings.catch_warnings(record=True, action="always") as shown, job.init() as comm:
        assert comm.all_reduce(1) == 2
        comm.split(0).close()
    assert ["cannot watch the other ranks" in str(each.message) for each in shown] == [
        True
    ] * job.last
    assert threading.active_count() == 1


@on(gpus())
def test_only_the_job_gets_an_answer_and_one_machine_listens_to_nothing(job):
    with job.init() as comm:
        assert comm._state.watcher.watch_file.relay is None
    job.move_to(job.rank)
    with job.init() as comm:
        address = comm._state.watcher.watch_file.relay.address
        assert address[0] == "127.0.0.1"
        for greeting in (b"GET / HTTP/1.0\r\n\r\n".ljust(36), b"\xff" * 36):
            with socket.create_connection(address, 5) as stranger:
                stranger.sendall(greeting)
                assert stranger.recv(1) == b""
        relay = comm._state.watcher.watch_file.relay
        with contextlib.ExitStack() as idle:
            for _ in range(40):  # more than it serves at once
                idle.enter_context(socket.create_connection(address, 5))
            assert relay.run(relay.ask(address, {"key": 0}), None) == {}
        assert comm.all_reduce(1) == 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_time_to_warn_is_refused(text, monkeypatch):
    monkeypatch.setenv("PYNCCL_WARN_AFTER", text)
    with pytest.raises(ValueError, match=r"PYNCCL_WARN_AFTER.*number of seconds"):
        pynccl.init(backend="host")


# Names, sites and messages


@pytest.mark.worlds(sizes=(2,))
def test_names_and_sites(comm):
    with pytest.raises(TypeError, match="name must be a string"):
        comm.split(0, name=1)
    with comm.split(0, name="rows") as rows:
        assert (comm.name, rows.name) == (None, "rows") and "'rows': rank" in repr(rows)
        x = pynccl.ones(2)
        prepared, line = rows.prepare("all_reduce", x, out=x), sys._getframe().f_lineno
        rows.all_gather_object(1)
        prepared()
        with pynccl.group():
            rows.barrier()
        records = rows.history()
    assert [each.site for each in records] == [f"test_watch.py:{line + n}" for n in (1, 2, 4)]
    assert all(len(each) == 6 for each in records)


def test_a_call_from_no_python_code_has_no_site():
    script = """if True:
        import atexit, pynccl
        comm = pynccl.init(backend="host")
        atexit.register(lambda: print(comm.history()[0].site))
        atexit.register(comm.barrier)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None\n"


def test_a_note_that_is_posted_during_another_post_is_not_lost(monkeypatch, tmp_path):
    with open(tmp_path / "board", "w+b") as file:
        file.truncate(comm_log.layout(1, 1).itemsize)
        own = comm_log.CommLog(file.fileno(), 0, 0, np.zeros(1, np.int64))
    encode = comm_log._encode

    def interrupted(note):
        data = encode(note)
        monkeypatch.undo()
        own.post("verdict", "second")
        return data

    monkeypatch.setattr(comm_log, "_encode", interrupted)
    own.post("summary", "first")
    assert own.status(0).note == {"summary": "first", "verdict": "second"}


def test_a_thread_that_moves_on_while_its_stack_is_read_is_still_seen(monkeypatch):
    class Frame:
        """Like a coroutine's, it has a caller only until it is suspended."""

        def __init__(self, *callers):
            self.f_globals, self.callers = {"__name__": "__main__"}, iter(callers)

        f_back = property(lambda self: next(self.callers, None))

    monkeypatch.setattr(sys, "_current_frames", lambda: {7: Frame(Frame())})
    assert circles._users_threads() == [7]


def test_messages_stay_short_at_a_thousand_ranks():
    names = Names(range(0, 8000, 8), "columns", derived=True)

    def status(count):
        entry = Entry(1, 0, 1, count, 0, f"all_reduce(count={count})", "train.py:12")
        return Status(PRESENT, entries=[entry])

    one_odd = words.mismatch(names, 0, {rank: status(rank == 77) for rank in range(1000)})
    assert "rank 616 of the job (77 here): all_reduce(count=True) at train.py:12" in one_odd
    all_odd = words.mismatch(names, 0, {rank: status(rank) for rank in range(1000)})
    alternating = side_by_side([str(rank % 2) for rank in range(1000)])
    assert len(one_odd) < 600 and len(all_odd) < 1500 and len(alternating) < 300


def test_a_knot_needs_every_way_out_to_be_stuck():
    def wait(*needs, needs_all=True):
        return {"needs": list(needs), "needs_all": needs_all, "beat": 0}

    graph = {"a.0": wait("process b", "process c"), "b.1": wait("process a")}
    graph |= {"process a": [wait("a.0")], "process b": [wait("b.1")]}
    assert set(circles.knot(graph, "a.0")) == set(graph)
    assert not circles.confirms(graph, graph)  # nobody has looked since
    rooted = graph | {"a.0": wait("process b", "process c", needs_all=False)}
    second_thread = graph | {"process b": [wait("b.1"), wait("c.1")], "c.1": wait("process c")}
    assert circles.knot(rooted, "a.0") == circles.knot(second_thread, "a.0") == {}
