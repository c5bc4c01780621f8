"""`make test-gpu` ends on time, hides no test behind another, and says what happened."""

import os
import socket
import subprocess
import sys

import pytest
import standin

from harness import hardware, summary
from harness.parts import Journal, next_test
from harness.worlds import ROOT

UNRULY = """
import os, signal, socket, time, pytest

@pytest.mark.deadline(0.1)
def test_hangs():
    time.sleep(600)

def test_crashes():
    os.kill(os.getpid(), signal.SIGKILL)

@pytest.mark.parametrize("case", range(3))
def test_fails(case):
    raise ValueError(f"`odd` \\x1b[2J {__file__} on {socket.gethostname()}")

def test_skips():
    pytest.skip("needs a second GPU")

def test_passes():
    pass
"""


@pytest.fixture
def run_streams(tmp_path, monkeypatch):
    """Runs the part `streams` of a project that has only the given modules."""
    (folder := tmp_path / "tests" / "streams").mkdir(parents=True)
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)

    def run(seconds, **modules):
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
        journal = Journal(tmp_path / "streams.jsonl")
        journal.write(code="")
        hardware.run_part("streams", journal, seconds, [])
        return journal

    return run


@pytest.mark.slow
def test_a_hang_a_crash_and_a_broken_module_hide_nothing(run_streams, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "GRACE", 1)
    journal = run_streams(50, test_unruly=UNRULY, test_broken="import not_installed")
    assert +summary.counts(journal) == {"passed": 1, "failed": 6, "skipped": 1}
    assert not summary.passed(journal)
    text = summary.report({"GPUs": "1 x Some GPU"}, {"streams": journal}, "")
    for words in [
        "| GPUs | 1 x Some GPU |",
        "| streams | 1 | 6 | 1 | 0 |",
        "test_hangs`: `it hung past its deadline`",
        "test_crashes`: `pytest died with status -9`",
        "test_fails[0]` and 2 more of its cases: `ValueError: 'odd'",
        "test_broken.py`",
        "- 1: `needs a second GPU`",
    ]:
        assert words in text
    assert not any(word in text for word in (str(tmp_path), f"on {socket.gethostname()}", "\x1b"))


@pytest.mark.slow
def test_a_part_ends_when_its_time_is_up(run_streams):
    source = "import time\ndef test_long(): time.sleep(600)\ndef test_after(): pass"
    journal = run_streams(2, test_long=source)
    assert not summary.passed(journal) and not journal.results()
    assert journal.entries()[-1]["took"] < 10


def order_of(waiting, hangs):
    results = {}
    while waiting:
        test = next_test(waiting, results)
        outcome, seconds = ("failed", 30) if hangs(test) else ("passed", 1)
        results[test] = {"outcome": outcome, "seconds": seconds, "ranks": waiting.pop(test)}
    return " ".join(results)


def test_functions_take_turns_and_one_that_hung_goes_last():
    tests = dict.fromkeys(["a[1]", "a[2]", "b[1]", "b[2]", "b[3]", "c"], 2)
    assert order_of(dict(tests), lambda test: False) == "a[1] b[1] c a[2] b[2] b[3]"
    assert order_of(tests, lambda test: "a" in test) == "a[1] b[1] c b[2] b[3] a[2]"


def test_a_number_of_ranks_that_keeps_hanging_goes_last():
    tests = {"A": 4, "B": 4, "C": 4, "d": 2, "e": 1}
    assert order_of(tests, str.isupper) == "A B d e C"


def make_test_gpu(*arguments, **variables):
    command = [sys.executable, "-m", "harness.hardware", *map(str, arguments)]
    environment = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.deadline(120)
def test_a_rehearsal_on_one_stand_in_gpu_reports_the_parts_of_several_commands(tmp_path):
    gpu = standin.environment(devices=1, nccl_version=22809)
    for part in ("start", "streams"):
        done = make_test_gpu(part, "--output", tmp_path, "-k", "ranks_start or other_gpu", **gpu)
        assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.md").read_text()
    assert done.stdout.endswith(text)
    for words in ("1 x Stand-in GPU", "2.28.9", "| start | 3 | 0 | 0 | 0 |", "`needs 2 GPUs`"):
        assert words in text


@pytest.mark.slow
@pytest.mark.parametrize(("part", "words"), [("start", "no GPU is visible"), ("x", "no part 'x'")])
def test_it_fails_without_a_gpu_or_with_an_unknown_part(part, words):
    done = make_test_gpu(part, CUDA_VISIBLE_DEVICES="")
    assert done.returncode and words in done.stderr


@pytest.mark.slow
@pytest.mark.deadline(120)
def test_a_peer_that_crashes_costs_the_gpu_benchmark_only_its_own_rows(tmp_path):
    (tmp_path / "torch.py").write_text("raise RuntimeError('this PyTorch is broken')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", "benchmarks.gpu", "--quick", "--json", tmp_path / "gpu.json"]
    environment = os.environ | standin.environment(devices=1) | {"PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    text = (tmp_path / "gpu.md").read_text()
    assert done.returncode == 1 and done.stdout.endswith(text)
    for words in ("1 x Stand-in GPU", "| launch/8B |", "| kernel/fold/", "this PyTorch is broken"):
        assert words in text
