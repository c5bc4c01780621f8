"""What a run leaves behind: the printed table, the JSON and the plot. Rank 0 writes them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ... import Error
from . import plot, table
from .settings import Settings
from .table import Row

_TOLERANCE = 0.9  # nccl-tests fails a run only below this share of NCCL_TESTS_MIN_BW


class Report:
    def __init__(self, settings: Settings, about: dict[str, Any], *, writes: bool) -> None:
        self._settings, self._about, self._writes = settings, about, writes
        self._rows: list[Row] = []  # only for the files, because -N 0 makes rows without end
        self._failures = 0  # measurements that had a wrong element
        self._bandwidth_sum = 0.0
        self._bandwidth_count = 0

    def say(self, lines: Iterable[str]) -> None:
        if self._writes:
            print("\n".join(lines), flush=True)

    def add(self, row: Row) -> None:
        parts = [part for part in row.values() if isinstance(part, dict)]
        self._failures += sum(1 for part in parts if part.get("nwrong"))
        self._bandwidth_sum += row["out_of_place"]["bus_bw"] + row["in_place"]["bus_bw"]
        self._bandwidth_count += 2
        if self._writes and (self._settings.json or self._settings.plot):
            self._rows.append(row)
        self.say(table.lines(self._settings, row))

    def finish(self) -> bool:
        """Print the last lines and draw the plot. Returns whether the run passed."""
        settings, least = self._settings, self._settings.min_bandwidth
        fast_enough = None if least is None else self._mean_bandwidth() >= _TOLERANCE * least
        self.say(table.footer(settings, self._failures, self._mean_bandwidth(), fast_enough))
        if self._writes and settings.plot:
            beside = f" beside {settings.pair}" if settings.pair else ""
            size = len(self._about["devices"])
            where = f"{size} {self._about['backend']} rank{'s' * (size > 1)}"
            with _writing(settings.plot):
                plot.draw(self._rows, f"{settings.collective}{beside} on {where}", settings.plot)
        return not self._failures and fast_enough is not False

    def write_json(self) -> None:
        path = self._settings.json
        if not (self._writes and path):
            return
        document = {
            **self._about,
            "config": dataclasses.asdict(self._settings),
            "results": self._rows,
            "out_of_bounds": {"count": self._failures, "okay": not self._failures},
            "average_bus_bandwidth": {"bandwidth": self._mean_bandwidth()},
        }
        with _writing(path), open(path, "w") as file:
            print(json.dumps(document, indent=1), file=file)

    def _mean_bandwidth(self) -> float:
        return self._bandwidth_sum / max(self._bandwidth_count, 1)


def why_not(settings: Settings) -> str | None:
    """Why the files could not be written at the end, if so."""
    if settings.plot is not None and (reason := plot.why_not(settings.plot)):
        return reason
    for path in (settings.json, settings.plot):
        if path is not None:
            existed = os.path.lexists(path)
            try:
                with _writing(path):
                    open(path, "a").close()
            except Error as error:
                return str(error)
            if not existed:
                os.remove(path)
    return None


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path!r}: {error.strerror}") from None
