"""The calls that send objects: short and long pickles, and arrays that stay out of them."""

import resource
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from shapes.support import nothing_sent

from pynccl._comm import objects

# Of an array, and of text. They lie round the room in a size message, a long stream, and a window.
LENGTHS = [
    (0, 0),
    (10, 950),
    (10, 1100),
    (10, 65_300),
    (65_536, 5),
    (200_001, 70_000),
    (5, 150_000),
]


def make(rank, lengths):
    array, text = (length + (rank % 2) * 300 for length in lengths)
    x = np.arange(array).astype("u1") + rank
    return {"x": x, "again": x, "columns": np.asfortranarray([x, x + 1]), "text": "t" * text}


def assert_copy(got, expected):
    np.testing.assert_equal(got, expected)
    assert got["x"] is got["again"]
    assert got["x"].flags.writeable
    assert not np.shares_memory(got["x"], expected["x"])


@pytest.mark.parametrize("window", [1, 4 << 20])
@pytest.mark.worlds(sizes=(1, 3))
def test_objects_of_every_length_arrive(comm, window):
    before, objects._WINDOW_BYTES = objects._WINDOW_BYTES, window
    for number, lengths in enumerate(LENGTHS):
        everyone, root = [make(rank, lengths) for rank in range(comm.size)], number % comm.size
        mine, is_root = everyone[comm.rank], comm.rank == root
        assert_copy(comm.broadcast_object(mine, root=root), everyone[root])
        assert_copy(comm.scatter_object(everyone if is_root else None, root=root), mine)
        gathered = comm.gather_object(mine, root=root)
        assert (gathered is not None) == is_root
        for found in [comm.all_gather_object(mine), gathered][: 1 + is_root]:
            for got, expected in zip(found, everyone, strict=True):
                assert_copy(got, expected)
        if comm.rank:
            assert_copy(comm.recv_object(comm.rank - 1), everyone[comm.rank - 1])
        comm.send_object(mine, comm.rank + 1 if comm.rank + 1 < comm.size else None)
    objects._WINDOW_BYTES = before
    names = ["broadcast_object", "scatter_object", "gather_object", "all_gather_object"]
    names += ["recv_object"] * (comm.rank > 0) + ["send_object"] * (comm.rank + 1 < comm.size)
    assert [call.name for call in comm.history()[-len(names) :]] == names


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.worlds(sizes=(1, 2, 3))
def test_objects_of_unequal_lengths_pass_to_a_neighbour(comm, periodic):
    before, objects._WINDOW_BYTES = objects._WINDOW_BYTES, 1
    right, left = (
        each % comm.size if periodic or 0 <= each < comm.size else None
        for each in (comm.rank + 1, comm.rank - 1)
    )
    for number in range(len(LENGTHS)):
        everyone = [make(r, LENGTHS[(number + 3 * r) % len(LENGTHS)]) for r in range(comm.size)]
        sequence = comm.history()[-1].sequence if comm.history() else 0
        got = comm.send_recv_object(everyone[comm.rank], dest=right, source=left)
        if left is None:
            assert got is None
        else:
            assert_copy(got, everyone[left])
            assert comm.history()[-1][:2] == (sequence + 1, "send_recv_object")
    objects._WINDOW_BYTES = before


@pytest.mark.worlds(sizes=(2,))
def test_send_recv_object_meets_the_calls_that_go_one_way(comm):
    long = np.arange(20_000)
    if comm.rank:
        comm.send_object(comm.recv_object(0) + 1, 0)
    else:
        assert comm.send_recv_object(long, dest=1, source=None) is None
        assert (comm.send_recv_object(threading.Lock(), dest=None, source=1) == long + 1).all()


@pytest.mark.parametrize("name", ["broadcast", "all_gather", "gather", "scatter", "send"])
@pytest.mark.worlds("host", sizes=(2,))
def test_arrays_are_not_copied_on_the_way(comm, name):
    obj = {"a": np.ones(3 << 20), "b": [np.ones((1024, 1024)).T]}
    tracemalloc.start()
    if name == "send":
        got = comm.recv_object(0) if comm.rank else comm.send_object(obj, 1)
    else:
        got = getattr(comm, f"{name}_object")([obj, obj] if name == "scatter" else obj)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    copies = 0 if got is None else len(got) if isinstance(got, list) else 1
    assert copies * (32 << 20) <= peak < copies * (32 << 20) + (13 << 20)


@pytest.mark.worlds(sizes=(2,))
def test_what_cannot_be_sent_leaves_the_communicator_usable(comm):
    bad, me, other = threading.Lock(), comm.rank, 1 - comm.rank
    with pytest.raises(TypeError, match="the object of rank 1 cannot be pickled"):
        comm.gather_object(bad if comm.rank else "fine")
    with pytest.raises(TypeError, match=r"rank 0 cannot be pickled.*lock"):
        comm.scatter_object([1, bad])
    for error, words, attempt in [
        (TypeError, "cannot be pickled", lambda: comm.send_object(bad, other)),
        (ValueError, "wait for itself", lambda: comm.send_object(1, comm.rank)),
        (ValueError, "dest is 2", lambda: comm.send_recv_object(1, dest=2, source=other)),
        (ValueError, "source .* itself", lambda: comm.send_recv_object(1, dest=None, source=me)),
        (TypeError, "be pickled", lambda: comm.send_recv_object(bad, dest=other, source=other)),
        (ValueError, "peer is 2", lambda: comm.recv_object(2)),
        (ValueError, "root is -1", lambda: comm.gather_object(1, root=-1)),
        (ValueError, "objs has 1 objects", lambda: comm.scatter_object([1], root=comm.rank)),
        (TypeError, "objs is a NoneType", lambda: comm.scatter_object(None, root=comm.rank)),
    ]:
        with nothing_sent(comm), pytest.raises(error, match=words):
            attempt()
    assert comm.recv_object(None) is None


@pytest.mark.worlds("host", "mpi", sizes=(2,))
def test_a_rank_without_memory_for_the_arrays_can_try_again(comm):
    obj, limits = {"x": np.zeros(100 << 20, "u1")}, resource.getrlimit(resource.RLIMIT_AS)
    if comm.rank:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), limits[1]))
        with pytest.raises(MemoryError):
            comm.broadcast_object(None)
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert comm.broadcast_object(obj)["x"].shape == obj["x"].shape
