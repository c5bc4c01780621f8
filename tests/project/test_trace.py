"""PYNCCL_TRACE."""

import json
import os
import subprocess

import pytest
from harness.worlds import Place

import pynccl

pytestmark = pytest.mark.thorough

SCRIPT = """
import os, time, numpy as np, pynccl
with pynccl.init() as comm:
    for _ in range(3):
        comm.all_reduce(np.array([True, False]))
    comm.all_reduce(np.arange(8.0)[::2])
    comm.all_reduce(np.arange(3, dtype="int16"), "xor")
    x = pynccl.ones(1000, "float32")
    while comm.rank == 0 and not os.path.exists("queued"):  # so rank 1 has a call to wait for
        time.sleep(0.001)
    time.sleep(0.2 * (comm.rank == 0))
    with pynccl.Stream():
        comm.all_reduce(x, out=x)
    comm.all_reduce(x, out=x)
    open("queued", "w").close()
    with comm.split(0, name="twin") as child:
        child.barrier()
    assert x[0] == comm.size**2
"""


def trace(backend, setting, folder, script=SCRIPT):
    place = Place(backend, 2)
    (folder / "job.py").write_text(script)
    environment = {**os.environ, **place.environment(), "PYNCCL_TRACE": setting}
    command = [*place.launcher(), "job.py"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("host", ["stage x: 32 bytes through a contiguous copy", "ncclAllReduce(int16, xor)"]),
        (
            "standin",
            [
                "stage x: 32 bytes to cuda:1, through pinned memory",
                "stage out: 32 bytes from cuda:1, through pinned memory",
                "ncclAllGather(ncclUint8) count=6",
                "fold(int16, xor) of 2 x 3 elements, in rank order",
                "wait on the host",
            ],
        ),
    ],
)
def test_each_call_is_printed_with_what_it_became(backend, expected, tmp_path):
    lines = trace(backend, "1", tmp_path).splitlines()
    assert all(line.startswith(("[pynccl 0] ", "[pynccl 1] ")) for line in lines)
    text = "\n".join(line for line in lines if line.startswith("[pynccl 1] "))
    assert "call 1: all_reduce(count=2, op=sum, shape=(2,), dtype=bool) at job.py:5 on" in text
    assert "call 1 of 'twin': barrier() at job.py:17" in text
    assert text.count("ncclAllReduce(ncclUint8, ncclMax) count=2") == 3  # repeats are traced too
    assert "wait for stream" in text
    assert [step for step in expected if step not in text] == []


@pytest.mark.parametrize("backend", ["host", "standin"])
def test_the_timeline_has_a_track_for_each_rank_and_stream(backend, tmp_path):
    path = tmp_path / "trace.json"
    stale = {"traceEvents": [{"ph": "X", "pid": 9}], "otherData": {"jobs": ["earlier"]}}
    path.write_text(json.dumps(stale))
    assert trace(backend, "trace.json", tmp_path) == ""

    events = json.loads(path.read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1}
    for rank in range(2):
        mine = [event for event in events if event["pid"] == rank]
        names = {e["tid"]: e["args"]["name"] for e in mine if e["name"] == "thread_name"}
        spans = [event for event in mine if event["ph"] == "X"]
        calls = sorted((e for e in spans if e["name"] == "all_reduce"), key=lambda e: e["ts"])
        assert len(calls) == 7
        assert all(span["tid"] in names and span["dur"] >= 0 for span in spans)
        (barrier,) = [span["args"] for span in spans if span["name"] == "barrier"]
        assert (barrier["site"], barrier["communicator"]) == ("job.py:17", "twin")
        first, second = calls[-2:]
        assert first["tid"] != second["tid"]
        assert names[first["tid"]].startswith("stream")
        # Rank 1 issued both at once, but they show when they ran: after rank 0's sleep.
        asleep = calls[-3]["ts"] + 0.1e6
        assert min(first["ts"] + first["dur"], second["ts"]) > asleep
        assert "ncclAllReduce(ncclUint8, ncclMax)" in str(calls[0]["args"])


GROUPS = """
import numpy as np, pynccl
with pynccl.init() as comm:
    comm.send_recv(np.ones(3), dest=1 - comm.rank, source=1 - comm.rank)
    with pynccl.group():
        comm.all_reduce(np.ones(1))
        comm.all_reduce(np.ones(2))
"""


def test_the_trace_shows_where_groups_begin_and_end(tmp_path):
    lines = trace("host", "1", tmp_path, GROUPS).splitlines()
    steps = [line[11:].strip() for line in lines if line.startswith("[pynccl 0]  ")]
    assert steps == [
        "ncclGroupStart",
        "ncclSend(ncclFloat64) count=3 peer=1",
        "ncclRecv(ncclFloat64) count=3 peer=1",
        "ncclGroupEnd",
        "ncclGroupStart",
        "ncclAllReduce(ncclFloat64, ncclSum) count=1 (call 2)",
        "ncclAllReduce(ncclFloat64, ncclSum) count=2 (call 3)",
        "ncclGroupEnd",
    ]


def test_both_halves_of_a_send_recv_have_its_number(tmp_path):
    trace("host", "trace.json", tmp_path, GROUPS)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = [key for e in events if e["pid"] == 0 and e["ph"] == "X" for key in e.get("args", ())]
    numbers = [title.partition(":")[0] for title in titles if title.startswith("call")]
    assert numbers == ["call 1", "call 1", "call 2", "call 3"]


STRAGGLER = """
import time, pynccl
with pynccl.init(name="world") as comm:
    x = pynccl.ones(256, "f4")
    for _ in range(3):
        time.sleep(0.3 * comm.rank)
        comm.all_reduce(x, out=x).wait()
    comm.barrier()
"""


@pytest.mark.parametrize("backend", ["host", "standin", "mpi"])
def test_the_summary_has_each_site_and_who_kept_the_others_waiting(backend, tmp_path):
    title, heading, *rows = trace(backend, "summary", tmp_path, STRAGGLER).splitlines()
    assert title == "[pynccl 0] Summary of 'world', from 2 of its 2 ranks"
    assert heading.split()[2:7] == ["site", "call", "calls", "bytes", "seconds"]
    found = {row.split()[2]: row.split()[3:] for row in rows}
    assert found.keys() == {"job.py:7", "job.py:8"}
    assert found["job.py:7"][:3] + found["job.py:7"][4:6] == [
        "all_reduce",
        "3",
        "3,072",
        "rank",
        "1,",
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("verbose", "set it to 1"), ("/no/such/folder/trace.json", "cannot be written")],
)
def test_a_bad_setting_is_refused_at_init(setting, message, monkeypatch):
    monkeypatch.setenv("PYNCCL_TRACE", setting)
    with pytest.raises(ValueError, match=message):
        pynccl.init(backend="host")


def test_a_file_that_is_not_a_trace_is_left_alone(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    path.write_text('{"loss": 0.25}')
    monkeypatch.setenv("PYNCCL_TRACE", str(path))
    with pytest.raises(ValueError, match="not a trace"):
        pynccl.init(backend="host")
    assert path.read_text() == '{"loss": 0.25}'


def test_nothing_is_traced_by_default(capfd, monkeypatch):
    monkeypatch.delenv("PYNCCL_TRACE", raising=False)
    with pynccl.init(backend="host") as comm:
        comm.all_reduce(1.0)
    assert capfd.readouterr() == ("", "")
