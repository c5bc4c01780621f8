"""What a run of the benchmark is asked to do. It is the `config` of the JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .collectives import COLLECTIVES


@dataclass(frozen=True)
class Settings:
    """Most fields are named for their flag."""

    collective: str
    nthreads: int
    ngpus: int
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int  # 0 or 1 to step by `stepbytes`
    iters: int
    warmup_iters: int
    agg_iters: int
    run_cycles: int  # 0 for no end
    kinds: tuple[tuple[str, str], ...]  # type and op
    root: int  # -1 for each in turn
    check: int
    blocking: int
    average: int
    cudagraph: int
    local_register: int
    timeout: int | None
    buffers: str | None
    prepared: bool
    pair: str | None
    pair_size: int | None
    priority: int | str | None
    pair_priority: int | str | None
    json: str | None
    plot: str | None
    split: tuple[str, int] | None  # NCCL_TESTS_SPLIT's operation and number
    first_gpu: int | None  # NCCL_TESTS_DEVICE
    min_bandwidth: float | None  # NCCL_TESTS_MIN_BW

    def sizes(self) -> Iterator[int]:
        size = self.minbytes
        while size < self.maxbytes:
            yield size
            size = size * self.stepfactor if self.stepfactor > 1 else size + self.stepbytes
        if size == self.maxbytes:
            yield size

    @property
    def largest_size(self) -> int:
        """The last of `sizes`, which can be below `maxbytes`."""
        if self.stepfactor > 1 or self.minbytes == self.maxbytes:
            return max(self.sizes())
        return self.maxbytes - (self.maxbytes - self.minbytes) % self.stepbytes

    @property
    def ranks_per_process(self) -> int:
        return self.nthreads * self.ngpus

    @property
    def rooted(self) -> bool:
        names = (self.collective, self.pair)
        return any(each.rooted for each in COLLECTIVES.values() if each.name in names)
