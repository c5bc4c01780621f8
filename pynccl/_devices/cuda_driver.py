"""Finding the CUDA driver and calling it. The only module that imports cuda-python."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
from typing import Any

from .._errors import CudaError, Error

NO_DEVICE = 100
STUB_LIBRARY = 34
_CPU_HINT = "To run on the CPU instead, set PYNCCL_BACKEND=host."


def _all_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def _has_device_files() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*"))


@functools.cache
def _driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, not yet initialized."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise Error(
            "this machine has an NVIDIA driver, but cuda-python is not installed: install pynccl "
            f"with its cu12 or cu13 extra. {_CPU_HINT}"
        ) from error
    return driver


def error_for(name: str, code: int, remedy: str = "") -> CudaError:
    known, text = api().cuGetErrorString(api().CUresult(code))
    meaning = "unknown error" if known else text.decode()
    return CudaError(f"{name} failed: {meaning} (CUDA error {code}){remedy}", code)


def call(name: str, *arguments: object) -> Any:
    """Call the driver, and return its one result if it has one."""
    result = getattr(api(), name)(*arguments)
    if result[0]:
        raise error_for(name, int(result[0]))
    return result[-1] if len(result) <= 2 else result[1:]


@functools.cache
def handle_reader() -> Any:
    """The function that turns one of cuda-python's handles into an integer."""
    try:
        from cuda.bindings.utils import get_cuda_native_handle
    except ImportError:
        return int
    return get_cuda_native_handle


def driver_version() -> int | None:
    """The newest CUDA version that the driver supports, as in 12090; None without a driver."""
    library, version = _driver_library(), ctypes.c_int()
    if library is None:
        return None
    if hasattr(library, "cuDriverGetVersion"):
        return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value
    return int(call("cuDriverGetVersion"))


def device_count() -> int:
    """The number of visible GPUs. Raises `pynccl.Error` if one is there but cannot be used."""
    if _all_hidden():
        return 0
    library = _driver_library()
    if library is None:
        if _has_device_files():
            raise Error(
                "this machine has an NVIDIA GPU, but the driver's libcuda.so.1 cannot be loaded: "
                f"install the driver, or add its folder to LD_LIBRARY_PATH. {_CPU_HINT}"
            )
        return 0
    try:
        code = int(api().cuInit(0)[0])
    except Error:  # without cuda-python, ask the driver itself whether there is anything to use
        if not hasattr(library, "cuInit") or library.cuInit(0) not in (NO_DEVICE, STUB_LIBRARY):
            raise
        return 0
    except RuntimeError as error:
        raise Error(f"cuda-python cannot use this driver: {error}. {_CPU_HINT}") from error
    if code == NO_DEVICE or (code == STUB_LIBRARY and not _has_device_files()):
        return 0
    if code:
        raise CudaError(
            f"cuInit failed with CUDA error {code} ({api().CUresult(code).name}): check the driver "
            f"with nvidia-smi, and do not fork a process that has used a GPU. {_CPU_HINT}",
            code,
        )
    return int(call("cuDeviceGetCount"))


def describe(index: int) -> dict[str, Any]:
    """A GPU's name, UUID, compute capability and memory. It makes no context."""
    device, attribute = call("cuDeviceGet", index), api().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", getattr(attribute, name), device)
        for name in (
            "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
            "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        )
    )
    # In CUDA 12 only the second version tells the instances of a partitioned GPU apart.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(api(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    return {
        "name": call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(),
        "uuid": bytes(call(get_uuid, device).bytes).hex(),
        "compute_capability": 10 * major + minor,
        "memory": int(call("cuDeviceTotalMem", device)),
    }
