"""Call sites: the line of the user's program on which a call was made, as in "train.py:12"."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from types import FrameType

from .._plans.plan import serials

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_NAME = 100  # bytes of the file's name


def site_of(frame: FrameType) -> bytes | None:
    """`struct text` of src/glue/core.h, or None for a frame that only passes a call on."""
    path = frame.f_code.co_filename
    own = path.startswith(_PACKAGE) and not path.startswith(_PACKAGE + "_cli")
    return None if own or path == contextlib.__file__ else _site(path, frame.f_lineno)


@functools.lru_cache(4096)
def _site(path: str, line: int) -> bytes:
    name = "".join(each if each.isprintable() else "?" for each in os.path.basename(path))
    text = name.encode()[-_LONGEST_NAME:] + f":{line}".encode()
    return struct.pack("q119sx", next(serials), text)


def site_text(site: bytes | None) -> str | None:
    return None if site is None else site[8:].rstrip(b"\0").decode(errors="ignore")


def where_from(site: bytes | None) -> str:
    """What follows a call in a message: " at train.py:12", or nothing."""
    return f" at {text}" if (text := site_text(site)) else ""
