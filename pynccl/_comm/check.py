"""`check=True` on engines that do not compare calls themselves: exchange them first."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .._errors import SAME_ORDER, MismatchError, describe_mismatch
from .._glue import MAY_WAIT, Call
from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .._plans.staging import stage
from .._streams.launch import launch
from .._streams.queue import Queue
from .launch import await_call, prepare, refuse_lone_halves, tasks_for
from .program import remember
from .sites import site_text
from .state import CommState

_NOTE = np.dtype([("digest", np.int64), ("text", "S248")])


class _Part(NamedTuple):
    """One call, and its leaves if it has any."""

    comm: CommState
    queue: Queue
    calls: tuple[Call, ...]

    @property
    def signature(self) -> Signature:
        signature: Signature = self.calls[0].plan.signature
        return signature

    @property
    def text(self) -> str:
        site = site_text(self.calls[0].site)
        return f"{self.signature} at {site}" if site else str(self.signature)


_Halves: TypeAlias = tuple[deque[_Part], deque[_Part]]  # the sends to a peer, and the recvs


def _note(part: _Part | None) -> NDArray:
    if part is None:
        return np.zeros((), _NOTE)
    digest = part.signature.digest()
    return np.array((digest, part.text.encode()[:248]), _NOTE)


def _text(note: NDArray) -> str:
    return str(note["text"].item().decode(errors="replace"))


def _note_call(
    about: _Part, name: str, peer: int | None, x: NDArray | None, out: NDArray | None
) -> Call:
    """A call that carries notes. If it hangs, the message names the call that it is about."""
    shown = about.signature._replace(internal=not about.signature.continues)
    if peer is not None:
        shown = shown._replace(transfer=name)
    state, key = about.comm, ("note", name, peer, shown)
    if (found := state.programs.get(key)) is None:
        shape = () if peer is None else (2,)
        plan = state.plans.fixed(name, None, peer, False, shape, _NOTE, shown=shown)
        plan.label = bytes(8) + plan.label[8:]  # no digest: notes must travel even if calls differ
        remember(state, key, found := stage(plan, x, out))
    call = Call(found[0], x, out)
    call.staging, call.site = found[1], about.calls[0].site
    call.comm, call.queue = state, about.queue
    return call


def _exchange(calls: list[Call]) -> None:
    if tasks := tasks_for(calls):
        launch(tasks, MAY_WAIT, prepare)
        await_call(tasks)


def _refuse(failures: dict[CommState, tuple[_Part, str]]) -> None:
    for state, (part, text) in failures.items():
        # Nothing is in flight, and halting could cut off a rank that is still reading our note.
        state.fail(MismatchError(text), halt=False, call=str(part.signature))
    for state in failures:
        raise state.failure.exception()


def _check_collectives(parts: Sequence[_Part]) -> None:
    notes = {p: np.empty(p.comm.size, _NOTE) for p in parts if p.comm.exchanges_checks}
    _exchange(
        [_note_call(part, "all_gather", None, _note(part), out) for part, out in notes.items()]
    )
    failures = {}
    for part, found in notes.items():
        if len(set(found["digest"].tolist())) > 1:
            texts = [_text(found[rank, ...]) for rank in range(len(found))]
            text = describe_mismatch(texts, part.comm.names, advice=SAME_ORDER)
            failures[part.comm] = part, text
    _refuse(failures)


def _check_transfers(waiting: dict[tuple[CommState, int], _Halves]) -> list[_Part]:
    """Tell each peer the next send and the next recv for it. Takes out those that match."""
    pairs = {key: [side[0] if side else None for side in halves] for key, halves in waiting.items()}
    theirs = {key: np.empty(2, _NOTE) for key in pairs}
    calls = []
    for key, (send, recv) in pairs.items():
        about = send or recv
        assert about is not None
        calls.append(_note_call(about, "send", key[1], np.stack([_note(send), _note(recv)]), None))
        calls.append(_note_call(about, "recv", key[1], None, theirs[key]))
    _exchange(calls)

    cleared, failures = [], {}
    for (state, peer), mine in pairs.items():
        notes, halves = theirs[state, peer], waiting[state, peer]
        met = [(side, part, notes[1 - side, ...]) for side, part in enumerate(mine) if part]
        matched = [(side, part, note) for side, part, note in met if _text(note)]
        cleared += [halves[side].popleft() for side, _, _ in matched]
        if not any(halves):
            del waiting[state, peer]
        wrong = [each for each in matched if each[2]["digest"] != _note(each[1])["digest"]]
        if wrong or not matched:
            _, part, note = (wrong or met)[0]
            other = _text(note) or _text(notes[0, ...]) or _text(notes[1, ...])
            texts = {state.rank: part.text, peer: other}
            what = "a send and its recv differ" if wrong else "each rank is waiting for the other"
            failures[state] = part, describe_mismatch(texts, state.names, what=what)
    _refuse(failures)
    return cleared


def checked(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """Recorded calls in batches, each to be launched before the next is asked for.

    Those that are checked go one call at a time, so that ranks may group their calls differently.
    """
    collectives: dict[CommState, list[_Part]] = {}
    waiting: dict[tuple[CommState, int], _Halves] = {}
    unchecked = []
    for index, call in enumerate(calls):
        if call.plan.leaf:
            continue
        state = call.comm
        part = _Part(state, call.queue, tuple(calls[index : index + 1 + call.plan.leaves]))
        if not call.plan.transfer:
            collectives.setdefault(state, []).append(part)
        elif call.plan.to_self or not state.exchanges_checks:
            unchecked.append(part)
        else:
            halves = waiting.setdefault((state, part.signature.peer or 0), (deque(), deque()))
            halves[part.signature.transfer == "recv"].append(part)
    for state in {part.comm for part in unchecked}:
        refuse_lone_halves([part.calls[0] for part in unchecked if part.comm is state])
    for row in itertools.zip_longest(*collectives.values()):
        batch = [part for part in row if part is not None]
        _check_collectives(batch)
        yield [call for part in batch for call in part.calls]
    while waiting or unchecked:
        yield [call for part in unchecked + _check_transfers(waiting) for call in part.calls]
        unchecked = []
