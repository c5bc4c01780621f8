"""Capturing collectives into CUDA graphs."""

import numpy as np
import pytest
from conformance import oracle
from streams.producers import foreign, protocols
from streams.support import (
    Graph,
    controls,
    cuda,
    held,
    in_threads,
    on_gpus,
    raw_stream,
    standin_only,
    still_pending,
    total,
    warm,
)

import pynccl

on_two = pytest.mark.worlds("nccl", sizes=(2,))
HARMLESS = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxGetCurrent", "cuStreamIsCapturing"}
HARMLESS |= {"cuStreamGetCaptureInfo", "cuUserObjectCreate", "cuGraphRetainUserObject"}


def calls_of(comm, x, stream):
    """Functions that make each native call, and their outputs."""
    n, rank, made = comm.size, comm.rank, []
    for name, shape, options in [
        ("all_reduce", x.shape, {}),
        ("all_reduce", x.shape, {"op": "avg"}),
        ("reduce", x.shape, {"op": "max", "root": 1}),
        ("broadcast", x.shape, {"root": 1}),
        ("all_gather", (n, *x.shape), {}),
        ("gather", (n, *x.shape), {}),
        ("reduce_scatter", x.shape[1:], {}),
        ("scatter", x.shape[1:], {}),
        ("all_to_all", x.shape, {}),
        ("send_recv", x.shape, {"dest": (rank + 1) % n, "source": (rank - 1) % n}),
    ]:
        out = pynccl.zeros(shape, x.dtype).wait()
        made.append((comm.prepare(name, x, out=out, stream=stream, **options), out))
    return made


@on_two
def test_a_replay_gives_what_the_calls_give(comm):
    stream, x = pynccl.Stream(), pynccl.zeros((comm.size, 3), "f4")
    captured, plain = calls_of(comm, x, stream), calls_of(comm, x, None)
    for call, _ in captured:
        call()
    stream.wait()
    with Graph(stream) as graph:
        for call, _ in captured:
            call()
    with graph.replays() as replay:
        for step in range(2):
            x[...] = np.arange(x.size).reshape(x.shape) + 10 * comm.rank + 100 * step
            replay()
            found = [out.tolist() for _, out in captured]
            for call, _ in plain:
                call()
            assert found == [out.tolist() for _, out in plain]
            assert np.any(found[0])


def calls_with_scratch(comm):
    """Functions that each take an array of one row for each rank, and overwrite it."""
    ring = {"dest": (comm.rank + 1) % comm.size, "source": (comm.rank - 1) % comm.size}

    def in_rank_order(x):
        with pynccl.deterministic():
            comm.all_reduce(x, out=x)

    def in_a_group(x):
        with pynccl.group():
            comm.scan(x[0], out=x[0])
            comm.send_recv(x[1], out=x[1], **ring)

    return [
        ("float32", lambda x: comm.all_reduce(x, "max", out=x)),
        ("float32", lambda x: comm.reduce_scatter(x, "min", out=x[comm.rank])),
        ("float16", lambda x: comm.reduce(x, "max", root=1, out=x)),
        ("bfloat16", lambda x: comm.all_reduce(x, out=x)),
        ("float8_e5m2", lambda x: comm.all_reduce(x, "avg", out=x)),
        ("float64", lambda x: comm.all_reduce(x, "avg", out=x)),
        ("int16", lambda x: comm.all_reduce(x, "xor", out=x)),
        ("int64", lambda x: comm.scan(x, exclusive=True, out=x)),
        ("int32", lambda x: comm.all_to_all(x, out=x)),
        ("float32", in_rank_order),
        ("float32", in_a_group),
    ]


def check_calls_with_scratch(comm, columns=(3, 9_000)):
    stream, random = pynccl.Stream(), np.random.default_rng(comm.rank)
    cases = [
        (call, pynccl.zeros((comm.size, length), dtype).wait())
        for length in columns
        for dtype, call in calls_with_scratch(comm)
    ]
    with Graph(stream) as graph, stream:
        for call, x in cases:
            call(x)
    with graph.replays() as replay:
        for _ in range(2):
            plain = []
            for _, x in cases:
                values = random.uniform(0, 99, x.shape)
                values[:, 0] = np.nan if x.dtype.kind != "i" and comm.rank == 1 else 1
                x[...] = values.astype(x.dtype)
                plain.append(x.copy().wait())
            replay()
            stream.wait()
            for (call, x), expected in zip(cases, plain, strict=True):
                call(expected)
                oracle.assert_same(x, expected.numpy())


@on_two
def test_a_replay_of_calls_with_scratch_gives_what_they_give(comm):
    check_calls_with_scratch(comm)


@pytest.mark.slow
@standin_only(sizes=(9,), devices=9)
def test_on_nine_ranks_too(comm):
    check_calls_with_scratch(comm, columns=(500,))


@standin_only(sizes=(2,))
def test_a_graph_has_one_scratch_for_each_stream_until_it_is_destroyed(comm):
    x, stream = pynccl.full(1 << 19, comm.rank + 1, "i2").wait(), pynccl.Stream()
    for _ in range(16):  # so that the graphs of earlier tests have given their memory back
        comm.barrier()
    pynccl.empty_cache()
    before = controls().usage().device_bytes
    for _ in range(3):
        with Graph(stream) as graph:
            for _ in range(8):
                comm.all_reduce(x, "or", out=x, stream=stream)
        pynccl.empty_cache()
        assert 0.9 * x.nbytes < controls().usage().device_bytes - before < 2 * x.nbytes
        with graph.replays() as replay:
            replay()
            stream.wait()
        assert x.item(-1) == 3
        for _ in range(16):  # NCCL lets go of a graph within so many launches
            comm.barrier()
    pynccl.empty_cache()
    assert controls().usage().device_bytes - before < 0.1 * x.nbytes


@on_gpus(sizes=(2,))
def test_taking_scratch_spoils_no_capture_of_a_blocking_stream(comm):
    """Memory that another library has seen is handed out only behind the default stream."""
    x = pynccl.full(4, comm.rank + 1, "i2").wait()
    pynccl.empty(256, "u1").__cuda_array_interface__  # noqa: B018
    with raw_stream(blocking=True) as stream:
        with Graph(stream) as graph:
            comm.all_reduce(x, out=x, stream=stream)
        with graph.replays() as replay:
            replay()
            cuda("cuStreamSynchronize", stream)
    assert x.tolist() == [total(comm)] * 4


@standin_only(sizes=(2,))
@pytest.mark.parametrize("warmed", [False, True], ids=["first call", "repeat"])
def test_capturing_makes_no_allocation_wait_or_query(comm, warmed):
    x = pynccl.full(31 + warmed, comm.rank + 1, "i4").wait()
    if warmed:
        warm(comm, x)
    history = comm.history()
    with Graph(comm.stream) as graph, controls().counting() as calls:
        comm.all_reduce(x, out=x)
        with pynccl.group(wait=False):
            comm.all_reduce(x, out=x, stream=comm.stream)
    assert {name for name in calls if name.startswith("cu")} <= HARMLESS
    assert calls["ncclAllReduce"] == 2 and comm.history() == history
    assert (x == comm.rank + 1).all()  # nothing has run
    with graph.replays() as replay:
        replay()
        assert (x == total(comm) * comm.size).all()


@on_gpus(sizes=(2,))
@protocols
def test_foreign_arrays_are_captured_on_their_own_stream(comm, protocol):
    with comm.split(0) as second, foreign(protocol, 0) as x:
        with Graph(x.stream) as graph:
            x.fill(comm.rank + 1)
            second.all_reduce(x, out=x, stream=x.stream)
        with graph.replays() as replay:
            replay()
            assert x.read() == [total(comm)] * 4


@on_gpus(sizes=(2,))
def test_a_replay_waits_for_work_that_was_pending_at_the_capture(comm):
    x, stream = pynccl.zeros(4, "i4").wait(), pynccl.Stream()
    warm(comm, x)
    with held(pynccl.Stream()) as slow:
        with slow:
            x.fill(comm.rank + 1)
        with Graph(stream) as graph:
            comm.all_reduce(x, out=x, stream=stream)
        with graph.replays() as replay:
            replay()
        assert still_pending(stream.record()._task)
    assert x.tolist() == [total(comm)] * 4


@on_gpus(sizes=(2,))
def test_a_replay_on_the_default_stream_is_ordered_and_its_buffers_are_kept(comm):
    x, out = pynccl.full(333, comm.rank + 1, "i4"), pynccl.zeros(333, "i4")
    with raw_stream() as stream, Graph(stream) as graph:
        comm.all_reduce(x, out=out, stream=stream)
    del x
    others = [pynccl.full(333, -1, "i4").wait() for _ in range(4)]
    with graph.replays() as replay:
        controls().hold(1, ms=10)
        replay(1)
        assert (out == total(comm)).all() and all((other == -1).all() for other in others)


@on_gpus(sizes=(1,))
def test_a_capture_stream_that_its_library_closed_is_left_alone(comm):
    class Closable:
        def __cuda_stream__(self):
            return 0, self.handle

    x, stream = pynccl.ones(2).wait(), Closable()
    with raw_stream() as stream.handle, Graph(stream) as graph:
        comm.all_reduce(x, out=x, stream=stream)
    cuda("cuGraphDestroy", graph.graph)
    del stream.handle
    assert comm.all_reduce(x).tolist() == [1, 1]


@on_gpus(sizes=(1,))
def test_work_beside_a_capture_does_not_spoil_it(comm):
    x, stream = pynccl.ones(2).wait(), pynccl.Stream()
    with Graph(stream) as graph:
        comm.all_reduce(x, out=x, stream=stream)
        assert pynccl.arange(12345).item(-1) == 12344
        assert in_threads(lambda: pynccl.arange(54321).item(-1)) == [54320]
    cuda("cuGraphDestroy", graph.graph)


@on_two
def test_what_cannot_be_captured_says_why_and_spoils_nothing(comm):
    stream, other = pynccl.Stream(), pynccl.Stream()
    x, y = (pynccl.full(4, comm.rank + 1, "i4").wait() for _ in range(2))
    warm(comm, x)

    def on_two_streams():
        with pynccl.group():
            comm.all_reduce(x, out=x)
            comm.all_reduce(y, out=y, stream=other)

    with Graph(stream) as graph, stream:
        for refused, words in [
            (lambda: comm.all_reduce(x), "pass out="),
            (lambda: comm.all_reduce(np.ones(4, "i4"), out=x), "host data"),
            (lambda: comm.all_gather_v(x), "captured"),
            (lambda: comm.broadcast_object(1), "captured"),
            (comm.barrier, "captured"),
            (lambda: comm.register(x), "register before"),
            (on_two_streams, "one stream"),
            (lambda: x.fill(0), "before the capture"),
            (x.copy, "before the capture"),
            *((use, "end the capture") for use in (stream.wait, stream.done, stream.record)),
            (lambda: stream.wait_for(other), "end the capture"),
            (lambda: other.wait_for(stream), "end the capture"),
        ]:
            with pytest.raises(ValueError, match=words):
                refused()
        comm.all_reduce(x, out=x)
    with graph.replays() as replay:
        replay()
        assert x.tolist() == [total(comm)] * 4


@pytest.mark.worlds("nccl", sizes=(2,), options={"check": True})
def test_checked_calls_cannot_be_captured(comm):
    x, stream = pynccl.ones(2).wait(), pynccl.Stream()
    with pytest.raises(ValueError, match="check=True"), Graph(stream):
        comm.all_reduce(x, out=x, stream=stream)


@on_gpus(sizes=(1,))
def test_a_group_that_outlasts_its_capture_is_refused(comm):
    x, stream = pynccl.ones(2).wait(), pynccl.Stream()
    with (
        pytest.raises(ValueError, match="whole group inside"),
        pynccl.group(),
        Graph(stream) as graph,
    ):
        comm.all_reduce(x, out=x, stream=stream)
    cuda("cuGraphDestroy", graph.graph)


@on_gpus(sizes=(1,))
@protocols
def test_an_array_of_a_capturing_library_needs_its_stream(comm, protocol):
    with comm.split(0) as second, foreign(protocol, 3) as x:
        with pytest.raises(ValueError, match="pass its stream"), Graph(x.stream):
            second.all_reduce(x, out=x)
        assert second.all_reduce(x).tolist() == [3] * 4
