import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import standin
from launch.support import PYNCCL, run

import pynccl
from pynccl._cli import main
from pynccl._cli.doctor import findings, selftest
from pynccl._launch.launchers import Job


def doctor(variables, *flags):
    result = run([*PYNCCL, "doctor", "--json", *flags], variables)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


@pytest.fixture
def in_process(capsys, monkeypatch):
    """The report without its slow parts, and the exit code."""
    monkeypatch.setattr(findings, "_output_of", lambda command: (True, "mpi4py on some MPI"))

    def examine(*flags):
        return main(["doctor", "--no-test", *flags]), capsys.readouterr().out

    return examine


def test_on_a_laptop_it_chooses_host_and_passes():
    result = run([*PYNCCL, "doctor"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "host, because no GPU is visible" in result.stdout
    assert "libnccl.so.2" in result.stdout
    assert "on Open MPI" in result.stdout
    assert "passed on 2 host ranks" in result.stdout


def test_with_gpus_it_lists_and_tests_them():
    variables = standin.environment(devices=2, driver_version=12080)
    report = doctor(variables)
    assert report["driver"]["summary"] == "CUDA 12.8"
    assert [gpu["device"] for gpu in report["gpus"]["facts"]["devices"]] == ["cuda:0", "cuda:1"]
    assert report["nccl"]["facts"]["path"] == variables["PYNCCL_NCCL_LIBRARY"]
    assert report["self_test"]["summary"].startswith("passed on 2 nccl ranks")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (standin.Fault("cuInit", code=803, repeats=None), "gpus"),
        (standin.Fault("ncclGetUniqueId", code=2), "self_test"),
    ],
)
def test_a_failure_comes_with_its_remedy(fault, check):
    report = doctor(standin.environment(devices=1, faults=[fault]))
    assert report[check]["status"] == "problem"
    assert fault.call in report[check]["summary"]
    assert report[check]["remedy"]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (AttributeError("module 'os' has no attribute 'new'"), "a fault in pynccl"),
        (pynccl.Error("could not reserve 9 bytes of shared memory"), "troubleshooting.md"),
    ],
)
def test_a_self_test_that_fails_does_not_blame_the_installation(monkeypatch, error, remedy):
    monkeypatch.setattr(selftest, "spawn", Mock(side_effect=error))
    finding = selftest.self_test(Job(), findings.Finding("Backend", "", facts={"name": "host"}))
    assert str(error) in finding.summary
    assert remedy in finding.remedy
    assert "install" not in finding.remedy


def test_the_two_nccl_wheels_clash(in_process, monkeypatch, tmp_path):
    folder = tmp_path / "nvidia_nccl_cu13-2.28.3.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: nvidia-nccl-cu13\nVersion: 2.28.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    code, text = in_process()
    assert code == 1
    assert "PROBLEM: the cu12 and cu13 wheels" in text
    assert "Remedy: `pip uninstall" in text


@pytest.mark.parametrize(
    ("variables", "check"),
    [
        ({"PYNCCL_TIMEOUT": "soon"}, "settings"),
        ({"PYNCCL_RENDEZVOUS": "node:1"}, "settings"),
        ({"PYNCCL_BACKEND": "nccl"}, "backend"),
        ({"PYNCCL_BACKEND": "nccl", "PYNCCL_NCCL_LIBRARY": "/no/such/file"}, "nccl"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "launcher"),
    ],
)
def test_a_bad_setting_is_a_problem_and_not_a_crash(in_process, monkeypatch, variables, check):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, text = in_process("--json")
    finding = json.loads(text)[check]
    assert (code, finding["status"]) == (1, "problem")
    assert finding["remedy"]


def test_a_small_dev_shm_matters_only_to_nccl(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    assert "--shm-size" in findings._shared_memory(needed=True).remedy
    assert findings._shared_memory(needed=False).status == "ok"


def test_variables_stay_text_and_the_job_key_stays_private(in_process, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "\x1b[2Jring")
    monkeypatch.setenv("PYNCCL_JOB", "private word")
    _, text = in_process()
    assert r"NCCL_ALGO=\x1b[2Jring" in text
    assert "private word" not in text
