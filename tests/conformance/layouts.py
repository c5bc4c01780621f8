"""Host arrays as users really have them. Each lies in an arena, which shows any stray write."""

import math

import numpy as np

LAYOUTS = ["plain", "strided", "transposed", "reversed", "fortran", "swapped", "unaligned"]
_FILLER, _MARGIN = 0xA5, 64


def lay_out(values, layout):
    """A writable array with the same logical values."""
    shape, width = values.shape, values.itemsize
    axes = list(range(values.ndim))  # from the slowest to the fastest
    if layout == "fortran":
        axes.reverse()
    elif layout == "transposed":
        axes = axes[1:] + axes[:1]
    strides, extent = [0] * values.ndim, width
    for axis in reversed(axes):
        strides[axis] = extent * (2 if layout == "strided" else 1)
        extent = strides[axis] * max(1, shape[axis])
    offset = _MARGIN + (layout == "unaligned")
    if layout == "reversed" and math.prod(shape):
        strides, offset = [-stride for stride in strides], offset + extent - width
    arena = np.full(extent + 2 * _MARGIN, _FILLER, np.uint8)
    dtype = values.dtype
    if layout == "swapped" and width > 1:
        dtype = dtype.newbyteorder()
        # Before ml_dtypes 0.5.4, `byteswap` leaves its types alone.
        values = np.asarray(values).astype(dtype)
    array = np.ndarray(shape, dtype, arena, offset, strides)
    array.view(f"V{width}")[...] = values.view(f"V{width}")
    return array


def assert_nothing_else_touched(array):
    """Wipes the array, after which its whole arena must be as it was made."""
    array.view(f"V{array.itemsize}")[...] = np.void(bytes([_FILLER]) * array.itemsize)
    assert (array.base == _FILLER).all(), "memory outside the array was written"
