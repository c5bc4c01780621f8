"""The ranks of `spawn` as processes. They are started afresh, because CUDA cannot be forked."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import CommTimeoutError, Error, PeerLostError, name_ranks
from .._stopwatch import Stopwatch, pauses
from . import spawn_child
from .pickling import pack_call, unpack_reply
from .processes import RankProcesses, describe_exit
from .spawn_messages import Script, SpawnError, SpawnRequest, frame, unframe

_TICK = 0.05
_CAUSE_GRACE = 2.0  # how long a PeerLostError waits for the failure behind it to be reported
_LEAST_EXIT_SECONDS = 10.0  # that a rank gets to exit, however short the timeout

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {spawn_child.__name__} import main; main(int(sys.argv[1]))"
)


class RankTraceback(Exception):
    """Shows, as the cause of an exception, where another process raised it."""


def run_in_processes(
    fn: Callable[..., Any],
    size: int,
    args: tuple[Any, ...],
    options: dict[str, Any],
    timeout: float,
) -> list[Any]:
    if spawn_child.importing_script:
        raise Error(
            "spawn was called again while a rank imported the script to find its function. "
            'Put the call under `if __name__ == "__main__":`, or pass threads=True.'
        )
    request = frame(_make_request(fn, args, options))
    environment = {name: text for name, text in os.environ.items() if name != "PYNCCL_RENDEZVOUS"}
    # The package's own folder comes last, in case an import hook and not sys.path provided it.
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [*map(str, sys.path), package_parent]
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        channels = stack.enter_context(contextlib.ExitStack())  # closed after the ranks are gone
        ranks = stack.enter_context(contextlib.closing(RankProcesses(size, environment)))
        for rank in range(size):
            ours, theirs = socket.socketpair()
            channels.enter_context(ours).setblocking(False)
            with theirs:
                ranks.start(
                    [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *path],
                    may_fork=False,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            selector.register(ours, selectors.EVENT_WRITE, _Channel(rank, ours, request))
        results = _collect(ranks, selector)
        _await_exits(ranks, max(timeout, _LEAST_EXIT_SECONDS))
        return results


def _make_request(
    fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> SpawnRequest:
    script = Script.find()
    try:
        call = pack_call((fn, args), script)
    except Exception as error:
        raise TypeError(
            "spawn: fn, the variables that it uses, and args must pickle to reach other processes, "
            f"and they do not ({error}). Make such a thing inside fn, or pass threads=True."
        ) from error
    return SpawnRequest(call, options, sys.argv, script)


class _Channel:
    """Sends a rank its request, and then receives its one reply."""

    def __init__(self, rank: int, connection: socket.socket, request: bytes) -> None:
        self.rank = rank
        self.socket = connection
        self.reply: bytes | SpawnError | None = None  # bytes: the pickled result
        self._unsent = memoryview(request)
        self._received = bytearray()

    def advance(self, selector: selectors.BaseSelector) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
            selector.modify(self.socket, selectors.EVENT_READ, self)
            while self.reply is None and (data := self.socket.recv(1 << 20)):
                self._received += data
                self.reply = unframe(self._received)
        except BlockingIOError:
            return
        except ConnectionError:
            pass  # the rank has died, and its exit code will say how
        self._received = bytearray()
        selector.unregister(self.socket)


def _collect(ranks: RankProcesses, selector: selectors.BaseSelector) -> list[Any]:
    channels = sorted((key.data for key in selector.get_map().values()), key=lambda c: c.rank)
    waiting = set(range(ranks.size))
    follow_ons: dict[int, SpawnError] = {}
    give_up = float("inf")
    while waiting and time.monotonic() < give_up:
        ranks.poll()  # before reading, so that what an exited rank has sent is not missed
        for key, _ in selector.select(_TICK):
            key.data.advance(selector)
        for rank in sorted(waiting):
            reply = channels[rank].reply
            if reply is None:
                if rank in ranks.exit_codes:
                    how = describe_exit(ranks.exit_codes[rank])
                    raise PeerLostError(f"spawn: rank {rank} {how} before it returned", [rank])
                continue
            waiting.remove(rank)
            if isinstance(reply, SpawnError):
                if reply.lost is None:
                    _raise(rank, ranks.size, reply)
                follow_ons[rank] = reply
                give_up = min(give_up, time.monotonic() + _CAUSE_GRACE)
    for rank, failure in follow_ons.items():
        _raise(rank, ranks.size, failure)
    return [_unpack_result(channel.rank, channel.reply) for channel in channels]


def _await_exits(ranks: RankProcesses, timeout: float) -> None:
    """A rank that has returned may still write files, in its threads or its exit handlers."""
    stopwatch, pause = Stopwatch(), pauses(_TICK)
    while True:
        ranks.poll()
        for rank, code in ranks.exit_codes.items():
            if code:
                raise PeerLostError(
                    f"spawn: rank {rank} {describe_exit(code)} after it returned, so its work may "
                    "be unfinished. Its output says why.",
                    [rank],
                )
        if not ranks.running():
            return
        if stopwatch.read() > timeout:
            raise CommTimeoutError(
                f"spawn: {name_ranks(ranks.running())} returned, but had not exited {timeout:g} s "
                "later. Join the threads that fn starts, or make them daemons."
            )
        pause()


def _unpack_result(rank: int, data: bytes) -> Any:
    try:
        return unpack_reply(data)
    except Exception as error:
        raise TypeError(f"spawn: the result of rank {rank} cannot be unpickled: {error}") from error


def _raise(rank: int, size: int, failure: SpawnError) -> NoReturn:
    error: BaseException = Error(f"spawn: rank {rank} raised {failure.summary}")
    if failure.exception is not None:
        with contextlib.suppress(Exception):  # such as a class whose __init__ takes other arguments
            error = unpack_reply(failure.exception)
    error.add_note(f"Raised on rank {rank} of {size} in pynccl.spawn.")
    raise error from RankTraceback(f"on rank {rank}:\n{failure.traceback.rstrip()}")
