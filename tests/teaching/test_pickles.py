"""Stored schedules keep loading."""

import copy
import pickle
import pickletools

import pytest

from pynccl import algorithms
from pynccl.algorithms import Link, Recv, Schedule, Send, check, schedule, simulate

# Written by pynccl 0.2.0, whose pickles name a private module and whose schedules have no `nodes`.
OLD = (
    b"\x80\x02cpynccl.algorithms._schedule\nSchedule\nq\x00)\x81q\x01}q\x02(X\n\x00\x00\x00"
    b"collectiveq\x03X\t\x00\x00\x00broadcastq\x04X\x04\x00\x00\x00sizeq\x05K\x02X\x06\x00\x00\x00"
    b"chunksq\x06K\x01X\x05\x00\x00\x00stepsq\x07]q\x08]q\t(cpynccl.algorithms._schedule\nSend\n"
    b"q\n)\x81q\x0b]q\x0c(K\x01K\x00K\x00ebcpynccl.algorithms._schedule\nRecv\nq\r)\x81q\x0e]q\x0f"
    b"(K\x00K\x01K\x00\x89ebeaX\x04\x00\x00\x00rootq\x10K\x01ub."
)


def test_an_old_pickle_loads_whole():
    loaded = pickle.loads(OLD)
    assert vars(loaded) == vars(
        Schedule("broadcast", 2, 1, [[Send(1, 0, 0), Recv(0, 1, 0)]], root=1)
    )
    assert check(loaded) == []
    assert simulate(loaded, 10, inside=Link(1, 5)).seconds == 3


TWO_NODES = schedule("all_reduce", "hierarchical", 4, nodes=2)


@pytest.mark.parametrize(
    "value",
    [TWO_NODES, Link(1e-6, 1e9), simulate(TWO_NODES, 100, nodes=2)]
    + [getattr(algorithms, name) for name in algorithms.__all__],
    ids=lambda value: getattr(value, "__name__", f"a {type(value).__name__}"),
)
def test_a_pickle_names_the_public_module_only(value):
    data = pickle.dumps(value)
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if "pynccl" in text} == {"pynccl.algorithms"}
    assert pickle.loads(data) == copy.deepcopy(value) == value
