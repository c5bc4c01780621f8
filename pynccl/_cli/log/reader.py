"""From a file, however it is compressed or encoded, to the lines that are worth parsing."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import webencodings

from .exports import cut_json
from .wording import plural

MAX_LINE = 65536  # characters; NCCL's own lines stop near 1024

_CHUNK = 16384  # less than MAX_LINE, so only a line that spans chunks needs measuring
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "it is packed; use `zstd -dc FILE | pynccl log`",
    b"PK\x03\x04": "it is packed; use `unzip -p FILE | pynccl log`",
    b"\x80\x02}": "it is a pickle; for flight recorder dumps, pass the output of torchfrtrace",
}


class Position(NamedTuple):
    """Where a line is. Ask for its `line` only when the whole file has been read."""

    source: Source
    newlines: int  # before it
    returns: int  # carriage returns before it, counted up to the first newline

    @property
    def line(self) -> int:
        """As `grep -n` counts, unless the file's lines end in carriage returns alone."""
        return 1 + (self.newlines if self.source.has_newlines else self.returns)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"


Line = tuple[Position, str]


def files_in(folder: str) -> Iterator[str]:
    """The regular files at any depth, but for hidden ones."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from (str(path) for path in paths if os.path.isfile(path))


class Source:
    """One input, and what reading it showed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else path
        self.messages = 0
        self.problems: list[str] = []
        self.has_newlines = False  # between its lines: one at the very end does not count

    def blocks(self, is_wanted: Callable[[str], object]) -> Iterator[list[Line]]:
        """The lines of the first chunk, of each that `is_wanted` accepts, and of the one after.

        A carriage return ends a line too, since a progress bar may write for hours with no newline.
        """
        newlines, returns, unfinished, skipping = 0, 0, "", False
        skipped, first_skipped, wanted = 0, None, True
        for text in itertools.chain(self._texts(), ["\n"]):
            end = min((at for at in (text.find("\n"), text.find("\r")) if at >= 0), default=None)
            if not self.has_newlines:
                later = text if newlines else text.partition("\n")[2]
                self.has_newlines = bool(later.strip())
            if not skipping and len(unfinished) + len(text[:end]) > MAX_LINE:
                done, rest = cut_json(unfinished + text[:end])
                if done and len(rest) <= MAX_LINE:
                    yield [(Position(self, newlines, returns), done)]
                    unfinished, text = rest, text[len(text[:end]) :]
                else:
                    unfinished, skipping, skipped = "", True, skipped + 1
                    first_skipped = first_skipped or Position(self, newlines, returns)
            if skipping:
                if end is None:
                    continue
                text, skipping = text[end:], False
            text = unfinished + text
            last = max(text.rfind("\n"), text.rfind("\r")) + 1
            text, unfinished = text[:last], text[last:]
            follows, wanted = wanted, bool(is_wanted(text))
            if follows or wanted:
                yield [
                    (Position(self, above, before), piece)
                    for above, line in enumerate(text.split("\n"), newlines)
                    for before, piece in enumerate(line.split("\r"), returns)
                    if piece
                ]
            if not newlines:
                returns += text.count("\r")
            newlines += text.count("\n")
        if first_skipped:
            lines = f"{plural(skipped, 'line')} longer than {MAX_LINE} characters"
            self.problems.append(f"skipped {lines}, first at line {first_skipped.line}")

    def _texts(self) -> Iterator[str]:
        texts, _ = webencodings.iter_decode(self._chunks(), "utf-8", errors="replace")
        # A log that was truncated or shared while it was being written has runs of NULs.
        return (text.replace("\0", "") for text in texts)

    def _chunks(self) -> Iterator[bytes]:
        with contextlib.ExitStack() as stack:
            if self.path == "-":
                stream = cast(io.BufferedReader, sys.stdin.buffer)
            else:
                stream = stack.enter_context(open(self.path, "rb"))
            start = stream.peek(8)
            for magic, remedy in _UNSUPPORTED.items():
                if start.startswith(magic):
                    raise OSError(remedy)
            codec = next((name for key, name in _COMPRESSED.items() if start.startswith(key)), None)
            if codec is None:
                yield from iter(lambda: stream.read(_CHUNK), b"")
                return
            unpacked = stack.enter_context(importlib.import_module(codec).open(stream))
            try:
                yield from iter(lambda: unpacked.read1(_CHUNK), b"")
            except Exception as error:  # each codec has exceptions of its own
                self.problems.append(f"read only up to where its {codec} data breaks ({error})")
