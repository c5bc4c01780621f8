"""A repeated call finds its plan made, and must do just what the first one did."""

import signal

import numpy as np
import pytest

import pynccl

pair = pytest.mark.worlds(sizes=(2,))
makers = pytest.mark.parametrize("make", [np.asarray, pynccl.asarray], ids=["numpy", "Array"])


@pair
@makers
def test_a_prepared_exchange_at_the_edge_keeps_returning_its_out(comm, make):
    x, halo = make(np.ones(3)), make(np.zeros(3))
    peers = {"dest": 1, "source": None} if comm.rank == 0 else {"dest": None, "source": 0}
    prepared = comm.prepare("send_recv", x, out=halo, **peers)
    assert [prepared() is halo for _ in range(4)] == [True] * 4
    assert halo.tolist() == [comm.rank] * 3


@pair
@makers
def test_a_lone_send_to_self_stays_a_bad_argument(comm, make):
    x, y = make(np.ones(3)), make(np.zeros(3))
    for _ in range(3):
        with pynccl.group():
            comm.send(x, comm.rank)
            comm.recv(y, comm.rank)
    with pytest.raises(ValueError, match="same rank"):
        comm.send(x, comm.rank)
    assert comm.all_reduce(1) == 2


@pair
def test_history_counts_a_repeated_call_of_two_parts_once(comm):
    comm.barrier()
    first = comm.history()[-1].sequence
    for _ in range(4):
        comm.broadcast_object("text")
    assert [record.sequence for record in comm.history()[-5:]] == list(range(first, first + 5))


@pytest.mark.worlds("host", sizes=(2,))
def test_a_signal_handler_cannot_repeat_a_call_inside_another(comm):
    x, errors = pynccl.ones(4), []
    for _ in range(3):
        comm.all_reduce(x, "max", out=x)
    x.wait()

    def handler(number, frame):
        try:
            comm.all_reduce(x, "max", out=x)
        except pynccl.Error as error:
            errors.append(error)
        finally:
            side.barrier()

    with comm.split(0) as side:
        comm.barrier()
        if comm.rank == 0:
            before = signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            side.barrier()
        assert comm.all_reduce(1) == 2
    if comm.rank == 0:
        signal.signal(signal.SIGALRM, before)
        assert len(errors) == 1


@pytest.mark.worlds("host", "nccl", sizes=(2,))
def test_a_repeat_returns_its_out_only_where_it_has_a_result(comm):
    x, out = np.ones(3), np.zeros(3)
    for _ in range(3):
        assert comm.reduce(x, root=1, out=out) is (out if comm.rank == 1 else None)
    assert out.tolist() == [2 * comm.rank] * 3
