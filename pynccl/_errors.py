"""The exceptions. Bad arguments raise the built-in TypeError and ValueError instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

_MOST_RUNS = 12  # of consecutive ranks, that a message spells out

SAME_ORDER = "Every rank must make the same collectives, in the same order."


class Error(Exception):
    """The base of every pynccl failure that is not a bad argument."""

    __module__ = "pynccl"


class NcclError(Error):
    """An NCCL call failed. `code` is its `ncclResult_t`."""

    __module__ = "pynccl"

    def __init__(self, message: str, code: int = 3) -> None:
        super().__init__(message)
        self.code = code


class CudaError(Error):
    """A CUDA driver call failed. `code` is its `CUresult`."""

    __module__ = "pynccl"

    def __init__(self, message: str, code: int = 999) -> None:
        super().__init__(message)
        self.code = code


class MismatchError(Error):
    """The ranks made calls that do not belong together. The message sets them side by side."""

    __module__ = "pynccl"


class PeerLostError(Error):
    """A rank that this one needs has died or left. `ranks` lists those known to be lost."""

    __module__ = "pynccl"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class CommTimeoutError(Error, TimeoutError):
    """A wait passed its deadline."""

    __module__ = "pynccl"


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell a set of ranks for a message: "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(
        str(first) if first == last else f"{first}{', ' if last == first + 1 else '-'}{last}"
        for first, last in runs[:_MOST_RUNS]
    )
    if more := sum(last - first + 1 for first, last in runs[_MOST_RUNS:]):
        text += f" and {more} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


class Names:
    """How messages speak of one communicator's ranks."""

    def __init__(self, job_ranks: Sequence[int], name: str | None, *, derived: bool) -> None:
        """`derived`: it was split or shrunk, so its ranks have other numbers in the job."""
        self.job_ranks, self.name = job_ranks, name
        self.title = repr(name) if name else "a split or shrunk communicator" * derived
        self._renumbered = any(rank != each for rank, each in enumerate(job_ranks))

    def __call__(self, ranks: Iterable[int]) -> str:
        if not self._renumbered:
            return name_ranks(ranks)
        ranks = list(ranks)
        in_job = name_ranks(self.job_ranks[rank] for rank in ranks)
        return f"{in_job} of the job ({name_ranks(ranks).partition(' ')[2]} here)"

    def own(self, rank: int) -> str:
        in_job = f" (rank {self.job_ranks[rank]} of the job)" * self._renumbered
        return f"rank {rank}{f' of {self.name!r}' * bool(self.name)}{in_job}"


def side_by_side(
    calls: Mapping[int, str] | Sequence[str], naming: Callable[[Iterable[int]], str] = name_ranks
) -> str:
    """A table of what each rank did, with a line for each different answer."""
    groups: dict[str, list[int]] = {}
    for rank, call in calls.items() if isinstance(calls, Mapping) else enumerate(calls):
        groups.setdefault(call, []).append(rank)
    names = {call: naming(ranks) + ":" for call, ranks in groups.items()}
    width = min(24, max(map(len, names.values())))
    lines = [f"  {name:<{width}} {call}" for call, name in names.items()]
    return "\n".join(lines if len(lines) <= 16 else [*lines[:15], f"  and {len(lines) - 15} more"])


def describe_mismatch(
    calls: Mapping[int, str] | Sequence[str],
    naming: Callable[[Iterable[int]], str] = name_ranks,
    *,
    what: str = "the ranks made different calls",
    advice: str = "",
) -> str:
    """The text of a MismatchError: what is wrong, a table of what each rank did, and the remedy."""
    return "\n".join(filter(None, [what, side_by_side(calls, naming), advice]))
