"""What passes between `spawn` and its rank processes, over a private socket pair.

Both ends are this user's own program, so unlike the rendezvous this uses pickle.
"""

from __future__ import annotations

import os
import pickle
import sys
from dataclasses import dataclass
from typing import Any

# A rank imports the parent's script under this name, so that its main block does not run.
MAIN_ALIAS = "__pynccl_main__"


@dataclass(frozen=True)
class Script:
    """Where the parent's `__main__` came from."""

    path: str
    package: str | None

    @staticmethod
    def find() -> Script | None:
        main = sys.modules["__main__"]
        path = getattr(main, "__file__", None)
        if path is None or not os.path.isfile(path):  # a notebook, a prompt or `python -c`
            return None
        return Script(os.path.abspath(path), main.__package__)


@dataclass(frozen=True)
class SpawnRequest:
    call: bytes  # (fn, args), pickled apart so that a failure to load it can be reported
    options: dict[str, Any]
    argv: list[str]
    script: Script | None


@dataclass(frozen=True)
class SpawnError:
    """The reply of a rank that has raised. It describes the exception, and is not one itself."""

    exception: bytes | None  # None if it does not pickle
    summary: str
    traceback: str
    lost: list[int] | None  # the ranks whose loss caused it, if that is what did


def frame(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(8, "big") + data


def unframe(data: bytes | bytearray) -> Any:
    """The value at the start of `data`, or None while it is incomplete."""
    if len(data) < 8 or len(data) < 8 + int.from_bytes(data[:8], "big"):
        return None
    return pickle.loads(memoryview(data)[8:])
