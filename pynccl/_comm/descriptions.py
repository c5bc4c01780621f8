"""Ranks tell each other a dtype and a shape as text, which unlike a pickle is safe to read."""

from __future__ import annotations

import importlib
import json
from typing import Any

import numpy as np

from .._plans.dtypes import DType, Shape, spelling
from .._plans.signature import Signature
from .call import gather_own
from .state import CommState


def gather_texts(state: CommState, mine: str, shown: Signature) -> list[str]:
    """Every rank's text, as a part of the call `shown`."""
    data = mine.encode()
    longest = gather_own(state, np.array(len(data)), shown).max()
    texts = gather_own(state, np.array(data, f"S{longest + 1}"), shown)
    return [text.decode() for text in texts]


def describe(dtype: DType, shape: Shape) -> str:
    return json.dumps([spelling(dtype), shape])


def described(text: str) -> tuple[DType, Shape]:
    """The reverse of `describe`."""
    spelt, shape = json.loads(text)
    return _dtype(spelt), tuple(shape)


def _dtype(spelt: Any) -> DType:
    if isinstance(spelt, str):
        if spelt not in np.sctypeDict:
            importlib.import_module("ml_dtypes")  # which teaches NumPy the names of its types
    elif len(spelt) == 2:
        spelt = _dtype(spelt[0]), tuple(spelt[1])
    else:
        itemsize, names, fields = spelt
        formats, offsets = [_dtype(field) for field, _ in fields], [at for _, at in fields]
        spelt = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    dtype: DType = np.dtype(spelt)
    return dtype
