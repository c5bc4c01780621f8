"""What /proc says about the processes above this one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._system import process_stat

_SHELLS = {b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish"}


class Origin(NamedTuple):
    """The process that set some variables."""

    generation: int  # 0 for the parent
    process: str  # a name that is never reused; empty if it is out of sight


class _Ancestor(NamedTuple):
    pid: int
    start_time: int


def origin(variables: Mapping[str, str]) -> Origin:
    """The nearest ancestor that did not itself start with these values.

    Variables are inherited, so the environment alone cannot say which of two launchers is the
    inner one.
    """
    ours = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    generation = 0
    for generation, (pid, start_time) in enumerate(_ancestors()):
        if not ours <= set(_words(pid, "environ")):
            return Origin(generation, f"{pid}@{start_time}")
    return Origin(generation + 1, "")


def has_interactive_shell(generations: int) -> bool:
    """Whether one of the nearest ancestors is a shell that was given no script or command."""
    for _, (pid, _) in zip(range(generations), _ancestors(), strict=False):
        program, *arguments = _words(pid, "cmdline") or [b""]
        # A login shell's name begins with a dash. A command, as after -c, does not.
        is_shell = os.path.basename(program).lstrip(b"-") in _SHELLS
        if is_shell and all(each.startswith(b"-") for each in arguments):
            return True
    return False


def _ancestors() -> Iterator[_Ancestor]:
    pid = os.getppid()
    while pid > 0:
        try:
            stat = process_stat(pid)
        except OSError:
            return
        yield _Ancestor(pid, stat.start_time)
        pid = stat.parent


def _words(pid: int, name: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return [word for word in file.read().split(b"\0") if word]
    except OSError:  # another user's process, such as slurmstepd
        return []
