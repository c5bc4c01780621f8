"""Piecing one channel's ring or tree together from what single ranks printed."""

from __future__ import annotations

import itertools

from .facts import RingLink, RingOrder, TreeLink

_OLD_WIDTH = 20  # up to 2.22, NCCL prints this many ranks of a ring and no sign of the rest


class Ring:
    """Rank 0 prints the order, but only its start; every rank may print its two neighbours."""

    def __init__(self) -> None:
        self.after: dict[int, int] = {}
        self.before: dict[int, int] = {}
        self.order: RingOrder | None = None
        self.disputed = False

    def add_order(self, order: RingOrder) -> None:
        known = self.order or order
        shorter, longer = sorted((known, order), key=lambda each: len(each.ranks))
        self.disputed |= shorter.ranks != longer.ranks[: len(shorter.ranks)]
        self.order = longer

    def add_link(self, link: RingLink) -> None:
        self._join(link.before, link.rank)
        self._join(link.rank, link.after)

    def _join(self, rank: int, after: int) -> None:
        self.disputed |= self.after.setdefault(rank, after) != after
        self.disputed |= self.before.setdefault(after, rank) != rank

    def pieces(self, size: int | None) -> tuple[list[list[int]], bool | None]:
        """The known stretches of the ring, and whether they are all of it (None: cannot tell)."""
        printed = self.order.ranks if self.order else ()
        stops_early = size and len(printed) < size and len(printed) != _OLD_WIDTH
        if stops_early and self.order and not self.order.cut:
            printed = printed[:-1]  # something else cut the line, perhaps within a number
        for rank, after in itertools.pairwise(printed):
            self._join(rank, after)
        if self.disputed:
            return [], False
        ranks = sorted({*printed, *self.after, *self.before})
        left = set(ranks)
        pieces = []
        # Open stretches start where no rank comes before. What is left after them is closed.
        for rank in [rank for rank in ranks if rank not in self.before] + ranks:
            piece = []
            while rank in left:
                left.remove(rank)
                piece.append(rank)
                rank = self.after.get(rank, -1)
            if piece:
                pieces.append(piece)
        if len(pieces) != 1:
            return pieces, False
        if size is not None:
            return pieces, len(ranks) == size
        if pieces[0][0] in self.before:
            return pieces, True
        return pieces, None if self.order and not self.order.cut else False


class Tree:
    """Every rank prints its parent and its children."""

    def __init__(self) -> None:
        self.parents: dict[int, int] = {}
        self.disputed = False

    def add_link(self, link: TreeLink) -> None:
        for rank, parent in [(link.rank, link.parent), *((c, link.rank) for c in link.children)]:
            self.disputed |= self.parents.setdefault(rank, parent) != parent

    def is_sound(self) -> bool:
        """Whether the links can be part of one tree: no two parents, no two roots and no loop."""
        if self.disputed or sum(parent == -1 for parent in self.parents.values()) > 1:
            return False
        cleared: set[int] = set()
        for rank in self.parents:
            path: set[int] = set()
            while rank in self.parents and rank not in cleared:
                if rank in path:
                    return False
                path.add(rank)
                rank = self.parents[rank]
            cleared |= path
        return True
