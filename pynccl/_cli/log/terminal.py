"""Undoing what terminals and web pages do to a log's lines: colours, links and wrapping."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable, Iterator

from .known import topic_of_warning
from .programs import may_matter
from .reader import MAX_LINE, Line

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,400}(?:\x07|\x1b\\))")
_LINK = re.compile(r"\[([^\[\]]{1,200})\]\(https?://[^()\s]{1,300}\)")
_WIDTHS = range(40, 400)
_BRACKETS = ("(", ")"), ("[", "]")
_MOST_TRIED = 12  # of a block's line ends, and of blocks in a file that shows no wrapping
# How a line starts that is not the rest of another
_START = re.compile(
    r".{0,50}?(?:\[rank\d+\]:|:\d+:\d+ \[\d+\] |\d\d:\d\d:\d\d|(?<!\S)\[[EW] )"
    r"|\s*(?:[\w.]+Error: |Traceback|Last error|what\(\)|\[PG |NCCL version)"
)
_BEFORE_TEXT = re.compile(r"NCCL (?:INFO|WARN) |pp:\d+\] |Error: ")
_NO_DIGITS = str.maketrans("", "", "0123456789abcdef")


def plain_lines(blocks: Iterable[list[Line]]) -> Iterator[Line]:
    """The lines as they were printed, but with single spaces."""
    held: Line | None = None
    width, at_words, last, tries = 0, False, "", _MOST_TRIED
    for block in blocks:
        texts = [_visible(text) for _, text in block]
        if tries and (not width or max(map(len, texts), default=0) > width):
            width, at_words = _wrapping(texts)
            tries -= not width and len(texts) > 0
        for (position, _), text in zip(block, texts, strict=True):
            goes_on = width and _is_full(last, text, width, at_words)
            if (
                goes_on
                and held
                and len(held[1]) < MAX_LINE
                and not (_BEFORE_TEXT.search(held[1]) and _starts(held[1], text))
            ):
                held = held[0], held[1] + " " * (at_words or len(last) < width) + text
            else:
                if held:
                    yield held[0], " ".join(held[1].split())
                held = position, text
            last = text
    if held:
        yield held[0], " ".join(held[1].split())


def _visible(line: str) -> str:
    if "\x1b" in line:
        line = _ESCAPE.sub("", line)
    if "&gt;" in line or "&#" in line:
        line = html.unescape(line[:4096])
    return (_LINK.sub(r"\1", line) if "](http" in line else line).rstrip()


def _starts(before: str, line: str) -> bool:
    has_text = _BEFORE_TEXT.search(before)
    return bool(_START.match(line) or (has_text and line.startswith(("NCCL INFO", "NCCL WARN"))))


def _is_full(line: str, after: str, width: int, at_words: bool) -> bool:
    """Whether the start of the next line had no room. A space at the end has been stripped."""
    needed = len(after.partition(" ")[0]) if at_words else 1
    return width - needed <= len(line) <= width and bool(after)


def _wrapping(lines: list[str]) -> tuple[int, bool]:
    """The width at which the lines were wrapped (0 if they were not), and whether between words."""
    pairs = {(len(a), a[-16:].translate(_NO_DIGITS)): (a, b) for a, b in itertools.pairwise(lines)}
    ends = [(a, b) for a, b in pairs.values() if b and not _starts(a, b)]
    hinted = [(a, b) for a, b in ends if may_matter(a + b)]
    # A line that is longer than the width may have been edited, or pasted from elsewhere.
    widths, widest = sorted({len(a) for a, _ in hinted})[-3:], max(map(len, lines), default=0)
    for width in sorted({*widths, widest}.intersection(_WIDTHS), reverse=True):
        full = [(a, b) for a, b in hinted if _is_full(a, b, width, width >= widths[-1])]
        cuts = [(a, b) for a, b in full[:_MOST_TRIED] if _is_cut(a, b) or _is_cut(a + " ", b)]
        # Lines that end differently are seldom both the longest by chance.
        if cuts or (full and width == widest and sum(len(a) == width for a, _ in ends) > 1):
            lost_space = any(len(a) == width and not _is_cut(a, b) for a, b in cuts)
            return width, lost_space or any(len(a) < width - 1 for a, _ in cuts)
    return 0, False


def _is_cut(start: str, rest: str) -> bool:
    """Whether a bracket, a header or a known message runs from one line into the next."""
    if any(start.count(a) > start.count(b) and rest.count(b) > rest.count(a) for a, b in _BRACKETS):
        return True
    if start.endswith("NCCL WARN") or (start.count("`") % 2 and rest.count("`") % 2):
        return True
    head, tail = start.replace(" ", ""), rest.replace(" ", "")
    if any(mark in head + tail and mark not in head for mark in ("NCCLWARN", "WorkNCCL(")):
        return bool(_START.match(start))
    goes_on = "NCCL WARN " in start and rest[0].islower()
    start = _BEFORE_TEXT.split(start, maxsplit=1)[-1]
    alone = None, topic_of_warning(start), None if goes_on else topic_of_warning(rest)
    return topic_of_warning(start + rest) not in alone
