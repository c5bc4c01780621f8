"""Tests that take `comm`. Their ranks are started once, and then run one test after another."""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import traceback

import pytest
from standin.choice import NEEDS_STANDIN

import pynccl
from harness import processes
from harness.bodies import Body
from harness.holds import kernel_holds
from harness.worlds import ON_GPU, PATIENCE
from pynccl.nccl._library import MissingFunctionError

MOST_POOLS = 24

_pools = {}  # the one that was used last comes last


class Pool:
    def __init__(self, place):
        self.connections = []
        name = f"pynccl-test-{secrets.token_hex(12)}"
        with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as on_failure:
            listener.bind("\0" + name)
            listener.listen(place.size)
            listener.settimeout(0.2)
            self.ranks = processes.start(place, functools.partial(_be_rank, place, name))
            on_failure.callback(self.stop, gently=False)
            while len(self.connections) < place.size:
                with contextlib.suppress(TimeoutError):
                    descriptor = listener.accept()[0].detach()
                    self.connections.append(multiprocessing.connection.Connection(descriptor))
                if self.ranks.any_ended():
                    pytest.fail("the ranks did not start", pytrace=False)
            on_failure.pop_all()

    def run(self, request):
        """Each rank's (rank, outcome, text). After a failure or a skip, the others get a second."""
        for connection in self.connections:
            connection.send(request)
        waiting, answers = list(self.connections), []
        while waiting:
            left_early = any(outcome != "passed" for _, outcome, _ in answers)
            ready = multiprocessing.connection.wait(waiting, 1 if left_early else None)
            if not ready:
                break
            for connection in ready:
                waiting.remove(connection)
                try:
                    answers.append(connection.recv())
                except (EOFError, ConnectionError):
                    answers.append(("?", "failed", "the process ended"))
        self.ranks.show_output()
        return answers

    def dismiss(self):
        for connection in self.connections:
            connection.close()

    def stop(self, *, gently):
        self.dismiss()
        self.ranks.wait(20 * PATIENCE if gently else 0)
        self.ranks.stop()


def run(item):
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    place = arguments.pop("comm")
    key = place._replace(options=(), gpus=1, backend=place.backend.replace("standin", "nccl"))
    pool = _pools[key] = _pools.pop(key, None) or Pool(key)
    if len(_pools) > MOST_POOLS:
        _pools.pop(next(iter(_pools))).stop(gently=True)
    try:
        answers = pool.run((Body(item.path, item.originalname, arguments), dict(place.options)))
        if any(text == NEEDS_STANDIN for _, _, text in answers):
            # That rank has left in the middle of the test, as the others may rightly report.
            answers = [each for each in answers if "\npynccl.PeerLostError" not in each[2]]
        if failures := [f"rank {rank}:\n{text}" for rank, how, text in answers if how == "failed"]:
            pytest.fail("\n".join(failures[:2]), pytrace=False)
    except BaseException:
        _pools.pop(key).stop(gently=False)
        raise
    if reasons := [text for _, outcome, text in answers if outcome == "skipped"]:
        # The ranks are out of step, or have left the test halfway, say with a graph still alive.
        if len(reasons) < place.size or NEEDS_STANDIN in reasons:
            _pools.pop(key).stop(gently=False)
        pytest.skip(reasons[0])


def stop_all():
    for pool in _pools.values():
        pool.dismiss()
    while _pools:
        _pools.popitem()[1].stop(gently=True)


def _be_rank(place, name, board, rank):
    """Runs the tests that it is sent, until the connection closes."""
    if place.backend != "mpi":  # as under `pynccl run`
        os.environ.update(PYNCCL_JOB=name, PYNCCL_RANK=str(rank), PYNCCL_SIZE=str(place.size))
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("\0" + name)
        connection = multiprocessing.connection.Connection(client.detach())
    comms = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send((rank, *_outcome(connection.recv_bytes(), comms)))
    for comm in comms.values():
        comm.close()


def _outcome(request, comms):
    try:
        _run_test(*pickle.loads(request), comms)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException as error:
        if ON_GPU and isinstance(error, MissingFunctionError):  # this machine's NCCL is older
            return "skipped", str(error).partition(", but")[0]
        return "failed", traceback.format_exc()
    return "passed", ""


def _run_test(body, options, comms):
    key = repr(options)
    if key not in comms:
        comms[key] = pynccl.init(**options)
    comm = comms[key]
    if ON_GPU:
        kernel_holds()
    try:
        body(comm)
        if comm._state.ready:
            comm.barrier()  # work that the test left behind must succeed too
        if "STANDIN_DEVICES" in os.environ:
            import standin

            assert standin.Controls().take_violations() == []
    finally:
        if not comm._state.ready:  # a test may fail or close it, on all ranks
            comms.pop(key).abort()
