"""A dry run of a schedule, which tracks whose contributions each chunk holds instead of numbers.

The checker judges the outcome, and `pynccl explain` draws the way there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._schedule import BLOCK_PER_RANK, REDUCING, Recv, Schedule, Send, block_count


class Holding(NamedTuple):
    """What one copy of a chunk is made of. Sets of ranks are bit masks: bit r is rank r."""

    ranks: int = 0
    twice: int = 0  # those among them that were counted more than once
    culprit: Message | None = None  # the first reduction that counted one twice


@dataclass(eq=False, slots=True)
class Message:
    """A send and the receive that it meets."""

    source: int
    dest: int
    chunk: int
    reduce: bool
    send_step: int
    recv_step: int
    payload: Holding | None = None  # None until it has travelled


class Round(NamedTuple):
    """The messages that travel at the same time, and the (rank, chunk) that change as a result."""

    messages: list[Message]
    changed: list[tuple[int, int]]


class Route(NamedTuple):
    """The sends and receives from one rank to another, in order, each with its step."""

    sends: list[tuple[int, Send]]
    recvs: list[tuple[int, Recv]]


def routes(schedule: Schedule) -> dict[tuple[int, int], Route]:
    """The actions of a schedule by (source, dest)."""
    found: dict[tuple[int, int], Route] = defaultdict(lambda: Route([], []))
    for number, step in enumerate(schedule.steps):
        for action in step:
            if isinstance(action, Send):
                found[action.rank, action.peer].sends.append((number, action))
            else:
                found[action.peer, action.rank].recvs.append((number, action))
    return found


def members(mask: int) -> list[int]:
    """The ranks in a bit mask."""
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


def block_of(schedule: Schedule, chunk: int) -> int:
    """Which of the collective's own blocks `chunk` is a piece of."""
    return int(chunk * block_count(schedule.collective, schedule.size) // schedule.chunks)


def origins(schedule: Schedule, chunk: int) -> int:
    """The ranks whose input makes up the finished `chunk`."""
    if schedule.collective in REDUCING:
        return (1 << int(schedule.size)) - 1
    if schedule.collective == "broadcast":
        return 1 << int(schedule.root)
    block = block_of(schedule, chunk)
    return 1 << (block if schedule.collective in BLOCK_PER_RANK else block // int(schedule.size))


def owners(schedule: Schedule, chunk: int) -> Sequence[int]:
    """The ranks that have the finished `chunk` in their result."""
    if schedule.collective in ("reduce_scatter", "all_to_all"):
        return [block_of(schedule, chunk) % int(schedule.size)]
    return [int(schedule.root)] if schedule.collective == "reduce" else range(schedule.size)


class Replay:
    """The state of a dry run. The schedule must be well formed, with every action matched."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._received: dict[tuple[int, int], Holding] = {}  # by (rank, chunk)
        self.position = [0] * schedule.size  # the step that each rank is in

        # Each rank's part of each step, in the order listed, which is the order of its reductions.
        self._parts: dict[tuple[int, int], list[Message]] = defaultdict(list)
        sends = {pair: iter(route.sends) for pair, route in routes(schedule).items()}
        for number, step in enumerate(schedule.steps):
            for recv in step:
                if isinstance(recv, Recv):
                    source, dest, chunk = int(recv.peer), int(recv.rank), int(recv.chunk)
                    send_step, _ = next(sends[source, dest])
                    message = Message(source, dest, chunk, bool(recv.reduce), send_step, number)
                    self._parts[source, send_step].append(message)
                    self._parts[dest, number].append(message)

    def held(self, rank: int, chunk: int) -> Holding:
        """What the rank's copy of the chunk is made of now."""
        received = self._received.get((rank, chunk))
        return Holding(origins(self.schedule, chunk) & 1 << rank) if received is None else received

    def _part(self, rank: int) -> list[Message]:
        return self._parts.get((rank, self.position[rank]), [])

    def unfinished(self) -> list[int]:
        """The ranks that have steps left."""
        return [rank for rank, step in enumerate(self.position) if step < len(self.schedule.steps)]

    def waiting_for(self, rank: int) -> list[Message]:
        """The messages that keep `rank` in its step."""
        return [message for message in self._part(rank) if message.payload is None]

    def rounds(self) -> Iterator[Round]:
        """Advance until all ranks are done or stuck.

        Where every send is listed in the same step as its receive, round k is step k.
        """
        while ranks := self.unfinished():
            travelling = [
                message
                for rank in ranks
                for message in self.waiting_for(rank)
                if message.source == rank and self.position[message.dest] == message.recv_step
            ]
            for message in travelling:
                message.payload = self.held(message.source, message.chunk)
            done = [rank for rank in ranks if not self.waiting_for(rank)]
            if not travelling and not done:
                return
            yield Round(travelling, [cell for rank in done for cell in self._end_step(rank)])

    def _end_step(self, rank: int) -> list[tuple[int, int]]:
        arrivals = [message for message in self._part(rank) if message.dest == rank]
        for message in arrivals:
            assert message.payload is not None
            own, new = self.held(rank, message.chunk), message.payload
            if message.reduce:
                both = own.ranks & new.ranks
                culprit = own.culprit or new.culprit or (message if both else None)
                new = Holding(own.ranks | new.ranks, own.twice | new.twice | both, culprit)
            self._received[rank, message.chunk] = new
        self.position[rank] += 1
        return [(rank, message.chunk) for message in arrivals]
