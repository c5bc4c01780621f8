"""`handshake=False`, against unmodified nccl4py in another process, on the stand-in GPU."""

import sys
from pathlib import Path
from subprocess import PIPE

import pytest
import standin
from launch.support import ROOT, finish, run, started

pytestmark = pytest.mark.thorough

PROGRAM = [sys.executable, Path(__file__).with_name("foreign_peer.py")]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    return standin.environment(devices=2)


def lines_of(process):
    result = finish(process)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def play(scene, variables):
    with (
        started([*PROGRAM, "pynccl", scene], variables, stdin=PIPE) as ours,
        started([*PROGRAM, "nccl4py", scene], variables, stdin=PIPE) as theirs,
    ):
        print(ours.stdout.readline(), file=theirs.stdin, flush=True)
        print(theirs.stdout.readline(), file=ours.stdin, flush=True)
        return [lines_of(ours), lines_of(theirs)]


def test_every_native_call_is_the_one_that_the_peer_makes(gpus):
    ours, theirs = play("calls", gpus | {"PYNCCL_CHECK": 1})
    assert len({line.split()[0] for line in ours}) == 10

    def either_way(lines):
        return [line.replace("ncclRecv", "ncclSend") for line in lines]

    assert either_way(ours) == either_way(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["deadline", "interrupt"])
def test_a_peer_that_makes_no_call_does_not_hold_us(gpus, scene):
    assert play(scene, gpus)[1] == []


@pytest.mark.slow
def test_shrink_is_left_to_nccl(gpus, script):
    path = script("""
        import pynccl, standin
        from launch.support import in_threads

        def work(rank):
            with pynccl.init(rank=rank, size=3, unique_id=uid, handshake=False) as comm:
                if rank < 2:
                    with comm.shrink([2]) as fewer:
                        return int(fewer.all_reduce(1))

        uid = pynccl.unique_id()
        print(in_threads(*(lambda rank=rank: work(rank) for rank in range(3))))
        print(standin.Controls().calls()["ncclCommShrink"])
    """)
    result = run([sys.executable, path], gpus | {"STANDIN_DEVICES": 3})
    assert result.stdout == "[2, 2, None]\n2\n", result.stderr


@pytest.mark.slow
def test_the_deadline_holds_for_a_peer_that_never_joins(gpus):
    join = "p.init(rank=0, size=2, unique_id=p.unique_id(), handshake=False, timeout=0.2)"
    result = run([sys.executable, "-c", f"import pynccl as p; {join}"], gpus)
    assert "CommTimeoutError: init on rank 0" in result.stderr
