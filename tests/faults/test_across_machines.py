"""Across machines a call's signature goes with its data, and the network raises no false alarm."""

import asyncio
import contextlib
import functools
import os
import random
import shutil
import time
from unittest import mock

import numpy as np
import pytest
from conformance.test_property import check_random_calls
from faults import across, matrix
from faults.support import Board, gpus, on, ones, raises_within
from harness.jobs import run_function
from harness.worlds import ROOT, Place
from launch.hosts import INTERFACE, mpi_across, remote_shell, two_hosts
from launch.support import finish, other_environment, started
from streams.producers import foreign

import pynccl
from pynccl._streams import signatures
from pynccl._watch import relay

slow = pytest.mark.slow
ALL = "PYNCCL_TEST_ROUNDS" in os.environ
MPIS = {"Open MPI": ".venv", "MPICH": ".venv-mpich"}


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


@pytest.fixture
def firewall():
    if not shutil.which("nft"):
        pytest.skip("needs nftables")


def under_mpi(library, hosts, folder, *arguments):
    programs, board = other_environment(MPIS[library]), Board(folder)
    board.post("place", Place("mpi", 3))
    flags, variables = mpi_across(library, remote_shell(folder, hosts), {"alpha": 2, "beta": 1})
    variables |= {"PYNCCL_BACKEND": "mpi", "NCCL_SOCKET_IFNAME": INTERFACE}
    program = programs / "python", "-m", "faults.across", folder, *arguments
    command = hosts[0].command(programs / "mpiexec", *flags, *program, folder=ROOT)
    with started(command, variables) as process:
        result = finish(process)
    assert all(board.has(f"passed-{rank}") for rank in range(3)), result.stdout + result.stderr


def on_the_wheel(hosts, scenario, *arguments):
    (place,) = gpus(3, library="wheel")
    run_function(place, functools.partial(across.on_its_host, hosts, scenario, arguments))


def with_library(library, hosts, folder, scenario):
    if library == "libnccl":
        on_the_wheel(hosts, scenario)
    else:
        under_mpi(library, hosts, folder, scenario.__name__)


@slow
@pytest.mark.parametrize("blocked", [0, 1], ids=["watched", "port blocked"])
@pytest.mark.parametrize("library", MPIS)
def test_every_mismatch_raises_on_mpi(hosts, tmp_path, library, blocked):
    under_mpi(library, hosts, tmp_path, "mismatches", blocked)


@slow
@pytest.mark.deadline(400)
@pytest.mark.parametrize("blocked", [False, True], ids=["watched", "port blocked"])
def test_every_mismatch_raises_on_nvidias_libnccl(hosts, blocked):
    """Of the four cases of each mismatch it takes one, or all with PYNCCL_TEST_ROUNDS."""
    rng, cases = random.Random(blocked), across.CASES
    sample = [rng.choice(cases[first : first + 4]) for first in range(0, len(cases), 4)]
    on_the_wheel(hosts, across.mismatches, blocked, cases if ALL else sample)


@slow
@pytest.mark.parametrize("library", ["Open MPI", "libnccl"])
def test_a_watch_does_not_take_its_own_machine_for_another(hosts, tmp_path, library):
    with_library(library, hosts, tmp_path, across.equal_addresses)


@slow
@pytest.mark.deadline(120)
@pytest.mark.usefixtures("firewall")
@pytest.mark.parametrize("library", ["Open MPI", "libnccl"])
def test_loss_a_partition_and_a_firewall_raise_no_alarm(hosts, tmp_path, library):
    with_library(library, hosts, tmp_path, across.bad_network)


@slow
@pytest.mark.parametrize("library", ["Open MPI", "libnccl"])
def test_a_checked_group_does_not_wait_for_the_other_machine(hosts, tmp_path, library):
    with_library(library, hosts, tmp_path, across.checked_and_deferred)


@slow
@pytest.mark.usefixtures("firewall")
def test_the_deadline_holds_inside_mpis_blocking_collective(hosts, tmp_path):
    under_mpi("Open MPI", hosts, tmp_path, "cut_in_a_long_call")


@slow
def test_machines_with_only_ipv6_watch_each_other(tmp_path):
    with two_hosts(tmp_path, {"alpha": "2001:db8::1", "beta": "2001:db8::2"}) as pair:
        on_the_wheel(pair, matrix.is_late, 10)


# On the stand-in, with machines that differ only in name


def apart(job, **options):
    job.move_to(job.rank)
    return job.init(**options)


@on(gpus(3))
def test_signatures_change_no_result(job):
    with apart(job) as comm:
        check_random_calls(comm, 7, 25)
        with comm.split(job.rank % 2) as part:
            assert part.all_reduce(np.ones(1)) == part.size


@on(gpus(2))
@pytest.mark.parametrize("how", ["one machine", "two machines", "unwatched"])
def test_only_a_job_across_machines_pays_for_them(job, how):
    job.gpu.need_standin_nccl()
    job.move_to(job.rank * (how != "one machine"))
    comm, x = job.init(watch=how != "unwatched"), ones("array")
    before = job.gpu.calls()
    for _ in range(1100):  # more than fit in one buffer of signatures
        comm.all_reduce(x, "min", out=x)
    comm.send_recv(x, dest=1 - job.rank, source=1 - job.rank).wait()
    made = {name: job.gpu.calls()[name] - before[name] for name in ("ncclAllReduce", "ncclSend")}
    times = 1 + (how == "two machines")
    assert made == {"ncclAllReduce": 1100 * times, "ncclSend": times}


@on(gpus(2))
@pytest.mark.parametrize("way", ["its array", "DLPack", "the array interface"])
def test_another_library_gets_no_result_before_it_has_passed(job, way):
    comm = apart(job)
    op = "prod" if job.last else "sum"
    for each in ("sum", "prod"):
        comm.all_reduce(pynccl.ones(4, "i4"), each).wait()
    time.sleep(0.1 * job.last)
    with foreign("Versioned", 1) as x, raises_within(5, pynccl.MismatchError):
        if way == "its array":
            comm.all_reduce(x, op, out=x, stream=x.stream)
        else:
            result = comm.all_reduce(pynccl.ones(4, "i4"), op)
            result.__dlpack__() if way == "DLPack" else result.__cuda_array_interface__
    job.meet()
    comm.abort()


@on(gpus(3))
@pytest.mark.parametrize("onward", ["the same communicator", "one within a machine"])
def test_a_rank_passes_on_nothing_that_has_not_passed(job, onward):
    """Rank 1 receives floats as integers, and has queued a copy of them for rank 2."""
    job.move_to(min(job.rank, 1))
    comm = job.init()
    other = comm if onward == "the same communicator" else comm.split(0 if job.rank else None)
    for dtype in ("i4", "f4"):
        x = pynccl.ones(8, "i4" if job.rank else dtype)
        job.meet()
        if job.rank == 0:
            if dtype == "f4":  # NCCL has connected, so rank 1's calls return without their data
                job.board.read(dtype)
            comm.send(x, 1)
        elif job.rank == 1:
            other.send(comm.recv(x, 0).copy(), other.size - 1)
            job.board.post(dtype)
        elif dtype == "i4":
            assert other.recv(x, other.size - 2).tolist() == [1] * 8
        else:
            with raises_within(10, pynccl.Error, "differ"):
                other.recv(x, other.size - 2).wait()
        comm.barrier() if dtype == "i4" else job.meet()
    for each in filter(None, (other, comm)):
        each.abort()


def connect_for_both(comm):
    """Returns the op with which the last rank then differs, in a call that NCCL completes."""
    for op in ("sum", "prod"):
        comm.all_reduce(pynccl.ones(4, "i4"), op).wait()
    return "prod" if comm.rank else "sum"


@on(gpus(2))
@pytest.mark.parametrize("way", ["a copy", "a transfer"])
def test_nor_does_it_get_what_was_made_from_such_a_result(job, way):
    comm, peer = apart(job), 1 - job.rank
    op, shared = connect_for_both(comm), pynccl.zeros(4, "i4")
    shared.__dlpack__()
    comm.send_recv(pynccl.ones(4, "i4"), dest=peer, source=peer).wait()
    job.meet()
    time.sleep(0.02 * job.last)
    with raises_within(5, pynccl.Error, "differ"):
        result = comm.all_reduce(pynccl.ones(4, "i4"), op)
        if way == "a copy":
            shared[...] = result
        else:
            comm.send_recv(result, dest=peer, source=peer).__dlpack__()
    job.meet()
    comm.abort()


@on(gpus(2))
def test_a_group_raises_for_a_call_that_fails_while_another_is_waited_for(job):
    comm, wait = apart(job), signatures.await_signatures
    other = comm.split(0)
    connect_for_both(other)
    op = connect_for_both(comm)

    def for_long(task):
        time.sleep(0.1)
        comm._state.poll()  # as a long wait does
        return wait(task)

    with foreign("Versioned", 1) as x, foreign("Versioned", 1) as y:
        job.meet()
        with (
            mock.patch.object(signatures, "await_signatures", for_long),
            raises_within(5, pynccl.MismatchError, "op=prod"),
            pynccl.group(),
        ):
            other.all_reduce(x, out=x, stream=x.stream)
            comm.all_reduce(y, op, out=y, stream=y.stream)
        job.meet()
        comm.abort(), other.abort()


def test_a_witness_that_makes_room_does_not_take_that_for_a_death(monkeypatch):
    """The rank's message has come, and its connection is closed before that is acted on."""
    witness, rank = (relay.Relay("127.0.0.1", b"key", lambda _: {}) for _ in range(2))
    receive = witness._receive

    async def slowly(reader):
        question = await receive(reader)
        await asyncio.sleep(0.1)
        return question

    monkeypatch.setattr(relay, "_MOST_CLIENTS", 1)
    monkeypatch.setattr(witness, "_receive", slowly)
    with contextlib.closing(witness), contextlib.closing(rank):
        rank.run(rank.call_witness(witness.address), None)
        time.sleep(0.03)
        answer = rank.run(rank.ask(witness.address, {"has_died": rank.address}), None)
    assert answer == {"has_died": False}
