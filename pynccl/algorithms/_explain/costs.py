"""What a schedule costs in steps, bytes and simulated time, beside the built-in algorithms."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._algorithms import ALGORITHMS
from .._builders import outline
from .._outline import Ranks
from .._schedule import chunks_per_buffer
from .._simulate import Link, Traffic, count_traffic
from .._words import count, name_seconds
from . import model
from .subject import Subject

MOST_RANKS_SIMULATED = 1024
MOST_CHANNELS_SIMULATED = 8
SIZES_TABLED = (1 << 10, 1 << 20, 1 << 30)


class TimeRow(NamedTuple):
    """One algorithm in the table of times. `times` and `fastest` go by `SIZES_TABLED`."""

    name: str
    steps: str
    crossing: str
    times: list[str]
    fastest: list[bool]


def costs(subject: Subject, traffic: Traffic) -> list[tuple[str, str, str]]:
    """What the schedule costs, as (name, value, meaning)."""
    least, most, whole = int(traffic.sent.min()), int(traffic.sent.max()), traffic.per_buffer
    shares = " to ".join(f"{chunks / whole:.4g}" for chunks in sorted({least, most}))
    chunks = count(most, "chunk") if least == most else f"{least} to {most} chunks"
    rows = [
        ("Steps", str(len(traffic.busiest_inside)), "each waits for a link's latency"),
        ("Bytes per rank", f"{shares} x buffer", f"a rank sends {chunks}; a buffer has {whole}"),
    ]
    if subject.ranks.nodes > 1:
        meaning = f"{traffic.crossing} of the {count(int(traffic.sent.sum()), 'chunk')} sent cross"
        rows.append(("Bytes between nodes", f"{traffic.crossing / whole:.4g} x buffer", meaning))
    return [*rows, bus_factor_row(subject)]


def bus_factor_row(subject: Subject) -> tuple[str, str, str]:
    """The row of `costs` that needs no schedule."""
    collective = subject.collective
    formula = {"all_reduce": "2(n-1)/n", "broadcast": "1", "reduce": "1"}.get(collective, "(n-1)/n")
    meaning = f"bus bandwidth = buffer / time x {formula}"
    return "Bus factor", f"{model.bus_factor(collective, subject.ranks.size):.4g}", meaning


def built_in_traffic(subject: Subject, algorithm: str, ranks: Ranks) -> Traffic:
    """The traffic of a built-in algorithm for the subject's collective, without a `Schedule`."""
    return _outline_traffic(subject.collective, algorithm, ranks, subject.channels)


@functools.lru_cache(maxsize=256)  # a notebook draws the same curves for every schedule
def _outline_traffic(collective: str, algorithm: str, ranks: Ranks, channels: int) -> Traffic:
    chunks, steps = outline(collective, algorithm, ranks, channels)
    ends = (
        (np.concatenate([m.source for m in moves]), np.concatenate([m.dest for m in moves]))
        for moves in steps
    )
    return count_traffic(ends, ranks, chunks_per_buffer(collective, ranks.size, chunks))


def rivals(subject: Subject) -> list[str]:
    """The other built-in algorithms. Unless nodes group the ranks, hierarchical is a ring."""
    left_out = [subject.algorithm, *([] if subject.grouped else ["hierarchical"])]
    return [name for name in ALGORITHMS[subject.collective] if name not in left_out]


def seconds(subject: Subject, traffic: Traffic, nbytes: int) -> float:
    """The simulated time on the subject's links."""
    return traffic.timed(nbytes, subject.inside, subject.between).seconds


def time_table(subject: Subject, traffic: Traffic) -> list[TimeRow]:
    """A row for each algorithm. Times that read the same tie, and a lone row wins nothing."""
    others = {name: built_in_traffic(subject, name, subject.ranks) for name in rivals(subject)}
    loads = {subject.name: traffic, **others}
    least = [
        name_seconds(min(seconds(subject, load, size) for load in loads.values()))
        for size in SIZES_TABLED
    ]
    rows = []
    for name, load in loads.items():
        times = [name_seconds(seconds(subject, load, size)) for size in SIZES_TABLED]
        fastest = [bool(others) and time == best for time, best in zip(times, least, strict=True)]
        crossing = f"{load.crossing / load.per_buffer:.4g} x buffer"
        rows.append(TimeRow(name, str(len(load.busiest_inside)), crossing, times, fastest))
    return rows


def growth(ranks: Ranks) -> list[Ranks]:
    """Clusters of doubling size, with `ranks` among them. A single node grows; several multiply."""
    unit = ranks.per_node if ranks.nodes > 1 else 1
    doubled = {unit << power for power in range(MOST_RANKS_SIMULATED.bit_length())}
    largest = MOST_RANKS_SIMULATED // unit * unit
    return [
        Ranks(size, size // unit if ranks.nodes > 1 else 1, ranks.root % size)
        for size in sorted(doubled | {ranks.size, largest})
        if 2 <= size <= largest
    ]


def links_note(subject: Subject) -> str:
    """What the simulated times rest on."""

    def name(link: Link) -> str:
        return f"{name_seconds(link.latency)} and {link.bandwidth / 1e9:g} GB/s"

    ranks = subject.ranks
    inside = f"Each rank's link inside its node has {name(subject.inside)}."
    between = f"Each node's link to the others has {name(subject.between)}."
    return " ".join([inside] * (ranks.per_node > 1) + [between] * (ranks.nodes > 1))
