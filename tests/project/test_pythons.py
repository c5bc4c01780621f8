"""Real ranks run on each supported CPython, from conda-forge: `make other-venvs` installs them.

The oldest has the lowest versions that pyproject.toml allows, and the others have the newest. All
use the checkout's libraries, as they would the one abi3 wheel.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest
from harness.worlds import ROOT, Place
from project.requirements import PROJECT

VERSIONS = re.search(r"^PYTHONS := (.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()
OLDEST, NEWEST = VERSIONS[0], VERSIONS[-1]

# What leans on the interpreter: exits, signals, pickles, and rebuilding the program's classes.
ON_PYTHON = [
    "launch/test_exits.py",
    "faults/test_process_life.py",
    "faults/test_mismatches.py",
    "shapes/test_objects.py",
    "shapes/test_tree*.py",
]
# And what leans on NumPy and ml_dtypes.
ON_NUMPY = [
    "conformance/test_layouts.py",
    "conformance/test_types.py",
    "streams/test_arrays.py",
    "values/test_records.py",
]


def python(version):
    folder = ROOT / f".venv-python-{version}"
    if not (folder / "ready").exists():
        pytest.skip(f"needs micromamba, and then: make {folder.name}/ready")
    return folder / "bin" / "python"


def run(*command, cwd=ROOT, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_supported_version_is_left_out():
    minors = [int(version.split(".")[1]) for version in VERSIONS]
    assert PROJECT["requires-python"] == f">=3.{minors[0]}"
    assert minors == list(range(minors[0], max(minors[-1], sys.version_info.minor) + 1))


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_the_demo_runs_on_cpus_and_on_the_stand_in_gpu(version):
    demo = python(version), "examples/demo.py"
    assert "rank 3 of 4, host backend" in run(*demo, PYNCCL_BACKEND="host")
    on_gpus = Place("standin", 2, gpu=(("devices", 2),)).environment()
    assert "rank 1 of 2, nccl backend" in run(*demo, **on_gpus)


@pytest.mark.slow
@pytest.mark.deadline(180)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_sample_of_the_tests_passes(version):
    patterns = ON_PYTHON + ON_NUMPY * (version in (OLDEST, NEWEST))
    files = [sorted(ROOT.glob(f"tests/{pattern}")) for pattern in patterns]
    assert all(files)
    options = ["-q", "-p", "no:cacheprovider", "-m", "not slow", "-k", "not host3 and not host4"]
    command = [python(version), "-m", "pytest", *options, *itertools.chain(*files)]
    run(*command, PYNCCL_TEST_BACKENDS="host")


@pytest.mark.slow
def test_the_lowest_mpi4py_and_matplotlib_serve_the_benchmark(tmp_path):
    launcher = [python(OLDEST).with_name("mpiexec"), "--oversubscribe", "-n", "2", python(OLDEST)]
    flags = ["--backend", "mpi", "-b", "1K", "-e", "1M", "-f", "32", "--plot", tmp_path / "a.svg"]
    run(*launcher, "-m", "pynccl", "bench", "all_reduce", *flags)  # which checks its results
    assert "<svg" in (tmp_path / "a.svg").read_text()


MANY_CALLS = """
import gc, sys, numpy as np, pynccl

def work(comm):
    x = pynccl.ones(4)
    for _ in range(1000):
        comm.all_reduce(np.ones(4)), comm.all_reduce(x, "max", out=x).wait().done()

def references_after_a_job():
    pynccl.spawn(work, 2, threads=True, backend="host")
    gc.collect()
    return np.array([sys.getrefcount(each) for each in (None, True, False)])

print(pynccl.__path__[0], max(references_after_a_job() - references_after_a_job()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("builder", ["3.12.1", NEWEST])
def test_the_oldest_python_runs_what_a_newer_one_built(builder, tmp_path):
    """Only the glue includes Python's headers, so only that is built again."""
    package = shutil.copytree(ROOT / "pynccl", tmp_path / "pynccl")
    (package / "_glue.abi3.so").unlink()
    settings = f"PYTHON={python(builder)}", f"OBJECTS={tmp_path}", f"LIBRARIES={package}"
    run("make", "-f", "src/build.mk", *settings, "CFLAGS=-O0", package / "_glue.abi3.so")
    folder, lost = run(python(OLDEST), "-c", MANY_CALLS, cwd=tmp_path).rsplit(maxsplit=1)
    assert folder == str(package)
    assert int(lost) < 500  # one for each call would be thousands


@pytest.mark.parametrize("command", ["{python} setup.py", "make -f src/build.mk PYTHON={python}"])
def test_free_threaded_python_is_refused_before_anything_is_compiled(command, tmp_path):
    (tmp_path / "setuptools.py").write_text("Extension = setup = None")  # a venv may have none
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, sysconfig\n"
        "sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1\n"
        "sys.abiflags = 't'\n"
    )
    words = [word.format(python=sys.executable) for word in command.split()]
    with pytest.raises(AssertionError, match="does not run on free-threaded Python"):
        run(*words, PYTHONPATH=str(tmp_path))
