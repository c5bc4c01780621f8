"""Everything that a user's program can rely on, a line each: names, arguments, flags, JSON keys.

Run with a release on the path, this prints that release's list for tests/project/released/.
"""

import contextlib
import inspect
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pynccl
from pynccl._cli import main

LOG = """\
oak:410:410 [0] NCCL INFO NCCL version 2.27.5+cuda12.4
oak:410:431 [0] NCCL INFO NCCL_IB_DISABLE set by environment to 1.
oak:410:431 [0] NCCL INFO Using network Socket
oak:410:431 [0] NCCL INFO comm 0x5a10 rank 0 nRanks 2 nNodes 1 localRanks 2 localRank 0 MNNVL 0
oak:410:431 [0] NCCL INFO Channel 00/01 : 0 1
oak:410:431 [0] NCCL INFO Trees [0] 1/-1/-1->0->-1
oak:410:450 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
oak:410:410 [0] NCCL INFO AllReduce: 8 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..0}
oak:410:431 [0] init.cc:321 NCCL WARN Cuda failure 2 'out of memory'
"""


def parameters(name, function):
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            if each.kind == each.KEYWORD_ONLY:
                yield f"{name}({each.name}=)"
            elif each.kind <= each.POSITIONAL_OR_KEYWORD:
                yield f"{name}({position}: {each.name})"


def names(module):
    for name in getattr(module, "__all__", None) or [n for n in dir(module) if n[0] != "_"]:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        ours = (getattr(value, "__module__", None) or "").startswith("pynccl")
        if inspect.ismodule(value) or (callable(value) and not ours and name[:4] != "nccl"):
            continue
        yield path
        made_by_pynccl = value in (pynccl.Array, pynccl.Communicator, pynccl.Grid, pynccl.Work)
        if ours and not made_by_pynccl:
            yield from parameters(path, value)
        for member in dir(value) if inspect.isclass(value) and ours else ():
            if member[0] != "_" and not hasattr(Exception, member):
                yield f"{path}.{member}"
                yield from parameters(f"{path}.{member}", getattr(value, member))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    options = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", text.getvalue())
    return [f"{command} {flag}" for each in options for flag in re.findall(r"(?<!\S)-[\w-]+", each)]


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(path, item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys(f"{path}.{key}", item)


def reports():
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments):
            command = [sys.executable, "-m", "pynccl", *arguments]
            return subprocess.check_output(command, cwd=folder)

        Path(folder, "job.log").write_text(LOG)
        yield from keys("log", json.loads(run("log", "job.log", "--json")))
        yield from keys("doctor", json.loads(run("doctor", "--json")))
        run("bench", "all_reduce", "-b", "8", "-e", "8", "-n", "1", "-J", "bench.json")
        yield from keys("bench", json.loads(Path(folder, "bench.json").read_text()))


def surface():
    found = {line for module in (pynccl, pynccl.algorithms, pynccl.nccl) for line in names(module)}
    found |= {line for name in ("run", "doctor", "bench", "explain", "log") for line in flags(name)}
    return found | set(reports())


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
