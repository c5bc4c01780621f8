"""The life of a job under `pynccl run`: output, signals, failure and the exit code."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from ..._errors import name_ranks
from ..._launch.notices import FollowOnReceiver
from ..._launch.processes import RankProcesses, describe_exit
from .output import Relay, open_sinks

_TICK = 0.1
_ERROR_GRACE = 0.5  # after a failure, for the other ranks to print their own errors
_CAUSE_GRACE = 5.0  # the same, while the rank that was lost first has yet to exit
_KILL_GRACE = 3.0  # between SIGTERM and SIGKILL
_SIGNAL_GRACE = 30.0  # for ranks that catch a signal in order to save their work

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, signal.SIGTSTP)


class Supervisor:
    def __init__(
        self, size: int, environment: Mapping[str, str], *, prefix: bool, keep_going: bool
    ) -> None:
        self._prefix = prefix
        self._keep_going = keep_going
        self._out, self._err = open_sinks()
        self._ranks = RankProcesses(size, environment)
        self._follow_ons = FollowOnReceiver(self._ranks.key)
        self._selector = selectors.DefaultSelector()
        self._relays: list[Relay] = []
        self._lost: dict[int, list[int]] = {}  # ranks that failed because they lost these others
        self._failed: list[int] = []  # ranks that failed before we stopped them, in order
        self._failed_at = 0.0
        self._stopped: list[int] = []
        self._signal: int | None = None
        self._kill_at = float("inf")

    def run(self, command: Sequence[str]) -> int:
        """Run the job to its end and return the exit code."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._selector)
            stack.enter_context(self._follow_ons.socket)
            stack.callback(self._ranks.close)
            wakeup = stack.enter_context(self._handling_signals())
            for source in (wakeup, self._follow_ons.socket):
                self._selector.register(source, selectors.EVENT_READ)
            for rank in range(self._ranks.size):
                if self._signal is None:
                    self._start(rank, command, stack)
            while self._ranks.running():
                self._step(wakeup)
            self._ranks.signal(signal.SIGKILL)  # whatever they left running
            for relay in self._relays:
                # Bounded, because a daemon that left the rank's session may write for ever.
                for _ in range(32):
                    if not relay.pump():
                        break
                relay.flush()
        return self._conclude()

    def _start(self, rank: int, command: Sequence[str], stack: contextlib.ExitStack) -> None:
        process = self._ranks.start(
            command,
            may_fork=True,
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        width = len(str(self._ranks.size - 1))
        prefix = f"[{rank:{width}}] ".encode() if self._prefix else b""
        for pipe, sink in ((process.stdout, self._out), (process.stderr, self._err)):
            assert pipe is not None
            relay = Relay(stack.enter_context(pipe).fileno(), sink, prefix)
            self._relays.append(relay)
            self._selector.register(relay.descriptor, selectors.EVENT_READ, relay)

    def _step(self, wakeup: int) -> None:
        woken = False
        for key, _ in self._selector.select(_TICK):
            if key.data is not None:
                key.data.pump()
                if key.data.ended:
                    self._selector.unregister(key.fd)
            else:
                woken = True
        if woken:
            with contextlib.suppress(BlockingIOError):
                os.read(wakeup, 4096)
            self._note_exits()
        for relay in self._relays:
            relay.show_prompt()
        now = time.monotonic()
        if self._failed and not self._stopped and not self._keep_going:
            grace = _CAUSE_GRACE if self._cause_is_running() else _ERROR_GRACE
            if now > self._failed_at + grace and self._signal is None:
                self._stopped = self._ranks.running()
                self._ranks.signal(signal.SIGTERM)
                self._kill_at = now + _KILL_GRACE
        if now > self._kill_at:
            self._ranks.signal(signal.SIGKILL)

    def _note_exits(self) -> None:
        exited = self._ranks.poll()
        self._lost |= self._follow_ons.read()  # second, because a rank reports before it exits
        for rank in exited:
            code = self._ranks.exit_codes[rank]
            stopped_by_us = self._stopped and code in (-signal.SIGTERM, -signal.SIGKILL)
            if code != 0 and not stopped_by_us:
                if not self._failed:
                    self._failed_at = time.monotonic()
                self._failed.append(rank)

    def _cause_is_running(self) -> bool:
        """A rank that raises leaves its communicator first, so others can exit before it does."""
        if any(rank not in self._lost for rank in self._failed):
            return False
        lost = {each for rank in self._failed for each in self._lost[rank]}
        return not lost.isdisjoint(self._ranks.running())

    def _conclude(self) -> int:
        if not self._failed:
            return (
                0 if len(self._ranks.exit_codes) == self._ranks.size else 128 + (self._signal or 0)
            )
        if self._signal is not None:
            self._say(f"stopped by {signal.Signals(self._signal).name}")
            return 128 + self._signal
        codes = self._ranks.exit_codes
        causes = [rank for rank in self._failed if rank not in self._lost]
        rank = (causes or self._failed)[0]
        text = f"rank {rank} {describe_exit(codes[rank])}"
        if not causes and self._lost[rank]:
            text += f" after it lost {name_ranks(self._lost[rank])}"
        if stopped := [each for each in self._stopped if each not in self._failed]:
            text += f"; stopped {name_ranks(stopped)}"
        self._say(text)
        return codes[rank] if codes[rank] > 0 else 128 - codes[rank]

    def _say(self, text: str) -> None:
        self._err.write(self, b"", f"pynccl run: {text}\n".encode())

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[int]:
        """Yields a descriptor that becomes readable on each signal, a rank's exit among them."""
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        previous = {signal.SIGCHLD: signal.signal(signal.SIGCHLD, lambda *_: None)}
        for number in _ENDING_SIGNALS + _OTHER_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                previous[number] = signal.signal(number, self._forward)
        previous_wakeup = signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        try:
            yield readable
        finally:
            signal.set_wakeup_fd(previous_wakeup)
            for number, handler in previous.items():
                signal.signal(number, handler)
            os.close(readable)
            os.close(writable)

    def _forward(self, number: int, frame: object) -> None:
        if number == signal.SIGTSTP:  # which a process with no terminal would ignore
            self._ranks.signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number == signal.SIGINT and self._signal is not None:  # the second Ctrl-C
            self._ranks.signal(signal.SIGKILL)
        else:
            self._ranks.signal(number)
            if number in _ENDING_SIGNALS and self._signal is None:
                self._signal = number
                self._kill_at = min(self._kill_at, time.monotonic() + _SIGNAL_GRACE)
