"""A table, at close, of the calls, bytes and time of each call site."""

from __future__ import annotations

import sys
from collections import defaultdict
from statistics import fmean
from typing import Any

from ..._glue import Task
from ..sites import site_text
from ..state import CommState
from .tracer import TimingTracer

_MOST_SITES = 40  # of each rank: those that took longest
_NOTABLE = 0.25  # of a site's time; a rank that differs from the rest by less is not named


class Summary(TimingTracer):
    def __init__(self, state: CommState) -> None:
        super().__init__(state)
        self._size = state.size
        # By site and name: calls, bytes, seconds, and the peer of a send or recv.
        self._totals: dict[tuple[str, str], list[Any]] = defaultdict(lambda: [0, 0, 0.0, None])

    def describe(self, task: Task) -> list[list[Any]]:
        rows = []
        for call in () if task.capturing else task.calls:
            plan = call.plan
            if not plan.leaf:
                row = self._totals[site_text(call.site) or "?", plan.signature.name]
                row[0] += not plan.hidden
                row[1] += max(plan.in_bytes * plan.reads, plan.out_bytes * plan.writes) * (
                    not plan.signature.internal
                )
                row[3] = plan.signature.peer if plan.transfer else row[3]
                rows.append(row)
        return rows

    def add(self, description: Any, track: int, began: float, seconds: float) -> None:
        for row in description:  # the calls of a group share its time
            row[2] += seconds / len(description)

    def summary(self) -> Any:
        self.settle(0.25)
        longest = sorted(self._totals.items(), key=lambda item: -item[1][2])[:_MOST_SITES]
        return [[*key, *row] for key, row in longest]

    def report(self, summaries: dict[int, Any] | None) -> None:
        if not summaries:
            return
        sites: dict[tuple[str, str], dict[int, list[Any]]] = defaultdict(dict)
        for rank, rows in summaries.items():
            for site, name, *row in rows:
                sites[site, name][rank] = row
        lines = [("site", "call", "calls", "bytes", "seconds", "waited for")]
        for key, ranks in sorted(sites.items(), key=lambda item: -_most(item[1], 2)):
            counts = (f"{_most(ranks, column):,}" for column in (0, 1))
            lines.append((*key, *counts, f"{_most(ranks, 2):.4f}", self._culprit(ranks)))  # type: ignore[arg-type]
        widths = [max(len(line[column]) for line in lines) for column in range(5)]
        title = self.names.title or "the job"
        text = [f"Summary of {title}, from {len(summaries)} of its {self._size} ranks"] + [
            "{:<{}}  {:<{}}  {:>{}}  {:>{}}  {:>{}}  {}".format(
                *(each for pair in zip(line, widths, strict=False) for each in pair), line[-1]
            ).rstrip()
            for line in lines[: 1 + _MOST_SITES]
        ]
        sys.stderr.write("".join(f"[pynccl {self.rank}] {line}\n" for line in text))

    def _culprit(self, ranks: dict[int, list[Any]]) -> str:
        """The rank that comes last does not wait, so it spends the least time in the call."""
        seconds = {rank: row[2] for rank, row in ranks.items()}
        last = min(seconds, key=seconds.__getitem__)
        if len(ranks) == 1:
            return "" if ranks[last][3] is None else self.names([ranks[last][3]])
        lead = fmean(each for rank, each in seconds.items() if rank != last) - seconds[last]
        notable = lead > max(1e-3, _NOTABLE * max(seconds.values()))
        return f"{self.names([last])}, {lead:.4f} s" if notable else ""


def _most(ranks: dict[int, list[Any]], column: int) -> Any:
    return max(row[column] for row in ranks.values())
