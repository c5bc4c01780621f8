"""DLPack, versioned and old. The consumer names its stream, and the producer makes that wait."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from .. import _glue
from .._devices.base import Runtime
from .._devices.device import runtime_of
from .._glue import Buffer
from .._plans.dtypes import TYPES, DType, Type
from .._plans.overlap import Operand

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
IN_CPU_MEMORY = CPU, PINNED
_DEVICES = CUDA, MANAGED, *IN_CPU_MEMORY
NO_SYNC = -1
_READ_ONLY, _COPIED = 1, 2
_UNWRITABLE = _READ_ONLY | _COPIED  # what is written into the producer's private copy is lost
_KINDS = {"FLOAT8_E4M3FN": 10, "FLOAT8_E5M2": 12, "BFLOAT": 4, "FLOAT": 2}
_KINDS |= {"INT": 0, "UINT": 1, "COMPLEX": 5, "BOOL": 6}


def _element(code: Type) -> tuple[int, int, int]:
    """DLPack's code, bits and lanes. It goes by the name, so that ml_dtypes is not imported."""
    kind = next(number for start, number in _KINDS.items() if code.name.startswith(start))
    return kind, 8 * code.size, 1


_ELEMENTS = {code: _element(code) for code in Type}
_TYPES = {element: code for code, element in _ELEMENTS.items()}
DTYPES: dict[int, DType] = {}  # those that have been met, for C to look up


@functools.cache
def _dtype(element: tuple[int, int, int]) -> DType:
    if element not in _TYPES:
        raise TypeError(
            f"the array's DLPack type (code, bits, lanes) = {element} is not one that pynccl "
            "knows; view it as uint8 to move its bytes"
        )
    return DTYPES.setdefault(256 * element[0] + element[1], _TYPES[element].dtype)


def device_of(array: Any) -> tuple[int, int]:
    """The DLPack device type and number. Raises ValueError for a device that is not ours to use."""
    try:
        kind, index = array.__dlpack_device__()
    except BufferError as error:  # a JAX array that lies on several devices
        raise _cannot_share(array, error) from error
    if kind not in _DEVICES:
        raise ValueError(
            f"the array is on DLPack device type {int(kind)}, which is neither the CPU nor an "
            "NVIDIA GPU; copy it to one of those"
        )
    return kind, index


def _cannot_share(array: Any, error: Exception) -> ValueError:
    return ValueError(f"the {type(array).__name__} cannot be shared: {error}")


def is_jax(array: Any) -> bool:
    """JAX's arrays are updated through `at`, and never in place."""
    return hasattr(array, "block_until_ready") and hasattr(type(array), "at")


def exchange(array: Any) -> tuple[object, int, int, int] | None:
    """A capsule from DLPack's table of C functions, which orders nothing.

    Also returns the device type and number, and the stream that the producer works on now. Returns
    None if `__dlpack__` must be asked instead, which then words any refusal.
    """
    table = type(array).__dict__.get("__dlpack_c_exchange_api__")  # a subclass may mean otherwise
    if table is None:
        return None
    # PyTorch's table exports tensors whose memory is not all there is to them.
    if hasattr(array, "resolve_neg") and (array.requires_grad or array.is_conj() or array.is_neg()):
        return None
    try:
        answer = _glue.exchange_dlpack(table, array)
    except (BufferError, RuntimeError):
        return None
    return answer if answer is not None and answer[1] in _DEVICES else None


def _plain_tensor(tensor: Any) -> Any:
    if tensor.is_neg():  # PyTorch would export the wrong sign
        raise ValueError("the tensor is negated lazily; pass x.resolve_neg()")
    if not tensor.requires_grad:
        return tensor
    if "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "the tensor requires a gradient, and autograd cannot follow pynccl; pass x.detach(), "
            "or make the call under torch.no_grad()"
        )
    return tensor.detach()


def request(array: Any, stream: int | None) -> object:
    """A capsule from `__dlpack__`, which makes `stream` wait for the work on the array."""
    if hasattr(array, "resolve_neg"):
        array = _plain_tensor(array)
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        if type(error).__module__ == "pynccl":
            raise
        raise _cannot_share(array, error) from error


def consume(array: Any, capsule: object, runtime: Runtime, *, writing: bool) -> Buffer:
    """A buffer of any layout and alignment."""
    owner, address, shape, strides, element, device, _, flags = _glue.import_dlpack(capsule)
    if not runtime.is_gpu and device not in IN_CPU_MEMORY:
        raise ValueError(
            f"the {type(array).__name__} is on DLPack device type {device}, where host data is "
            "needed; copy it to the host first"
        )
    readonly = writing and _says_readonly(array) if flags < 0 else flags & _UNWRITABLE != 0
    nbytes = math.prod(shape) * (dtype := _dtype(element)).itemsize
    buffer = Buffer(runtime, address, nbytes, shape, dtype, owner, None, readonly)
    buffer.strides = strides
    return buffer


def in_cpu_memory(array: Any, *, writing: bool) -> Buffer:
    exchanged = exchange(array)
    capsule = request(array, None) if exchanged is None else exchanged[0]
    return consume(array, capsule, runtime_of("cpu"), writing=writing)


def _says_readonly(array: Any) -> bool:
    """The old capsule has no flags, so ask the array's other protocols."""
    if is_jax(array):  # those would wait for its values, and do not cover every dtype
        return True
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        try:
            return bool(getattr(array, protocol)["data"][1])
        except Exception:  # absent, or refused for this dtype or device
            continue
    try:
        with memoryview(array) as view:
            return view.readonly
    except (TypeError, ValueError, BufferError):
        return False


def device_pair(buffer: Buffer) -> tuple[int, int]:
    runtime = buffer.runtime
    return (CUDA, runtime.index) if runtime.is_gpu else (CPU, 0)


def produce(array: Operand, *, versioned: bool, copied: bool = False) -> object:
    """A capsule that keeps a contiguous array alive. The caller has done the ordering."""
    code = TYPES.get(array.dtype)
    if code is None:
        raise BufferError(f"DLPack has no type for dtype {array.dtype}; view it as uint8")
    readonly = isinstance(array, Buffer) and array.readonly
    if readonly and not versioned:
        raise BufferError("the array is read-only, which only DLPack 1.0 and later can say")
    return _glue.export_dlpack(
        array,
        _glue.bounds(array)[0] if array.nbytes else 0,
        array.shape,
        *_ELEMENTS[code][:2],
        *(device_pair(array) if isinstance(array, Buffer) else (CPU, 0)),
        versioned,
        _READ_ONLY * readonly | _COPIED * copied,
    )
