"""Builds the C: the host library, which ctypes loads, and the Python glue."""

import re
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit(
        "pynccl does not run on free-threaded Python, because its C relies on the GIL. "
        "Use the ordinary build of this Python version."
    )

FLAGS_FILE = "src/flags.mk"
FLAGS = {
    name: words.split()
    for name, words in re.findall(r"^(\w+) = (.*)", Path(FLAGS_FILE).read_text(), re.MULTILINE)
}
DEPENDS = [FLAGS_FILE, *sorted(glob("src/**/*.h", recursive=True))]

setup(
    ext_modules=[
        Extension(
            "pynccl._libhost",
            sorted(glob("src/fold/*.c") + glob("src/host/**/*.c", recursive=True)),
            depends=DEPENDS,
            extra_compile_args=FLAGS["COMMON_FLAGS"] + FLAGS["HOST_FLAGS"],
            extra_link_args=FLAGS["COMMON_FLAGS"] + FLAGS["HOST_LINK_FLAGS"],
            py_limited_api=True,
        ),
        Extension(
            "pynccl._glue",
            sorted(glob("src/glue/*.c")),
            depends=DEPENDS,
            extra_compile_args=FLAGS["COMMON_FLAGS"],
            extra_link_args=FLAGS["COMMON_FLAGS"],
            py_limited_api=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
