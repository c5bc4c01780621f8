"""A libcuda and a libnccl that do nothing, for timing the Python side of a call without a GPU.

Start the measuring process with `environment()` added to its own. It sees one device, and init
returns at once whatever size it is given. Results are meaningless.

nccl4py prefers the wheel's NCCL to the search path, so load this one before importing it:

    ctypes.CDLL(os.environ["PYNCCL_NCCL_LIBRARY"])
"""

import os
import shlex
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parent.parent / "build" / "null_gpu"


def build(source: Path, soname: str) -> Path:
    library = OUTPUT / soname
    if not library.exists() or library.stat().st_mtime <= source.stat().st_mtime:
        OUTPUT.mkdir(parents=True, exist_ok=True)
        partial = OUTPUT / f"{soname}.{os.getpid()}"
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared"]
        link = f"-Wl,-Bsymbolic,-soname,{soname}"
        subprocess.run([*compiler, *flags, link, source, "-o", partial], check=True)
        partial.replace(library)
    return library


def environment() -> dict[str, str]:
    """Builds the libraries and returns the variables that give them to a child process."""
    build(HERE / "cuda.c", "libcuda.so.1")
    search_path = [str(OUTPUT), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        "PYNCCL_NCCL_LIBRARY": str(build(HERE / "nccl.c", "libnccl.so.2")),
    }
