"""Compiles each kernel.cu into the PTX that ships with the package: `make ptx`.

With --check it changes nothing, and fails unless the files are current and ptxas assembles them.
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import files
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

SOURCE = Path(__file__).resolve().parent.parent
KERNELS = ["fold", "strided", "elementwise"]  # src/NAME/kernel.cu becomes NAME.ptx
OPTIONS = [b"--gpu-architecture=compute_60", b"--fmad=false", b"--prec-div=true", b"--ftz=false"]
ARCHITECTURES = ["sm_60", "sm_70", "sm_80", "sm_90", "sm_100", "sm_120"]


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise SystemExit(f"NVRTC failed: {result[0]!r}")
    return result[-1]


def compile_kernel(name: str) -> str:
    source = SOURCE / name / "kernel.cu"  # its headers are found from this path
    program = checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), bytes(source), 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), OPTIONS)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise SystemExit(log.decode())
    output = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
    checked(nvrtc.nvrtcGetPTX(program, output))
    text = output.rstrip(b"\0").decode()
    # A driver refuses PTX newer than itself. The kernel uses nothing that version 7.0 lacks.
    text = re.sub(r"\A.*?^\.version \S+", ".version 7.0", text, count=1, flags=re.S | re.M)
    return f"// Generated from src/{name}/kernel.cu by `make ptx`. Do not edit.\n" + text


def assemble(target: Path) -> str:
    """Fails if any architecture would keep values in memory for want of registers."""
    registers = []
    ptxas = next(f for f in files("nvidia-cuda-nvcc-cu12") or () if f.name == "ptxas").locate()
    with tempfile.TemporaryDirectory() as folder:
        for architecture in ARCHITECTURES:
            command = [ptxas, "-v", f"-arch={architecture}", target, "-o", f"{folder}/kernel.cubin"]
            done = subprocess.run(command, capture_output=True, text=True)
            used = re.search(r" 0 bytes stack frame.*Used (\d+) registers", done.stderr, re.S)
            if done.returncode or not used:
                raise SystemExit(f"{target.name} fails or spills on {architecture}:\n{done.stderr}")
            registers.append(f"{architecture} ({used[1]} registers)")
    return ", ".join(registers)


if __name__ == "__main__":
    for name in KERNELS:
        ptx, target = compile_kernel(name), SOURCE.parent / "pynccl" / "_devices" / f"{name}.ptx"
        if sys.argv[1:] != ["--check"]:
            target.write_text(ptx)
        elif target.read_text() != ptx:
            raise SystemExit(f"{target.name} is out of date: run `make ptx`")
        print(f"{target.name} is current and assembles for {assemble(target)}")
