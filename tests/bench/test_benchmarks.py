"""The benchmarks still run and report what they should. Nothing here depends on speed."""

import json
import os
import subprocess
import sys

import pytest
import standin
from harness.worlds import ROOT

from benchmarks import cases, cpu, hosts, jobs, network, report, timing


def run(module, *arguments, **variables):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_ratio_is_against_the_better_mpi_at_its_best():
    answers = {
        "Open MPI": {"times": {"pynccl": [1, 1, 9], "": [4, 4, 4]}},
        "MPICH": {"times": {"pynccl": [2, 2, 2], "": [9, 9, 9], "persistent": [3, 3, 3]}},
        "Gloo": {"times": {"pynccl": [1, 1, 1], "in place": [1, 1, 1]}},
    }
    row = cpu.row(cases.BY_KEY["host/all_reduce/1MiB"], answers)
    assert (row.figure, row.ratio, row.target, row.verdict) == (2, 1.5, 2.3, "MISSED")
    assert row.peers == {"Open MPI": 4, "MPICH": 3, "Gloo": 1}


@pytest.mark.parametrize(("ratio", "verdict"), [(0.2, "met"), (0.3, "MISSED")])
def test_a_cost_must_stay_below_its_target(ratio, verdict):
    assert report.Row("call", 1, {}, ratio, 0.25, lower_is_better=True).verdict == verdict


def test_contestants_take_turns_in_alternating_order():
    names = {"order": []}
    statements = {name: f"order.append('{name}')" for name in "ab"}
    times = timing.turn_about(statements, names, timing.Team(), timing.QUICK, launches=1)
    assert "".join(names["order"]) == "aabb" + "ab" + "ba" + "ab"
    assert [len(each) for each in times.values()] == [3, 3]


@pytest.mark.slow
@pytest.mark.deadline(240)
def test_every_part_runs_and_reports(tmp_path):
    names = ["call", "host/1MiB", "host/8B", "4ranks", "open_mpi/1MiB", "launch"]
    names += ["mpi/all_reduce/1MiB", "deterministic/8B", "memory/default", "curve/8B", "curve/2KiB"]
    names += ["busy/1KiB", "operations/64KiB", "records/64KiB", "waking/1ms", "arithmetic/scale"]
    names += ["halos/fortran"]
    names += ["tensors/prepared"] * jobs.installed("Gloo")
    files = ["--json", tmp_path / "figures.json", "--plot", tmp_path / "curves.svg"]
    done = run("benchmarks", "--quick", *files, *names)
    assert done.returncode == 0, done.stderr
    document = json.loads((tmp_path / "figures.json").read_text())
    rows = {row["key"]: row for row in document["rows"]}
    assert list(rows) == run("benchmarks", "--list", *names).stdout.split()
    for key, row in rows.items():
        assert key in done.stdout
        assert min(row["figure"], row["ratio"], *row["peers"].values()) > 0
        assert (row["verdict"] in ("met", "missed")) == (row["target"] is not None)
    peers = [library for library in (*jobs.MPIS, "Gloo") if jobs.installed(library)]
    assert list(rows["curve/all_reduce/8B"]["peers"]) == peers
    assert all(peer in (tmp_path / "curves.svg").read_text() for peer in peers)
    assert document["machine"]["cpus"] > 0
    assert {"Open MPI", "nccl4py", "numpy"} <= set(document["versions"])


@pytest.mark.slow
def test_the_rows_on_two_machines(tmp_path):
    if why := hosts.obstacle():
        pytest.skip(why)
    names = ["openmpi/barrier", "openmpi/all_to_all_v/1MiB", "mpich/1KiB", "mpich/bytes/broadcast"]
    done = run("benchmarks", "--quick", "--json", tmp_path / "figures.json", *names)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [row["key"] for row in rows] == run("benchmarks", "--list", *names).stdout.split()
    assert all(row["ratio"] > 0 and row["verdict"] for row in rows)
    assert min(rows[-1]["figure"], rows[-1]["peers"]["MPICH"]) > cases.MIB


def test_without_root_the_rows_on_two_machines_say_why_they_are_left_out(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    network.measure(found := report.Run([], quick=True))
    assert not found.rows and "need root" in found.left_out[0]


@pytest.mark.slow
def test_the_gpu_benchmark_shares_a_single_gpu(tmp_path):
    path = tmp_path / "figures.json"
    done = run("benchmarks.gpu", "--quick", "--json", path, **standin.environment(devices=1))
    assert done.returncode == 0, done.stderr
    rows = {row["key"]: row for row in json.loads(path.read_text())["rows"]}
    assert {"launch/8B", "launch/8B/prepared", "complete/64KiB"} <= set(rows)
    for name in ("fold/uint8", "fold/complex128", "strided", "cast", "bool_all_reduce"):
        assert rows[f"kernel/{name}/64KiB"]["ratio"] > 0
    for name in ("max/float32/substituted", "sum/float8_e4m3fn/ordered", "sum/bfloat16/native"):
        assert rows[f"route/all_reduce/{name}/1KiB"]["peers"]["native"] > 0
    assert rows["complete/64KiB"]["peers"]["bare ctypes"] > 0
    assert "shared GPU" in done.stdout


@pytest.mark.slow
def test_the_gpu_benchmark_fails_without_a_gpu():
    done = run("benchmarks.gpu", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "no GPU is visible" in done.stderr
