"""A collective beside a second one, or beside computation, each on a stream of its own."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ... import Communicator, Event, Stream
from .buffers import allocate
from .collectives import COLLECTIVES
from .measure import bandwidths, count_wrong, over_ranks
from .ranks import Rank
from .settings import Settings
from .trial import Matmul, Request, Trial, Work

_MATMUL_BYTES = 1 << 20


def overlap(first: float, second: float, both: float) -> float:
    """The time saved by running them together, as a share of the shorter one's."""
    shorter = min(first, second)
    return (first + second - both) / shorter if shorter > 0 else 0.0


class Pair:
    def __init__(self, rank: Rank, settings: Settings) -> None:
        comm = rank.comm
        self._job, self._comm, self._settings = rank.job, comm, settings
        # One communicator runs its calls in order, so overlap takes a second.
        second = comm.split(comm.rank if settings.pair == "compute" else 0)
        assert second is not None
        self.second = second
        priorities = (settings.priority, settings.pair_priority)
        self._streams = [Stream(comm.device, priority=each or 0) for each in priorities]

    def measure(self, request: Request) -> dict[str, Any]:
        """The fields that a paired row has beyond the usual ones."""
        job, settings = self._job, self._settings
        works = [self._trial(self._comm, request, 0), self._partner(request)]
        for index, work in enumerate(works):
            work.fill(index)
            self._time(works, index)  # connecting blocks, so each does that alone
        rounds = []
        for _ in range(settings.warmup_iters + settings.iters):
            alone = self._time(works, 0) + self._time(works, 1)
            together = self._time(works, 0, 1)
            rounds.append([*alone, *together, max(together)])
        times = over_ranks(job, settings, rounds[settings.warmup_iters :])
        p50, p95 = np.percentile(times, [50, 95], axis=0).tolist()
        wrong: list[int | None] = []
        for index, work in enumerate(works):
            wrong += count_wrong(job, settings, [work], partial(self._time, works, index))
        wrong += count_wrong(job, settings, works, partial(self._time, works, 0, 1))
        fields: dict[str, Any] = {
            "pair": works[1].name,
            "pair_size": works[1].size,
            "pair_count": works[1].count,
            "priority": self._streams[0].priority,
            "pair_priority": self._streams[1].priority,
        }
        for column, name in enumerate(("alone", "pair_alone", "together", "pair_together")):
            rates = bandwidths(works[column % 2], p50[column])
            fields[name] = {"p50": p50[column], "p95": p95[column], **rates}
            fields[name]["nwrong"] = wrong[column]
        fields["both"] = {"p50": p50[4], "p95": p95[4]}
        return {**fields, "overlap": overlap(p50[0], p50[1], p50[4])}

    def _trial(self, comm: Communicator, request: Request, index: int) -> Trial:
        prepared, stream = self._settings.prepared, self._streams[index]
        x, out = (allocate(comm, request.nbytes, arrays=True) for _ in range(2))
        return Trial(comm, request, (x, out), prepared=prepared, stream=stream)

    def _partner(self, request: Request) -> Work:
        name, size = self._settings.pair, self._settings.pair_size
        if name == "matmul":
            return Matmul(_MATMUL_BYTES if size is None else size)
        if size is not None:
            request = request._replace(nbytes=size)
        if name != "compute":
            return self._trial(self.second, request._replace(collective=COLLECTIVES[str(name)]), 1)
        # On one rank, a premultiplied sum is y = scale * x: a kernel that needs no other library.
        scaling = Request(COLLECTIVES["all_reduce"], request.nbytes, np.dtype("f4"), "mulsum", 0)
        trial = self._trial(self.second, scaling, 1)
        trial.name, trial.bus_factor = "compute", None
        return trial

    def _time(self, works: list[Work], *which: int) -> list[float]:
        """Start these works at once, and return the microseconds until each ended."""
        streams = [self._streams[index] for index in which]
        self._job.barrier()
        start = Event(timing=True).record(streams[0])
        for stream in streams[1:]:
            stream.wait_for(start)
        ends = []
        for index, stream in zip(which, streams, strict=True):
            works[index].call()
            ends.append(Event(timing=True).record(stream))
        return [start.elapsed_ms(end) * 1e3 for end in ends]
