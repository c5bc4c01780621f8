"""The benchmarks' pretend machines, for tests, which skip where those cannot be made."""

import pytest

from benchmarks import hosts
from benchmarks.hosts import ADDRESSES, INTERFACE, mpi_across, remote_shell

__all__ = ["ADDRESSES", "INTERFACE", "mpi_across", "remote_shell", "two_hosts"]


def two_hosts(folder, addresses=ADDRESSES):
    if why := hosts.obstacle():
        pytest.skip(why)
    return hosts.two_hosts(folder, addresses)
