"""What is being explained: which algorithm, on which ranks, joined by which links."""

from __future__ import annotations

from dataclasses import dataclass

from .._algorithms import ALGORITHMS
from .._outline import Ranks
from .._schedule import REDUCING, ROOTED
from .._simulate import NETWORK, NVLINK, Link
from .._trees import rank_trees
from .._words import count, printable
from . import model


@dataclass(frozen=True)
class Subject:
    """`algorithm` is the name of a built-in one, or else what to call the user's own."""

    collective: str
    algorithm: str
    ranks: Ranks
    channels: int = 1
    inside: Link = NVLINK
    between: Link = NETWORK
    bus: float | None = None  # GB/s, for the model of NCCL's choice

    @property
    def name(self) -> str:
        return printable(self.algorithm)

    @property
    def built_in(self) -> bool:
        return self.algorithm in ALGORITHMS[self.collective]

    @property
    def reducing(self) -> bool:
        return self.collective in REDUCING

    @property
    def grouped(self) -> bool:
        """Whether some pairs of ranks share a node and others do not."""
        return 1 < self.ranks.nodes < self.ranks.size

    @property
    def title(self) -> str:
        size, nodes, root = self.ranks
        return (
            f"{self.collective} by {self.name} on {count(size, 'rank')}"
            + (f" in {nodes} nodes" if self.grouped else "")
            + (f", root {root}" if self.collective in ROOTED else "")
            + (f", {self.channels} channels" if self.channels > 1 else "")
        )

    @property
    def idea(self) -> str:
        """The algorithm in a sentence, which is the docstring of the function that builds it."""
        docstring = ALGORITHMS[self.collective][self.algorithm].__doc__ if self.built_in else ""
        return " ".join((docstring or "").split())

    @property
    def trees(self) -> list[list[int]]:
        """Every rank's parent in each tree of channel 0, if the algorithm has trees."""
        return rank_trees(self.ranks.size, self.ranks.nodes) if self.algorithm == "tree" else []

    def tree_chunks(self, tree: int) -> range:
        """The chunks that tree 0 or 1 carries, one for each channel."""
        return range(tree * self.channels, (tree + 1) * self.channels)

    @property
    def cluster(self) -> model.Cluster:
        size, nodes, _ = self.ranks
        return model.Cluster(size, nodes, self.bus or model.usual_bandwidth(size, nodes))
