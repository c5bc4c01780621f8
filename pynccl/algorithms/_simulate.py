"""Predicts a schedule's time from the bytes that each of its steps puts on each link."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ._check import check_actions, check_deadlock, refuse
from ._outline import Numbers, Ranks
from ._replay import Replay
from ._schedule import Recv, Schedule, Send, Step, chunks_per_buffer, node_count, require_schedule


def _require_real(call: str, name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{call}: {name} must be a number, not {value!r}")


@dataclass(frozen=True)
class Link:
    """A connection: `latency` in seconds, and `bandwidth` in bytes a second in each direction."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        _require_real("Link", "latency", self.latency)
        _require_real("Link", "bandwidth", self.bandwidth)
        if not 0 <= self.latency < math.inf:
            raise ValueError(f"Link: latency must be finite and not negative, not {self.latency}")
        if not self.bandwidth > 0:
            raise ValueError(f"Link: bandwidth must be above 0, not {self.bandwidth}")


# The latencies are those that NCCL's tuner assumes for a hop of a ring with the Simple protocol.
NVLINK = Link(3.4e-6, 240e9)
NETWORK = Link(14e-6, 24e9)  # about one network card of 200 Gb/s


@dataclass(frozen=True)
class Simulation:
    """What `simulate` predicts.

    `seconds` is the sum of `step_seconds`. `bytes_inside` and `bytes_between` add up what all
    ranks send to ranks of their own node, and to ranks of other nodes.
    """

    seconds: float
    bytes_inside: float
    bytes_between: float
    step_seconds: tuple[float, ...]


@dataclass(frozen=True)
class Traffic:
    """The load that a schedule puts on the links, counted in chunks, so it suits any buffer."""

    per_buffer: int  # the chunks that make one buffer
    sent: Numbers  # by each rank
    crossing: int  # from one node to another, in all
    busiest_inside: Numbers  # in each step, through the fullest direction of any rank's link
    busiest_between: Numbers  # the same for the nodes' links

    def timed(self, nbytes: float, inside: Link, between: Link) -> Simulation:
        """The outcome for a buffer of `nbytes`."""
        chunk_bytes = nbytes / self.per_buffer

        def seconds(link: Link, chunks: Numbers) -> NDArray[np.float64]:
            busy = float(link.latency) + chunks * chunk_bytes / float(link.bandwidth)
            return np.where(chunks > 0, busy, 0.0)

        steps = np.maximum(
            seconds(inside, self.busiest_inside), seconds(between, self.busiest_between)
        ).tolist()
        staying = int(self.sent.sum()) - self.crossing
        return Simulation(
            math.fsum(steps),
            staying * nbytes / self.per_buffer,
            self.crossing * nbytes / self.per_buffer,
            tuple(steps),
        )


def simulate(
    schedule: Schedule,
    nbytes: float,
    *,
    nodes: int = 1,
    inside: Link | None = None,
    between: Link | None = None,
) -> Simulation:
    """Predict the time of `schedule` for a buffer of `nbytes`, cut into equal chunks.

    The ranks fill `nodes` machines in order, equally many on each, whatever the schedule was made
    for. Each rank has one `inside` link for what it exchanges within its node (by default 3.4 µs
    and 240 GB/s), and each node has one `between` link for the rest (14 µs and 24 GB/s). Both are
    full duplex. A step takes as long as its slowest link: the latency, plus the bytes through the
    link over its bandwidth.

    A schedule that could not run to its end raises ValueError. Whether it computes the right
    result is left to `check`. Nothing is sent, so no communicator is needed.
    """
    require_schedule("simulate", schedule)
    _require_real("simulate", "nbytes", nbytes)
    if not 0 <= nbytes <= 2**63:
        raise ValueError(f"simulate: nbytes must be from 0 to 2**63, not {nbytes}")
    for name, link in (("inside", inside), ("between", between)):
        if not isinstance(link, Link | None):
            raise TypeError(f"simulate: {name} must be a Link(latency, bandwidth), not {link!r}")
    traffic = traffic_of(schedule, nodes)
    return traffic.timed(float(nbytes), inside or NVLINK, between or NETWORK)


def traffic_of(schedule: Schedule, nodes: int) -> Traffic:
    """The traffic of any schedule. Raises ValueError if it could not run to its end."""
    refuse("simulate: the schedule cannot run", check_actions(schedule))
    ranks = Ranks(int(schedule.size), node_count("simulate", nodes, schedule.size))
    ends = (np.array(pairs, int).reshape(-1, 2).T for pairs in _transfers(schedule))
    per_buffer = chunks_per_buffer(schedule.collective, schedule.size, schedule.chunks)
    return count_traffic(((source, dest) for source, dest in ends), ranks, per_buffer)


def count_traffic(
    steps: Iterable[tuple[Numbers, Numbers]], ranks: Ranks, per_buffer: int
) -> Traffic:
    """The traffic of steps that each give the source and the destination of every chunk sent."""

    def busiest(leaving: Numbers, arriving: Numbers) -> int:
        return int(max(np.bincount(ends).max(initial=0) for ends in (leaving, arriving)))

    sent, crossing, inside, between = np.zeros(ranks.size, int), 0, [], []
    for source, dest in steps:
        source_node, dest_node = source // ranks.per_node, dest // ranks.per_node
        crosses = source_node != dest_node
        sent += np.bincount(source, minlength=ranks.size)
        crossing += int(np.count_nonzero(crosses))
        inside.append(busiest(source[~crosses], dest[~crosses]))
        between.append(busiest(source_node[crosses], dest_node[crosses]))
    return Traffic(per_buffer, sent, crossing, np.array(inside, int), np.array(between, int))


def _transfers(schedule: Schedule) -> Iterator[list[tuple[int, int]]]:
    """For each step, the (source, dest) of every chunk that travels in it."""

    def sends(step: Step) -> list[tuple[int, int]]:
        return sorted((each.rank, each.peer) for each in step if isinstance(each, Send))

    def recvs(step: Step) -> list[tuple[int, int]]:
        return sorted((each.peer, each.rank) for each in step if isinstance(each, Recv))

    if all(sends(step) == recvs(step) for step in schedule.steps):
        return map(sends, schedule.steps)

    # Some send is listed in another step than its receive. Only a dry run shows when they meet.
    replay = Replay(schedule)
    rounds = [[(each.source, each.dest) for each in messages] for messages, _ in replay.rounds()]
    refuse("simulate: the schedule cannot run", check_deadlock(replay))
    while len(rounds) > len(schedule.steps) and not rounds[-1]:
        rounds.pop()
    return iter(rounds)
