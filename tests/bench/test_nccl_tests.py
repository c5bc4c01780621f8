"""Command lines and variables that were written for nccl-tests, run as a command."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from bench.test_command import rows, run, settings
from harness.worlds import Place

from pynccl import _cli
from pynccl._cli.bench import variables

pytestmark = pytest.mark.thorough

ALONE = [sys.executable]
SMALL = "-b 1K -e 1K -n 2"


def gpus(count=4, **options):
    return Place("standin", 1, gpu=(("devices", count), *options.items())).environment()


def devices(text):
    """Each rank's group, process id and device."""
    return re.findall(r"Group +(\d+) Pid +(\d+) on .* \[(.*)\]", text)


def assert_right(done, count):
    assert (done.returncode, done.stderr) == (0, "")
    assert [words[8::4] for words in rows(done.stdout)] == [["0", "0"]] * count


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        pytest.param(
            "./build/all_reduce_perf -b 8 -e 128M -f 2 -g 8",
            {"collective": "all_reduce", "ngpus": 8, "largest_size": 128 << 20},
            id="nccl-tests",
        ),
        pytest.param(
            "/opt/bin/alltoall_perf -b 8 -e 8G -f 2 -g 1 -c 0 -n 20 -w 5 -G 0 -d float",
            {"collective": "all_to_all", "check": 0, "cudagraph": 0, "warmup_iters": 5},
            id="SuperBench",
        ),
        pytest.param(
            "all_reduce_perf_mpi --nthreads 1 --ngpus 1 --minbytes 32M --maxbytes 32M "
            "--stepbytes 1M --op sum --datatype float --root 0 --iters 20 --warmup_iters 5 "
            "--agg_iters 1 --average 1 --parallel_init 0 --check 1 --blocking 0 --cudagraph 0",
            {"collective": "all_reduce", "ranks_per_process": 1, "largest_size": 32 << 20},
            id="cloudai",
        ),
        ("reduce -b 1 -e 100 -i 7 -f 0 -t2 -g4", {"largest_size": 99, "ranks_per_process": 8}),
        ("reduce -G 2 -z 3", {"cudagraph": 2, "blocking": 0}),
    ],
)
def test_their_command_lines_are_understood(line, expected):
    assert {name: getattr(settings(line), name) for name in expected} == expected


DEFAULTS = (
    "t nthreads 1, g ngpus 1, b minbytes 32M, e maxbytes 32M, i stepbytes 1M, f stepfactor 1, "
    "n iters 20, m agg_iters 1, w warmup_iters 1, N run_cycles 1, p parallel_init 0, c check 1, "
    "o op sum, d datatype float, r root 0, z blocking 0, y stream_null 0, T timeout 0, "
    "G cudagraph 0, C report_cputime 0, S report_timestamps 0, a average 1, R local_register 0, "
    "x cta_policy -1, D device_implementation 0, V device_cta_count 16, M memory 0, u unalign 0, "
    "I per_iter_timing 0, K per_iter_skip 0"
)


@pytest.mark.parametrize("flag", DEFAULTS.split(", "))
def test_every_flag_is_taken_at_its_default(flag):
    short, long, value = flag.split()
    assert settings(f"reduce -{short} {value}") == settings("reduce")
    assert settings(f"reduce --{long}={value}") == settings("reduce")


@pytest.mark.parametrize(
    "line", [*(f"reduce -{flag} 1" for flag in "yCSxDVMuIK"), "hypercube_perf"]
)
def test_what_is_lacking_is_said(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["bench", *line.split()])
    assert "pynccl bench lacks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "groups"),
    [
        ("SPLIT_MASK", "0x1", [0, 1, 0, 1]),
        ("SPLIT_MASK", "11", [0, 1, 0, 1]),  # hexadecimal: decimal 11 would give four groups
        ("SPLIT_MASK", "0", [0, 0, 0, 0]),
        ("SPLIT", "AND 0b10", [0, 0, 2, 2]),
        ("SPLIT", "|0x1", [1, 1, 3, 3]),
        ("SPLIT", "mod 3", [0, 1, 2, 0]),
        ("SPLIT", "/2", [0, 0, 1, 1]),
    ],
)
def test_the_split_variables_give_each_process_its_group(name, value, groups, monkeypatch):
    monkeypatch.setenv(f"NCCL_TESTS_{name}", value)
    assert [variables.group_of(each, settings("reduce").split) for each in range(4)] == groups


@pytest.mark.parametrize(
    "assignment", ["SPLIT_MASK=seven", "SPLIT=XOR 1", "SPLIT=MOD 0", "DEVICE=-2", "MIN_BW=fast"]
)
def test_a_bad_variable_is_refused(assignment, monkeypatch):
    name, value = f"NCCL_TESTS_{assignment}".split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; set it to"):
        settings("reduce")


@pytest.mark.parametrize(("least", "code", "verdict"), [("0", 0, "OK"), ("1e9", 1, "FAILED")])
def test_a_run_below_the_least_bandwidth_fails(least, code, verdict, monkeypatch, capsys):
    monkeypatch.setenv("NCCL_TESTS_MIN_BW", least)
    assert _cli.main(f"bench reduce --backend host {SMALL}".split()) == code
    assert re.search(rf"Avg bus bandwidth +: \S+ {verdict}\n", capsys.readouterr().out)


def test_on_cpus_each_process_has_a_rank_for_each_thread_and_gpu():
    line = f"all_gather_perf --backend host --ranks 2 -g 2 -t 2 -z 1 {SMALL}"
    done = run(ALONE, line, NCCL_TESTS_SPLIT_MASK="1")
    assert_right(done, 1)
    groups, pids, _ = zip(*devices(done.stdout), strict=True)
    assert (groups, len(set(pids[:4])), len(set(pids))) == (tuple("00001111"), 1, 2)
    assert rows(done.stdout)[0][:2] == ["1024", "64"]  # a block for each of a group's four ranks


@pytest.mark.parametrize(
    "options",
    [
        "-g 4 -m 2 -z 1",
        "-g 2 -t 2 -G 2 -R 2",
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in ("-t 4 -R 1 -z 3", "-g 4 --buffers numpy", "-g 4 --pair gather")
        ),
    ],
)
def test_one_process_times_several_gpus(options):
    done = run(ALONE, f"reduce_scatter -b 8 -e 8K -f 32 -n 2 {options}", **gpus())
    assert_right(done, 3)
    assert [each[2] for each in devices(done.stdout)] == [f"cuda:{index}" for index in range(4)]


@pytest.mark.slow
def test_launched_processes_take_their_gpus_in_turn():
    done = run(Place("standin", 2).launcher(), f"all_reduce -g 2 {SMALL}", **gpus())
    assert_right(done, 1)
    _, pids, names = zip(*devices(done.stdout), strict=True)
    assert names == tuple(f"cuda:{index}" for index in range(4))
    assert pids[0] == pids[1] != pids[2] == pids[3]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_the_first_gpu_can_be_chosen(count):
    done = run(ALONE, f"all_reduce -g {count} {SMALL}", NCCL_TESTS_DEVICE="2", **gpus())
    assert_right(done, 1)
    assert [each[2] for each in devices(done.stdout)] == ["cuda:2", "cuda:3"][:count]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "extra", "message"),
    [
        ("standin", {}, r"put 8 ranks on \S+, where they see 4 GPU"),
        ("standin", {"NCCL_TESTS_DEVICE": "1"}, "need 5 GPUs, and 4 are visible"),
        ("mpi", {}, "on the mpi backend a process is one rank"),
    ],
)
def test_ranks_that_have_no_place_are_refused(backend, extra, message):
    place = Place(backend, 2)
    done = run(place.launcher(), f"all_reduce -g 4 {SMALL}", **place.environment(), **extra)
    assert done.returncode != 0
    assert re.search(message, done.stderr)


@pytest.mark.slow
def test_sizes_that_do_not_fit_the_gpu_are_left_out():
    done = run(ALONE, "all_reduce -g 2 -b 1K -e 8G -f 32 -n 1", **gpus(memory=64 << 20))
    assert_right(done, 3)
    assert f"# Reducing maxBytes to {28 << 20} due to memory limitation" in done.stdout


def run_with_reduce(replacement, options):
    """Bench `reduce` on the stand-in, with a function of that name in place of the method."""
    script = [
        "import sys, threading, pynccl, pynccl._cli",
        "real = pynccl.Communicator.reduce",
        textwrap.dedent(replacement),
        "pynccl.Communicator.reduce = reduce",
        "sys.exit(pynccl._cli.main(sys.argv[1:]))",
    ]
    command = [*ALONE, "-c", "\n".join(script), "bench", *f"reduce {SMALL} {options}".split()]
    return subprocess.run(command, env=os.environ | gpus(), capture_output=True, text=True)


def test_one_thread_makes_the_calls_of_its_gpus():
    replacement = """
        def reduce(comm, x, **options):
            sys.stderr.write(f"{comm.rank} {threading.get_ident()}\\n")
            real(comm, x, **options)
    """
    done = run_with_reduce(replacement, "-t 2 -g 2")
    assert done.returncode == 0, done.stderr
    first, second, third, fourth = (line.split()[1] for line in sorted({*done.stderr.splitlines()}))
    assert first == second != third == fourth


@pytest.mark.slow
@pytest.mark.parametrize("options", ["-t 2", "-t 2 -G 1"])
def test_a_rank_that_hangs_ends_the_run_at_the_timeout(options, monkeypatch):
    monkeypatch.setenv("PYNCCL_WATCH", "0")  # or rank 1's next call may end it first, as a mismatch
    replacement = """
        made = [0, 0]

        def reduce(comm, x, **options):
            made[comm.rank] += 1
            if comm.rank == 0 or made[1] <= 2:  # rank 1 makes only the two warm-up calls
                real(comm, x, **options)
    """
    done = run_with_reduce(replacement, f"-T 2 {options}")
    assert done.returncode == 1
    assert "timed out after 2 s" in done.stderr


@pytest.mark.parametrize("options", [pytest.param("", marks=pytest.mark.slow), "-g 2"])
def test_endless_cycles_go_on_until_ctrl_c_and_keep_their_rows(options, tmp_path):
    line = f"all_reduce --backend host -N 0 -b 8 -e 16 -f 2 -J {tmp_path}/rows.json {options}"
    command = [*ALONE, "-m", "pynccl", "bench", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed = (text for text in process.stdout if not text.startswith("#"))
        sizes = [int(next(printed).split()[0]) for _ in range(5)]
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert (process.returncode, sizes) == (128 + signal.SIGINT, [8, 16, 8, 16, 8])
    kept = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert [row["size"] for row in kept[:5]] == sizes
