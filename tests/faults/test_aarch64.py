"""The C builds for aarch64 and gives the right results there.

An emulator keeps its host's memory order, so this says nothing about missing barriers.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.worlds import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.slow
@pytest.mark.deadline(240)
@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_the_engine_and_the_fold_work_on_aarch64(tmp_path):
    # Not the glue, which would need that processor's Python headers.
    library, program = tmp_path / "_libhost.abi3.so", tmp_path / "engine_check"
    places = [f"PYTHON={sys.executable}", f"OBJECTS={tmp_path}", f"LIBRARIES={tmp_path}"]
    settings = [f"CC={COMPILER}", "CFLAGS=-O3 -Werror"]
    make = ["make", "-s", "-j2", "-f", "src/build.mk"]
    subprocess.run([*make, *places, *settings, library], cwd=ROOT, check=True)
    objects = [*tmp_path.glob("src/fold/*.o"), *tmp_path.glob("src/host/engine/*.o")]
    flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-static", "-pthread"]
    source = Path(__file__).with_name("engine_check.c")
    subprocess.run(
        [COMPILER, *flags, f"-I{ROOT / 'src'}", source, *objects, "-lm", "-o", program], check=True
    )
    done = subprocess.run([EMULATOR, program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "baseline\n", "")
