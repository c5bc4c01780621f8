"""Launching calls: stage the buffers, order the streams, run the plans, keep the books.

Nothing is on a stream before its NCCL group ends, so a group is run round by round. Plain
collectives share a round. A call of several rounds has them to itself, and the user's sends and
recvs go last, because there are no tags to keep them apart from a plan's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from . import _region, _state
from ._call import Call
from ._claims import Buffer
from ._dtypes import has_gaps
from ._engine.base import Batch, Stalled
from ._errors import Error
from ._ledger import LOG
from ._memory import pool_of
from ._plan import Local, Round
from ._recipes import NEVER
from ._region import Region
from ._replay import Replay, operations, run_local
from ._runtime.cuda import LEGACY_STREAM, PER_THREAD_STREAM
from ._session import Session
from ._timeline import Source, Stamp, Timeline, foreign_line
from ._work import Work


class _Bound:
    """A call with its buffers in the device's memory."""

    __slots__ = ("bases", "call", "sequence", "source", "sources", "staged_out", "target")

    def __init__(self, call: Call, line: Timeline) -> None:
        self.call, self.sequence = call, 0
        self.staged_out: np.ndarray | None = None
        self.source = None if call.source is None else self._stage_in(call.source, line)
        self.target = None if call.target is None else self._stage_out(call.target, line)
        self.bases = {
            "x": self.source._address if self.source is not None else 0,
            "out": self.target._address if self.target is not None else 0,
        }
        self.sources: dict[Source, int] = {}
        if self.source is not None:  # raises if it is what a failed call left behind
            start = self.source._address
            self.sources = dict(self.source._block.provenance(start, start + self.source._nbytes))

    def _stage_in(self, x: Buffer, line: Timeline) -> Region:
        runtime, dtype = line.runtime, self.call.recipe.dtype
        if isinstance(x, Region):
            if not self.call.snapshot:
                return x
            region = Region._new(runtime, x._shape, dtype, line)
            _region.copy(region, x, line)
        elif runtime.is_gpu:
            region = Region._new(runtime, x.shape, dtype, line)
            _region.upload(region, x, line)
        else:
            direct = _usable(x) and not self.call.snapshot
            region = _region.borrow(x if direct else np.array(x, dtype, order="C"), runtime)
        return region

    def _stage_out(self, out: Buffer, line: Timeline) -> Region:
        runtime, dtype = line.runtime, self.call.recipe.dtype
        if isinstance(out, Region):
            return out
        if not runtime.is_gpu and _usable(out) and not has_gaps(dtype):
            return _region.borrow(out, runtime)
        self.staged_out = out
        return Region._new(runtime, out.shape, dtype, line)


def _usable(array: np.ndarray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _local_steps(steps: list[tuple[_Bound, Round]]) -> int:
    return sum(len(step.before) + len(step.after) for _, step in steps)


class _Track:
    """One communicator's share of a launch, all on one stream."""

    def __init__(self, session: Session, calls: list[Call], *, shared: bool) -> None:
        """`shared`: another communicator in the launch was given one of the same streams."""
        self.session = session
        self.calls = sorted(calls, key=lambda call: call.recipe.signature.transfer is not None)
        self.capturing = calls[0].capturing
        self.lines = list(dict.fromkeys(call.line for call in calls))
        self.line = self.lines[0]
        # On the worker thread, the per-thread handle means another stream. And two ranks that
        # share a stream would each wait for the other behind it.
        per_thread = self.line.runtime.is_gpu and self.line.handle == PER_THREAD_STREAM
        if per_thread or (shared and not self.capturing):
            self.line = session.home
        self.stream = self.line.handle
        self.bound: list[_Bound] = []
        self.scratch: Region | None = None
        self.rounds: list[list[tuple[_Bound, Round]]] = []

    def stage(self) -> None:
        """Everything that can fail without harm, because nothing has been sent."""
        line = self.line
        for other in self.lines:
            if other is not line:
                line.after(other, other.mark())
        self.bound = [_Bound(call, line) for call in self.calls]
        nbytes = max(call.recipe.plan.scratch_bytes for call in self.calls)
        if nbytes and self.capturing:
            raise ValueError(
                "this call cannot be captured into a CUDA graph, because it needs scratch memory"
            )
        if nbytes:  # shared, because plans that use it run one after another
            self.scratch = Region._new(line.runtime, (nbytes,), np.dtype(np.uint8), line)
        fusing = False
        for bound in self.bound:
            bound.bases["scratch"] = self.scratch._address if self.scratch is not None else 0
            plan = bound.call.recipe.plan
            if bound.call.recipe.signature.transfer is not None:
                continue
            if fusing and plan.fusable:
                self.rounds[-1].append((bound, plan.rounds[0]))
            else:
                self.rounds += [[(bound, step)] for step in plan.rounds]
            fusing = plan.fusable

    def add_transfers(self, rounds: int) -> None:
        self.rounds += [[] for _ in range(rounds - len(self.rounds))]
        for bound in self.bound:
            if bound.call.recipe.signature.transfer is not None:
                self.rounds[-1].append((bound, bound.call.recipe.plan.rounds[0]))

    def order(self) -> None:
        """Make the stream wait for whatever must come first."""
        session, line = self.session, self.line
        if session.line is not line:
            session.move_to(line)
        if self.scratch is not None:
            self.scratch._block.order(line, writing=True)
        for bound in self.bound:
            if bound.source is not None:
                bound.source._block.order(line, writing=False)
            if bound.target is not None:
                bound.target._block.order(line, writing=True)
        line.reserve(max(map(_local_steps, self.rounds), default=1))

    def order_graph(self) -> None:
        """Make every replay wait for the work that other streams still have on the buffers."""
        ahead = {
            other
            for bound in self.bound
            for region in (bound.source, bound.target)
            if region is not None
            for other, ticket in region._block.pending(writing=region is bound.target)
            if ticket > other.retired and other is not self.line
        }
        runtime = self.line.runtime
        for other in ahead:
            # A stream known by its handle alone may be gone, and the default one cannot be touched.
            if (other.owned or other.keeper is not None) and other.usable():
                stamp = Stamp(runtime, runtime.stamp(other.handle))
                self.session.captured[stamp] = stamp
                runtime.graph_wait(self.stream, stamp.handle)

    def number(self) -> None:
        """From here on the calls count as issued, and their outputs as depending on them."""
        session = self.session
        for bound in self.bound:
            bound.sequence = sequence = session.issued + 1
            session.log[sequence % LOG] = bound.call.recipe.entry
            session.hidden += bound.call.recipe.signature.internal
            session.issued = sequence
            if (out := bound.target) is not None:
                sources = {**bound.sources, session: sequence}
                out._block.will_hold(out._address, out._address + out._nbytes, sources)

    def run_local(self, bound: _Bound, steps: list[Local]) -> None:
        run_local(self.line.runtime, steps, bound.bases, self.stream)

    def batch(self, index: int) -> Batch:
        calls = []
        for bound, step in self.rounds[index]:
            calls += operations(step.natives, bound.bases, bound.call.recipe.label, bound.sequence)
        return Batch(self.session.engine, self.stream, calls, (self.bound, self.scratch))

    def record(self, work: Work) -> None:
        """Put a ticket behind the calls, and tell the buffers and the other streams of it."""
        session, line = self.session, self.line
        ticket = line.mark()
        for bound in self.bound:
            session.log[bound.sequence % LOG] = (bound.call.recipe.signature, line, ticket)
            if bound.source is not None:
                bound.source._block.was_read(line, ticket)
            if bound.target is not None:
                bound.target._block.was_written(line, ticket)
        if self.scratch is not None:
            self.scratch._block.was_written(line, ticket)
        for other in {*self.lines, *(each for call in self.calls for each in call.followers)}:
            if other is not line:
                other.after(line, ticket)
                other.mark()  # so that it is not taken to be idle
        work._tickets[line] = ticket

    def hand_over(self, work: Work) -> None:
        """Arrange for results that were staged to reach the user's arrays."""
        line = self.line
        work._dependencies[self.session] = self.session.issued
        for bound in self.bound:
            for source, sequence in bound.sources.items():
                work._dependencies[source] = max(sequence, work._dependencies.get(source, 0))
            out, staged = bound.staged_out, bound.target
            if out is None or staged is None or not staged._nbytes:
                continue
            if line.runtime.is_gpu:
                work._tickets[line], deliver = _region.download(staged, line)
                work._deliveries.append(partial(deliver, out))
            else:
                values = _region.host_view(staged._address, staged._shape, staged._dtype, staged)
                work._deliveries.append(partial(np.copyto, out, values))

    def remember(self) -> None:
        """Give the recipes their shortcuts, now that the engine has connected for them."""
        session = self.session
        if session.tracer is not None or session.exchanges_checks:
            return
        engine, runtime = session.engine, session.runtime
        for recipe in (call.recipe for call in self.calls if call.recipe.repeat is None):
            signature = recipe.signature
            if signature.internal or (signature.transfer and signature.peer == session.rank):
                continue  # shortcuts neither hide a call from history nor look for its other half
            # An all-to-all in place needs a copy first, which the shortcuts do not make.
            in_place = NEVER if recipe.signature.name == "all_to_all" else recipe.in_place
            layout = recipe.in_bytes, recipe.out_bytes, recipe.dtype.alignment, in_place
            if (native := recipe.bare_call) is not None:
                recipe.repeat = engine.repeater(native, recipe.label, *layout)
            if recipe.repeat is None and not (runtime.is_gpu or has_gaps(recipe.dtype)):
                recipe.repeat = Replay(engine, runtime, recipe.plan, recipe.label, layout)
            if recipe.repeat is not None and not runtime.is_gpu:
                recipe.now = session.inline_repeater(recipe)


def launch(calls: Sequence[Call], work: Work, *, will_wait: bool) -> None:
    """Launch the calls as a group. `work` then knows what to wait for."""
    by_session: dict[Session, list[Call]] = {}
    for call in calls:
        by_session.setdefault(call.session, []).append(call)
    shared = len(by_session) > 1 and _share_a_stream(calls)
    tracks = [
        _Track(session, its_calls, shared=shared) for session, its_calls in by_session.items()
    ]
    with contextlib.ExitStack() as locks:
        for session in sorted(by_session, key=id):
            locks.enter_context(session.lock)
        for track in tracks:
            session = track.session
            if session.ready and not track.capturing:
                pool_of(session.runtime).sweep()
                session.confirm_alive()
            session.ensure_ready(track.calls[0].recipe.signature.name)
        for track in tracks:
            track.stage()
        inline = will_wait and len(tracks) == 1 and _can_run_here(tracks[0])
        if inline:
            tracks[0].stream = 0
        for track in tracks:
            if track.capturing:
                track.order_graph()
            elif not inline:
                track.order()
        try:
            _run(tracks, work, inline=inline)
        except BaseException as error:
            for track in tracks:
                track.session.give_up(error)
                if track.stream:  # whatever was queued still uses them
                    _state.leaked.append(track.bound)
                    _state.leaked.append(track.scratch)
            if isinstance(error, Error | Stalled):
                raise tracks[0].session.failure() from None
            tracks[0].session.reported = True
            raise
        for track in tracks:
            if not track.capturing:
                track.hand_over(work)
                track.remember()


def _share_a_stream(calls: Sequence[Call]) -> bool:
    return len({(call.session, call.line) for call in calls}) > len({call.line for call in calls})


def _can_run_here(track: _Track) -> bool:
    """A blocking call on the CPU skips the stream's thread, if nothing is ahead of it."""
    if track.line.runtime.is_gpu or len(track.lines) > 1:
        return False
    for call in track.calls:
        if isinstance(call.source, Region) or isinstance(call.target, Region):
            return False
    return track.session.idle(track.line)


def _run(tracks: list[_Track], work: Work, *, inline: bool) -> None:
    def check() -> None:
        for track in tracks:
            if not track.capturing:
                track.session.poll()
            track.session.raise_if_failed()

    rounds = max(1, *(len(track.rounds) for track in tracks))
    traced = []
    for track in tracks:
        track.session.ensure_ready("the call")  # it may have failed while we waited for room
        track.add_transfers(rounds)
        if not track.capturing:
            track.number()
        if (tracer := track.session.tracer) is not None:
            shown = [(bound.call, bound.sequence - track.session.hidden) for bound in track.bound]
            traced.append(tracer.begin(shown, track.line, inline=inline))

    for index in range(rounds):
        batches: dict[str, list[Batch]] = {}
        for track in tracks:
            if index and not (inline or track.capturing):
                track.line.mark()  # counts against the cap on work in flight
            for bound, step in track.rounds[index]:
                track.run_local(bound, step.before)
            if (batch := track.batch(index)).operations:
                batches.setdefault(batch.engine.backend, []).append(batch)
        for group in batches.values():
            group[0].engine.launch(group, check)
        for track in tracks:
            for bound, step in track.rounds[index]:
                track.run_local(bound, step.after)

    for finish in traced:
        finish()
    for track in tracks:
        if inline:
            track.session.confirm(track.session.issued)
        elif track.capturing:
            _keep_for_graph(track)
        else:
            track.record(work)


def _keep_for_graph(track: _Track) -> None:
    """A graph can be replayed at any time, and pynccl does not hear of it."""
    line = track.line
    for bound in track.bound:
        for region in (bound.source, bound.target):
            if region is not None:
                track.session.captured.setdefault((region._address, region._nbytes), region)
                region._block.reusable = False
                region._block.follow(foreign_line(line.runtime, LEGACY_STREAM))
                if line.owned or line.keeper is not None:
                    region._block.follow(line)
