"""A schedule's dry run, frame by frame, as the terminal and the page both tell it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._check import Unmatched, check_outcome, unmatched
from .._outline import Ranks
from .._replay import Holding, Message, Replay, origins, owners
from .._schedule import Recv, Schedule, chunks_per_buffer
from .._simulate import Traffic
from .._words import count
from .subject import Subject


class Transfer(NamedTuple):
    """The chunks that one rank sends another in one frame."""

    source: int
    dest: int
    reduce: bool
    chunks: list[int]


class Cell(NamedTuple):
    """An entry of the table that follows the chunks, and whether it is a finished result."""

    holding: Holding
    done: bool


class Frame(NamedTuple):
    """What moves at one time, and what has then changed."""

    title: str
    transfers: list[Transfer]
    arrivals: dict[tuple[int, int], Holding]  # by (rank, chunk)
    cells: dict[tuple[int, int], Cell]  # by (row, column)


@dataclass(frozen=True)
class Story:
    """A schedule told from start to end. The first frame moves nothing and sets every cell.

    The table has a row for each rank and a column for each chunk of its buffer. A cell holds the
    ranks that have contributed to that rank's copy. In all_to_all, where chunks only change hands,
    a cell stands for a chunk of that rank's input and holds the rank that the chunk has reached.
    """

    subject: Subject
    schedule: Schedule
    frames: list[Frame]
    problems: list[str]
    stuck: list[Transfer]  # what ranks wait for in vain after the last frame
    faulty: set[tuple[int, int]]  # the cells that the problems are about, by (row, column)

    @property
    def columns(self) -> int:
        return _columns(self.schedule)

    def chunk_at(self, row: int, column: int) -> int:
        """The chunk that a cell stands for."""
        return _chunk_at(self.schedule, row, column)

    def column_name(self, column: int) -> str:
        if self.schedule.collective != "all_to_all":
            return f"chunk {column}"
        return f"for {column * self.schedule.size // self.columns}"

    @property
    def cut(self) -> str:
        """How the buffer is cut, in words."""
        size, chunks = self.schedule.size, self.schedule.chunks
        if self.schedule.collective != "all_to_all":
            text = f"The buffer is cut into {count(chunks, 'chunk')}."
        elif chunks == size * size:
            text = f"Chunk {size}s + d is what rank s has for rank d."
        else:
            text = f"What a rank has for another is cut into {chunks // size**2} chunks."
        channels = self.subject.channels
        return f"{text} Chunk c goes by channel c % {channels}." if channels > 1 else text

    def leaving(self, frame: Frame) -> list[int]:
        """For each node, how many chunks it sends to other nodes in `frame`."""
        ranks = self.subject.ranks
        counts = [0] * ranks.nodes
        for source, dest, _, chunks in frame.transfers:
            if source // ranks.per_node != dest // ranks.per_node:
                counts[source // ranks.per_node] += len(chunks)
        return counts


class Explanation(NamedTuple):
    """All that is to be shown. A large or malformed schedule has no story, and a wrong one has no
    traffic."""

    subject: Subject
    story: Story | None
    traffic: dict[Ranks, Traffic]  # on the subject's ranks, and any others that it was built for
    problems: list[str]


def tell(subject: Subject, schedule: Schedule) -> Story:
    """The story of a well-formed schedule, as far as it can run."""
    lone = unmatched(schedule)
    replay = Replay(_before(schedule, min(each.step for each in lone)) if lone else schedule)
    columns = _columns(schedule)
    scattered = schedule.collective == "all_to_all"

    def cells(holdings: dict[tuple[int, int], Holding]) -> Iterator[tuple[tuple[int, int], Cell]]:
        for (rank, chunk), holding in holdings.items():
            goal, owning = Holding(origins(schedule, chunk)), owners(schedule, chunk)
            done = rank in owning and holding == goal
            if not scattered:
                yield (rank, chunk), Cell(holding, done)
            elif rank in owning or replay.held(owning[0], chunk) != goal:  # not yet delivered
                yield divmod(chunk, columns), Cell(Holding(holding.ranks and 1 << rank), done)

    inputs = [
        (rank, _chunk_at(schedule, rank, column))
        for rank in range(schedule.size)
        for column in range(columns)
    ]
    frames = [Frame("Start", [], {}, dict(cells({each: replay.held(*each) for each in inputs})))]
    for number, (messages, changed) in enumerate(replay.rounds()):
        kinds = {"reduce" if message.reduce else "copy" for message in messages}
        title = f"Step {number}: {' and '.join(sorted(kinds, reverse=True)) or 'nothing moves'}"
        arrivals = {each: replay.held(*each) for each in changed}
        frames.append(Frame(title, _bundled(messages), arrivals, dict(cells(arrivals))))

    if lone:
        stuck = [_message(each) for each in lone]
    else:
        stuck = list({each for rank in replay.unfinished() for each in replay.waiting_for(rank)})
    faulty = {
        divmod(chunk, columns) if scattered else (rank, chunk)
        for rank, chunk in (_waiting(stuck) if stuck else _wrong_results(replay))
    }
    problems = [each.problem for each in lone] or check_outcome(replay)
    return Story(subject, schedule, frames, problems, _bundled(stuck), faulty)


def _before(schedule: Schedule, step: int) -> Schedule:
    """The steps before `step`, or none if one of their transfers would end only later."""
    start = replace(schedule, steps=schedule.steps[:step])
    return replace(schedule, steps=[]) if unmatched(start) else start


def _message(lone: Unmatched) -> Message:
    """The transfer that an unmatched action was meant to be one end of."""
    step, action, _ = lone
    rank, peer, chunk = int(action.rank), int(action.peer), int(action.chunk)
    source, dest = (peer, rank) if isinstance(action, Recv) else (rank, peer)
    return Message(source, dest, chunk, False, step, step)


def _waiting(stuck: list[Message]) -> Iterator[tuple[int, int]]:
    """The (rank, chunk) at both ends of the messages."""
    return ((rank, each.chunk) for each in stuck for rank in (each.source, each.dest))


def _wrong_results(replay: Replay) -> Iterator[tuple[int, int]]:
    """The (rank, chunk) that should hold a result and do not."""
    for chunk in range(replay.schedule.chunks):
        goal = Holding(origins(replay.schedule, chunk))
        for rank in owners(replay.schedule, chunk):
            if replay.held(rank, chunk) != goal:
                yield rank, chunk


def _chunk_at(schedule: Schedule, row: int, column: int) -> int:
    return row * _columns(schedule) + column if schedule.collective == "all_to_all" else column


def _columns(schedule: Schedule) -> int:
    return chunks_per_buffer(schedule.collective, schedule.size, schedule.chunks)


def _bundled(messages: list[Message]) -> list[Transfer]:
    chunks: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for message in messages:
        chunks[message.source, message.dest, message.reduce].append(message.chunk)
    return [Transfer(*key, sorted(chunks[key])) for key in sorted(chunks)]
