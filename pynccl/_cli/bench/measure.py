"""Timing and checking one call. Times are in microseconds."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import Communicator, Event, group
from ..._plans.dtypes import NDArray
from . import graphs
from .collectives import gigabytes_per_second
from .ranks import Rank
from .settings import Settings
from .trial import Trial, Work

Step = Callable[[], object]

_OVER_RANKS: Sequence[Callable[..., Any]] = (lambda times, axis: times[0], np.mean, np.min, np.max)


def over_ranks(job: Communicator, settings: Settings, times: Any) -> NDArray:
    """The ranks' times, combined as -a says."""
    everybody = job.all_gather(np.asarray(times, np.float64))
    return np.asarray(_OVER_RANKS[settings.average](everybody, axis=0))


def count_wrong(
    job: Communicator, settings: Settings, works: Sequence[Work], run: Step
) -> list[int | None]:
    """Each work's wrong elements on all ranks, in the first checked run that has any."""
    wrong: list[int | None] = [None] * len(works)
    for seed in range(1, settings.check + 1):
        for index, work in enumerate(works):  # different data, so that crossed messages show
            work.fill(seed * len(works) + index)
        run()
        mine = [work.wrong(seed * len(works) + index) for index, work in enumerate(works)]
        # Gathered and not reduced, because a reduction may be the very thing that is broken.
        wrong = job.all_gather(np.array(mine, np.int64)).sum(axis=0).tolist()
        if any(wrong):
            break
    return wrong


def bandwidths(work: Work, microseconds: float) -> dict[str, float | None]:
    if work.bus_factor is None:
        return {"alg_bw": None, "bus_bw": None}
    algorithm = gigabytes_per_second(work.size, microseconds)
    return {"alg_bw": algorithm, "bus_bw": algorithm * work.bus_factor}


def measure(rank: Rank, settings: Settings, trials: Sequence[Trial]) -> dict[str, Any]:
    """One half of a row: the time, both bandwidths and the number of wrong elements.

    An iteration makes the calls of all `trials`, in one group if -m asks for several.
    """
    part = _Part(rank, [trial.call for trial in trials], trials[0].arrays)

    def run(times: int, blocking: int = 0) -> float:
        return rank.team.lead(partial(_time_calls, times=times, blocking=blocking), part)

    for trial in trials:
        trial.fill(0)
    run(1 + settings.warmup_iters)  # the first call connects, even with -w 0
    with contextlib.ExitStack() as stack:
        refusal = None
        if settings.cudagraph:
            launches, refusal = _capture(part, [settings.iters, 1], stack)
        rank.job.barrier()
        if settings.cudagraph and refusal is None:
            total = _replay(rank, launches[0], settings.cudagraph) / settings.cudagraph
            once = partial(_replay, rank, launches[1], 1)
        else:
            total = run(settings.iters, settings.blocking)
            once = partial(run, 1)
        each = float(over_ranks(rank.job, settings, total / settings.iters / len(trials)))
        counts = count_wrong(rank.job, settings, trials, once)
    wrong = sum(count or 0 for count in counts) if settings.check else None
    half = {"time": each, **bandwidths(trials[0], each), "nwrong": wrong}
    return half if refusal is None else {**half, "not_captured": refusal}


class _Part(NamedTuple):
    """One rank's share of an iteration."""

    rank: Rank
    calls: list[Step]
    arrays: bool  # whether the calls run on its stream, and return at once


def _grouped(calls: Sequence[Step]) -> Step:
    if len(calls) == 1:
        return calls[0]

    def together() -> None:
        with group():
            for call in calls:
                call()

    return together


def _repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()


def _time_calls(parts: list[_Part], *, times: int, blocking: int) -> float:
    """Run that many iterations for these ranks, with the waits that -z asks for."""
    call = _grouped([call for part in parts for call in part.calls])
    meet = _grouped([part.rank.job.barrier for part in parts])
    streams = [part.rank.comm.stream for part in parts if part.arrays]

    def call_and_wait() -> None:
        call()
        for stream in streams:
            stream.wait()

    def call_and_meet() -> None:
        call_and_wait()
        meet()

    if blocking < 3:
        step = (call, call_and_meet, call_and_wait if streams else call)[blocking]
        return _timed(parts, step, times)
    total = 0.0
    for _ in range(times):
        total += _timed(parts, call, 1)
        meet()
    return total


def _timed(parts: list[_Part], step: Step, times: int, *, then: Step | None = None) -> float:
    """How long the slowest of these ranks takes for the steps. `then` is called but not timed."""
    if not parts[0].arrays:
        began = time.perf_counter()
        _repeat(step, times)
        return (time.perf_counter() - began) * 1e6
    streams = [part.rank.comm.stream for part in parts]
    starts = [Event(timing=True).record(stream) for stream in streams]
    _repeat(step, times)
    ends = [Event(timing=True).record(stream) for stream in streams]
    if then is not None:
        then()
    return max(start.elapsed_ms(end) for start, end in zip(starts, ends, strict=True)) * 1e3


def _capture(
    part: _Part, lengths: list[int], stack: contextlib.ExitStack
) -> tuple[list[Step], str | None]:
    """Launchers of graphs with these numbers of iterations, and why some rank has none, if so."""
    launches: list[Step] = []
    refusal = None
    try:
        for length in lengths:
            iterations = partial(_repeat, _grouped(part.calls), length)
            launches.append(stack.enter_context(graphs.captured(part.rank.comm.stream, iterations)))
    except ValueError as error:
        refusal = str(error)
    return launches, next(filter(None, part.rank.job.all_gather_object(refusal)), None)


def _replay(rank: Rank, launch: Step, times: int) -> float:
    def replay_all(parts: list[_Part]) -> float:
        def launch_all() -> None:
            for part in parts:
                part.calls[0]()

        # pynccl does not see replays. A barrier behind them gives their wait its deadline.
        barrier = _grouped([part.rank.comm.barrier for part in parts])
        return _timed(parts, launch_all, times, then=barrier)

    return rank.team.lead(replay_all, _Part(rank, [launch], arrays=True))
