"""ml_dtypes takes long to import, and every rank would pay for that."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
import numpy as np
import pynccl
from pynccl._cli import main

assert not main("bench all_reduce --ranks 1 --backend host -b 8 -e 8".split())

with pynccl.init(backend="host") as comm:
    comm.all_reduce(np.ones(3, "float32"))
    comm.scan(pynccl.ones(3, "float16"), "max", exclusive=True)
    comm.all_gather(np.array(["text"]))
    np.from_dlpack(pynccl.ones(3))
    assert "ml_dtypes" not in sys.modules
    for name in {names}:
        result = comm.all_reduce(pynccl.{maker}, "avg")
        assert (result.dtype.name, result.tolist()) == (name, [1, 1])
"""


@pytest.mark.parametrize("maker", ["ones(2, name)", "asarray([1, 1], dtype=name)"])
@pytest.mark.thorough
def test_ml_dtypes_is_imported_only_when_one_of_its_types_is_named(maker):
    script = SCRIPT.format(names=["bfloat16", "float8_e4m3fn", "float8_e5m2"], maker=maker)
    subprocess.run([sys.executable, "-c", script], check=True)
