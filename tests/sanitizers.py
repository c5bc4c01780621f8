"""Runs tests on copies of the package whose C is built with sanitizers: `make test-sanitizers`.

    python tests/sanitizers.py [address] [thread] [-- PYTEST ARGUMENTS]

"address" is AddressSanitizer with UndefinedBehaviorSanitizer, on the host backend's part of the
suite. "thread" is ThreadSanitizer, which sees one process only, on ranks that are threads.
Reports go to files, so that one from a rank that was meant to die fails the run too.
NumPy caches a few freed blocks of each size below 1 KiB, so a late use of one may go unreported.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMPILER = shlex.split(os.environ.get("CC", "cc"))


class Sanitizer(NamedTuple):
    flags: str
    runtime: str
    symbols: tuple[bytes, ...]  # that instrumented code calls
    mistake: str  # a program that it must report
    verdict: str
    tests: tuple[str, ...]


# A copy of 64 bytes into a block of 8, by the library.
OVERFLOW = """
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
memset(libc.malloc(8), 7, 16, 0)
"""

# Two streams that write the same bytes, with nothing to order them.
RACE = """
block = ctypes.create_string_buffer(4096)
for stream in [runtime.create_stream(0) for _ in range(2)] * 50:
    memset(ctypes.addressof(block), 7, 1024, stream)
time.sleep(1)
"""

PROBE = """
import ctypes, time
from pynccl._devices.cpu import CpuRuntime
runtime = CpuRuntime()
memset = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 4)(runtime.cuMemsetD32Async)
print(*{line.split()[-1] for line in open("/proc/self/maps") if ".abi3.so" in line}, flush=True)
"""

SANITIZERS = {
    "address": Sanitizer(
        "-fsanitize=address,undefined -fno-sanitize-recover=all",
        "libasan.so",
        (b"__asan_report_", b"__ubsan_handle_"),
        OVERFLOW,
        "heap-buffer-overflow",
        (
            "tests/conformance",
            "tests/streams",
            "tests/faults",
            "tests/values/test_fold.py",
            "tests/values/test_arithmetic.py",
        ),
    ),
    "thread": Sanitizer(
        # GCC warns that it cannot follow fences. Ours order processes, which it cannot see.
        "-fsanitize=thread -Wno-tsan",
        "libtsan.so",
        (b"__tsan_read", b"__tsan_write"),
        RACE,
        "data race",
        ("tests/faults/test_thread_ranks.py",),
    ),
}
LIBRARIES = ("_libhost.abi3.so", "_glue.abi3.so")


def build(name: str, sanitizer: Sanitizer) -> Path:
    """A tree with the package and the tests. Only the object files are kept between runs."""
    tree = ROOT / "build" / "sanitizers" / name
    for folder in ("pynccl", "src", "tests", "benchmarks", "examples", "docs"):
        shutil.rmtree(tree / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    # glibc frees an ended thread's variables under a lock of its own, which the sanitizer misses.
    (tree / "suppressions").write_text("race:_dl_deallocate_tls\n")
    variables = {
        "PYTHON": sys.executable,
        "OBJECTS": "objects",
        "LIBRARIES": "pynccl",
        "CFLAGS": f"-O1 -g -fno-omit-frame-pointer {sanitizer.flags}",
    }
    settings = [f"{key}={value}" for key, value in variables.items()]
    subprocess.run(["make", "-s", "-j2", "-f", "src/build.mk", *settings], cwd=tree, check=True)
    return tree


def runtime_library(name: str) -> str:
    command = [*COMPILER, f"-print-file-name={name}"]
    path = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(path):
        sys.exit(f"{COMPILER[0]} has no {name}; install it, or choose GCC with CC=gcc")
    return path


def run_python(
    tree: Path, sanitizer: Sanitizer, *arguments: str, capture: bool = False
) -> tuple[subprocess.CompletedProcess[str], str]:
    """The finished process, and the reports of all the processes that it led to."""
    reports = tree / "reports"
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir()
    common = f'log_path="{reports}/report":allocator_may_return_null=1'
    environment = os.environ | {
        # The runtime has to come first, and needs the C++ library to intercept exceptions.
        "LD_PRELOAD": f"{runtime_library(sanitizer.runtime)} {runtime_library('libstdc++.so')}",
        # Python never frees some things. The test of 1,000 cycles looks for leaks instead.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:quarantine_size_mb=16:malloc_context_size=8",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
        "TSAN_OPTIONS": f'{common}:suppressions="{tree}/suppressions"',
        "PYTHONPATH": str(tree),
        "OPENBLAS_NUM_THREADS": "1",
        "PYNCCL_TEST_BACKENDS": "host",
        "PYNCCL_TEST_PATIENCE": os.environ.get("PYNCCL_TEST_PATIENCE", "2"),
    }
    if sanitizer.runtime == "libasan.so":
        environment["PYTHONMALLOC"] = "malloc"  # Python's own allocator hides an object's end
    command = [sys.executable, *arguments]
    if sanitizer.runtime == "libtsan.so":
        # GCC's older runtimes cannot start with the widely scattered addresses of newer kernels.
        fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
        if not subprocess.run([*fixed, "true"], capture_output=True).returncode:
            command = [*fixed, "env", f"LD_PRELOAD={environment.pop('LD_PRELOAD')}", *command]
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=capture, text=True)
    texts = [path.read_text(errors="replace") for path in sorted(reports.iterdir())]
    return done, "".join(text for text in texts if not only_refusals(text))


def only_refusals(text: str) -> bool:
    """Tests ask for impossible amounts of memory on purpose, and the allocator notes each."""
    return all("WARNING: AddressSanitizer failed to allocate" in line for line in text.splitlines())


def prove_armed(tree: Path, sanitizer: Sanitizer) -> None:
    """The copy's libraries are instrumented, are the ones that load, and get a mistake reported."""
    libraries = {tree / "pynccl" / name for name in LIBRARIES}
    for library in libraries:
        if not all(symbol in library.read_bytes() for symbol in sanitizer.symbols):
            sys.exit(f"{library} is not instrumented")
    done, report = run_python(tree, sanitizer, "-c", PROBE + sanitizer.mistake, capture=True)
    if not all(str(library) in done.stdout for library in libraries):
        sys.exit(f"the sanitized libraries were not loaded:\n{done.stdout}{done.stderr}{report}")
    if sanitizer.verdict not in report or "run_fill" not in report:
        sys.exit(f"a planted {sanitizer.verdict} was not reported:\n{done.stderr}{report}")


def check(name: str, pytest_arguments: list[str]) -> bool:
    began, sanitizer = time.monotonic(), SANITIZERS[name]
    tree = build(name, sanitizer)
    prove_armed(tree, sanitizer)
    print(f"{name}: the copy in {tree} is armed", flush=True)
    chosen = pytest_arguments or sanitizer.tests
    pytest = ["-m", "pytest", "-q", "-rfE", "-m", "not slow", "-n", "2", "--dist", "loadgroup"]
    done, report = run_python(tree, sanitizer, *pytest, *chosen)
    passed = not done.returncode and not report
    verdict = "no reports" if passed else "FAILED"
    print(f"{report}{name}: {verdict}, in {time.monotonic() - began:.0f} s", flush=True)
    return passed


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    names = arguments[:split] or list(SANITIZERS)
    if not set(names) <= set(SANITIZERS):
        sys.exit(__doc__)
    results = [check(name, arguments[split + 1 :]) for name in names]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
