"""`check=True` on engines that do not compare calls themselves: exchange them first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from . import _executor
from ._call import Call
from ._dtypes import NDArray
from ._errors import MismatchError, side_by_side
from ._session import Session
from ._work import Work

_NOTE = np.dtype([("digest", "V8"), ("text", "S248")])


def _note(call: Call | None) -> NDArray:
    if call is None:
        return np.zeros((), _NOTE)
    signature = call.recipe.signature
    return np.array((signature.digest(with_shape=True), str(signature).encode()[:248]), _NOTE)


def _text(note: NDArray) -> str:
    return str(note["text"].item().decode(errors="replace"))


def _errand(
    about: Call, name: str, peer: int | None, x: NDArray | None, out: NDArray | None
) -> Call:
    """A call that carries notes. If it hangs, the message names the call that it is about."""
    session, shown = about.session, about.recipe.signature._replace(internal=True)
    if peer is not None:
        shown = shown._replace(transfer=name)
    shape = () if peer is None else (2,)
    recipe = session.cookbook.fixed(
        name, None, peer, False, shape, _NOTE, deterministic=False, shown=shown
    )
    return Call(session, recipe, x, out, about.line)


def _exchange(errands: list[Call]) -> None:
    if errands:
        work = Work()
        _executor.launch(errands, work, will_wait=True)
        work._state = "launched"
        work.wait()


def _refuse(failures: dict[Session, tuple[Call, str]]) -> None:
    for session, (call, text) in failures.items():
        # Nothing is in flight, and halting could cut off a rank that is still reading our note.
        session.fail(MismatchError(text), halt=False, call=str(call.recipe.signature))
    for session in failures:
        raise session.failure()


def _check_collectives(calls: Sequence[Call]) -> None:
    notes = {c: np.empty(c.session.size, _NOTE) for c in calls if c.session.exchanges_checks}
    _exchange([_errand(call, "all_gather", None, _note(call), out) for call, out in notes.items()])
    failures = {}
    for call, found in notes.items():
        if len(set(found["digest"].tolist())) > 1:
            table = side_by_side([_text(found[rank, ...]) for rank in range(len(found))])
            advice = "Every rank must make the same collectives, in the same order."
            failures[call.session] = call, f"the ranks made different calls\n{table}\n{advice}"
    _refuse(failures)


def _check_transfers(waiting: list[Call]) -> list[Call]:
    """Tell each peer the next send and the next recv for it. Returns those that it has matched."""
    pairs: dict[tuple[Session, int], list[Call | None]] = {}
    cleared = []
    for call in waiting:
        session, signature = call.session, call.recipe.signature
        if not session.exchanges_checks or signature.peer == session.rank:
            cleared.append(call)
            continue
        pair = pairs.setdefault((session, signature.peer or 0), [None, None])
        side = signature.transfer == "recv"
        pair[side] = pair[side] or call

    theirs = {key: np.empty(2, _NOTE) for key in pairs}
    errands = []
    for key, (send, recv) in pairs.items():
        about = send or recv
        assert about is not None
        errands.append(_errand(about, "send", key[1], np.stack([_note(send), _note(recv)]), None))
        errands.append(_errand(about, "recv", key[1], None, theirs[key]))
    _exchange(errands)

    failures = {}
    for (session, peer), mine in pairs.items():
        notes = theirs[session, peer]
        met = [(call, notes[1 - side, ...]) for side, call in enumerate(mine) if call]
        matched = [(call, note) for call, note in met if _text(note)]
        cleared += [call for call, _ in matched]
        wrong = [(call, note) for call, note in matched if note["digest"] != _note(call)["digest"]]
        if wrong or not matched:
            call, note = (wrong or met)[0]
            other = _text(note) or _text(notes[0, ...]) or _text(notes[1, ...])
            table = side_by_side({session.rank: str(call.recipe.signature), peer: other})
            what = "a send and its recv differ" if wrong else "each rank is waiting for the other"
            failures[session] = call, f"{what}\n{table}"
    _refuse(failures)
    return cleared


def checked(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """The calls in batches, each to be launched before the next is asked for.

    One call at a time, so that ranks may group their calls differently.
    """
    collectives: dict[Session, list[Call]] = {}
    transfers = []
    for call in calls:
        if call.recipe.signature.transfer is None:
            collectives.setdefault(call.session, []).append(call)
        else:
            transfers.append(call)
    for row in itertools.zip_longest(*collectives.values()):
        batch = [call for call in row if call is not None]
        _check_collectives(batch)
        yield batch
    while transfers:
        batch = _check_transfers(transfers)
        yield batch
        transfers = [call for call in transfers if call not in batch]
