"""A communicator's ranks on other machines. All but `__init__` runs on the relay's thread.

Nothing travels for a call. Every few seconds a rank compares its digests with those of the next
machines and of its own peers, and while it waits for long it asks all machines where they are.
"""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Iterable, Sequence

from .._plans.dtypes import NDArray
from .comm_log import CommLog
from .relay import PATIENCE, Address, Message, Relay
from .status import CLOSED, COLLECTIVES, DEAD, Query, Status, other_end, peer_of

COMPARE_SECONDS = 2.0
_ASK_SECONDS = 0.5
_AT_ONCE = 64  # open connections
_LOOK_BACK = 2048  # calls that are searched for the first one that differs


class Remote:
    def __init__(
        self,
        relay: Relay,
        comm_log: CommLog,
        key: int,
        machines: NDArray,
        addresses: Sequence[Address],
    ) -> None:
        self.relay, self._comm_log, self._key, self._addresses = relay, comm_log, key, addresses
        self._machine_of: list[int] = machines.tolist()
        self._ranks: dict[int, list[int]] = {}
        for rank, machine in enumerate(self._machine_of):
            self._ranks.setdefault(machine, []).append(rank)
        order, own = list(self._ranks), self._machine_of[comm_log.rank]
        self._others = [machine for machine in order if machine != own]
        self._next = {order[(order.index(own) + step) % len(order)] for step in (-1, 1)}
        self._refused: dict[int, list[float]] = {}  # when a rank's address first and last refused
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._heard: dict[int, Status] = {}  # the last that was heard of each
        self.known: dict[int, Status] = {}  # from the latest round
        self.rounds = 0
        self.wanted_until = 0.0  # a wait wants `known` to be kept fresh

    async def _ask_machine(self, machine: int, question: Message) -> dict[int, Status]:
        """Any of its ranks can answer for all."""
        ranks, question = self._ranks[machine], {**question, "key": self._key}
        first, silent = int(self._comm_log.local_ranks[self._comm_log.rank]) % len(ranks), 0
        for rank in ranks[first:] + ranks[:first]:
            try:
                async with self._room:
                    answer = await self.relay.ask(self._addresses[rank], question, PATIENCE / 2)
            except ConnectionRefusedError:
                now = time.monotonic()
                self._refused.setdefault(rank, [now, now])[1] = now
                continue
            except OSError as error:
                self._refused.pop(rank, None)
                if (silent := silent + isinstance(error, TimeoutError)) == 2:
                    break
                continue
            self._refused.pop(rank, None)
            if answer:
                return {each: Status.from_json(fields) for each, fields in answer["statuses"]}
        return {}

    async def survey(
        self, question: Message | None = None, machines: Iterable[int] | None = None
    ) -> dict[int, Status]:
        """The statuses that can be had of those machines' ranks, or of all other machines'."""
        machines = self._others if machines is None else list(machines)
        answers = await asyncio.gather(*(self._ask_machine(m, question or {}) for m in machines))
        found = {rank: status for answer in answers for rank, status in answer.items()}
        self._heard |= found
        for rank in (r for machine in machines for r in self._ranks[machine] if r not in found):
            if farewell := self._comm_log.farewell(rank):
                found[rank] = farewell
            elif (times := self._refused.get(rank)) and times[1] - times[0] > PATIENCE / 2:
                last = self._heard.get(rank, Status())
                presence = last.presence if last.presence >= CLOSED else DEAD
                found[rank] = dataclasses.replace(last, presence=presence, owes_answer=False)
        return found

    async def reaches_all(self) -> str:
        """Why some other machine cannot be asked, or nothing."""

        async def trouble(ranks: list[int]) -> str:
            rank = ranks[int(self._comm_log.local_ranks[self._comm_log.rank]) % len(ranks)]
            try:
                async with self._room:
                    await self.relay.ask(self._addresses[rank], {"key": None}, 2 * PATIENCE)
            except OSError as error:
                return f"rank {rank} at {self._addresses[rank][0]}: {str(error) or 'no answer'}"
            return ""

        return max(await asyncio.gather(*(trouble(self._ranks[each]) for each in self._others)))

    async def next_round(self, sent: dict[int, int]) -> dict[int, Status]:
        """Sleep until there is reason to ask. `sent` has the lanes' counts at the last round."""
        due = time.monotonic() + COMPARE_SECONDS
        while True:
            await asyncio.sleep(_ASK_SECONDS * max(1, len(self._others) / 32))
            if time.monotonic() < self.wanted_until:
                self.known = await self.survey()
                self.rounds += 1
                return self.known
            if time.monotonic() >= due:
                break
        lanes = self._comm_log.status(self._comm_log.rank).lanes
        # Also those of the round before, since a peer may have been behind then.
        moved = {lane for lane, (count, _) in lanes.items() if lane and count != sent.get(lane)}
        sent.update((lane, self._both_saw(lane, lanes[lane][0])) for lane in moved)
        machines = self._next | {self._machine_of[peer_of(lane)] for lane in moved}
        return await self.survey(machines=machines.intersection(self._others))

    def _both_saw(self, lane: int, count: int) -> int:
        theirs = self._heard.get(peer_of(lane), Status()).count(
            other_end(lane, self._comm_log.rank)
        )
        return min(count, theirs)

    async def first_difference(self, statuses: dict[int, Status]) -> tuple[int, int, bool] | None:
        """A lane and a number at which a rank's digest is not this one's, and if it is the first.

        A rank can compare with those that are level with it or behind. The others will with it.
        """
        comm_log, me = self._comm_log, self._comm_log.rank
        mine = comm_log.status(me)
        for rank, status in statuses.items():
            for lane in (COLLECTIVES, 2 * rank + 1, 2 * rank + 2):
                number, theirs = status.lanes.get(other_end(lane, me), (0, 0))
                count, ours = mine.lanes.get(lane, (0, 0))
                if 0 < number < count:
                    ours = sum(entry.digest for entry in comm_log.entries(me, Query(lane, number)))
                if number <= count and ours and theirs and ours != theirs:
                    return await self._search(rank, lane, number)
        return None

    async def _search(self, rank: int, lane: int, number: int) -> tuple[int, int, bool]:
        me = self._comm_log.rank
        question = {"ranks": [rank], "query": Query(other_end(lane, me), number, _LOOK_BACK)}
        answer = await self.survey(question, [self._machine_of[rank]])
        theirs = {entry.number: entry.digest for entry in answer.get(rank, Status()).entries}
        agreed = 0
        for entry in self._comm_log.entries(me, Query(lane, number, _LOOK_BACK)):
            if entry.number in theirs and theirs[entry.number] != entry.digest:
                return lane, entry.number, entry.number == agreed + 1
            agreed = entry.number if entry.number in theirs else agreed
        return lane, number, number == agreed + 1
