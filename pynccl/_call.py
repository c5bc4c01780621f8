"""A call that has been checked and is ready to launch."""

from __future__ import annotations

from dataclasses import dataclass

from ._claims import Buffer
from ._recipes import Recipe
from ._session import Session
from ._timeline import Timeline


@dataclass(slots=True, eq=False)
class Call:
    session: Session
    recipe: Recipe
    source: Buffer | None  # None if this rank reads nothing
    target: Buffer | None
    line: Timeline
    blocks: bool = True  # the caller is to wait for it
    snapshot: bool = False  # the source must be copied first, because the target overwrites it
    capturing: bool = False  # into a CUDA graph
    followers: tuple[Timeline, ...] = ()  # other libraries' streams, which must wait for it
