"""A user's file that defines `build(size)` or `build(size, nodes)`."""

from __future__ import annotations

import argparse
import inspect
import runpy
from pathlib import Path
from typing import Any

from ...algorithms import Schedule, check
from ...algorithms._explain.costs import growth
from ...algorithms._explain.subject import Subject
from ...algorithms._outline import Ranks
from ...algorithms._simulate import Traffic, traffic_of

# The plot doubles the ranks until a schedule has this many sends and receives. The next might have
# four times as many, and checking it would keep the user waiting.
ENOUGH_ACTIONS = 100_000


class OwnFile:
    """The file that --algorithm names. It is run once, and its `build` may be called often."""

    def __init__(self, args: argparse.Namespace) -> None:
        if not Path(args.algorithm).is_file():
            args.parser.error(f"--algorithm: there is no file {args.algorithm!r}")
        # An exception in the file keeps its traceback, which is what its author needs.
        build: Any = runpy.run_path(args.algorithm).get("build")
        if not callable(build):
            args.parser.error(
                f"{args.algorithm!r} must define build(size), which returns a Schedule"
            )
        self._build = build
        self._nodes = inspect.signature(build).parameters.get("nodes")
        self._nodes_given = args.nodes is not None

    def build(self, ranks: Ranks) -> Schedule:
        """What the file returns, unchecked. Without --nodes, its own default for `nodes` holds."""
        nodes = self._nodes
        wants_nodes = nodes is not None and (self._nodes_given or nodes.default is nodes.empty)
        schedule: Schedule = (
            self._build(ranks.size, nodes=ranks.nodes) if wants_nodes else self._build(ranks.size)
        )
        return schedule

    def traffic_elsewhere(self, subject: Subject) -> dict[Ranks, Traffic]:
        """The traffic on the plot's other clusters, wherever the file gives a right schedule."""
        found = {}
        for ranks in growth(subject.ranks):
            if ranks == subject.ranks:
                continue
            try:
                schedule = self.build(ranks)
                actions = sum(map(len, schedule.steps))
            except (Exception, SystemExit):  # many algorithms suit only some sizes
                continue
            asked = subject.collective, ranks.size
            if not check(schedule) and (schedule.collective, schedule.size) == asked:
                found[ranks] = traffic_of(schedule, ranks.nodes)
            if actions > ENOUGH_ACTIONS:
                break
        return found
