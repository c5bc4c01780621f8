"""Logs that NVIDIA's own libnccl writes, on the stand-in driver."""

import json
import os
import socket
import subprocess
import sys

import pytest
import standin
from log.support import cause_of, report_of, run

pytestmark = [pytest.mark.slow, pytest.mark.deadline(300)]

SCRIPT = """
import os, socket, time, numpy, pynccl

def ask_ras(commands):
    host, port = os.environ["NCCL_RAS_ADDR"].split(":")
    with socket.create_connection((host, int(port))) as ras, ras.makefile() as answer:
        for command in commands[:-1]:
            ras.sendall(command)
            answer.readline()
        ras.sendall(commands[-1])
        return answer.read()

with pynccl.init(backend="nccl") as comm:
    comm.all_reduce(numpy.ones(1024, "f4"))
    {}
    comm.all_reduce(numpy.ones(1024, "f4"))
"""


def output_of(folder, step="pass", *, settings=None, **options):
    (folder / "job.py").write_text(SCRIPT.format(step))
    environment = os.environ | standin.environment(library="wheel", **options)
    environment |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,GRAPH,TUNING,COLL"}
    return subprocess.run(
        [sys.executable, "-m", "pynccl", "run", "-n", "3", folder / "job.py"],
        env=environment | (settings or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    ).stdout


@pytest.mark.parametrize(
    ("options", "transport", "findings"),
    [
        ({}, "P2P", set()),
        ({"peer_access": False}, "SHM", set()),
        (
            {"sockets": True, "nccl_version": 22809},
            "NET/Socket",
            {"sockets", "network-within-host"},
        ),
    ],
)
def test_a_healthy_job_shows_what_nccl_chose(tmp_path, options, transport, findings):
    (tmp_path / "logs").mkdir()
    output_of(tmp_path, settings={"NCCL_DEBUG_FILE": f"{tmp_path}/logs/%h.%p"}, **options)
    report = json.loads(run(tmp_path / "logs", "--json")[1])
    nodes = 3 if "sockets" in options else 1  # as NCCL counts ranks that share nothing
    assert report["summary"].startswith(f"3 ranks on {nodes} node")
    assert report["cause"] is None
    assert {each["id"] for each in report["findings"]} == findings
    assert {each["name"][: len(transport)] for each in report["transports"]} == {transport}
    (communicator,) = report["communicators"]
    assert (communicator["ranks_seen"], communicator["ranks_unfinished"]) == ([0, 1, 2], [])
    assert {shape["complete"] for shape in communicator["rings"] + communicator["trees"]} == {True}
    assert communicator["model"]
    assert ("AllReduce", 4096) in {(a["collective"], a["max_bytes"]) for a in report["algorithms"]}
    assert {each["name"]: each["lines"] for each in report["calls"]}["AllReduce"] == 6


def test_the_warnings_of_a_healthy_job_are_known_to_be_harmless(tmp_path):
    report = report_of(output_of(tmp_path, settings={"NCCL_DEBUG": "WARN"}))
    assert {each["outcome"] for each in report["warnings"]} == {"survived"}


@pytest.mark.parametrize("level", ["INFO", "VERSION"])
@pytest.mark.parametrize(
    ("settings", "topic"),
    [
        ({"NCCL_SOCKET_IFNAME": "=absent0"}, "no-interface"),
        ({"NCCL_NET": "Absent"}, "plugin-failed"),
        ({"NCCL_ALGO": "Rng"}, "bad-setting"),
        ({"NCCL_ALGO": "NVLS"}, "no-algorithm"),
    ],
)
def test_a_failed_job_leads_with_its_cause(tmp_path, level, settings, topic):
    assert cause_of(output_of(tmp_path, settings={"NCCL_DEBUG": level, **settings}))["id"] == topic


def test_a_killed_rank_leads_the_errors_of_the_others(tmp_path):
    cause = report_of(output_of(tmp_path, "if comm.rank == 2: os.kill(os.getpid(), 9)"))["cause"]
    assert (cause["finding"], cause["rank"]) == ("killed", 2)


def test_ras_shows_the_rank_that_is_late(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        settings = {"NCCL_RAS_ENABLE": "1", "NCCL_RAS_ADDR": f"127.0.0.1:{free.getsockname()[1]}"}
    step = f"""if comm.rank == 1:
        while "2 ranks have launched up to operation 2" not in (text := ask_ras([b"status\\n"])):
            time.sleep(0.1)
        open("{tmp_path}/text", "w").write(text)
        open("{tmp_path}/json", "w").write(ask_ras([b"set format json\\n", b"status\\n"]))"""
    assert cause_of(output_of(tmp_path, step, settings=settings)) is None
    for name in ("text", "json"):
        report = report_of((tmp_path / name).read_text())
        assert (report["cause"]["finding"], report["cause"]["rank"]) == ("ras-mismatch", 1)
        assert report["summary"].startswith("3 ranks")
