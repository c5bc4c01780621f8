"""The course says what its programs do. tests/project/test_docs.py sees that they run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import standin

ROOT = Path(__file__).resolve().parents[2]
COURSE = (ROOT / "docs/course.md").read_text()
LESSONS = {int(text.partition(".")[0]): text for text in re.split(r"\n## (?=\d)", COURSE)[1:]}


def blocks(lesson, language):
    return re.findall(rf"```{language}\n(.*?)```", LESSONS[lesson], re.S)


def execute(program, folder):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_prints_what_the_page_shows(lesson, tmp_path):
    printed = [execute(program, tmp_path).stdout for program in blocks(lesson, "python")]
    assert printed and printed == blocks(lesson, "text")


def test_lesson_1_without_its_group_gives_invalid_usage(tmp_path):
    [program] = blocks(1, "python")
    result = execute(re.sub(r".*ncclGroup(Start|End).*\n", "", program), tmp_path)
    assert result.returncode == 1
    assert "invalid usage" in result.stderr and "invalid usage" in LESSONS[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lesson", "program", "before", "after"),
    [
        (7, 0, "NETWORK = Link(14e-6, 24e9)", "NETWORK = NVLINK"),
        (8, 1, "NBYTES = 64 << 20", "NBYTES = 64 << 10"),
        (9, 0, "return step + 1", "return 1"),
    ],
)
def test_the_change_to_try_breaks_an_assertion(lesson, program, before, after, tmp_path):
    source = blocks(lesson, "python")[program]
    assert before in source
    assert "AssertionError" in execute(source.replace(before, after), tmp_path).stderr


def log_of_the_demo(nccl):
    if reason := standin.why_not(library="wheel"):
        pytest.skip(reason)
    # With -o, make builds and installs nothing.
    command = ["make", "-s", "-o", "build", "demo-libnccl", f"BIN={Path(sys.executable).parent}"]
    variables = os.environ | {"PYNCCL_TEST_NCCL": nccl}
    log = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert "All results are correct." in log
    return log


def messages(log):
    """Each line's GPU and text, without what differs from run to run."""
    return set(re.findall(r"\[\d\] NCCL INFO .*", re.sub(r"0x\w+", "0x", log)))


@pytest.mark.slow
def test_the_log_of_lesson_10_is_what_nccl_prints():
    shown = messages(blocks(10, "python")[0])
    assert shown and shown - messages(log_of_the_demo("")) == set()


@pytest.mark.slow
def test_the_log_to_try_in_lesson_10_breaks_an_assertion(tmp_path):
    (tmp_path / "demo.log").write_text(log_of_the_demo("wheel sockets"))
    result = execute(blocks(10, "python")[0].replace('"job.log", ', '"demo.log", '), tmp_path)
    assert "via NET/Socket" in result.stdout and "AssertionError" in result.stderr
