"""Lowering a call to steps. It is pure, and sees no buffer, stream or library.

Every rank must pick the same plan, so a plan depends only on what all ranks share: never on the
kind, layout or alignment of an array.

Whatever an engine cannot reduce by itself becomes the *ordered reduction*: an all-to-all that
brings the ranks' copies of a piece to one rank, a local fold in rank order, and an all-gather. It
moves the same bytes as a ring, and goes chunk by chunk so that its scratch memory is bounded.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .dtypes import COMPLEX_PARTS, FLOATS, FP8, Type
from .ops import Op, Reduction
from .steps import (
    FUNCTIONS,
    OUT,
    SCRATCH,
    TRANSFERS,
    Box,
    Capabilities,
    Copy,
    Fill,
    Fold,
    Local,
    Native,
    Place,
    Round,
    Steps,
    Strided,
    X,
)
from .views import reverse

SHORT_BYTES = 64 << 10  # up to this much over all ranks, every rank folds everything itself
FEW_RANKS = 3  # up to this many, sending to every rank directly takes no more bytes or messages
PACKET_BYTES = 16  # a GPU folds rows at full speed only if they are a multiple of this apart
LONG_BYTES = 1 << 20  # from here on that is worth one more, short chunk
MOST_BYTES = 1 << 40  # of what goes in pieces, each of which takes time and memory to plan
HALF_RANKS = 8  # up to this many, float16 and bfloat16 may be rounded at every hop

# Integers that sort as floats do, with NaN at the end that wins. See src/fold/arithmetic.h.
_KEY_TYPES = {Type.FLOAT32: Type.UINT32, Type.FLOAT64: Type.UINT64}
_KEY_OPS = {Op.MAXIMUM: (Op.MAX_KEY, Op.MAX), Op.MINIMUM: (Op.MIN_KEY, Op.MIN)}


def route(
    name: str, reduction: Reduction, can: Capabilities, size: int, *, deterministic: bool
) -> str:
    """Whether the engine does this reduction itself, does another in its place, or neither."""
    code, op = reduction.type, reduction.op
    rounds_off = code in FLOATS or code in COMPLEX_PARTS
    if not can.in_rank_order and (
        (deterministic and rounds_off) or (_too_narrow(reduction, size) and not reduction.native)
    ):
        return "ordered"
    if reduction.scale is not None and not can.premultiplies:
        return "ordered"
    if (code, op) not in can.reductions:
        # The keys are made in `out`, which only an all-reduce has in full on every rank.
        keyed = name == "all_reduce" and code in _KEY_TYPES and op in _KEY_OPS
        return "substituted" if keyed and can.takes_keys and not reduction.native else "ordered"
    if op is Op.AVG and can.premultiplies and not reduction.native:
        return "substituted" if average_can_overflow(code, size) else "native"
    return "substituted" if reduction.truth else "native"


def _too_narrow(reduction: Reduction, size: int) -> bool:
    """Whether too much is lost by rounding to the type at every hop."""
    if reduction.type in FP8:  # even in a maximum, NCCL turns an infinity into a finite number
        return True
    is_half = reduction.type in (Type.FLOAT16, Type.BFLOAT16)
    return is_half and size > HALF_RANKS and reduction.op in (Op.SUM, Op.PROD, Op.AVG)


def average_can_overflow(code: Type, size: int) -> bool:
    """Whether NCCL's sum of `x * (1 / size)` can be rounded up beyond the largest finite number.

    It cannot if `size` is a power of two. For few ranks, a test tries every order of adding.
    """
    if size <= HALF_RANKS:
        return size == {Type.BFLOAT16: 6, Type.FLOAT32: 6, Type.FLOAT64: 5}.get(code)
    return size.bit_count() > 1


def refuse_too_many_pieces(nbytes: int) -> None:
    """A view that repeats its elements can be far larger than any memory."""
    if nbytes > MOST_BYTES:
        raise ValueError(
            f"{nbytes:,} bytes are over the limit of 1 TiB for a call that goes in pieces; "
            "pass a part of the array at a time"
        )


Stretch: TypeAlias = tuple[Place, int]  # a place, and a number of elements


class Planner:
    """Builds the steps of one call on one rank. Counts are in elements of `element`."""

    def __init__(self, can: Capabilities, rank: int, size: int, element: Type) -> None:
        self.can, self.rank, self.size = can, rank, size
        self.element, self.width = element, element.size
        self.rounds = [Round()]
        self.scratch_bytes = 0
        self.route = "native"
        self._launched = False
        self._area_bytes = 0

    def steps(self) -> Steps:
        # Sends and recvs are compared only in pairs. An empty collective compares all ranks.
        # A halo goes without: its pairs link the whole grid, and no rank waits for a far one.
        rounds, first = self.rounds, self.rounds[0]
        if self.route in ("ordered", "transfers", "strided"):
            empty = Native("ncclAllGather", None, None, 0, Type.UINT8)
            if self.can.compares_calls:
                rounds = [Round(natives=[empty]), *rounds]
            elif self.can.signs_messages and all(
                each.function in TRANSFERS for each in first.natives
            ):
                rounds = [Round(first.before, [empty, *first.natives], first.after), *rounds[1:]]
        return Steps(rounds, self.scratch_bytes, self.route)

    # Steps

    def local(self, step: Local) -> None:
        last = self.rounds[-1]
        (last.after if self._launched else last.before).append(step)

    def copy(self, boxes: Sequence[Box]) -> None:
        if boxes:
            self.local(Strided(tuple(boxes)))

    def follow(self, rounds: Sequence[Round]) -> None:
        """Go on with the rounds of another plan."""
        for each in rounds:
            for step in each.before:
                self.local(step)
            self.launch(each.natives)
            self.rounds[-1].after += each.after

    def launch(self, natives: Sequence[Native]) -> None:
        """Even an empty launch takes a round, to stay in step with ranks on the same thread."""
        if self._launched:
            self.rounds.append(Round())
        self.rounds[-1].natives += natives
        self._launched = True

    def moving(
        self, name: str, source: Place | None, target: Place | None, count: int, peer: int | None
    ) -> Native:
        """A call that only moves elements, as a type that every engine has."""
        kind = self.element.carrier
        elements = count * self.width // kind.size
        return Native(FUNCTIONS[name], source, target, elements, kind, peer=peer)

    def transfer(self, sends: dict[int, Stretch], recvs: dict[int, Stretch]) -> None:
        """Sends and recvs that run together, with a copy in place of the pair to this rank."""
        if self.route == "native":
            self.route = "transfers"
        natives = []
        for distance in range(1, self.size):
            to, sender = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            if to in sends:
                place, count = sends[to]
                natives.append(self.moving("send", place, None, count, to))
            if sender in recvs:
                place, count = recvs[sender]
                natives.append(self.moving("recv", None, place, count, sender))
        self.launch(natives)
        if self.rank in sends and self.rank in recvs:
            (source, count), (target, _) = sends[self.rank], recvs[self.rank]
            if source != target and count:
                self.local(Copy(target, source, count * self.width))

    def blocks(self, start: Place, counts: Sequence[int]) -> dict[int, Stretch]:
        """One stretch for each rank, back to back."""
        offsets = itertools.accumulate(counts, initial=0)
        return {
            rank: (start.plus(offset * self.width), count)
            for rank, (offset, count) in enumerate(zip(offsets, counts, strict=False))
        }

    # Moving

    def move(self, name: str, source: Place, target: Place, count: int, root: int = 0) -> None:
        """broadcast, all_gather, gather, scatter or all_to_all, of `count` elements a block."""
        is_root = self.rank == root
        reads = is_root or name not in ("broadcast", "scatter")
        writes = is_root or name != "gather"
        has_it = self.can.personal_collectives or name == "all_gather"
        if name != "broadcast" and not (has_it and count <= self.can.largest_count):
            counts = [count] * self.size
            self.move_uneven(name, source, target, counts, counts, root)
            return
        peer = None if name.startswith("all_") else root
        places = (source if reads else None), (target if writes else None)
        self.launch([self.moving(name, *places, count, peer)])

    def move_uneven(
        self,
        name: str,
        source: Place,
        target: Place,
        sent: Sequence[int],
        received: Sequence[int],
        root: int = 0,
    ) -> None:
        """The same with a count for each rank, as sends and recvs."""
        everyone, is_root = range(self.size), self.rank == root
        if name == "all_gather" and self._is_short(received):
            self._gather_padded(source, target, received)
        elif name == "all_gather":
            sends = dict.fromkeys(everyone, (source, received[self.rank]))
            self.transfer(sends, self.blocks(target, received))
        elif name == "gather":
            recvs = self.blocks(target, received) if is_root else {}
            self.transfer({root: (source, received[self.rank])}, recvs)
        elif name == "scatter":
            sends = self.blocks(source, sent) if is_root else {}
            self.transfer(sends, {root: (target, sent[self.rank])})
        else:
            self.transfer(self.blocks(source, sent), self.blocks(target, received))

    def _is_short(self, counts: Sequence[int]) -> bool:
        longest = max(counts) * self.width
        fits = 2 * (self.size + 1) * longest <= self.can.scratch_bytes
        return self.size > FEW_RANKS and longest <= self.can.short_block_bytes and fits

    def _padded(self, area: int, counts: Sequence[int]) -> Place:
        """Scratch with a block for each rank, as long as the longest. Only zeros pad them."""
        start = self._scratch(area, elements := self.size * max(counts))
        if min(counts) < max(counts):
            self.local(Fill(start, b"\0", elements * self.width))
        return start

    def _padding(self, padded: Place, packed: Place, counts: Sequence[int]) -> list[Box]:
        """The boxes that copy blocks which lie back to back to their places among padded ones."""
        stride = max(counts) * self.width
        return [
            Box(padded.plus(rank * stride), place, count * self.width)
            for rank, (place, count) in self.blocks(packed, counts).items()
            if count
        ]

    def _gather_padded(self, source: Place, target: Place, counts: Sequence[int]) -> None:
        self.route, longest = "transfers", max(counts)
        padded = self._padded(0, counts)
        mine = padded.plus(self.rank * longest * self.width)
        if counts[self.rank]:
            self.local(Copy(mine, source, counts[self.rank] * self.width))
        self.launch([self.moving("all_gather", mine, padded, longest, None)])
        self.copy([reverse(box) for box in self._padding(padded, target, counts)])

    def barrier(self) -> None:
        """An all-reduce of one number, which nobody reads.

        An engine that compares calls waits for all ranks in order to do so, and needs no number.
        """
        if self.can.compares_calls:
            self.launch([Native("ncclAllReduce", None, None, 0, self.element, Op.MAX)])
            return
        self.scratch_bytes = 2 * self.width
        total = SCRATCH.plus(self.width)
        self.launch([Native("ncclAllReduce", SCRATCH, total, 1, self.element, Op.MAX)])

    # Reducing

    def reduce(
        self, name: str, count: int, reduction: Reduction, root: int, *, deterministic: bool
    ) -> None:
        """all_reduce, reduce or reduce_scatter. `count` is that of the result."""
        refuse_too_many_pieces(count * self.width)
        self.route = route(name, reduction, self.can, self.size, deterministic=deterministic)
        if self.size == 1 and reduction.scale is not None:
            self.route = "ordered"  # NCCL's one-rank kernel has dropped elements at some lengths
        if name == "reduce_scatter" and not self.can.reduce_scatters:
            self.route = "ordered"
        peer = root if name == "reduce" else None
        if self.route != "ordered":
            op = Op.SUM if reduction.op is Op.AVG and self.size == 1 else reduction.op
            target = OUT if peer in (None, self.rank) else None
            call = Native(
                FUNCTIONS[name], X, target, count, self.element, op, peer, reduction.scale
            )
            if self.route == "native":
                self.launch([call])
            else:
                self._substitute(call)
        elif name == "reduce_scatter":
            self.reduce_uneven([count] * self.size, reduction)
        else:
            self._reduce_in_order(count, reduction, peer)

    def _substitute(self, call: Native) -> None:
        """Make another call of the engine in its place, with passes over the data around it."""

        def convert(source: Place, code: Type, op: Op) -> None:
            if call.target is not None and call.elements:
                self.local(Fold(OUT, source, 1, 0, call.elements, code, op))

        if call.op in _KEY_OPS:
            keys, (to_keys, op) = _KEY_TYPES[call.type], _KEY_OPS[call.op]
            convert(X, keys, to_keys)
            self.launch([call._replace(source=OUT, type=keys, op=op)])
            convert(OUT, keys, Op.FROM_KEY)
        elif call.op is Op.AVG:
            # Half the average cannot overflow, and but for subnormals it has the same digits.
            self.launch([call._replace(op=Op.SUM, scale=0.5 / self.size)])
            convert(OUT, call.type, Op.DOUBLE)
        elif (Type.BOOL, call.op) in self.can.reductions:  # it reads a uint8 as 0 or 1
            self.launch([call._replace(type=Type.BOOL)])
        else:  # the largest of the bytes 2 and 0 is 2, and a true result should be 1
            self.launch([call])
            convert(OUT, Type.BOOL, Op.OR)

    def _scratch(self, area: int, elements: int) -> Place:
        """Scratch is cut into areas of one size, so that chunks do not tread on each other."""
        start = area * self._area_bytes
        self.scratch_bytes = max(self.scratch_bytes, start + elements * self.width)
        return SCRATCH.plus(start)

    def _whole_packets(self, length: int) -> int:
        long = length * self.width >= LONG_BYTES
        return length - length % (PACKET_BYTES // self.width) if long else length

    def _size_areas(self, longest_piece: int) -> int:
        """Choose the elements in a piece. An area holds one piece for each rank, and one more."""
        fits = self.can.scratch_bytes // (self.size + 1) // self.width
        piece = self._whole_packets(max(1, min(longest_piece, fits)))
        self._area_bytes = -(-(self.size + 1) * piece * self.width // 256) * 256
        return piece

    def _terms(self, source: Place, count: int, reduction: Reduction, slot: int = 0) -> Place:
        """Where this rank's contribution is, after multiplying it if the operation says so."""
        if reduction.scale is None or not count:
            return source
        target = self._scratch(1, slot + count).plus(slot * self.width)
        self.local(Fold(target, source, 1, 0, count, self.element, Op.SCALE, reduction.scale))
        return target

    def _fold(
        self,
        target: Place,
        rows: int,
        count: int,
        reduction: Reduction,
        source: Place = SCRATCH,
        *,
        prefixes: bool = False,
        second: Place | None = None,
        row: int = 0,
    ) -> None:
        """`row` is the distance between rows, in elements, if that is more than `count`."""
        how = Type.BOOL if reduction.truth else reduction.type, reduction.op, 1.0, prefixes
        if count:
            stride = (row or count) * self.width
            self.local(Fold(target, source, rows, stride, count, *how, second))

    def _chunks(self, count: int, *, divide: bool = True) -> Iterator[tuple[int, int, bool]]:
        """Cut into (offset in bytes, length, divided). A divided chunk has that length per rank."""
        n = self.size
        refuse_too_many_pieces(count * self.width)
        if count * n * self.width <= SHORT_BYTES and self._size_areas(count) >= count:
            yield 0, count, False
            return
        piece, done = self._size_areas(max(count // n, count % n) if divide else count), 0
        while done < count:
            rest = count - done
            short = rest <= piece and rest * n * self.width <= SHORT_BYTES
            divided = divide and rest >= n and not short
            length = self._whole_packets(min(piece, rest // n if divided else rest))
            yield done * self.width, length, divided
            done += length * n if divided else length

    def _reduce_in_order(self, count: int, reduction: Reduction, root: int | None) -> None:
        n, receives = self.size, root in (None, self.rank)
        collect = "all_gather" if root is None else "gather"
        # With two ranks, a root would receive as many bytes if the work were divided.
        for offset, length, divided in self._chunks(count, divide=root is None or n > 2):
            terms = self._terms(X.plus(offset), length * n if divided else length, reduction)
            rows, out = self._scratch(0, (n + 1) * length), OUT.plus(offset)
            if n == 2 and self.can.folds_apart and (divided or root is not None):
                self._fold_pair(terms, rows, out, length, reduction, root)
                continue
            if not divided:
                self.move(collect, terms, rows, length, root or 0)
                if receives:
                    self._fold(out, n, length, reduction)
                continue
            mine = out.plus(self.rank * length * self.width) if receives else rows
            self.move("all_to_all", terms, rows, length)
            self._fold(mine, n, length, reduction)
            self.move(collect, mine, out, length, root or 0)

    def _fold_pair(
        self, terms: Place, rows: Place, out: Place, length: int, how: Reduction, root: int | None
    ) -> None:
        """A chunk of two ranks, whose own terms are folded from where they are."""
        me, other = self.rank, 1 - self.rank
        half = length * self.width if root is None else 0  # with no root each owns one half
        sends = {other: (terms.plus(other * half), length)} if root != me else {}
        self.transfer(sends, {other: (rows, length)} if root != other else {})
        if root != other:
            first, second = (rows, terms.plus(half)) if me else (terms, rows)
            self._fold(out.plus(me * half), 2, length, how, first, second=second)
        if root is None:
            self.move("all_gather", out.plus(me * half), out, length)

    def reduce_uneven(self, counts: Sequence[int], reduction: Reduction) -> None:
        """A reduce-scatter that gives rank r `counts[r]` elements."""
        self.route = "ordered"
        refuse_too_many_pieces(max(counts) * self.width)
        piece, parts = self._size_areas(max(counts)), self.blocks(X, counts)
        if self._is_short(counts):
            self._reduce_padded(counts, reduction)
            return
        for done in range(0, max(*counts, 1), piece):
            sends = {}
            for rank, (start, count) in parts.items():
                length = max(0, min(piece, count - done))
                source = start.plus(done * self.width) if length else X
                sends[rank] = self._terms(source, length, reduction, rank * piece), length
            length = sends[self.rank][1]
            rows = self._scratch(0, self.size * length)
            self.transfer(sends, self.blocks(rows, [length] * self.size))
            self._fold(OUT.plus(done * self.width), self.size, length, reduction)

    def _reduce_padded(self, counts: Sequence[int], reduction: Reduction) -> None:
        longest, terms = max(counts), X
        if min(counts) < longest:
            terms = self._padded(1, counts)
            self.copy(self._padding(terms, X, counts))
        terms = self._terms(terms, self.size * longest, reduction)
        self.move("all_to_all", terms, self._scratch(0, self.size * longest), longest)
        self._fold(OUT, self.size, counts[self.rank], reduction, row=longest)

    def scan(self, count: int, reduction: Reduction, identity: bytes | None) -> None:
        """A prefix over the ranks: an exclusive one if `identity` is given."""
        self.route = "ordered"
        if self.size <= FEW_RANKS:
            self._scan_directly(count, reduction, exclusive=identity is not None)
        else:
            self._scan_divided(count, reduction, shift=identity is not None)
        if identity is not None and self.rank == 0 and count:
            self.local(Fill(OUT, identity, count * self.width // len(identity)))

    def _scan_directly(self, count: int, reduction: Reduction, *, exclusive: bool) -> None:
        """Each rank sends its terms to all that need them."""
        rows = self.rank + 1 - exclusive
        for offset, length, _ in self._chunks(count, divide=False):
            terms = self._terms(X.plus(offset), length, reduction)
            alone = rows == 1 and not exclusive  # then its terms need not be gathered
            sends = dict.fromkeys(
                range(self.rank + (exclusive or alone), self.size), (terms, length)
            )
            self.transfer(sends, self.blocks(self._scratch(0, rows * length), [length] * rows))
            if rows:
                self._fold(OUT.plus(offset), rows, length, reduction, terms if alone else SCRATCH)

    def _scan_divided(self, count: int, reduction: Reduction, *, shift: bool) -> None:
        n = self.size
        for offset, length, divided in self._chunks(count):
            terms = self._terms(X.plus(offset), length * n if divided else length, reduction)
            rows, out = self._scratch(0, (n + 1) * length), OUT.plus(offset)
            if not divided:
                self.move("all_gather", terms, rows, length)
                if self.rank >= shift:
                    self._fold(out, self.rank + 1 - shift, length, reduction)
                continue
            # The rows arrive one place late for an exclusive scan, so that row r goes to rank r+1.
            first = rows.plus(shift * length * self.width)
            self.move("all_to_all", terms, first, length)
            self._fold(first, n, length, reduction, first, prefixes=True)
            self.move("all_to_all", rows, out, length)
