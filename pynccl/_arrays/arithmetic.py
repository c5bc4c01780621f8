"""Casts and in-place operators, queued on an array's device with NumPy's results."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._glue import Buffer
from .._plans.dtypes import COMPLEX_PARTS, FLOATS, INTEGERS, TYPES, DType, Type
from .._plans.overlap import overlap
from .._plans.plan import Plan
from .._plans.steps import OUT, Elementwise, Operator, Round, Steps, X
from .._streams.launch import launch_local, launch_update
from .._streams.pool import pool_of
from .._streams.stream import queue_for_arrays
from . import copies

_REALS = FLOATS | INTEGERS | {Type.BOOL}
_PYTHON_SCALARS = int, float, complex  # which NumPy converts to the array's dtype if it can


@functools.lru_cache(256)
def _plan(step: Elementwise) -> Plan:
    return Plan(Steps([Round([step])]))


def cast(source: Buffer, dtype: DType) -> Buffer:
    """A new buffer with the values as another dtype."""
    old, new = TYPES.get(source.dtype), TYPES.get(dtype)
    if old is None or new is None or not {old, new} <= _REALS:
        raise TypeError(
            f"astype: cannot cast {source.dtype} to {dtype} on the device, which takes only bool, "
            "integers and real floats; pynccl.asarray(x, dtype) casts on the CPU"
        )
    queue = queue_for_arrays(source.runtime, source)
    target = pool_of(source.runtime).allocate(source.shape, dtype, queue)
    if count := source.nbytes // old.size:
        launch_local(
            _plan(Elementwise(OUT, X, count, new, old, Operator.CAST)), source, target, queue
        )
    return target


@functools.cache
def _working_type(ufunc: np.ufunc, dtype: DType, other: Any) -> Type | None:
    """The type in which NumPy computes `x op= other`. None if it raises, or no kernel will do."""
    try:
        first, *others = ufunc.resolve_dtypes((dtype, other, dtype), casting="same_kind")
    except TypeError:
        return None
    own, working = TYPES.get(dtype), TYPES.get(first)
    alike = own is working or {own, working} <= INTEGERS
    wider = own in FLOATS and working in (Type.FLOAT32, Type.FLOAT64)
    return working if (alike or wider) and others == [first, first] else None


def update_by_array(ufunc: np.ufunc, target: Buffer, source: Buffer) -> bool:
    """Queue `target op= source`. Returns False if that is left to NumPy."""
    alike = source.runtime is target.runtime and source.shape == target.shape
    if not alike or source.dtype != target.dtype:
        return False
    code = _working_type(ufunc, target.dtype, source.dtype)
    if code in COMPLEX_PARTS and ufunc in (np.add, np.subtract):
        # The bits of NumPy's complex products and quotients differ between processors.
        code = COMPLEX_PARTS[code]
    if code is None or code not in _REALS:
        return False
    queue = queue_for_arrays(target.runtime, target, source)
    if count := target.nbytes // code.size:
        if source.address != target.address and overlap(source, target):
            source = copies.duplicate(source, queue)
        step = Elementwise(OUT, X, count, code, code, Operator[ufunc.__name__.upper()])
        launch_update(_plan(step), source, target, queue)
    return True


def update_by_scalar(ufunc: np.ufunc, target: Buffer, value: Any) -> bool:
    """The same for a Python or NumPy scalar. Any other value is left to NumPy."""
    kind: Any
    if type(value) in _PYTHON_SCALARS:
        kind = type(value)
    elif isinstance(value, bool | np.generic) or (type(value) is np.ndarray and not value.ndim):
        kind = np.asarray(value).dtype
    else:
        return False
    working = _working_type(ufunc, target.dtype, kind)
    if working is None or working not in _REALS:
        return False
    own, scalar = TYPES[target.dtype], np.asarray(value, working.dtype)
    # Narrow floats are computed as float32. Integers wrap, so a wider type would change nothing.
    if working is not Type.FLOAT64:
        working = Type.FLOAT32 if own in FLOATS else own
    queue = queue_for_arrays(target.runtime, target)
    if count := target.nbytes // own.size:
        operator, bits = Operator[ufunc.__name__.upper()], scalar.astype(working.dtype).tobytes()
        step = Elementwise(OUT, None, count, own, working, operator, bits)
        launch_update(_plan(step), None, target, queue)
    return True
