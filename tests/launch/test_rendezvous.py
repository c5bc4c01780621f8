"""How ranks meet, at each kind of place. Most ranks here are threads, which start quickly."""

import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import sys
import time
from subprocess import PIPE

import pytest
from launch import support
from launch.support import REPORT, assert_all_raised, in_threads, started, wait_until

import pynccl
from pynccl._launch import agreement

pytestmark = pytest.mark.thorough


@pytest.fixture(params=["local", "tcp", "file"])
def place(request, monkeypatch, tmp_path):
    """A job of three ranks. Each thread overrides the rank."""
    monkeypatch.setenv("PYNCCL_JOB", os.urandom(8).hex())
    monkeypatch.setenv("PYNCCL_RANK", "0")
    monkeypatch.setenv("PYNCCL_SIZE", "3")
    if request.param == "tcp":
        monkeypatch.setenv("PYNCCL_RENDEZVOUS", f"tcp://127.0.0.1:{support.free_port()}")
    elif request.param == "file":
        monkeypatch.setenv("PYNCCL_RENDEZVOUS", f"file://{tmp_path}/meet here")
    return request.param


def only(*places):
    return pytest.mark.parametrize("place", places, indirect=True)


def rank(number, *, size=3, timeout=20, **options):
    def join():
        with pynccl.init(rank=number, size=size, timeout=timeout, **options) as comm:
            return comm.all_gather(number).tolist()

    return join


def waiting(pid, place, tmp_path):
    """Whether rank 0, in process `pid`, has opened the rendezvous."""
    if place == "file":
        return any(tmp_path.glob("*/*.chair"))
    if place == "local":
        return support.local_sockets(pid)
    with contextlib.suppress(OSError), connect_to_server():
        return True


def connect_to_server():
    port = int(os.environ["PYNCCL_RENDEZVOUS"].rpartition(":")[2])
    return socket.create_connection(("127.0.0.1", port), 20)


def test_ranks_meet_again_and_again_and_leave_nothing(place, tmp_path):
    def thrice(number):
        return [rank(number)() for _ in range(3)]

    results = in_threads(*(functools.partial(thrice, number) for number in range(3)))
    assert results == [[[0, 1, 2]] * 3] * 3
    assert not list(tmp_path.glob("*/*"))


def test_every_rank_that_came_says_who_is_missing(place):
    results = in_threads(rank(0, timeout=0.5), rank(2, timeout=0.5))
    assert_all_raised(results, pynccl.CommTimeoutError, "rank 1 of 3 did not arrive", "0.5 s")


def test_ranks_without_a_deadline_meet(place):
    def late():
        time.sleep(0.05)
        return rank(0, timeout=math.inf)()

    assert in_threads(late, rank(1, timeout=math.inf), rank(2)) == [[0, 1, 2]] * 3


def test_a_missing_rank_0_is_named(place):
    results = in_threads(rank(1, timeout=0.3), rank(2, timeout=0.3))
    assert_all_raised(results, pynccl.CommTimeoutError, "rank 0 ")


@only("tcp", "file")
def test_the_shortest_deadline_holds_for_all(place):
    results = in_threads(rank(0, timeout=1000), rank(2, timeout=0.4))
    assert_all_raised(results, pynccl.CommTimeoutError, "rank 1 of 3 did not arrive", "0.4 s")


@pytest.mark.filterwarnings("ignore:init goes on waiting")
def test_a_second_init_does_not_join_anothers_first(place):
    with pytest.raises(pynccl.CommTimeoutError):
        rank(2, timeout=0.01)()
    results = in_threads(*(rank(number, timeout=0.3) for number in range(3)))
    assert_all_raised(results, pynccl.CommTimeoutError)
    assert place == "local" or "in init 2" in str(results[2])


def test_every_rank_hears_why_rank_0_could_not_make_the_id(place, monkeypatch):
    def fail(backend):
        raise pynccl.NcclError("no socket interface found \x1b[2J", 2)

    monkeypatch.setattr(agreement, "make_id", fail)
    first, *others = in_threads(rank(0), rank(1), rank(2))
    assert isinstance(first, pynccl.NcclError)
    assert_all_raised(others, pynccl.PeerLostError, "rank 0", r"no socket interface found \x1b[2J")


@only("local")
@pytest.mark.parametrize(
    ("option", "phrases"),
    [
        ({"check": True}, ["check must be the same", "ranks 0, 2: False", "rank 1:     True"]),
        ({"deterministic": True}, ["deterministic must be the same", "rank 1:     True"]),
        (
            {"backend": "nccl"},
            ["ranks 0, 2: host (no GPU is visible)", "rank 1:     nccl (backend="],
        ),
    ],
)
def test_ranks_that_disagree_are_set_side_by_side(place, option, phrases):
    results = in_threads(rank(0), rank(1, **option), rank(2))
    assert_all_raised(results, pynccl.MismatchError, *phrases)


@only("tcp", "file")
def test_ranks_that_disagree_on_the_size_say_so(place):
    results = in_threads(rank(0), rank(1, size=2))
    assert_all_raised(results, pynccl.MismatchError, "expects 3 ranks, but rank 1 expects 2")


@pytest.mark.slow
def test_two_processes_with_one_rank_are_refused(place):
    command = [sys.executable, "-c", "import pynccl; pynccl.init(rank=1, size=3, timeout=20)"]
    with started(command) as twin:
        results = in_threads(rank(0), rank(1))
        assert "both say that they are rank 1" in support.finish(twin).stderr
    assert_all_raised(results, pynccl.Error, "both say that they are rank 1")


def test_what_a_killed_job_left_does_not_disturb_the_next(place, tmp_path):
    with started([sys.executable, REPORT]) as crashed:
        wait_until(lambda: waiting(crashed.pid, place, tmp_path))
        crashed.kill()

    def late_server():
        time.sleep(0.1)  # so that the others find the leftovers first
        return rank(0)()

    assert in_threads(late_server, rank(1), rank(2)) == [[0, 1, 2]] * 3


@only("local", "tcp")
@pytest.mark.slow
def test_a_rank_that_dies_while_waiting_is_noticed(place, tmp_path):
    with started([sys.executable, REPORT]) as server:
        wait_until(lambda: waiting(server.pid, place, tmp_path))
        _, error = in_threads(lambda: (time.sleep(0.5), server.kill()), rank(1))
    assert isinstance(error, pynccl.PeerLostError)
    assert error.ranks == [0]


@pytest.mark.slow
def test_a_wait_survives_a_suspension_that_is_longer_than_the_timeout(place, tmp_path):
    program = "import pynccl; print(flush=True); input(); pynccl.init(rank={}, size=3, timeout=1.5)"
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started([sys.executable, "-c", program.format(number)], stdin=PIPE))
            for number in range(3)
        ]

        def release(*chosen):
            for process in chosen:
                print(file=process.stdin, flush=True)

        for process in processes:
            process.stdout.readline()
        release(*processes[:2])
        wait_until(lambda: any(waiting(each.pid, place, tmp_path) for each in processes[:2]))
        for number, pause in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.1)):
            for process in processes:
                process.send_signal(number)
            time.sleep(pause)
        release(processes[2])
        results = [support.finish(process) for process in processes]
    assert [result.returncode for result in results] == [0] * 3, results


def test_ctrl_c_interrupts_init(place, tmp_path):
    with started([sys.executable, REPORT]) as process:
        wait_until(lambda: waiting(process.pid, place, tmp_path))
        process.send_signal(signal.SIGINT)
        process.wait(5)
        assert "KeyboardInterrupt" in process.stderr.read()
    assert not list(tmp_path.glob("*/*"))


@only("tcp")
def test_stray_connections_are_ignored(place):
    def framed(data):
        return len(data).to_bytes(4, "big") + data

    strays = [
        b"",
        b"\0",
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 4 + bytes(1000),
        framed(b""),
        framed(b"[" * 20000),
        framed(b'{"rank": 1}'),
        framed(pickle.dumps({"rank": "1"})),
        framed(b'{"token": "x", "rank": "1", "size": "3", "timeout": "0", "remaining": "0"}'),
    ]

    def strays_then_ranks():
        wait_until(lambda: waiting(None, place, None))
        with contextlib.ExitStack() as stack:
            for data in strays + [b""] * 100:
                stack.enter_context(connect_to_server()).sendall(data)
            return in_threads(rank(1), rank(2))

    assert in_threads(rank(0), strays_then_ranks) == [[0, 1, 2], [[0, 1, 2]] * 2]


@only("tcp")
def test_a_port_that_another_program_holds_is_reported_and_sent_nothing(place, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setenv("PYNCCL_RENDEZVOUS", f"tcp://127.0.0.1:{other.getsockname()[1]}")

        def answer():
            with other.accept()[0] as connection:
                connection.sendall(b"220 ready\r\n")
                other.close()
                with contextlib.suppress(ConnectionResetError):
                    return connection.recv(100)
                return b""

        with pytest.raises(pynccl.Error, match=r"cannot listen on 127\.0\.0\.1.*free port"):
            rank(0)()
        error, received = in_threads(rank(1, timeout=0.3), answer)
    assert isinstance(error, pynccl.CommTimeoutError)
    assert received == b""


@only("file")
def test_a_file_in_place_of_the_folder_is_reported(place, tmp_path):
    (tmp_path / "meet here").touch()
    assert_all_raised(in_threads(rank(0), rank(1)), pynccl.Error, "must name a folder")


@only("local")
@pytest.mark.parametrize("address", ["node:1", "tcp://node", "tcp://:1", "tcp://a:0", "file://"])
def test_a_bad_address_is_named(place, monkeypatch, address):
    monkeypatch.setenv("PYNCCL_RENDEZVOUS", address)
    with pytest.raises(ValueError, match="must be tcp://HOST:PORT"):
        rank(0)()


@only("local")
@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_the_local_socket_is_closed_to_other_users(place):
    visit = (
        "import os, socket, sys; os.seteuid(int(sys.argv[2])); s = socket.socket(socket.AF_UNIX); "
        "s.connect('\\0' + sys.argv[1][1:]); print(len(s.recv(100)))"
    )
    with started([sys.executable, REPORT]) as server:
        wait_until(lambda: support.local_sockets(server.pid))
        (name,) = support.local_sockets(server.pid)
        ours, theirs = (
            support.run([sys.executable, "-c", visit, name, user]) for user in (0, 65534)
        )
    assert int(ours.stdout) > 0
    assert int(theirs.stdout) == 0
