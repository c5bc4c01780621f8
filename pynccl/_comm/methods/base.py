"""What the groups of methods share."""

from __future__ import annotations

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..._arrays.array import Array
from ..member import Member

FIRST = 0  # `axis is FIRST` is the quickest test for the default; any other 0 goes the long way

Out = TypeVar("Out")
Scalar = TypeVar("Scalar", bound=np.generic)
Same = TypeVar("Same", bound=Array | NDArray[Any] | np.generic)
SameOrTree = TypeVar("SameOrTree", bound=Array | NDArray[Any] | np.generic | Mapping[Any, Any])

Counts: TypeAlias = NDArray[np.int64]
Slices: TypeAlias = slice | EllipsisType | tuple[slice | EllipsisType, ...]


class Methods:
    _member: Member
