"""Sends and recvs of views. What is not contiguous goes through scratch, a piece at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from .dtypes import Type
from .planner import Planner, Stretch, refuse_too_many_pieces
from .steps import SCRATCH, Box, Capabilities, Steps
from .views import View, packing, paired, reverse, window

# For each other rank, the views whose bytes make up the one message to it, or from it.
Messages: TypeAlias = Mapping[int, Sequence[View]]

_SHORTEST_PIECE = 64 << 10
_ALIGNMENT = 256


def piece_bytes(can: Capabilities, pieces: int) -> int:
    """The length of each, if scratch is to hold that many pieces."""
    nbytes = max(can.scratch_bytes // max(1, pieces), min(can.scratch_bytes, _SHORTEST_PIECE))
    return nbytes - nbytes % _ALIGNMENT or nbytes


def exchange(
    can: Capabilities,
    rank: int,
    size: int,
    sends: Messages,
    recvs: Messages,
    own: Sequence[Box],
    *,
    most_peers: int | None = None,
    route: str = "strided",
) -> Steps:
    """Steps that move the messages, and copy the boxes that stay on this rank.

    Both ends must cut a message alike, so `most_peers` is a bound that all ranks share.
    """
    planner = Planner(can, rank, size, Type.UINT8)
    planner.route, piece = route, piece_bytes(can, 2 * min(size - 1, most_peers or size))
    lengths = [sum(view.nbytes for view in views) for views in (*sends.values(), *recvs.values())]
    refuse_too_many_pieces(longest := max([1, *lengths]))
    for start in range(0, longest, piece):
        used = 0
        stretches: tuple[dict[int, Stretch], ...] = {}, {}
        boxes: tuple[list[Box], ...] = [] if start else list(own), []
        for side, messages in enumerate((sends, recvs)):
            for peer, views in messages.items():
                parts = window(views, start, start + piece)
                nbytes = sum(part.nbytes for part in parts)
                # Only a strided copy can reach the leaves of a tree.
                if len(parts) == 1 and parts[0].contiguous and parts[0].place.leaf is None:
                    stretches[side][peer] = parts[0].place, nbytes
                elif parts:
                    stretches[side][peer] = SCRATCH.plus(used), nbytes
                    boxes[side].extend(packing(SCRATCH.plus(used), parts))
                    used += nbytes + -nbytes % _ALIGNMENT
        planner.scratch_bytes = max(planner.scratch_bytes, used)
        planner.copy(paired(boxes[0]))
        planner.transfer(*stretches)
        planner.copy([reverse(each) for each in paired(boxes[1])])
    steps = planner.steps()
    # Messages of different lengths take different numbers of rounds. Ranks that one thread drives
    # must still begin the next call of a group in the same round, so each claims more than any has.
    steps.round_count = 1 << 32
    return steps
