"""What the binding's tests share: NVIDIA's wheels, the C compiler and fresh interpreters."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import pynccl

_PLACEHOLDER = 0x5EEDF00D  # patched in the binary, so that one compilation serves every version


def find_in_wheels(pattern):
    """The first file under an installed `nvidia/` that matches, or None."""
    folders = (Path(folder, "nvidia") for folder in sys.path)
    return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)


def in_wheels(pattern):
    return find_in_wheels(pattern) or pytest.skip(f"no installed wheel has nvidia/{pattern}")


def cc(*arguments, source):
    command = [*shlex.split(os.environ.get("CC", "cc")), *map(str, arguments), "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(code, *, packages=True, folders=(), **variables):
    """Run code in a new interpreter, where no NCCL is loaded yet, and return what it prints.

    With `packages=False` it sees no installed package: only pynccl and `folders`.
    """
    hidden = ("PYNCCL_", "NCCL_", "LD_LIBRARY_PATH", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*folders, Path(pynccl.__file__).parents[1]]))
    env.update({name: str(value) for name, value in variables.items()}, NCCL_SOCKET_IFNAME="lo")
    code = "import ctypes, sys, pynccl\nfrom pynccl import nccl\n" + textwrap.dedent(code)
    command = [sys.executable, *([] if packages else ["-S"]), "-c", code]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=50)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@functools.cache
def _fake_bytes(soname):
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wl,-Bsymbolic"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, soname)
        source = Path(__file__).with_name("fake.c").read_text()
        cc(*flags, f"-Wl,-soname,{soname}", f"-DVERSION={_PLACEHOLDER}", "-o", path, source=source)
        return path.read_bytes()


def fake(version, folder, soname="libnccl.so.2"):
    """Put a tiny library that claims this version into a folder, and return its path."""
    old, new = (number.to_bytes(4, sys.byteorder) for number in (_PLACEHOLDER, version))
    assert _fake_bytes(soname).count(old) == 1
    folder.mkdir(parents=True, exist_ok=True)
    (folder / soname).write_bytes(_fake_bytes(soname).replace(old, new))
    return folder / soname
