"""`pynccl bench` as a command: its flags, its formats and its ways to start."""

import argparse
import json
import os
import subprocess
import sys

import pytest
from harness.worlds import Place

from pynccl import _cli
from pynccl._cli.bench import flags, pair, table


def settings(line):
    parser = argparse.ArgumentParser()
    flags.add_arguments(parser)
    return flags.read(parser.parse_args(line.split()))


def run(command, line, **variables):
    command = [*command, "-m", "pynccl", "bench", *line.split()]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def rows(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("", [32 << 20]),
        ("-b 8 -e 100 -f 2", [8, 16, 32, 64]),
        ("-b 8 -e 32 -f 2 -i 1", [8, 16, 32]),
        ("-b 0 -e 2k -i 1K", [0, 1024, 2048]),
        ("-b 1.5M -e 3MB", [3 << 19, 5 << 19]),
        ("--minbytes 8G --maxbytes 8GiB -i 0 -g 1", [8 << 30]),
        ("-b 1e3 -e 1000", [1000]),
    ],
)
def test_size_flags_mean_what_they_do_in_nccl_tests(options, sizes):
    assert list(settings(f"all_reduce {options}").sizes()) == sizes


@pytest.mark.parametrize(
    ("line", "collective", "kind"),
    [
        ("AllReduce -d float16 -o max", "all_reduce", ("half", "max")),
        ("alltoall_perf -d float8_e5m2", "all_to_all", ("f8e5m2", "sum")),
        ("reduce-scatter -d bool -o xor", "reduce_scatter", ("bool", "xor")),
        ("sendrecv -o all", "send_recv", ("float", "sum")),
    ],
)
def test_other_spellings_are_understood(line, collective, kind):
    assert (settings(line).collective, settings(line).kinds) == (collective, (kind,))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all_deduce", "'all_deduce' is not one of all_reduce"),
        ("reduce -b 8X", "'8X' is not a size"),
        ("reduce -e 1e99", "'1e99' is not a size"),
        ("reduce -b 64M", "raise -e"),
        ("reduce -b 0 -f 2", "start -b at 1"),
        ("reduce -b 8 -i 0", "would never grow"),
        ("reduce -n 0", "'0' is not a whole number, 1 or more"),
        ("reduce -d int8 -o avg", "-o avg does not go with int8; pass one of sum"),
        ("gather --pair scan -o avg", "does not go with scan of float"),
        ("reduce -d object", "'object' is not one of int8"),
        ("reduce -g 0", "'0' is not a whole number, 1 or more"),
        ("reduce -G 1 -z 1", "which -G cannot capture"),
        ("reduce -N 0 --plot curves.png", "-N 0 never ends"),
        ("reduce --pair-size 1M", "--pair-size needs --pair"),
        ("reduce --pair gather --priority urgent", "'urgent' is not high, low"),
        ("reduce --ranks 2 --backend mpi", "mpiexec -n N"),
    ],
)
def test_bad_flags_are_refused_with_a_remedy(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["bench", *line.split()])
    assert message in capsys.readouterr().err


def test_ranks_is_refused_under_a_launcher(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["bench", "reduce", "--ranks", "2"])
    assert "leave out --ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "text"),
    [(3.14159, "3.14"), (12345.67, "12345.7"), (1234567.8, "1234568"), (12345678.0, "1.2e+07")],
)
def test_a_time_gives_up_decimals_to_keep_its_width(value, text):
    assert table.number(value, 7) == text


@pytest.mark.parametrize(("both", "share"), [(10, 1), (12, 0.5), (14, 0), (16, -0.5)])
def test_overlap_is_the_time_saved_over_the_shorter_time(both, share):
    assert pair.overlap(10, 4, both) == pair.overlap(4, 10, both) == share


@pytest.mark.thorough
def test_it_starts_its_own_ranks_and_writes_both_files(tmp_path):
    files = f"-J {tmp_path}/results.json --plot {tmp_path}/curves.svg"
    done = run([sys.executable], f"all_reduce --ranks 2 --backend host -b 8 -e 512 -f 8 {files}")
    assert (done.returncode, done.stderr) == (0, "")
    assert [(words[0], len(words)) for words in rows(done.stdout)] == [
        (size, 13) for size in ("8", "64", "512")
    ]
    document = json.loads((tmp_path / "results.json").read_text())
    assert [row["count"] for row in document["results"]] == [2, 16, 128]
    assert [each["rank"] for each in document["devices"]] == [0, 1]
    assert "all_reduce on 2 host ranks" in (tmp_path / "curves.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["host", "standin", "mpi"])
def test_it_runs_a_pair_under_a_launcher(backend, tmp_path):
    place = Place(backend, 2)
    line = f"gather -b 8 -e 8K -f 32 -n 2 --pair all_reduce --plot {tmp_path}/curves.png"
    done = run(place.launcher(), line, **place.environment())
    assert done.returncode == 0, done.stderr
    assert [words[0] for words in rows(done.stdout)] == ["0", "256", "8192"]
    assert done.stdout.count("overlap") == 3
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_is_the_exit_code(monkeypatch, capsys):
    monkeypatch.setattr("pynccl.Communicator.scan", lambda self, x, **options: None)
    assert _cli.main(["bench", "scan", "--backend", "host", "-b", "40", "-e", "40"]) == 1
    assert rows(capsys.readouterr().out)[0][8] == "10"
