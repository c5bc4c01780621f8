"""A user's file that defines `build(size)` or `build(size, nodes)`."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ...algorithms import Schedule, check
from ...algorithms._check import check_form
from ...algorithms._explain.costs import growth
from ...algorithms._explain.subject import Subject
from ...algorithms._outline import Ranks
from ...algorithms._simulate import Traffic, traffic_of

# The plot doubles the ranks until a schedule has this many sends and receives. The next might have
# four times as many, and checking it would keep the user waiting.
ENOUGH_ACTIONS = 100_000


class FileFailedError(Exception):
    """The user's code raised. The message is its traceback."""


class WrongBuildError(Exception):
    """The file has no `build`, or that builds something other than what was asked for."""


class OwnFile:
    """The file that --algorithm names. It is run once, and its `build` may be called often."""

    def __init__(self, path: str, *, nodes_given: bool) -> None:
        self._path, self._nodes_given = path, nodes_given
        self._module = ModuleType("__schedule__")
        self._module.__file__ = os.path.abspath(path)
        # A file's own test of its `build` must not keep the checker from saying what is wrong.
        self.failed_assertions: list[str] = []
        try:
            with self._as_script():
                code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
                exec(code, vars(self._module))
        except FileFailedError as failure:
            if not (
                isinstance(failure.__cause__, AssertionError) and "build" in vars(self._module)
            ):
                raise
            self.failed_assertions.append(str(failure))
        self._build: Any = vars(self._module).get("build")
        if not callable(self._build):
            raise WrongBuildError(f"{path!r} must define build(size), which returns a Schedule")

    @contextlib.contextmanager
    def _as_script(self) -> Iterator[None]:
        """Give the user's code the imports and `sys.argv` that `python FILE` would."""
        before = sys.path, sys.argv
        sys.path, sys.argv = [str(Path(self._path).resolve().parent), *sys.path], [self._path]
        sys.modules[self._module.__name__] = self._module  # dataclasses and pickle look it up
        try:
            yield
        except (Exception, SystemExit) as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
            raise FileFailedError("".join(report.format()).rstrip()) from error
        finally:
            sys.path, sys.argv = before

    def build(self, ranks: Ranks) -> Schedule:
        """What the file returns, unchecked. Without --nodes, its own default for `nodes` holds."""
        with self._as_script():
            nodes = inspect.signature(self._build).parameters.get("nodes")
            wanted = nodes is not None and (self._nodes_given or nodes.default is nodes.empty)
            schedule: Schedule = self._build(ranks.size, **{"nodes": ranks.nodes} if wanted else {})
        return schedule

    def traffic_elsewhere(self, subject: Subject) -> dict[Ranks, Traffic]:
        """The traffic on the plot's other clusters, wherever the file gives a right schedule."""
        found = {}
        for ranks in growth(subject.ranks):
            if ranks == subject.ranks:
                continue
            try:
                schedule = self.build(ranks)
            except FileFailedError:  # many algorithms suit only some sizes
                continue
            if check_form(schedule):
                continue
            asked = subject.collective, ranks.size
            if not check(schedule) and (schedule.collective, schedule.size) == asked:
                found[ranks] = traffic_of(schedule, ranks.nodes)
            if sum(map(len, schedule.steps)) > ENOUGH_ACTIONS:
                break
        return found
