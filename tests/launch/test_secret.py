"""Over TCP, only ranks that know the secret get in."""

import contextlib
import json
import os
import selectors
import socket
import sys
import threading

import pytest
from launch import support
from launch.support import PYNCCL, in_threads, run, wait_until

import pynccl
from pynccl._launch import rendezvous
from pynccl._launch.launchers import Job, Master
from pynccl._launch.rendezvous import secret
from pynccl._launch.rendezvous.challenge import Challenge
from pynccl._launch.rendezvous.protocol import Participant

OTHER = "another user's secret"


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.delenv("PYNCCL_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/pynccl/secret"


@pytest.fixture
def secret_of_thread(monkeypatch):
    """Ranks are threads here, and each may have a secret of its own."""
    own = threading.local()
    monkeypatch.setattr(secret, "load", lambda: getattr(own, "value", "the job's secret").encode())
    return own


def join(port, number, size=2, timeout=20):
    address = f"tcp://127.0.0.1:{port}"
    with pynccl.init(rank=number, size=size, rendezvous=address, job="a", timeout=timeout) as comm:
        return comm.all_gather(number).tolist()


def connect(port):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port), 20)


def await_server(port):
    wait_until(lambda: (found := connect(port)) and not found.close())


def send(connection, message):
    data = json.dumps(message).encode()
    connection.sendall(len(data).to_bytes(4) + data)


def receive(connection):
    length = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    return json.loads(connection.recv(length, socket.MSG_WAITALL)) if length else None


@pytest.mark.parametrize("size", [2, 5])
def test_another_user_is_refused_at_once_and_the_job_goes_on(secret_of_thread, size):
    def other_user_and_then_rank_1():
        secret_of_thread.value = OTHER
        with pytest.raises(pynccl.Error, match=r"was refused.*Set PYNCCL_SECRET") as caught:
            join(port, 1, size, timeout=1000)
        assert OTHER not in str(caught.value)
        del secret_of_thread.value
        return join(port, 1)

    port = support.free_port()
    assert in_threads(lambda: join(port, 0), other_user_and_then_rank_1) == [[0, 1]] * 2


def test_rank_0_says_that_someone_had_another_secret(secret_of_thread):
    def other():
        secret_of_thread.value = OTHER
        return join(port, 1)

    port = support.free_port()
    late, refused = in_threads(lambda: join(port, 0, timeout=1), other)
    assert isinstance(late, pynccl.CommTimeoutError) and "another secret" in str(late)
    assert "was refused" in str(refused)


def test_without_the_secret_nothing_is_heard_of_the_job_or_of_its_failure():
    def listen_in():
        await_server(port)
        with connect(port) as idle, connect(port) as guessing:
            heard = [receive(idle), receive(guessing)]
            send(guessing, {"challenge": "0", "proof": "é", "rank": "1", "size": "9"})
            return heard, receive(guessing), receive(idle)

    port = support.free_port()
    error, (heard, *later) = in_threads(lambda: join(port, 0, timeout=1), listen_in)
    assert isinstance(error, pynccl.CommTimeoutError) and "secret" not in str(error)
    assert [list(each) for each in heard] == [["challenge"]] * 2 and heard[0] != heard[1]
    assert later == [None, None]


def test_a_server_without_the_secret_is_told_nothing_of_the_job():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def pose():
            with server.accept()[0] as connection:
                server.close()
                send(connection, {"challenge": "0"})
                response = receive(connection)
                send(connection, {"proof": response["proof"], "title": "t", "rank": "0"})
                return sorted(response), receive(connection)

        port = server.getsockname()[1]
        error, seen = in_threads(lambda: join(port, 1, timeout=0.5), pose)
    assert isinstance(error, pynccl.CommTimeoutError)
    assert seen == (["challenge", "job", "proof"], None)


def test_a_proof_holds_for_one_connection_and_one_port():
    server, client = Challenge(b"s", "job", 1), Challenge(b"s", "job", 1)
    response = client.response(server.opening())
    assert client.is_proof(server.judge(response))
    assert Challenge(b"s", "job", 1).judge(response) is None
    assert server.judge(Challenge(b"s", "job", 0).response(server.opening())) is None


def test_a_proof_that_is_passed_on_to_another_of_the_users_jobs_admits_nobody():
    def with_a_proof_and_the_jobs_name():
        await_server(port)
        other_job = Challenge(secret.load(), "another job", 0)
        with connect(port) as connection:
            send(connection, other_job.response(receive(connection)))
            assert "proof" in receive(connection)
            send(connection, Participant(1, 3, 20, "a\nnamed").header())
            assert receive(connection) is None
        return join(port, 1)

    port = support.free_port()
    assert in_threads(lambda: join(port, 0), with_a_proof_and_the_jobs_name) == [[0, 1]] * 2


def test_a_rank_that_first_finds_another_users_server_waits_a_moment_for_its_own(
    secret_of_thread, monkeypatch
):
    def meet(number, value=None):
        if value:
            secret_of_thread.value = value
        meeting = rendezvous.open_rendezvous(Job("any", number, 2, master=master), None, 20)
        with contextlib.closing(meeting):
            return meeting.exchange({}, lambda messages: {"of": value or "us"})["of"]

    def late_rank_0():
        refused.wait(20)
        return meet(0), meet(1, OTHER)

    refused, is_refusal = threading.Event(), Challenge.is_refusal
    monkeypatch.setattr(
        Challenge, "is_refusal", lambda *both: is_refusal(*both) and not refused.set()
    )
    monkeypatch.setattr(rendezvous, "_make_participant", lambda job, t: Participant(job.rank, 2, t))
    master = Master("127.0.0.1", support.free_port())
    results = in_threads(lambda: meet(0, OTHER), lambda: meet(1), late_rank_0)
    assert results == [OTHER, "us", ("us", OTHER)]


@pytest.mark.slow
@pytest.mark.parametrize("open_files", [100, 4096])
def test_idle_connections_that_keep_coming_back_crowd_out_no_rank(
    open_files,
):
    def hold(count):
        with selectors.DefaultSelector() as held:
            while not over.is_set():
                if len(held.get_map()) >= count:
                    crowded.set()
                elif connection := connect(port):
                    held.register(connection, selectors.EVENT_READ)
                for key, _ in held.select(0.01 if len(held.get_map()) >= count else 0):
                    with contextlib.suppress(ConnectionError):
                        if key.fileobj.recv(1000):
                            continue
                    crowded.set()
                    held.unregister(key.fileobj).fileobj.close()
            for key in held.get_map().values():
                key.fileobj.close()

    def rank_1():
        try:
            crowded.wait(20)
            return join(port, 1)
        finally:
            over.set()

    port, crowded, over = support.free_port(), threading.Event(), threading.Event()
    program = (
        f"import pynccl, resource; resource.setrlimit(resource.RLIMIT_NOFILE, [{open_files}] * 2)\n"
        f"with pynccl.init(rank=0, size=2, rendezvous='tcp://127.0.0.1:{port}', job='a') as comm:\n"
        "    print(comm.all_gather(0))"
    )
    with support.started([sys.executable, "-c", program]) as server:
        await_server(port)
        assert in_threads(lambda: hold(700), rank_1)[1] == [0, 1]
        assert support.finish(server).stdout == "[0 1]\n"


def test_the_file_is_made_once_and_for_its_user_alone(file):
    assert len(set(in_threads(*[secret.load] * 8))) == 1
    assert [path.name for path in file.parent.iterdir()] == ["secret"]
    assert file.stat().st_mode & 0o777 == 0o600
    port = support.free_port()
    assert in_threads(lambda: join(port, 0), lambda: join(port, 1)) == [[0, 1]] * 2


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", " {} \n\n"])
def test_a_file_is_the_same_secret_however_an_editor_saves_it(file, form):
    secret.load()
    file.write_text(form.format(OTHER), newline="")
    assert secret.load() == OTHER.encode()


@pytest.mark.parametrize(
    ("trouble", "text"),
    [("open", "chmod 600"), ("short", "fewer than 16"), ("no folder", "Set PYNCCL_SECRET")],
)
def test_a_bad_secret_is_named_with_its_remedy(file, trouble, text):
    if trouble == "no folder":
        file.parent.parent.touch()
    else:
        secret.load()
        file.chmod(0o644) if trouble == "open" else file.write_text("hunter2")
    with pytest.raises(pynccl.Error, match=f"init: .*{text}") as caught:
        join(support.free_port(), 0)
    assert str(file) in str(caught.value)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.slow
def test_a_secret_that_cannot_be_read_is_named_with_its_remedy(file):
    secret.load()
    program = "import os, pynccl._launch.rendezvous.secret as s; os.setuid(65534); s.load()"
    said = run([sys.executable, "-c", program]).stderr
    assert f"{file} cannot be read or made: Permission denied. Set PYNCCL_SECRET" in said


def test_ranks_that_meet_otherwise_need_no_secret(file, tmp_path):
    def at_a_folder(number):
        with pynccl.init(rank=number, size=2, rendezvous=f"file://{tmp_path}/meet") as comm:
            return comm.all_reduce(1)

    assert in_threads(lambda: at_a_folder(0), lambda: at_a_folder(1)) == [2, 2]
    assert not file.exists()


def test_the_doctor_shows_where_the_secret_is_and_never_the_secret(file):
    def report(**variables):
        return run([*PYNCCL, "doctor", "--no-test", "--json"], variables).stdout

    assert json.loads(report())["secret"]["facts"] == {"source": str(file)} and not file.exists()
    shown = report(PYNCCL_SECRET=OTHER)
    assert json.loads(shown)["secret"]["facts"] == {"source": "PYNCCL_SECRET"}
    assert OTHER not in shown


@pytest.mark.slow
def test_the_doctor_warns_of_a_secret_that_others_can_read(file):
    text = secret.load().decode()
    file.chmod(0o644)
    shown = run([*PYNCCL, "doctor", "--no-test"]).stdout
    assert "chmod" in shown and text not in shown


@pytest.mark.slow
def test_beside_a_master_port_another_users_job_is_passed_over(hosts):
    """Two jobs whose ports overlap, as torchrun's neighbours on one machine may have."""
    program = "import pynccl; print(pynccl.init(timeout=30).all_reduce(1))"
    command = hosts[0].command(sys.executable, "-c", program)

    def variables(rank, port, text):
        place = {"MASTER_ADDR": "alpha", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": rank}
        return place | {"PYNCCL_SECRET": text}

    ours = os.environ["PYNCCL_SECRET"]
    with (
        support.started(command, variables(0, 29600, OTHER)) as theirs,
        support.started(command, variables(0, 29599, ours)) as first,
    ):
        stranger = run(command, variables(1, 29599, OTHER + "?"))
        assert "was refused" in stranger.stderr
        assert run(command, variables(1, 29599, ours)).stdout == "2\n"
        assert run(command, variables(1, 29600, OTHER)).stdout == "2\n"
        assert [support.finish(each).stdout for each in (first, theirs)] == ["2\n"] * 2
