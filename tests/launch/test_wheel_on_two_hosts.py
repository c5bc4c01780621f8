"""NVIDIA's own libnccl on two machines: peer access within each, and sockets between them."""

import contextlib
import re
import sys

import pytest
import standin
from launch.hosts import INTERFACE
from launch.support import finish, started

pytestmark = pytest.mark.slow

PROGRAM = """
    import pynccl
    from standin.test_wheel import LARGE, SMALL, check_every_call

    with pynccl.init(backend="nccl") as comm:
        for count in (SMALL, LARGE // comm.size):
            check_every_call(comm, count)
"""


@pytest.mark.parametrize("version", [23207, 22809])
def test_every_call_on_two_ranks_of_each_host(hosts, script, version):
    variables = standin.environment(library="wheel", nccl_version=version, devices=2) | {
        "NCCL_SOCKET_IFNAME": INTERFACE,
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,P2P,TUNING",
        "MASTER_ADDR": "alpha",
        "MASTER_PORT": 4200,
        "WORLD_SIZE": 4,
    }
    path = script(PROGRAM)
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    hosts[rank // 2].command(sys.executable, path),
                    variables | {"RANK": rank, "NCCL_DEBUG_FILE": path.with_name(f"{rank}.log")},
                )
            )
            for rank in range(4)
        ]
        results = [finish(rank) for rank in ranks]
    assert [result.stderr for result in results if result.returncode] == []

    log = "".join(path.with_name(f"{rank}.log").read_text() for rank in range(4))
    assert log.count("nRanks 4 nNodes 2 localRanks 2") == 4
    links = re.findall(r"(\d)\[\d\] -> (\d)\[\d\] (?:\[\w+\] )?via (\w+)", log)
    kinds = {(int(a) // 2 == int(b) // 2, transport) for a, b, transport in links}
    assert kinds == {(True, "P2P"), (False, "NET")}
