"""The rendezvous on machines that have no IPv4 address, not even on loopback."""

import sys

import pytest
from launch.hosts import INTERFACE, two_hosts
from launch.support import MEET, finish, started

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    addresses = {"alpha": "2001:db8::1", "beta": "2001:db8::2"}  # a range set aside for examples
    with two_hosts(tmp_path_factory.mktemp("hosts"), addresses) as pair:
        for number, host in enumerate(pair, 1):
            host.shell("ip address del 127.0.0.1/8 dev lo")
            host.shell(f"ip address add fe80::{number}/64 dev {INTERFACE} nodad")
        yield pair


@pytest.mark.parametrize(
    "setting",
    [
        "MASTER_ADDR=alpha",
        "MASTER_ADDR=2001:db8::1",
        "PYNCCL_RENDEZVOUS=tcp://[2001:db8::1]:4100",
        f"PYNCCL_RENDEZVOUS=tcp://[fe80::1%{INTERFACE}]:4100",
    ],
)
def test_two_machines_meet(hosts, setting):
    job = dict([setting.split("=")], WORLD_SIZE=2, MASTER_PORT=29500)
    alpha, beta = (host.command(sys.executable, MEET) for host in hosts)
    with started(alpha, job | {"RANK": 0}) as first, started(beta, job | {"RANK": 1}) as second:
        results = finish(first), finish(second)
    assert [result.stdout for result in results] == ["alpha beta\n"] * 2, results
