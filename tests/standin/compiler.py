"""Compiles the stand-in, against NVIDIA's own headers, when its sources have changed."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SOURCE = ROOT / "src"
COMPILER = shlex.split(os.environ.get("CC", "cc"))
SANITIZE = os.environ.get("STANDIN_SANITIZE") == "1"
OUTPUT = ROOT / "build" / ("standin-sanitized" if SANITIZE else "standin")

# The NCCL release that brought each function that the oldest supported one lacks.
INTRODUCED = {
    21900: ["ncclMemAlloc", "ncclMemFree", "ncclCommRegister", "ncclCommDeregister"],
    22300: ["ncclCommInitRankScalable"],
    22700: ["ncclCommShrink", "ncclCommWindowRegister", "ncclCommWindowDeregister"],
    22803: ["ncclAlltoAll", "ncclGather", "ncclScatter"],
    22807: ["ncclCommRevoke"],
    22902: ["ncclWinGetUserPtr"],
    22907: ["ncclCommSuspend", "ncclCommResume", "ncclCommMemStats"],
}


def header_folders() -> list[Path]:
    """The include folders of NVIDIA's wheels. nccl.h needs the runtime's and the compiler's."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    folders = sorted(folder for root in roots or [] for folder in Path(root).glob("*/include"))
    for header in ["cuda.h", "nccl.h", "crt/host_config.h"]:
        if not any((folder / header).exists() for folder in folders):
            raise RuntimeError(f"the stand-in GPU needs {header}: pip install -e '.[cu12,dev]'")
    return folders


def product_flags(*names: str) -> list[str]:
    """The words of these variables in src/flags.mk."""
    variables = dict(re.findall(r"^(\w+) = (.*)", (SOURCE / "flags.mk").read_text(), re.MULTILINE))
    return [word for name in names for word in variables[name].split()]


@functools.cache
def flags() -> list[str]:
    return [
        *product_flags("COMMON_FLAGS", "HOST_FLAGS"),
        *("-O2", "-g", "-Werror", f"-I{SOURCE}"),  # -O2 compiles the fold much sooner
        *(f"-isystem{folder}" for folder in header_folders()),
        *(["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []),
    ]


def sanitizer_environment() -> dict[str, str]:
    if not SANITIZE:
        return {}
    # ASan has to come first, and needs the C++ library at once to intercept exceptions.
    runtimes = [run(f"-print-file-name={name}").strip() for name in ["libasan.so", "libstdc++.so"]]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:handle_segv=0:allocator_may_return_null=1",
    }


def run(*arguments: str | Path) -> str:
    done = subprocess.run([*COMPILER, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the stand-in GPU does not compile:\n{done.stderr}")
    return done.stdout


@contextmanager
def build_lock() -> Iterator[None]:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with open(OUTPUT / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def make(target: Path, arguments: Sequence[str | Path], depends_on: Sequence[Path] = ()) -> Path:
    """Runs the compiler, unless `target` was made by this command from these same bytes."""
    digest = hashlib.sha256(repr([COMPILER, flags(), arguments]).encode())
    for path in [*(item for item in arguments if isinstance(item, Path)), *depends_on]:
        digest.update(path.read_bytes())
    stamp = target.with_name(target.name + ".stamp")
    if not (target.exists() and stamp.exists() and stamp.read_text() == digest.hexdigest()):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(target.name + ".partial")
        run(*flags(), *arguments, "-o", partial)
        partial.replace(target)  # a running process keeps the old file
        stamp.write_text(digest.hexdigest())
    return target


def compile_source(source: Path, extra: Sequence[str]) -> Path:
    headers = [h for name in ("fold", "strided", "elementwise") for h in SOURCE.glob(f"{name}/*.h")]
    if source.parent != SOURCE / "fold":
        headers += [*SOURCE.glob("host/**/*.h"), HERE / "bridge.h", *source.parent.glob("*.h")]
        headers += source.parent.parent.glob("wheel.h")
    target = OUTPUT / "objects" / f"{source.parent.name}-{source.stem}{''.join(extra)}.o"
    return make(target, [*extra, "-c", source], sorted(headers))


def compile_all(*folders: Path, extra: Sequence[str] = ()) -> list[Path]:
    sources = sorted(source for folder in folders for source in folder.glob("*.c"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compile_one = functools.partial(compile_source, extra=extra)
        return list(pool.map(compile_one, [s for s in sources if s.name != "version.c"]))


def link_flags(soname: str) -> list[str]:
    return ["-shared", f"-Wl,-soname,{soname},-Bsymbolic,-z,defs,-z,nodelete", "-lm"]


@functools.cache
def build_driver() -> Path:
    with build_lock():
        objects = compile_all(HERE / "cuda")
        return make(OUTPUT / "libcuda.so.1", [*objects, *link_flags("libcuda.so.1")])


@functools.cache
def nccl_objects() -> list[Path]:
    with build_lock():
        return compile_all(SOURCE / "fold", SOURCE / "host" / "engine", HERE / "nccl")


@functools.cache
def build_nccl(version: int | None) -> Path:
    """Links a libnccl.so.2 that is of this version, and returns its path."""
    folder = OUTPUT / ("nccl" if version is None else f"nccl-{version}")
    inputs: list[str | Path] = [HERE / "nccl" / "version.c", *nccl_objects(), build_driver()]
    with build_lock():
        if version is not None:
            newer = [name for since in INTRODUCED if since > version for name in INTRODUCED[since]]
            inputs.append(f"-DSTANDIN_NCCL_VERSION={version:d}")
            if newer:
                script = OUTPUT / f"nccl-{version}.map"
                script.write_text(f"{{ local: {'; '.join(newer)}; }};\n")
                inputs += ["-Xlinker", "--version-script", "-Xlinker", script]
        arguments = [*inputs, *link_flags("libnccl.so.2"), "-Wl,-rpath,$ORIGIN/.."]
        return make(folder / "libnccl.so.2", arguments)


def build() -> Path:
    """Brings both libraries up to date, and returns the folder of libcuda.so.1.

    A process looks at the sources once. Any number of processes may call this at the same time.
    """
    build_nccl(None)
    return build_driver().parent
