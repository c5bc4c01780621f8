"""Prints what pyproject.toml requires of the sample in test_pythons.py, for `pip install -r`.

With --lowest, each package has the lowest version that is allowed. NCCL's wheel is left out, since
the stand-in poses as its old versions.
"""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]


def requirements(*, lowest):
    extras = PROJECT["optional-dependencies"]
    wanted = PROJECT["dependencies"] + [each for each in extras["cu12"] if "nccl" not in each]
    # That is the part of cuda-python that pynccl imports, and it has the same version.
    wanted = [each.replace("cuda-python", "cuda-bindings") for each in wanted]
    if not lowest:
        return wanted
    wanted += extras["mpi"] + extras["plot"]
    return [re.sub(r">=([^,]+).*", r"==\1", each) for each in wanted]


if __name__ == "__main__":
    print(*requirements(lowest="--lowest" in sys.argv), sep="\n")
