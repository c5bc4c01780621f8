"""DLPack, versioned and old. The consumer names its stream, and the producer makes that wait."""

from __future__ import annotations

from typing import Any

from .. import _glue
from .._dtypes import TYPES, DType, Type
from .._region import Region
from .foreign import Foreign

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
NO_SYNC = -1
_READ_ONLY, _COPIED = 1, 2


def _code(code: Type) -> int:
    special = {Type.BFLOAT16: 4, Type.FLOAT8_E4M3FN: 10, Type.FLOAT8_E5M2: 12}
    return special.get(code) or {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[code.dtype.kind]


_DTYPES: dict[tuple[int, int, int], DType] = {
    (_code(code), 8 * code.size, 1): code.dtype for code in Type
}


def device_of(array: Any) -> tuple[int, int]:
    """The DLPack device type and number. Raises ValueError for a device that is not ours to use."""
    kind, index = array.__dlpack_device__()
    if kind not in (CPU, CUDA, PINNED, MANAGED):
        raise ValueError(
            f"the array is on DLPack device type {int(kind)}, which is neither the CPU nor an "
            "NVIDIA GPU; copy it to one of those"
        )
    return kind, index


def consume(array: Any, stream: int | None, *, writing: bool) -> Foreign:
    """Borrow an array. Its producer makes `stream` wait for the work on it. None: host data."""
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        if type(error).__module__ == "pynccl":
            raise
        raise ValueError(f"the {type(array).__name__} cannot be shared: {error}") from error
    owner, address, shape, strides, element, device, _, flags = _glue.import_dlpack(capsule)
    if stream is None and device != CPU and device != PINNED:
        raise ValueError(
            f"the {type(array).__name__} is on DLPack device type {device}, where host data is "
            "needed; copy it to the host first"
        )
    dtype = _DTYPES.get(element)
    if dtype is None:
        raise TypeError(
            f"the array's DLPack type (code, bits, lanes) = {element} is not one that pynccl "
            "knows; view it as uint8 to move its bytes"
        )
    if strides is not None:
        itemsize = dtype.itemsize
        strides = tuple([stride * itemsize for stride in strides])
    # What is written into the producer's private copy would be lost, so that is read-only too.
    readonly = writing and _says_readonly(array) if flags < 0 else flags & (_READ_ONLY | _COPIED)
    return Foreign(owner, address, shape, strides, dtype, bool(readonly))


def _says_readonly(array: Any) -> bool:
    """The old capsule has no flags, so ask the array's other protocols."""
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        try:
            return bool(getattr(array, protocol)["data"][1])
        except Exception:  # absent, or refused for this dtype or device
            continue
    try:
        with memoryview(array) as view:
            return view.readonly
    except (TypeError, ValueError, BufferError):
        pass
    # JAX offers neither of those for every dtype. Its arrays are updated through `at` instead.
    return hasattr(type(array), "at") and hasattr(type(array), "block_until_ready")


def device_pair(region: Region) -> tuple[int, int]:
    runtime = region._block.runtime
    return (CUDA, runtime.index) if runtime.is_gpu else (CPU, 0)


def produce(region: Region, *, versioned: bool, copied: bool) -> object:
    """A capsule that keeps the region alive. The caller has done the ordering."""
    code = TYPES.get(region._dtype)
    if code is None:
        raise BufferError(f"DLPack has no type for dtype {region._dtype}; view it as uint8")
    if region._readonly and not versioned:
        raise BufferError("the array is read-only, which only DLPack 1.0 and later can say")
    return _glue.export_dlpack(
        region,
        region._address if region._nbytes else 0,
        region._shape,
        _code(code),
        8 * code.size,
        *device_pair(region),
        versioned,
        _READ_ONLY * region._readonly | _COPIED * copied,
    )
