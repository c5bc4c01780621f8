"""The demo runs from the checkout, and from each way of installing the package elsewhere."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.worlds import Place

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "examples" / "demo.py"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (0, "rank 3 of 4, host backend on cpu"),
        (1, "rank 1 of 2, nccl backend on cuda:0"),
        (3, "rank 2 of 3, nccl backend on cuda:2"),
    ],
)
@pytest.mark.slow
def test_the_demo_uses_the_gpus_that_there_are(gpus, expected):
    environment = {**os.environ, **Place("standin", 1, gpu=(("devices", gpus),)).environment()}
    del environment["PYNCCL_BACKEND"]
    output = run(sys.executable, DEMO, env=environment)
    assert expected in output
    assert output.endswith("All results are correct.\n")


def outside_the_checkout():
    """An environment in which neither Python nor make knows of the test run."""
    hidden = ("PYTHONPATH", "MAKEFLAGS", "MAKELEVEL")
    return {name: value for name, value in os.environ.items() if name not in hidden}


def copy_checkout(folder):
    """The checkout's files as they are now, without what was built."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def make(target, folder, *settings):
    return run(
        "make",
        target,
        f"PYTHON={sys.executable}",
        *settings,
        cwd=folder,
        env=outside_the_checkout(),
    )


@pytest.mark.parametrize("changed", ["src/fold/fold.c", "src/fold/fold.h", "src/flags.mk"])
def test_make_keeps_the_libraries_that_pip_built_until_a_source_changes(changed, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    now = max(path.stat().st_mtime for path in tmp_path.rglob("*"))
    for name in ("_libhost.abi3.so", "_glue.abi3.so"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (now + 1, now + 1))
    dry_run = ["--dry-run", "-f", "src/build.mk", "LIBRARIES=."]
    assert " -c " not in make("all", tmp_path, *dry_run)
    os.utime(tmp_path / changed, (now + 2, now + 2))
    assert " -c src/fold/fold.c" in make("all", tmp_path, *dry_run)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository with the checkout's files, and what `make wheel` makes of it."""
    repository = tmp_path_factory.mktemp("repository")
    copy_checkout(repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=repository)
    make("wheel", repository)
    (wheel,), (sdist,) = (repository.glob(f"dist/*.{ending}") for ending in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{repository}"}


@pytest.mark.slow
@pytest.mark.deadline(400)
def test_the_wheel_is_for_every_later_python_and_for_other_linuxes(sources):
    tags = rf"-cp311-abi3-manylinux\S*_{platform.machine()}\.whl$"
    assert re.search(tags, sources["wheel"].name)


@pytest.mark.slow
@pytest.mark.deadline(400)
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_outside_the_checkout_runs_the_demo(kind, sources, tmp_path):
    environment = outside_the_checkout()
    options = {"cwd": tmp_path, "env": environment}
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, pynccl = (tmp_path / "venv" / "bin" / name for name in ("python", "pynccl"))
    if kind == "wheel":  # no compiler, no linker and no make can be found
        environment.update(PATH=str(python.parent), CC="no-compiler")
    else:  # the wheel has this code optimised, which takes a minute each time
        (tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
        (tmp_path / "cc").chmod(0o755)
        environment["CC"] = str(tmp_path / "cc")
    run(python, "-m", "pip", "install", sources[kind], **options)

    folder = Path(run(python, "-c", "import pynccl; print(pynccl.__path__[0])", **options).strip())
    assert tmp_path in folder.parents
    (kernel,) = (ROOT / "pynccl").rglob("fold.ptx")
    assert (folder / kernel.relative_to(ROOT / "pynccl")).exists()
    assert (folder / "py.typed").exists()
    run(pynccl, "log", "--help", **options)  # which reads its table of messages
    assert "All results are correct." in run(python, shutil.copy(DEMO, tmp_path), **options)
    run(pynccl, "explain", "all_reduce", "--html", "page.html", **options)
    assert "<script" in (tmp_path / "page.html").read_text()
