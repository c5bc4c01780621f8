"""PYNCCL_TRACE: print what each call became, sum the calls up, or write a timeline."""

from __future__ import annotations

import fcntl
import os

from ..state import CommState
from .summary import Summary
from .timeline import OPENING, Timeline
from .tracer import Printer, Tracer


def tracer_from_environment(state: CommState, job: str) -> Tracer | None:
    """The tracer that PYNCCL_TRACE asks for. `job` is the same on ranks that share a timeline."""
    setting = wanted()
    if setting is None:
        return None
    if setting == "summary":
        return Summary(state)
    return Timeline(state, setting, job) if setting else Printer(state)


def wanted() -> str | None:
    """None for no tracing, "" for printing, "summary", or else the file's path."""
    setting = os.environ.get("PYNCCL_TRACE", "")
    if setting.lower() in ("", "0", "false", "no", "off"):
        return None
    if setting.lower() in ("1", "true", "yes", "on"):
        return ""
    if setting.lower() == "summary":
        return "summary"
    if not setting.endswith(".json"):
        raise ValueError(
            f"PYNCCL_TRACE is {setting!r}; set it to 1, to summary, or to a name ending in .json"
        )
    path = os.path.abspath(setting)
    if not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise ValueError(f"PYNCCL_TRACE is {setting!r}, which cannot be written; check its folder")
    if os.path.exists(path):
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if file.read(len(OPENING)) not in (b"", OPENING):
                raise ValueError(
                    f"PYNCCL_TRACE is {setting!r}, which exists and is not a trace; rename one"
                )
    return path
