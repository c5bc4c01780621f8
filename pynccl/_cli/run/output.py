"""Merging the ranks' output without cutting a line."""

from __future__ import annotations

import os
import select
import time

_LONGEST_LINE = 16 * 1024 * 1024  # more than this without a newline is passed on as it is
_PROMPT_DELAY = 0.2  # after this long a terminal is shown a line that has not ended


class Sink:
    """Our stdout or stderr, or both if they are the same file."""

    def __init__(self, descriptor: int) -> None:
        self.is_terminal = os.isatty(descriptor)
        self._descriptor = descriptor
        self._unfinished: object = None  # whose line was left without its newline

    def write(self, writer: object, prefix: bytes, data: bytes) -> None:
        ends_line = data.endswith(b"\n")
        if prefix:
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        if self._unfinished is not writer:
            data = (b"" if self._unfinished is None else b"\n") + prefix + data
        self._unfinished = None if ends_line else writer
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # another program made the shared descriptor non-blocking
                select.select([], [self._descriptor], [])


def open_sinks() -> tuple[Sink, Sink]:
    out = Sink(1)
    return out, out if os.path.sameopenfile(1, 2) else Sink(2)


class Relay:
    """Copies one pipe of one rank to a sink, a whole line at a time."""

    def __init__(self, descriptor: int, sink: Sink, prefix: bytes) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.ended = False
        self._sink = sink
        self._prefix = prefix
        self._held = bytearray()
        self._held_since = 0.0

    def pump(self) -> bool:
        """Pass on what has come, and say whether anything had."""
        try:
            data = os.read(self.descriptor, 1 << 16)
        except BlockingIOError:
            return False
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self.flush()
        if not self._held:
            self._held_since = time.monotonic()
        self._held += rest
        self.ended = not data
        if self.ended or len(self._held) > _LONGEST_LINE:
            self.flush()
        return bool(data)

    def show_prompt(self) -> None:
        """Someone may be waiting to see a question or a progress bar."""
        if self._sink.is_terminal and time.monotonic() - self._held_since > _PROMPT_DELAY:
            self.flush()

    def flush(self) -> None:
        if self._held:
            data, self._held = bytes(self._held), bytearray()
            self._sink.write(self, self._prefix, data)
