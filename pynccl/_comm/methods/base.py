"""What the groups of methods share."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..._arrays.array import Array
from ..._plans.ops import NativeOp
from ..state import CommState


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _NamedTuple(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


class _Tensor(Protocol):
    def new_empty(self, *arguments: Any, **options: Any) -> Any: ...


class _JaxArray(Protocol):
    def block_until_ready(self) -> Any: ...


_OnDevice: TypeAlias = Array | _Tensor | _JaxArray
_Leaf: TypeAlias = _OnDevice | NDArray[Any] | np.generic | int | float | complex

Out = TypeVar("Out")
Scalar = TypeVar("Scalar", bound=np.generic)
Kept = TypeVar("Kept", bound=_OnDevice)  # in any shape
Same = TypeVar("Same", bound=_Leaf)
SameOrTree = TypeVar("SameOrTree", bound=_Leaf | Mapping[Any, Any] | _Dataclass | _NamedTuple)
# The class stays when the shapes change. In a mapping, a number would not.
KeptOrTree = TypeVar(
    "KeptOrTree",
    bound=_OnDevice | Mapping[Any, _OnDevice | NDArray[Any]] | _Dataclass | _NamedTuple,
)

Average: TypeAlias = Literal["avg"] | NativeOp  # the ops that may make a float of ints
Counts: TypeAlias = NDArray[np.int64]
Slices: TypeAlias = slice | EllipsisType | tuple[slice | EllipsisType, ...]


# Options that do not change a result's type. A method's overloads then need not each list them.
class _Stream(TypedDict, total=False):
    stream: Any


class Root(_Stream, total=False):
    root: int


class Axis(_Stream, total=False):
    axis: int
    tiled: bool


class TwoAxes(_Stream, total=False):
    split_axis: int
    concat_axis: int


class Exclusive(_Stream, total=False):
    exclusive: bool


class RecvCounts(_Stream, total=False):
    recv_counts: Any


class RootAndAxis(Root, Axis): ...


class RootAndRecvCounts(Root, RecvCounts): ...


class Methods:
    _state: CommState

    def __init_subclass__(cls) -> None:
        """Errors and `help` show the methods as those of the public class, without `misplaced`."""
        for name, method in vars(cls).items() if Methods in cls.__bases__ else ():
            if not inspect.isfunction(method):
                continue
            method.__module__, method.__qualname__ = "pynccl", f"Communicator.{name}"
            if "misplaced" in method.__code__.co_varnames:
                whole = inspect.signature(method)
                shown = [each for each in whole.parameters.values() if each.name != "misplaced"]
                vars(method)["__signature__"] = whole.replace(parameters=shown)

    def _too_many(self, name: str, misplaced: tuple[object, ...]) -> TypeError:
        """Other libraries take the root, the peers and the output by position."""
        parameters = inspect.signature(getattr(self, name)).parameters.values()
        options = [f"{each.name}=" for each in parameters if each.kind is each.KEYWORD_ONLY]
        if "root=" in options and isinstance(misplaced[0], int | np.integer):
            options = [f"root={misplaced[0]}"]
        return TypeError(
            f"{name} on rank {self._state.rank}: there are too many positional arguments; pass "
            f"{', '.join(options)} by name"
        )
