"""From a file, however it is compressed or encoded, to the lines that mention NCCL."""

from __future__ import annotations

import codecs
import contextlib
import importlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import cast

MAX_LINE = 65536  # characters; NCCL's own lines stop near 1024

# No chunk is longer than a line may be, so only a line that spans chunks needs measuring.
_CHUNK = MAX_LINE
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstd -dc", b"PK\x03\x04": "unzip -p"}
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it is tried first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source:
    """One input, and what reading it showed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == "-" else path
        self.messages = 0
        self.problems: list[str] = []

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that holds "NCCL", with its number as `grep -n` counts.

        A carriage return ends a line too, since a progress bar may write for hours with no newline.
        """
        number, unfinished, skipping = 1, "", False
        skipped, first_skipped = 0, 0
        for text in itertools.chain(self._texts(), ["\n"]):
            end = min((at for at in (text.find("\n"), text.find("\r")) if at >= 0), default=None)
            if not skipping and len(unfinished) + len(text[:end]) > MAX_LINE:
                unfinished, skipping = "", True
                skipped, first_skipped = skipped + 1, first_skipped or number
            if skipping:
                if end is None:
                    continue
                text, skipping = text[end:], False
            text = unfinished + text
            last = max(text.rfind("\n"), text.rfind("\r")) + 1
            text, unfinished = text[:last], text[last:]
            if "NCCL" in text:
                for at, line in enumerate(text.split("\n"), number):
                    if "NCCL" in line:
                        for piece in line.split("\r"):
                            yield at, piece
            number += text.count("\n")
        if skipped:
            self.problems.append(
                f"skipped {skipped} line{'s' * (skipped > 1)} longer than {MAX_LINE} characters, "
                f"first at line {first_skipped}"
            )

    def _texts(self) -> Iterator[str]:
        chunks = self._chunks()
        first = next(chunks, b"")
        encoding = next((name for mark, name in _MARKS.items() if first.startswith(mark)), None)
        decoder = codecs.getincrementaldecoder(encoding or "utf-8-sig")(errors="replace")
        for chunk in itertools.chain([first], chunks):
            # Dropping NULs also reads UTF-16 that has no mark, or was appended to a UTF-8 file.
            yield decoder.decode(chunk).replace("\0", "")

    def _chunks(self) -> Iterator[bytes]:
        with contextlib.ExitStack() as stack:
            if self.path == "-":
                stream = cast(io.BufferedReader, sys.stdin.buffer)
            else:
                stream = stack.enter_context(open(self.path, "rb"))
            start = stream.peek(8)
            for magic, command in _UNSUPPORTED.items():
                if start.startswith(magic):
                    raise OSError(f"it is packed; use `{command} FILE | pynccl log`")
            codec = next((name for key, name in _COMPRESSED.items() if start.startswith(key)), None)
            if codec is None:
                yield from iter(lambda: stream.read(_CHUNK), b"")
                return
            unpacked = stack.enter_context(importlib.import_module(codec).open(stream))
            try:
                yield from iter(lambda: unpacked.read1(_CHUNK), b"")
            except Exception as error:  # each codec has exceptions of its own
                self.problems.append(f"read only up to where its {codec} data breaks ({error})")
