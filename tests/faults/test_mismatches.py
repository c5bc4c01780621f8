"""Ranks that disagree all get a `MismatchError` that sets their calls side by side."""

import time

import numpy as np
import pytest
from faults.support import (
    SHORT,
    all_reduce,
    either_kind,
    gpus,
    host,
    mpi,
    on,
    ones,
    raises_at_deadline,
    raises_within,
    warm_up,
)

import pynccl

# What the other ranks call, what the last one calls, and how the table shows each.
DIFFERENCES = {
    "count": (
        lambda comm, kind: comm.all_reduce(ones(kind, 409600)),
        lambda comm, kind: comm.all_reduce(ones(kind, 409598)),
        "all_reduce(count=409600",
        "all_reduce(count=409598",
    ),
    "nothing against something": (
        lambda comm, kind: comm.all_reduce(ones(kind, 1)),
        lambda comm, kind: comm.all_reduce(ones(kind, 0)),
        "all_reduce(count=1",
        "all_reduce(count=0",
    ),
    "dtype": (
        lambda comm, kind: comm.all_reduce(ones(kind, 8, "float32")),
        lambda comm, kind: comm.all_reduce(ones(kind, 8, "int32")),
        "dtype=float32",
        "dtype=int32",
    ),
    "dtypes that travel alike": (
        lambda comm, kind: comm.all_reduce(ones(kind, 8, "uint8"), "max"),
        lambda comm, kind: comm.all_reduce(ones(kind, 8, "bool"), "max"),
        "dtype=uint8",
        "dtype=bool",
    ),
    "op": (
        lambda comm, kind: comm.all_reduce(ones(kind), "sum"),
        lambda comm, kind: comm.all_reduce(ones(kind), "max"),
        "op=sum",
        "op=max",
    ),
    "root": (
        lambda comm, kind: comm.broadcast(ones(kind), root=0),
        lambda comm, kind: comm.broadcast(ones(kind), root=2),
        "root=0",
        "root=2",
    ),
    "call": (
        lambda comm, kind: comm.all_gather(ones(kind)),
        lambda comm, kind: comm.all_reduce(ones(kind)),
        "all_gather(",
        "all_reduce(",
    ),
    "barrier": (
        lambda comm, kind: comm.barrier(),
        lambda comm, kind: comm.scan(ones(kind)),
        "barrier(",
        "scan(",
    ),
    "split": (
        lambda comm, kind: comm.all_gather(ones(kind, 2, "int64")),
        lambda comm, kind: comm.split(0),
        "all_gather(",
        "split(",
    ),
}


def row(message, rank):
    """What the table says of this rank."""
    names = (f"  rank {rank}:", "  ranks 0, 1:" if rank < 2 else "  ranks 1, 2:")
    (line,) = [line for line in message.splitlines() if line.startswith(names)]
    return line


def differ(comm, kind, difference):
    usual, odd, *shown = DIFFERENCES[difference]
    last = comm.rank == 2
    with pytest.raises(pynccl.MismatchError, match="the ranks made different calls") as caught:
        (odd if last else usual)(comm, kind)
        comm.stream.wait()
        # NCCL does not wait for all ranks in a broadcast, nor in a call of no elements.
        unchecked = comm.backend == "nccl" and not comm._state.options.check
        if unchecked and (last or difference == "root"):
            comm.barrier()
    message = str(caught.value)
    for rank in range(3):
        # Two ranks that differ do not wait long for a third, which then fails before its own call.
        may_be_late = rank != comm.rank or message.startswith("the communicator")
        early = may_be_late and rank < 2 and "not here yet" in row(message, rank)
        assert early or shown[rank == 2] in row(message, rank)
    with pytest.raises(pynccl.MismatchError, match="the ranks made different calls"):
        comm.barrier()


@pytest.mark.worlds("host", "nccl", sizes=(3,))
@either_kind
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_calls_are_always_compared(comm, kind, difference):
    differ(comm, kind, difference)


@pytest.mark.worlds(sizes=(3,), options={"check": True})
@either_kind
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_check_compares_calls_on_every_backend(comm, kind, difference):
    differ(comm, kind, difference)


@pytest.mark.worlds(sizes=(2,), options={"check": True})
def test_check_compares_shapes_too(comm):
    assert comm.all_reduce(np.ones((3, 1) if comm.rank else 3)).sum() == 6
    with pytest.raises(pynccl.MismatchError, match=r"rank 0: .*\(2, 3\).*\n +rank 1: .*\(3, 2\)"):
        comm.all_reduce(np.ones((3, 2) if comm.rank else (2, 3)))


def repeat_and_then_differ(comm, kind):
    x, out = ones(kind), ones(kind)
    for op in ["sum", "max"] * 3:
        comm.all_reduce(x, op, out=out)
    out.fill(7)
    with pytest.raises(pynccl.MismatchError, match=r"rank 0: .*op=sum.*\n +rank 1: .*op=max"):
        np.asarray(comm.all_reduce(x, "max" if comm.rank else "sum", out=out))
    if kind == "numpy":
        assert out.tolist() == [7] * 8


@pytest.mark.worlds("host", sizes=(2,))
@either_kind
def test_host_compares_repeats_and_leaves_out_alone(comm, kind):
    repeat_and_then_differ(comm, kind)


@pytest.mark.worlds(sizes=(2,), options={"check": True})
@either_kind
def test_check_compares_repeats_too(comm, kind):
    repeat_and_then_differ(comm, kind)


TRANSFERS = pytest.mark.parametrize(
    ("count", "dtype"), [(7, "float32"), (9, "float32"), (0, "float32"), (8, "int32")]
)


def send_and_recv_differ(comm, kind, count, dtype):
    with pytest.raises(pynccl.MismatchError, match="a send and its recv differ") as caught:
        if comm.rank == 0:
            comm.send(ones(kind), 1)
        else:
            comm.recv(ones(kind, count, dtype), 0)
        comm.stream.wait()
    assert "send(count=8, to=1, shape=(8,), dtype=float32)" in row(str(caught.value), 0)
    assert f"recv(count={count}, from=0, shape=({count},), dtype={dtype})" in str(caught.value)


@pytest.mark.worlds("host", sizes=(2,))
@either_kind
@TRANSFERS
def test_host_compares_a_send_with_its_recv(comm, kind, count, dtype):
    send_and_recv_differ(comm, kind, count, dtype)


@pytest.mark.worlds(sizes=(2,), options={"check": True})
@TRANSFERS
def test_check_compares_a_send_with_its_recv(comm, count, dtype):
    send_and_recv_differ(comm, "numpy", count, dtype)


@pytest.mark.worlds(sizes=(2,), options={"check": True})
@either_kind
def test_check_sends_what_an_array_held_before_its_recv_overwrote_it(comm, kind):
    x = ones(kind)
    x *= comm.rank + 1
    if comm.rank == 0:
        assert comm.send_recv(x, dest=1, source=1, out=x).tolist() == [2] * 8
    else:
        comm.send(x, 0)
        assert comm.recv(x, 0).tolist() == [1] * 8


@pytest.mark.worlds(sizes=(2,), options={"check": True})
@pytest.mark.parametrize("name", ["send", "recv"])
def test_check_finds_two_ranks_that_wait_for_each_other(comm, name):
    with raises_within(3, pynccl.MismatchError, f"waiting for(?s:.*)rank 0: {name}"):
        getattr(comm, name)(np.ones(1), 1 - comm.rank)


@pytest.mark.worlds("host", sizes=(3,))
@either_kind
@pytest.mark.parametrize("knot", ["ring of sends", "recv against a collective"])
def test_host_finds_a_deadlock_long_before_the_deadline(comm, kind, knot):
    with raises_within(3, pynccl.MismatchError, "every rank is waiting for another") as caught:
        if knot == "ring of sends":
            comm.send(ones(kind), (comm.rank + 1) % 3)
        elif comm.rank == 2:
            comm.recv(ones(kind), 0)
        else:
            comm.all_reduce(ones(kind))
        comm.stream.wait()
    assert ("to=0" if knot == "ring of sends" else "from=0") in row(str(caught.value), 2)


@on(host())
def test_a_late_rank_is_marked_and_then_learns_of_the_mismatch(job):
    comm = job.init()
    if job.last:
        job.meet()
    with raises_within(2, pynccl.MismatchError) as caught:
        comm.all_reduce(np.ones(1 + job.rank))
    if not job.last:
        assert "not here yet; last in init" in row(str(caught.value), 2)
        job.meet()
    assert "count=1" in row(str(caught.value), 0)
    assert "count=2" in row(str(caught.value), 1)


@on(gpus())
def test_unwatched_nccl_meets_the_deadline_and_suggests_the_check(job):
    comm = job.init(timeout=SHORT, watch=False)
    warm_up(comm, ones("numpy"))
    with raises_at_deadline(r"init\(check=True\) finds calls that differ"):
        all_reduce(comm, ones("numpy", 8 + job.rank))


@on(mpi())
def test_unwatched_mpi_notices_a_short_message(job):
    comm = job.init(watch=False)
    if job.rank == 0:
        comm.send(np.ones(3), 1)
    else:
        with pytest.raises(pynccl.MismatchError, match=r"0: send\(count=3.*\n.*recv\(count=4"):
            comm.recv(np.ones(4), 0)


@on(host(2), gpus())
@pytest.mark.parametrize("setting", ["check", "deterministic"])
def test_ranks_must_be_given_the_same_settings(job, setting):
    with pytest.raises(pynccl.MismatchError, match=f"different settings(?s:.*){setting}=True"):
        job.init(**{setting: job.last})


@on(host())
@pytest.mark.parametrize(
    ("claim", "message"), [({"rank": 1}, "rank 1 came twice"), ({"size": 4}, "was given size")]
)
def test_ranks_must_agree_on_who_they_are(job, claim, message):
    options = job.init_options()
    if job.rank == 0:
        return  # so that the communicator cannot be complete before the impostor comes
    time.sleep(0.1 * job.last)
    with raises_within(2, pynccl.Error, message):
        pynccl.init(**options | (claim if job.last else {}))
