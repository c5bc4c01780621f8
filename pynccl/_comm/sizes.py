"""The first exchange of a call whose sizes the receivers do not know.

Each rank sends a size message with its counts, and with its data too if that is short and in
CPU memory. If every message holds its data, the call is over. Otherwise all ranks go on to a second
exchange, of the whole data. src/glue/sizes.c has a message's layout.
"""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import _glue
from .._errors import CudaError
from .._plans.calls import Collective
from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .call import call
from .state import CommState

_HEADER_WORDS = 4
_ROOM_BYTES = 1216  # a kilobyte, and what a pickle adds to it
_ALL_ROOM_BYTES = 64 << 10  # of all the size messages that one rank receives
_WORD = np.dtype(np.int64)


class HalfDone(NamedTuple):
    """A call that had no memory for its result. Making it again skips the first exchange."""

    name: str
    digests: tuple[int, int]  # of the call, and of its rows
    counts: list[int]
    inbox: NDArray
    source: Any  # what the others have said that an empty list stands for


class SizeExchange:
    """The first exchange of one kind of call."""

    def __init__(
        self, state: CommState, collective: str, root: int | None, shown: Signature, rows: int = 0
    ) -> None:
        """`collective` is "all_gather", "all_to_all" or "broadcast".

        `rows` is a digest of the dtype and the shape of this rank's rows, or 0 if it has none.
        """
        personal = collective == "all_to_all"
        self.name, self.digest, self.rows = shown.name, shown.digest(), rows
        self.senders = 1 if collective == "broadcast" else state.size
        # A size message has a count for each receiver, or one for all. `column` is this rank's.
        self.columns, self.column = (state.size, state.rank) if personal else (1, 0)
        words = (
            _HEADER_WORDS + self.columns + min(_ROOM_BYTES, _ALL_ROOM_BYTES // self.senders) // 8
        )
        self.shape = self.columns, words
        self._outbox: NDArray | None = None
        self.shown, tiled = shown, collective == "all_gather"
        plan = state.plans.fixed(collective, None, root, tiled, self.shape, _WORD, shown=shown)
        self._collective, self._inbox_shape = Collective(shown.name, lambda _: plan), plan.out_shape

    def exchange(
        self,
        state: CommState,
        stream: Any,
        counts: list[int],
        row_bytes: int,
        data: Any,
        room: int = -1,
    ) -> tuple[NDArray, list[int], bool, bool]:
        """Returns (size messages, counts, all data is enclosed, all `rows` are equal).

        `data` is contiguous CPU memory, or None. `room` is the rows of this rank's `out`, if any.
        """
        if state.half_done is None:
            # Zeros, so that no leftovers of this process's memory go to other ranks.
            outbox, self._outbox = self._outbox, None  # another thread makes its own meanwhile
            outbox = np.zeros(self.shape, _WORD) if outbox is None else outbox
            inbox = np.empty(self._inbox_shape, _WORD)
            _glue.write_sizes(outbox, self.digest, room, counts, row_bytes, data, self.rows)
            call(state, self._collective, (), outbox, inbox, stream)
            self._outbox = outbox
        else:
            inbox = self._resume(state, counts)
        found = _glue.read_sizes(inbox, self.digest, self.column)
        if found is None:
            self._refuse_strangers(state, inbox)
        received, enclosed, rooms, alike = found
        if rooms:
            self._refuse_misfits(inbox)
        return inbox, received, enclosed, alike

    def open(self, inbox: NDArray, row_bytes: int, out: Any) -> None:
        """Join the enclosed data in `out`."""
        _glue.join_enclosed(inbox, self.columns, self.column, row_bytes, out)

    def break_off(
        self,
        state: CommState,
        error: BaseException,
        counts: list[int],
        inbox: NDArray,
        issued: int,
        source: Any = None,
    ) -> None:
        """The call has raised after its first exchange, when `issued` calls had been made."""
        no_memory = isinstance(error, MemoryError) or (
            isinstance(error, CudaError) and error.code == 2
        )
        if no_memory and state.issued == issued and state.ready:
            half = HalfDone(self.name, (self.digest, self.rows), counts, inbox, source)
            state.half_done, state.open = half, False
        else:
            state.give_up(error)

    def _resume(self, state: CommState, counts: list[int]) -> NDArray:
        half: HalfDone = state.half_done
        if not state.ready or (half.digests, half.counts) != ((self.digest, self.rows), counts):
            state.ensure_ready(self.name)
        state.half_done, state.open = None, True
        if not state.ready:  # another thread has just stopped it
            state.open = False
        return half.inbox

    def _refuse_strangers(self, state: CommState, inbox: NDArray) -> NoReturn:
        others = np.flatnonzero(inbox[:, 0] != self.digest).tolist()
        who = "the root" if self.senders == 1 else state.names(others)
        text = f"the ranks made different calls: {who} made another one."
        state.raise_mismatch(text, str(self.shown))

    def _refuse_misfits(self, inbox: NDArray) -> None:
        """Every rank learns if another's `out` does not fit, so that all raise together."""
        rooms, needs = inbox[:, 1].tolist(), inbox[:, _HEADER_WORDS:][:, : self.columns].tolist()
        totals = [sum(column) for column in zip(*needs, strict=True)]
        for rank, room in enumerate(rooms):
            if 0 <= room != (need := totals[rank % self.columns]):
                raise ValueError(
                    f"out on rank {rank} has {room} rows, but is to receive {need}; "
                    "omit out=, and the result is made to fit"
                )
