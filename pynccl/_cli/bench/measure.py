"""Timing and checking one call. Times are in microseconds."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import Communicator, Event
from ..._plans.dtypes import NDArray
from .collectives import gigabytes_per_second
from .flags import Settings
from .trial import Trial, Work

_OVER_RANKS: Sequence[Callable[..., Any]] = (lambda times, axis: times[0], np.mean, np.min, np.max)


def over_ranks(comm: Communicator, settings: Settings, times: Any) -> NDArray:
    """The ranks' times, combined as -a says."""
    everybody = comm.all_gather(np.asarray(times, np.float64))
    return np.asarray(_OVER_RANKS[settings.average](everybody, axis=0))


def count_wrong(
    comm: Communicator, settings: Settings, works: Sequence[Work], run: Callable[[], object]
) -> list[int | None]:
    """Each work's wrong elements on all ranks, in the first checked run that has any."""
    wrong: list[int | None] = [None] * len(works)
    for seed in range(1, settings.check + 1):
        for index, work in enumerate(works):  # different data, so that crossed messages show
            work.fill(seed * len(works) + index)
        run()
        mine = [work.wrong(seed * len(works) + index) for index, work in enumerate(works)]
        # Gathered and not reduced, because a reduction may be the very thing that is broken.
        wrong = comm.all_gather(np.array(mine, np.int64)).sum(axis=0).tolist()
        if any(wrong):
            break
    return wrong


def bandwidths(work: Work, microseconds: float) -> dict[str, float | None]:
    if work.bus_factor is None:
        return {"alg_bw": None, "bus_bw": None}
    algorithm = gigabytes_per_second(work.size, microseconds)
    return {"alg_bw": algorithm, "bus_bw": algorithm * work.bus_factor}


def measure(comm: Communicator, settings: Settings, trial: Trial) -> dict[str, Any]:
    """One half of a row: the time, both bandwidths and the number of wrong elements."""
    call, stream = trial.call, comm.stream

    def call_and_wait() -> None:
        call()
        if trial.arrays:
            stream.wait()

    def call_and_meet() -> None:
        call_and_wait()
        comm.barrier()

    def timed(step: Callable[[], object], times: int) -> float:
        if not trial.arrays:
            began = time.perf_counter()
            for _ in range(times):
                step()
            return (time.perf_counter() - began) * 1e6
        start, end = Event(timing=True), Event(timing=True)
        start.record(stream)
        for _ in range(times):
            step()
        return start.elapsed_ms(end.record(stream)) * 1e3

    trial.fill(0)
    timed(call, 1 + settings.warmup_iters)  # the first call connects, even with -w 0
    comm.barrier()
    if settings.blocking == 3:
        total = 0.0
        for _ in range(settings.iters):
            total += timed(call, 1)
            comm.barrier()
    else:
        waiting = call_and_wait if trial.arrays else call
        total = timed((call, call_and_meet, waiting)[settings.blocking], settings.iters)
    each = float(over_ranks(comm, settings, total / settings.iters))
    (wrong,) = count_wrong(comm, settings, [trial], call_and_wait)
    return {"time": each, **bandwidths(trial, each), "nwrong": wrong}
