"""What was written against a release, or stored with it, keeps working.

released/ has what surface.py and store.py gave on each release. Two releases were numbered 0.2.0:
the first is commit 82f8196, and the files of the second name its commit.
"""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness.worlds import ON_GPU
from project.surface import surface

import pynccl

RELEASED = Path(__file__).with_name("released")
PICKLES = pytest.mark.parametrize("name", ["0.2.0.pickle", "0.2.0-2a1f700.pickle"])


@pytest.mark.skipif(ON_GPU, reason="the list was made without a GPU")
def test_no_name_argument_flag_or_json_key_is_gone():
    promised = {line for path in RELEASED.glob("*.txt") for line in path.read_text().splitlines()}
    assert len(promised) > 600
    assert sorted(promised - surface()) == []


def check(stored):
    arrays = {
        "floats": np.array([[1.5, -2], [0, 4]], "f4"),
        "flags": np.array([True, False]),
        "bfloat16": np.array([1, 2], stored["bfloat16"].dtype),
        "records": np.array([(1, 2.5)], "i2,f8"),
    }
    for name, expected in arrays.items():
        assert type(stored[name]) is pynccl.Array and stored[name].dtype == expected.dtype
        assert stored[name].tolist() == expected.tolist()
    assert stored["bfloat16"].dtype.name == "bfloat16"
    assert bytes(stored["id"]) == b"pynccl-host\0" + bytes(range(116))
    assert (stored["device"], stored["op"]) == (pynccl.Device("cpu"), pynccl.premul_sum(0.25))
    assert stored["history"] == [
        (1, "all_reduce", (2, 3), np.dtype("f4"), "max", "done"),
        (2, "barrier", None, None, None, "done"),
    ]
    assert stored["history"][1].site == ("store.py:16" if "link" in stored else None)
    assert stored["schedule"] == pynccl.algorithms.schedule("all_reduce", "ring", 3)
    assert all(type(error) is getattr(pynccl, type(error).__name__) for error in stored["errors"])
    assert stored["group result"].tolist() == [0, 1, 2]
    if "link" in stored:  # since the second release
        algorithms = pynccl.algorithms
        assert stored["nodes"] == algorithms.schedule("all_reduce", "ring", 4, nodes=2)
        assert stored["link"] == algorithms.Link(0.5, 8.0)
        again = algorithms.simulate(stored["schedule"], 24, inside=stored["link"])
        assert stored["simulation"] == again
        assert [error.code for error in stored["errors"][3:5]] == [3, 2]
        assert list(stored["errors"][5].ranks) == [1, 4]


@PICKLES
def test_the_pickles_of_each_release_load_whole(name):
    check(pickle.loads((RELEASED / name).read_bytes()))


@PICKLES
@pytest.mark.thorough
def test_a_pickle_loads_and_works_in_a_process_that_has_not_imported_pynccl(name):
    script = (
        "import pickle, sys; stored = pickle.loads(sys.stdin.buffer.read())\n"
        "print(stored['floats'].copy().tolist(), 'pynccl._comm.communicator' in sys.modules)"
    )
    data = (RELEASED / name).read_bytes()
    output = subprocess.check_output([sys.executable, "-c", script], input=data)
    assert output == b"[[1.5, -2.0], [0.0, 4.0]] True\n"


@PICKLES
def test_new_pickles_name_only_public_paths(name):
    data = pickle.dumps(pickle.loads((RELEASED / name).read_bytes()))
    check(pickle.loads(data))
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert {text for text in texts if text.startswith("pynccl")} == {"pynccl", "pynccl.algorithms"}
