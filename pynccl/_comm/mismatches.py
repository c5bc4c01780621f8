"""Adding to the message of a mismatch: the leaf at which trees differ, or the call that was meant.

Each engine and the watch find mismatches in their own way, but all show a row for each call. So
this reads those rows. A tree's has only a digest, and the ranks tell each other what it stands for.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from .._errors import MismatchError
from .._plans.buckets import Outline
from .._stopwatch import poll_until
from .._watch.watcher import Watcher

_TREE_ROW = re.compile(r"^  ([^:\n]+): +\w+\(.*tree of \d+ arrays #(\w+)", re.M)
_COUNT_ROW = re.compile(r"^  [^:\n]+: +(\w+)\(count=(\d+)", re.M)
_HAS_UNEVEN_FORM = "all_gather", "gather", "all_to_all"
_LEAF_HEADING = "The trees first differ at"
_MOST_BYTES = 16 << 10  # of an outline in a rank's note, which has room for a few
_NEAR_SECONDS, _FAR_SECONDS = 1.0, 4.0  # how long the ranks wait for each other's outlines


def explained(
    error: MismatchError, watcher: Watcher | None, programs: Mapping[object, Any]
) -> MismatchError:
    """The same error with advice, if there is any. `programs` has this rank's outlines."""
    text, advice = str(error), ""
    counts, trees = set(_COUNT_ROW.findall(text)), dict(_TREE_ROW.findall(text))
    if len(counts) > 1 and len(names := {name for name, _ in counts}) == 1:
        if (name := names.pop()) in _HAS_UNEVEN_FORM:
            advice = f"For a different number of rows on each rank, use {name}_v."
    elif len(digests := set(trees.values())) > 1 and watcher and _LEAF_HEADING not in text:
        own = {each: programs[key] for each in digests if (key := ("tree", each)) in programs}
        advice = _first_difference(trees, _share(error, watcher, own, digests))
    return error if advice in text else MismatchError(f"{text}\n{advice}")


def _share(
    error: MismatchError, watcher: Watcher, own: dict[str, Outline], digests: set[str]
) -> dict[str, tuple[Outline, bool]]:
    """The outlines of those digests, as far as ranks tell them in time, and if each is whole."""
    found = {digest: _encode(outline) for digest, outline in list(own.items())[:2]}
    watcher.comm_log.post("trees", found.copy())
    watcher.announce(error, aborted=False, sends_garbage=False)  # so that the others get here too

    def has_all() -> bool:
        watcher.ask_around()
        for status in watcher.statuses(range(watcher.size)).values():
            found.update(status.note.get("trees", {}))
        return digests <= found.keys()

    poll_until(has_all, _NEAR_SECONDS if watcher.is_on_one_machine else _FAR_SECONDS)
    return {each: json.loads(zlib.decompress(base64.b64decode(found[each]))) for each in found}


def _encode(outline: Outline) -> str:
    """As much of its beginning as fits."""
    length = len(outline)
    while True:
        data = zlib.compress(json.dumps([outline[:length], length == len(outline)]).encode())
        if len(text := base64.b64encode(data).decode()) <= _MOST_BYTES:
            return text
        length = length * 3 // 4


def _first_difference(trees: dict[str, str], outlines: dict[str, tuple[Outline, bool]]) -> str:
    """`trees` has the digest for each row of the message, by the ranks that it names."""
    in_order = sorted(trees, key=lambda ranks: list(map(int, re.findall(r"\d+", ranks))))
    known = {ranks: outlines[trees[ranks]] for ranks in in_order if trees[ranks] in outlines}
    items = {ranks: {path: rest for path, *rest in its} for ranks, (its, _) in known.items()}
    ends = [its[-1][0] if its else "" for its, is_whole in known.values() if not is_whole]
    for path in sorted({path for its in items.values() for path in its}):
        if ends and path > min(ends):
            break
        if len({its[path][0] if path in its else None for its in items.values()}) > 1:
            rows = [f"  {ranks}: {_item_at(path, its)}" for ranks, its in items.items()]
            return "\n".join([f"{_LEAF_HEADING} x{path}:", *rows])
    return ""


def _item_at(path: str, items: dict[str, list[str]]) -> str:
    if path in items:
        return items[path][1]
    holds_more = any(each.startswith((f"{path}[", f"{path}.")) for each in items)
    return "a container" if holds_more else "nothing"
