"""What a size means for each collective, and its bandwidths. Both are as in nccl-tests."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    name: str  # of the communicator's method
    reduces: bool = False
    rooted: bool = False
    sends_blocks: bool = False  # the input has one block for each rank
    receives_blocks: bool = False

    @property
    def in_blocks(self) -> bool:
        return self.sends_blocks or self.receives_blocks

    def count(self, nbytes: int, itemsize: int, ranks: int) -> int:
        """The `count` that NCCL would be given. Blocks are rounded down to whole 16 bytes."""
        if self.in_blocks:
            return nbytes // ranks // 16 * 16 // itemsize
        return nbytes // itemsize

    def size(self, count: int, itemsize: int, ranks: int) -> int:
        """The bytes in the larger of the two buffers."""
        return count * itemsize * (ranks if self.in_blocks else 1)

    def bus_factor(self, ranks: int) -> float:
        if self.name == "all_reduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.in_blocks else 1.0


COLLECTIVES = {
    each.name: each
    for each in (
        Collective("all_reduce", reduces=True),
        Collective("reduce", reduces=True, rooted=True),
        Collective("broadcast", rooted=True),
        Collective("all_gather", receives_blocks=True),
        Collective("gather", rooted=True, receives_blocks=True),
        Collective("reduce_scatter", reduces=True, sends_blocks=True),
        Collective("scatter", rooted=True, sends_blocks=True),
        Collective("all_to_all", sends_blocks=True, receives_blocks=True),
        Collective("scan", reduces=True),
        Collective("send_recv"),
    )
}


def gigabytes_per_second(nbytes: int, microseconds: float) -> float:
    return nbytes / microseconds / 1e3 if microseconds > 0 else 0.0
