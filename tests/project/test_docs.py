"""The code in the README and the manual runs, and their links lead somewhere.

Blocks marked python or sh are run in order, in an empty folder for each page. One whose first line
is `# name.py` is saved under that name too. Blocks marked console show commands that need a
cluster, a GPU or an installation, and those marked text show output.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
@pytest.mark.slow
@pytest.mark.deadline(180)
def test_code_blocks_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for index, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        assert language in ("python", "sh", "console", "text")
        if language == "python":
            named = re.match(r"# (\w+\.py)\n", code)
            script = tmp_path / (named[1] if named else f"block{index}.py")
            script.write_text(code)
            command = [sys.executable, script]
        elif language == "sh":
            command = ["bash", "-e", "-o", "pipefail", "-c", code]
        else:
            continue
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists():
            broken.append(target)
        elif anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            if anchor not in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]:
                broken.append(target)
    assert broken == []


def test_the_readme_lists_every_page_and_example():
    readme = PAGES[0].read_text()
    files = [*PAGES[1:], *(path for path in ROOT.glob("examples/*") if path.is_file())]
    assert [path.name for path in files if str(path.relative_to(ROOT)) not in readme] == []


@every_page
def test_make_targets_that_a_page_names_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    assert set(re.findall(r"(?:`|\$ )make ([a-z][\w-]*)", page.read_text())) <= targets
