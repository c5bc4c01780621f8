"""What the groups of methods share."""

from __future__ import annotations

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypeVar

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


class Methods:
    _state: CommState
