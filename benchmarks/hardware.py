"""What the reports of `make test-gpu` and `make bench-gpu` begin with, and their Markdown.

Anyone may publish a report as it is, so it names no machine, user or folder.
"""

import contextlib
import datetime
import importlib.metadata
import platform
import re
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pynccl

from . import jobs, report, timing

PACKAGES = "numpy", "cuda-bindings", "torch", "cupy", "jax", "numba-cuda"
MOST_LINES = 15  # of a list
_EXCEPTION = re.compile(r"(\[\w+\] )?[\w.]*(Error|Failed|Interrupt)\b")


class NoGpu(Exception):
    """There is none, or it cannot be used."""


def examine() -> dict[str, str]:
    """Hardware and versions. Another process finds them, so that this one never touches a GPU."""
    try:
        (answer,) = jobs.answers([sys.executable, "-m", "benchmarks.hardware"], deadline=60)
    except jobs.Failed as error:
        raise NoGpu(str(error)) from None
    if "error" in answer:
        raise NoGpu(f"{answer['error']}; `pynccl doctor` says more")
    return answer


def find_facts() -> dict[str, str]:
    from cuda.bindings import driver

    gpus = Counter(
        f"{gpu.name} (sm_{gpu.compute_capability}, {gpu.memory / 2**30:.0f} GiB)"
        for gpu in map(pynccl.Device, range(pynccl.device_count()))
    )
    cuda, machine = driver.cuDriverGetVersion()[1], report.machine()
    release = ""
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/driver/nvidia/version").read_text()
        release = re.findall(r"\b\d+\.\d+[.\d]*", text)[0] + ", "
    versions = {"pynccl": pynccl.__version__, "Python": platform.python_version()}
    for each in importlib.metadata.distributions():
        name = re.sub(r"-cuda\d+x$", "", (each.name or "").lower().replace("_", "-"))
        if name in PACKAGES:
            versions.setdefault(name, each.version)
    known = [name for name in ("pynccl", "Python", *PACKAGES) if name in versions]
    return {
        "GPUs": ", ".join(f"{count} x {gpu}" for gpu, count in gpus.items()),
        "Driver": f"{release}CUDA {cuda // 1000}.{cuda % 1000 // 10}",
        "NCCL": pynccl.nccl.version_text(pynccl.nccl.load().version),
        "Machine": "{processor}, {cpus} CPUs, Linux {kernel}".format(**machine),
        "Software": ", ".join(f"{name} {versions[name]}" for name in known),
    }


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def code(text: str) -> str:
    """A message as one short span of code."""
    text = re.sub(r"(?<![\w.])/(?:[^\s/'\"]+/)+", "", printable(text))  # a file keeps its name
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", text).replace("`", "'")
    return f"`{text[:160].strip() or '?'}`"


def table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(printable(str(cell)).replace("|", r"\|") for cell in cells) + " |"

    return [line(titles), "|---" * len(titles) + "|", *map(line, rows), ""]


def cause(detail: str, output: str = "") -> str:
    """The first line that names an exception, or else the last of `detail`."""
    lines = [line.removeprefix("E ").strip() for line in f"{detail}\n{output}".splitlines()]
    return next(filter(_EXCEPTION.match, lines), detail.strip().rpartition("\n")[2])


def listing(title: str, lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
    return [f"{title}:", "", *(f"- {line}" for line in lines[:MOST_LINES] + more), ""] * bool(lines)


def heading(command: str, facts: dict[str, str]) -> list[str]:
    return [f"### `{command}`, {datetime.date.today()}", "", *table(["", ""], list(facts.items()))]


if __name__ == "__main__":
    try:
        timing.answer(**find_facts() if pynccl.device_count() else {"error": "no GPU is visible"})
    except pynccl.Error as error:
        timing.answer(error=str(error))
