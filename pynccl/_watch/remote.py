"""A communicator's ranks on other machines. All but `__init__` runs on the relay's thread.

Nothing travels for a call. While a rank waits for long, it asks all machines where they are.
"""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from .._plans.dtypes import NDArray
from .comm_log import CommLog
from .relay import PATIENCE, Contact, Message, Relay
from .status import CLOSED, DEAD, Status

_ASK_SECONDS = 0.5
_AT_ONCE = 64  # open connections


class Remote:
    def __init__(
        self,
        relay: Relay,
        comm_log: CommLog,
        key: int,
        machines: NDArray,
        contacts: Sequence[Contact],
    ) -> None:
        self.relay, self._comm_log, self._key, self._contacts = relay, comm_log, key, contacts
        self._machine_of: list[int] = machines.tolist()
        self._ranks: dict[int, list[int]] = {}
        for rank, machine in enumerate(self._machine_of):
            self._ranks.setdefault(machine, []).append(rank)
        order, own = list(self._ranks), self._machine_of[comm_log.rank]
        self._others = [machine for machine in order if machine != own]
        self._refused: set[int] = set()  # the ranks whose address refused the latest question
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
                    answer = await self.relay.ask(
                        self._contacts[rank].address, question, PATIENCE / 2
                    )
            except ConnectionRefusedError:
                self._refused.add(rank)
                continue
            except OSError as error:
                self._refused.discard(rank)
                if (silent := silent + isinstance(error, TimeoutError)) == 2:
                    break
                continue
            self._refused.discard(rank)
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
            elif rank in self._refused and await self._has_died(rank):
                last = self._heard.get(rank, Status())
                presence = last.presence if last.presence >= CLOSED else DEAD
                found[rank] = dataclasses.replace(last, presence=presence, owes_answer=False)
        return found

    async def _has_died(self, rank: int) -> bool:
        """A firewall refuses connections too, so that takes the word of the rank's witness."""
        address, witness = self._contacts[rank]
        try:
            answer = await self.relay.ask(witness, {"has_died": address}, PATIENCE / 2)
        except OSError:
            return False
        return bool(answer["has_died"])

    async def reaches_all(self) -> str:
        """Why some other machine cannot be asked, or nothing. It also calls on the witness."""
        witness = self._contacts[self._comm_log.rank].witness
        address, count = Counter(each.address for each in self._contacts).most_common(1)[0]
        if count > 1:  # a machine would answer its own questions
            return f"several machines have the address {address[0]}"

        async def trouble(ranks: list[int]) -> str:
            rank = ranks[int(self._comm_log.local_ranks[self._comm_log.rank]) % len(ranks)]
            address = self._contacts[rank].address
            try:
                async with self._room:
                    await self.relay.ask(address, {"key": None}, 2 * PATIENCE)
                    if address == witness:
                        await self.relay.call_witness(witness)
            except OSError as error:
                return f"rank {rank} at {address[0]}: {str(error) or 'no answer'}"
            return ""

        return max(await asyncio.gather(*(trouble(self._ranks[each]) for each in self._others)))

    async def next_round(self) -> dict[int, Status]:
        """Sleep until a wait wants news, and ask for them."""
        while True:
            await asyncio.sleep(_ASK_SECONDS * max(1, len(self._others) / 32))
            if time.monotonic() < self.wanted_until:
                self.known = await self.survey()
                self.rounds += 1
                return self.known
