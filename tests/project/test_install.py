"""The demo runs from the checkout, and from each way of installing the package elsewhere."""

import os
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
def test_the_demo_uses_the_gpus_that_there_are(gpus, expected):
    environment = {**os.environ, **Place("standin", 1, gpu=(("devices", gpus),)).environment()}
    del environment["PYNCCL_BACKEND"]
    output = run(sys.executable, DEMO, env=environment)
    assert expected in output
    assert output.endswith("All results are correct.\n")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository with the checkout's files as they are now, and an sdist and a wheel of it."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=repository)
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return {
        "wheel": next(folder.glob("*-abi3-*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{repository}",
    }


@pytest.mark.slow
@pytest.mark.deadline(400)
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_outside_the_checkout_runs_the_demo(kind, sources, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment}
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, pynccl = (tmp_path / "venv" / "bin" / name for name in ("python", "pynccl"))
    run(python, "-m", "pip", "install", sources[kind], **options)

    folder = Path(run(python, "-c", "import pynccl; print(pynccl.__path__[0])", **options).strip())
    assert tmp_path in folder.parents
    assert (folder / "_runtime" / "fold.ptx").exists()
    assert (folder / "py.typed").exists()
    assert "All results are correct." in run(python, shutil.copy(DEMO, tmp_path), **options)
    run(pynccl, "explain", "all_reduce", "--html", "page.html", **options)
    assert "<script" in (tmp_path / "page.html").read_text()
