"""A model of how NCCL picks an algorithm and a protocol: the least predicted time wins.

    microseconds = latency + bytes / (1000 * GB/s)

The formulas and constants are those of NCCL 2.30's src/graph/tuning.cc for Hopper GPUs, NVLink
inside a node and Intel hosts. Left out are the other algorithms (NVLS, CollNet, PAT), the ceilings
on a single channel's bandwidth, and any latency that a network card reports.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

PROTOCOLS = ("LL", "LL128", "Simple")
SIZES = [1 << power for power in range(3, 35)]  # 8 B to 16 GiB

# Microseconds, by protocol.
BASE_LATENCY = {"tree": (6.8, 14.0, 8.4), "ring": (6.6, 14.0, 8.4)}
NVLINK_HOP = {"tree": (0.6, 1.25, 4.0), "ring": (0.6, 1.9, 3.4)}
NETWORK_HOP = {"tree": (5.0, 8.5, 14.0), "ring": (2.7, 4.0, 14.0)}
NETWORK_POST = (1.0, 1.0, 3.0)  # the least that any ring step costs once a network is involved
RING_PLATEAU = 1.4

# The tenths of its bandwidth that a tree reaches, by protocol, for 64 B, 128 B, ... 256 MiB.
TREE_TENTHS = (
    (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10),
    (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10),
    (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9),
)

# GB/s. NCCL measures nothing either: it derives these from the links that it finds.
CHANNEL_BANDWIDTH = 24.0  # about what a 200 Gb/s network card carries
NVLINK_BANDWIDTH = 240.0
MOST_CHANNELS = 64


@dataclass(frozen=True)
class Cluster:
    """`ranks` GPUs spread evenly over `nodes`, with `bandwidth` GB/s over all channels."""

    ranks: int
    nodes: int
    bandwidth: float

    @property
    def per_node(self) -> int:
        return self.ranks // self.nodes


class Choice(NamedTuple):
    """An algorithm with a protocol."""

    algorithm: str
    protocol: str

    def __str__(self) -> str:
        return f"{self.algorithm} {self.protocol}"


def usual_bandwidth(ranks: int, nodes: int) -> float:
    """NVLink's on one node; on several, that of one network card per GPU."""
    return NVLINK_BANDWIDTH if nodes == 1 else CHANNEL_BANDWIDTH * (ranks // nodes)


def bus_factor(collective: str, ranks: int) -> float:
    """What nccl-tests multiplies bytes per second by, to get a speed comparable to a link's."""
    if collective in ("broadcast", "reduce"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def choices(collective: str) -> list[Choice]:
    """What NCCL chooses from, in its own order, which settles ties."""
    algorithms = ("tree", "ring") if collective == "all_reduce" else ("ring",)
    return [Choice(algorithm, protocol) for algorithm in algorithms for protocol in PROTOCOLS]


def latency(collective: str, choice: Choice, cluster: Cluster) -> float:
    """The microseconds that even an empty message takes."""
    algorithm, protocol = choice.algorithm, PROTOCOLS.index(choice.protocol)
    base, inside = BASE_LATENCY[algorithm][protocol], NVLINK_HOP[algorithm][protocol]
    if collective in ("broadcast", "reduce"):  # NCCL counts a pipeline as a single hop
        return base + (inside if cluster.nodes == 1 else NETWORK_HOP["ring"][protocol])

    # With one GPU per node, nothing hides any of the network's latency from a ring either.
    between = NETWORK_HOP["tree" if cluster.per_node == 1 else algorithm][protocol]
    if algorithm == "tree":
        levels = cluster.nodes.bit_length() - 1
        return base + 2 * ((cluster.per_node - 1) * inside + levels * between)
    if cluster.nodes > 1:
        inside = max(inside, NETWORK_POST[protocol])
    laps = 2 if collective == "all_reduce" else 1
    return base + laps * ((cluster.ranks - cluster.nodes) * inside + (cluster.nodes - 1) * between)


def bandwidth(collective: str, choice: Choice, cluster: Cluster) -> float:
    """The GB/s of buffer that a huge message gets through."""
    bus = cluster.bandwidth
    ll_ceiling = {1: 141.0, 2: 39.0}.get(cluster.nodes, 20.4)
    if choice.algorithm == "ring":
        bus = {"LL": min(bus / 2, ll_ceiling), "LL128": bus * 0.92, "Simple": bus}[choice.protocol]
        return bus / bus_factor(collective, cluster.ranks)
    bus *= 0.92
    ll128_share = 7 / 9 if cluster.nodes == 1 else 120 / 128
    bus = {"LL": min(bus / 3.8, ll_ceiling), "LL128": bus * ll128_share, "Simple": bus}[
        choice.protocol
    ]
    return bus / 2  # every byte goes up and comes down


def microseconds(collective: str, choice: Choice, cluster: Cluster, size: int) -> float:
    """The predicted time for a buffer of `size` bytes, on two ranks or more."""
    delay, speed = latency(collective, choice, cluster), bandwidth(collective, choice, cluster)
    if choice.algorithm == "tree":
        tenths, column = TREE_TENTHS[PROTOCOLS.index(choice.protocol)], size.bit_length() - 7
        if 0 <= column < len(tenths):
            speed *= tenths[column] / 10
    elif collective == "all_reduce" and choice.protocol == "Simple" and cluster.nodes > 1:
        channels = min(MOST_CHANNELS, 2 * math.ceil(cluster.bandwidth / CHANNEL_BANDWIDTH))
        if size >= 64 * channels * cluster.ranks:
            delay *= RING_PLATEAU
    return delay + size / (1000 * speed)


def winners(collective: str, cluster: Cluster) -> list[tuple[int, int, Choice]]:
    """The runs of `SIZES` that one choice wins, as (first size, last size, choice)."""
    runs: list[tuple[int, int, Choice]] = []
    for size in SIZES:
        times = {
            each: microseconds(collective, each, cluster, size) for each in choices(collective)
        }
        best = min(times, key=times.__getitem__)
        first = runs.pop()[0] if runs and runs[-1][2] == best else size
        runs.append((first, size, best))
    return runs
