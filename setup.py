"""Builds the C: the host library, which ctypes loads, and the Python glue."""

from glob import glob

from setuptools import Extension, setup

# Without -ffp-contract=off a compiler may fuse a multiply and an add, and change the last bit.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
HEADERS = sorted(glob("src/**/*.h", recursive=True))

setup(
    ext_modules=[
        Extension(
            "pynccl._libhost",
            sorted(glob("src/fold/*.c") + glob("src/host/**/*.c", recursive=True)),
            depends=HEADERS,
            define_macros=[("_GNU_SOURCE", None)],
            extra_compile_args=FLAGS,
            # Its own name and its own symbols, so that it can share a process with a real NCCL.
            extra_link_args=["-pthread", "-Wl,-Bsymbolic", "-Wl,-soname,libpynccl-host.so"],
            py_limited_api=True,
        ),
        Extension(
            "pynccl._glue",
            sorted(glob("src/glue/*.c")),
            depends=HEADERS,
            extra_compile_args=FLAGS,
            py_limited_api=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
