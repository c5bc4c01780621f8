"""What Linux's /proc says about this machine and its processes."""

from __future__ import annotations

import os
from typing import NamedTuple


class ProcessStat(NamedTuple):
    state: str  # one letter, as `ps` shows it
    parent: int
    start_time: int  # tells the process from a later one with the same pid


def process_stat(pid: int) -> ProcessStat:
    """Raises FileNotFoundError or ProcessLookupError if there is no such process."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        # The fields follow the program's name, which may itself hold spaces and parentheses.
        fields = file.read().rpartition(b")")[2].split()
    return ProcessStat(fields[0].decode(), int(fields[1]), int(fields[19]))


def machine_id() -> str:
    """Equal for processes that can reach each other through a local socket. Empty if unknown.

    The host name does not say that: containers may share it, and nothing else.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""
