"""Finding and opening libnccl."""

from __future__ import annotations

import ctypes
import os
import sys

from .. import _glue
from .._errors import Error
from ._library import Library
from ._versions import OLDEST, release_text, version_text

_SONAME = "libnccl.so.2"
_VARIABLE = "PYNCCL_NCCL_LIBRARY"
_REMEDY = (
    "install NVIDIA's wheel (`pip install -U nvidia-nccl-cu12`, or nvidia-nccl-cu13 for CUDA 13), "
    f"or set {_VARIABLE} to the path of a {_SONAME}"
)

# Keyed by dlopen's handle, which is the same for every spelling of a library's path.
_libraries: dict[int, Library] = {}


def load(path: str | os.PathLike[str] | None = None) -> Library:
    """Open NCCL, or any library with its ABI. The same file always gives the same `Library`.

    The first of these is taken: `path`, the file named by PYNCCL_NCCL_LIBRARY, a copy that this
    process has already loaded, NVIDIA's wheel, the system's. If that one is unusable or older than
    2.18, `pynccl.Error` is raised; no other is tried in its place. No GPU is needed.
    """
    if path is not None:
        cdll, origin = _open(os.fsdecode(path), "the path given"), "the path given"
    elif named := os.environ.get(_VARIABLE):
        cdll, origin = _open(named, _VARIABLE), _VARIABLE
    else:
        cdll, origin = _search()
    if cdll._handle not in _libraries:
        _libraries.setdefault(cdll._handle, _identify(cdll, origin))
    return _libraries[cdll._handle]


def load_host() -> Library:
    """Open the built-in host library, which speaks NCCL's collectives on host memory.

    It is for learning the C API without a GPU. A stream of None runs a call at once.
    """
    return load(os.path.join(os.path.dirname(_glue.__file__), "_libhost.abi3.so"))


def _open(path: str, origin: str) -> ctypes.CDLL:
    if not path:  # dlopen would open the interpreter itself
        raise ValueError("load: the path is empty; pass None to search for NCCL")
    try:
        # dlopen searches for a name without a slash, and does not look in the working directory.
        return ctypes.CDLL(os.path.abspath(path) if os.path.exists(path) else path, os.RTLD_LOCAL)
    except OSError as error:
        raise Error(f"cannot load NCCL from {path!r} ({origin}): {error}; {_REMEDY}") from None


def _search() -> tuple[ctypes.CDLL, str]:
    try:
        return ctypes.CDLL(_SONAME, os.RTLD_NOLOAD), "already loaded in this process"
    except OSError:
        pass
    for folder in sys.path:
        wheel = os.path.join(folder, "nvidia", "nccl", "lib", _SONAME)
        if os.path.isfile(wheel):
            return _open(wheel, "the wheel"), "the wheel"
    try:
        return ctypes.CDLL(_SONAME, os.RTLD_LOCAL), "the system"
    except OSError as error:
        reason = str(error)
    # cuda.pathfinder also knows conda, NCCL_HOME and CUDA_HOME. It comes last because it makes
    # NCCL's symbols global, and takes longer to import than all of the above takes to run.
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = load_nvidia_dynamic_lib("nccl").abs_path
    except (ImportError, RuntimeError, OSError):
        raise Error(f"NCCL was not found ({reason}); {_REMEDY}") from None
    return _open(found, "cuda.pathfinder"), "cuda.pathfinder"


def _identify(cdll: ctypes.CDLL, origin: str) -> Library:
    if not hasattr(cdll, "ncclGetVersion"):
        raise Error(f"{cdll._name!r} ({origin}) is not NCCL: it has no ncclGetVersion; {_REMEDY}")
    get_version = cdll["ncclGetVersion"]
    path = _file_of(ctypes.cast(get_version, ctypes.c_void_p))
    version = ctypes.c_int()
    if result := get_version(ctypes.byref(version)):
        raise Error(f"{path!r} ({origin}) is unusable: ncclGetVersion gave {result}; {_REMEDY}")
    if version.value < OLDEST:
        raise Error(
            f"{path!r} ({origin}) is NCCL {version_text(version.value)}, and pynccl needs "
            f"{release_text(OLDEST)} or later; {_REMEDY}"
        )
    return Library(cdll, path, version.value)


class _SymbolInfo(ctypes.Structure):
    """`Dl_info` of dlfcn.h."""

    _fields_ = (
        ("dli_fname", ctypes.c_char_p),
        ("dli_fbase", ctypes.c_void_p),
        ("dli_sname", ctypes.c_char_p),
        ("dli_saddr", ctypes.c_void_p),
    )


def _file_of(function: ctypes.c_void_p) -> str:
    """The file that a function was loaded from, which only the dynamic linker knows."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(function, ctypes.byref(info))
    return os.path.abspath(os.fsdecode(info.dli_fname))
