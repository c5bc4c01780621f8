"""What an editor and `help()` show of the calls."""

import inspect
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from harness.worlds import ROOT

import pynccl
from pynccl._comm.prepared import PREPARABLE

SCRIPT = Path(__file__).with_name("typed_script.py")


def check(*command, **variables):
    command, environment = [sys.executable, "-m", *map(str, command)], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.deadline(180)
def test_mypy_sees_the_right_types():
    assert "no issues found in 1 source file" in check("mypy", SCRIPT)


@pytest.mark.slow
@pytest.mark.deadline(180)
def test_pyright_sees_the_right_types(tmp_path):
    (tmp_path / SCRIPT.name).write_text(SCRIPT.read_text())
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    # The variable keeps it from asking the network for a newer version.
    flags = "--project", tmp_path, "--pythonpath", sys.executable, "--outputjson"
    summary = json.loads(check("pyright", *flags, PYRIGHT_PYTHON_IGNORE_WARNINGS="1"))["summary"]
    assert (summary["filesAnalyzed"], summary["errorCount"], summary["warningCount"]) == (1, 0, 0)


@pytest.mark.worlds("host", sizes=(2,))
def test_the_example_in_each_help_text_runs(comm):
    names = [name for name in dir(comm) if name.endswith("_object")]
    for name in [*names, "grid", *sorted(set(PREPARABLE) - {"barrier"})]:
        text = inspect.getdoc(getattr(comm, name))
        example = textwrap.dedent("".join(re.findall(r"^    .*\n?", text, re.M)))
        assert f"comm.{name}(" in example
        assert ('"prod"' in text) == ("op" in inspect.signature(getattr(comm, name)).parameters)
        tree = {"w": np.ones(2)}
        known = {"np": np, "pynccl": pynccl, "comm": comm, "r": comm.rank, "rows": [1]}
        exec(example, known | {"grads": tree, "weights": tree})
