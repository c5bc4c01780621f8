"""What the terminal and the page both tell: a schedule's dry run, frame by frame, and its cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..._errors import name_ranks
from ...algorithms import Schedule, double_binary_tree
from ...algorithms._builders import BUILDERS
from ...algorithms._check import check_outcome
from ...algorithms._replay import Holding, Message, Replay
from ...algorithms._schedule import REDUCING, ROOTED
from . import model

PROTOCOL_NOTE = (
    "LL sends a flag with every 4 bytes of data, so the receiver sees at once that they have come, "
    "but half of the bandwidth goes to flags. LL128 carries 120 bytes of data in 128. Simple sends "
    "only data, and pays for a memory fence and a separate signal."
)


class Transfer(NamedTuple):
    """The chunks that one rank sends another in one frame."""

    source: int
    dest: int
    reduce: bool
    chunks: list[int]


class Frame(NamedTuple):
    """What moves at one time, and what each (rank, chunk) that it changes then holds."""

    title: str
    transfers: list[Transfer]
    changes: dict[tuple[int, int], Holding]


@dataclass(frozen=True)
class Story:
    """A schedule told from start to end. The first frame moves nothing and sets every chunk."""

    schedule: Schedule
    algorithm: str
    frames: list[Frame]
    problems: list[str]

    @property
    def reducing(self) -> bool:
        return self.schedule.collective in REDUCING

    @property
    def title(self) -> str:
        schedule = self.schedule
        root = f", root {schedule.root}" if schedule.collective in ROOTED else ""
        return f"{schedule.collective} by {self.algorithm} on {count(schedule.size, 'rank')}{root}"

    @property
    def idea(self) -> str:
        """The algorithm in a sentence, which is the docstring of the function that builds it."""
        builder = BUILDERS[self.schedule.collective].get(self.algorithm)
        return (builder.__doc__ or "") if builder else ""

    @property
    def trees(self) -> tuple[list[int], ...]:
        """The parents in the tree that each chunk follows, if the algorithm has trees."""
        return double_binary_tree(self.schedule.size) if self.algorithm == "tree" else ()


def tell(schedule: Schedule, algorithm: str) -> Story:
    """The story of a schedule whose actions are well formed and matched."""
    replay = Replay(schedule)
    start = {
        (rank, chunk): holding
        for rank, row in enumerate(replay.held)
        for chunk, holding in enumerate(row)
    }
    frames = [Frame("Start", [], start)]
    for number, (messages, changed) in enumerate(replay.rounds()):
        kinds = {"reduce" if message.reduce else "copy" for message in messages}
        title = f"Step {number}: {' and '.join(sorted(kinds, reverse=True)) or 'nothing moves'}"
        changes = {(rank, chunk): replay.held[rank][chunk] for rank, chunk in changed}
        frames.append(Frame(title, _bundled(messages), changes))
    printable = "".join(letter if letter.isprintable() else "?" for letter in algorithm)
    return Story(schedule, printable, frames, check_outcome(replay))


def _bundled(messages: list[Message]) -> list[Transfer]:
    chunks: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for message in messages:
        chunks[message.source, message.dest, message.reduce].append(message.chunk)
    return [Transfer(*key, sorted(chunks[key])) for key in sorted(chunks)]


def costs(story: Story) -> list[tuple[str, str, str]]:
    """What the schedule costs, as (name, value, meaning)."""
    schedule = story.schedule
    sent = Counter(dict.fromkeys(range(schedule.size), 0))
    for frame in story.frames:
        for transfer in frame.transfers:
            sent[transfer.source] += len(transfer.chunks)
    least, most = min(sent.values()), max(sent.values())
    shares = sorted({least / schedule.chunks, most / schedule.chunks})
    chunks = count(most, "chunk") if least == most else f"{least} to {most} chunks"
    return [
        ("Steps", str(len(story.frames) - 1), "each waits for a link's latency"),
        (
            "Bytes per rank",
            f"{' to '.join(f'{share:.4g}' for share in shares)} x buffer",
            f"a rank sends {chunks}, and the whole buffer has {schedule.chunks}",
        ),
        bus_factor_row(schedule.collective, schedule.size),
    ]


def bus_factor_row(collective: str, ranks: int) -> tuple[str, str, str]:
    """The row of `costs` that needs no schedule."""
    formula = {"all_reduce": "2(n-1)/n", "broadcast": "1", "reduce": "1"}.get(collective, "(n-1)/n")
    meaning = f"for any algorithm, bus bandwidth = buffer / time x {formula}"
    return "Bus factor", f"{model.bus_factor(collective, ranks):.4g}", meaning


def assumptions(cluster: model.Cluster) -> str:
    """What the model's figures rest on."""
    return (
        f"NCCL picks the least latency + bytes / bandwidth. These are its tuning formulas for "
        f"{count(cluster.nodes, 'node')} with {count(cluster.per_node, 'Hopper GPU')}"
        f"{' each' if cluster.nodes > 1 else ''} and a bus of {cluster.bandwidth:g} GB/s (change "
        "them with --nodes and --bandwidth). Real NCCL has more algorithms and knows the real "
        "links; `pynccl log` shows what it chose."
    )


def count(number: int, noun: str) -> str:
    """As in "1 rank" and "2 ranks"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_chunks(chunks: Iterable[int]) -> str:
    """As in "chunk 3" and "chunks 0-2, 5"."""
    return name_ranks(set(chunks)).replace("rank", "chunk")


def name_size(size: int) -> str:
    """A power of two, as in "64 KiB"."""
    thousands = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * thousands} {('B', 'KiB', 'MiB', 'GiB')[thousands]}"


def name_sizes(first: int, last: int) -> str:
    """A run of the model's sizes."""
    if last == model.SIZES[-1]:
        return "any size" if first == model.SIZES[0] else f"from {name_size(first)}"
    if first == model.SIZES[0]:
        return f"up to {name_size(last)}"
    return name_size(first) if first == last else f"{name_size(first)} to {name_size(last)}"
