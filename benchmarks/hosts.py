"""Pretend machines: namespaces with their own network, host name, /etc/hosts and /dev/shm."""

import contextlib
import ctypes
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}  # a range set aside for examples
INTERFACE = "cable"


@dataclass
class Host:
    name: str
    pid: int

    def command(self, *words: object, folder: object = "/") -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={folder}",
                *map(str, words)]  # fmt: skip

    def enter(self) -> None:
        """Move this process there. It must not have started a thread yet."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
        os.environ["NCCL_SOCKET_IFNAME"] = INTERFACE

    def shell(self, script: str) -> None:
        subprocess.run(self.command("sh", "-ec", script), check=True)


def obstacle() -> str:
    """Why this process cannot make machines, or "" if it can."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return "network namespaces need root, iproute2 and util-linux"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode:
        return "this machine does not allow namespaces"
    return ""


@contextlib.contextmanager
def two_hosts(folder: Path, addresses: dict[str, str] = ADDRESSES) -> Iterator[tuple[Host, Host]]:
    """alpha and beta, joined by one cable and connected to nothing else."""
    table = folder / "hosts"
    table.write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in addresses.items()))
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in addresses:
            # The namespaces last as long as this process, which ends when its input closes.
            holder = subprocess.Popen(
                ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            assert stack.enter_context(holder).stdout.readline() == b"ready\n"
            hosts.append(Host(name, holder.pid))
        alpha, beta = hosts
        alpha.shell(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {beta.pid}")
        for host in hosts:
            address = addresses[host.name]
            address += "/64 nodad" if ":" in address else "/24"
            host.shell(
                f"hostname {host.name}; mount --bind {shlex.quote(str(table))} /etc/hosts; "
                "mount -t tmpfs none /dev/shm; mount -t sysfs none /sys; ip link set lo up; "
                f"ip address add {address} dev {INTERFACE}; ip link set {INTERFACE} up"
            )
        for host in hosts:  # the kernel takes up to a second, and NCCL ignores the cable till then
            host.shell(
                f"until grep -qx up /sys/class/net/{INTERFACE}/operstate; do sleep .05; done"
            )
        yield alpha, beta


def remote_shell(folder: Path, hosts: Sequence[Host]) -> Path:
    """A program that MPI launchers can use in place of ssh."""
    cases = "".join(
        f'{host.name}) exec {shlex.join(host.command("sh", "-c", folder=folder))} "$*";;\n'
        for host in hosts
    )
    path = folder / "remote-shell"
    path.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'host=$1; shift\ncase "$host" in\n{cases}esac\nexit 255\n'
    )
    path.chmod(0o755)
    return path


def mpi_across(
    library: str, shell: Path, slots: dict[str, int]
) -> tuple[list[str], dict[str, str]]:
    """The flags of mpiexec and the variables for a job with that many ranks on each host."""
    places = ",".join(f"{name}:{count}" for name, count in slots.items())
    size = ["-n", str(sum(slots.values()))]
    if library == "MPICH":
        flags = ["-launcher", "rsh", "-launcher-exec", str(shell), "-hosts", places, *size]
        return flags, {"UCX_TLS": "tcp,self", "FI_TCP_IFACE": INTERFACE}
    return ["--allow-run-as-root", "--bind-to", "none", "--host", places, *size], {
        "PRTE_MCA_plm_ssh_agent": str(shell),
        "PRTE_MCA_if_include": INTERFACE,
        "OMPI_MCA_btl": "self,sm,tcp",
        "OMPI_MCA_btl_tcp_if_include": INTERFACE,
    }
