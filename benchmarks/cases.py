"""The rows that set pynccl on CPUs beside MPI, and their targets."""

from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
ASIDE = "aside: "  # marks a trick of a peer's users, which is shown but sets no ratio
OTHERS = (
    *("reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter", "all_to_all"),
    *("scan", "ping_pong", "send_recv"),
)


def size_text(nbytes: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:g}{name}"
    return f"{nbytes}B"


class Case(NamedTuple):
    part: str
    call: str
    nbytes: int  # of the larger buffer, as in nccl-tests
    target: float | None  # the least speed, against the peer's
    variant: str = ""  # "prepared", "in_place", or a dtype other than float32
    ranks: int = 2

    @property
    def key(self) -> str:
        ranks = f"{self.ranks}ranks" if self.ranks != 2 else ""
        words = (self.part, self.call, size_text(self.nbytes), self.variant, ranks)
        return "/".join(filter(None, words))

    @property
    def dtype(self) -> str:
        return self.variant if self.variant in ("bool", "float16") else "float32"


CASES = (
    Case("host", "all_reduce", 8, 0.5),
    Case("host", "all_reduce", 8, 1, "prepared"),
    Case("host", "all_reduce", 64 * KIB, 3),
    *(Case("host", "all_reduce", nbytes, 2.3) for nbytes in (MIB, 16 * MIB)),
    Case("host", "all_reduce", 16 * MIB, 1.5, "in_place"),
    Case("host", "all_reduce", 128 * MIB, 3.5),
    *(Case("host", "all_reduce", MIB, 10, dtype) for dtype in ("bool", "float16")),
    *(Case("host", call, *each) for call in OTHERS for each in ((MIB, 1), (16 * MIB, 1.1))),
    Case("registered", "all_reduce", MIB, 3.5),
    Case("registered", "all_reduce", 16 * MIB, 2.3),
    Case("registered", "all_reduce", 16 * MIB, 1.5, "in_place"),
    *(
        Case("registered", call, nbytes, 1.7 if (call, nbytes) == ("all_gather", MIB) else 1)
        for call in OTHERS
        for nbytes in (MIB, 16 * MIB)
    ),
    *(Case("busy", "all_reduce", nbytes, 1) for nbytes in (KIB, 64 * KIB)),
    *(Case("crowded", "all_reduce", MIB, 1, ranks=ranks) for ranks in (4, 8)),
    *(Case("open_mpi", "all_reduce", nbytes, 1.5) for nbytes in (MIB, 16 * MIB)),
    *(
        Case("mpi", call, nbytes, 0.9)
        for call in ("all_reduce", *OTHERS)
        for nbytes in (MIB, 16 * MIB)
    ),
    *(Case("deterministic", "all_reduce", nbytes, 0.7) for nbytes in (8, 64 * KIB, MIB, 16 * MIB)),
    *(
        Case("curve", "all_reduce", 8 << shift, 2 if 8 << shift >= 64 * KIB else None)
        for shift in range(0, 25, 2)
    ),
)
BY_KEY = {case.key: case for case in CASES}
