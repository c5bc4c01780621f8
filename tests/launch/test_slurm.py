"""The real Slurm with a private configuration, on hosts that the tests make."""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import standin
from launch.hosts import ADDRESSES, INTERFACE
from launch.support import (
    MEET,
    REPORT,
    ROOT,
    SECOND_USER,
    assert_second_user_was_refused,
    column,
    other_environment,
    reports,
    run,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow

# Slurm's names for the nodes are not their host names, and do not resolve.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
TmpFS={folder}/spool-%n
NodeName=node1 NodeHostname=alpha NodeAddr={alpha} CPUs=8
NodeName=node2 NodeHostname=beta NodeAddr={beta} CPUs=8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    """Runs a command where Slurm's clients reach our daemons."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Slurm (Debian's slurm-wlm)")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **ADDRESSES))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would call on systemd
    variables = {
        "SLURM_CONF": folder / "slurm.conf",
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
    }

    def client(*command, folder=folder, **more):
        return run(hosts[0].command(*command, folder=folder), variables | more)

    # In a process namespace, the daemons and all they start end when the shell's input closes.
    contained = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
    with contextlib.ExitStack() as stack:
        for host, daemons in zip(hosts, (["slurmctld", "slurmd"], ["slurmd"]), strict=True):
            (folder / f"spool-{host.name}").mkdir()
            body = "".join(f"{name} -D >{name}-{host.name}.log 2>&1 & " for name in daemons)
            command = host.command(*contained, body + "read _", folder=folder)
            shell = stack.enter_context(started(command, variables, stdin=subprocess.PIPE))
            stack.callback(shell.communicate)
        wait_until(lambda: client("sinfo", "--noheader", "--format=%T").stdout == "idle\n")
        yield client


def test_one_script_under_srun(slurm):
    found = reports(slurm("srun", "-n", 3, "python", REPORT, "--without-mpi4py"))
    assert column(found, "backend") == ["host"] * 3
    assert column(found, "local_rank") == [0, 1, 2]


@contextlib.contextmanager
def resolving(hosts, line):
    """Adds a line to the hosts' /etc/hosts, which is one file."""
    table = Path(f"/proc/{hosts[0].pid}/root/etc/hosts")
    before = table.read_text()
    table.write_text(f"{before}{line}\n")
    try:
        yield
    finally:
        table.write_text(before)


@pytest.fixture
def pmix():
    """The variables with which srun starts MPI's ranks on both nodes."""
    # Not MPICH with --mpi=pmi2: Slurm 22.05 now and then garbles its long addresses in MPI_Init.
    if not glob.glob("/usr/lib/*/libpmix.so"):
        pytest.skip("needs the library for --mpi=pmix (Debian's libpmix-dev)")
    network = {"OMPI_MCA_btl": "self,sm,tcp", "OMPI_MCA_btl_tcp_if_include": INTERFACE}
    return network | {"SLURM_MPI_TYPE": "pmix"}


def test_two_nodes_meet_with_no_setting_and_choose_mpi(slurm, pmix):
    flags = ["--distribution=arbitrary", "-n", 4, "-w", "node2,node1,node2,node1"]
    found = reports(slurm("srun", *flags, "python", REPORT, **pmix))
    assert column(found, "backend") == ["mpi"] * 4
    assert column(found, "host") == ["beta", "alpha"] * 2
    assert column(found, "local_rank") == [0, 0, 1, 1]


def test_a_second_user_is_refused_and_the_job_goes_on(hosts, slurm, pmix, tmp_path):
    shared_home = {"PYNCCL_SECRET": "", "XDG_CONFIG_HOME": tmp_path}
    with resolving(hosts, f"{ADDRESSES['alpha']} node1"):  # that user cannot read our slurm.conf
        result = slurm("srun", "-N", 2, "python", SECOND_USER, **pmix, **shared_home)
    assert_second_user_was_refused(result)
    assert [path.name for path in (tmp_path / "pynccl").iterdir()] == ["secret"]


def test_a_job_of_two_parts_on_nvidias_own_libnccl(slurm):
    gpus = standin.environment(library="wheel", devices=2) | {"NCCL_SOCKET_IFNAME": INTERFACE}
    parts = [["-n", 1, "-w", node, "python", REPORT] for node in ("node2", "node1")]
    found = reports(slurm("srun", *parts[0], ":", *parts[1], **gpus))
    assert column(found, "host") == ["beta", "alpha"]
    assert column(found, "backend") == ["nccl"] * 2


@pytest.mark.parametrize(
    "line",
    [
        "srun -n 1 -w node2 @ : -n 2 -w node1 @",
        "MASTER_ADDR=node1 MASTER_PORT=29500 srun -m arbitrary -n 3 -w node2,node1,node1 @",
        "salloc -N 2 -n 4 srun -N 1 -n 1 -w node2 @ : -N 1 -n 2 -w node1 @",
        # After a step of its own, one part of the job has counted further than the other.
        "salloc -n 1 -w node2 : -n 2 -w node1 sh -c 'srun --het-group=1 true; srun @ : @'",
    ],
)
def test_rank_0_need_not_be_on_the_first_node(slurm, line):
    result = slurm("sh", "-c", line.replace("@", f"python {MEET}"))
    assert result.stdout == "beta alpha alpha\n" * 3, result.stderr


@pytest.mark.parametrize(
    ("address", "asks"), [(ADDRESSES["alpha"], False), ("198.51.100.1", True)], ids=["right", "far"]
)
def test_slurm_is_asked_for_a_nodes_address_only_if_its_name_leads_nowhere(
    hosts, slurm, tmp_path, address, asks
):
    spy = tmp_path / "scontrol"
    spy.write_text(f'#!/bin/sh\ntouch {tmp_path}/asked\nexec {shutil.which("scontrol")} "$@"\n')
    spy.chmod(0o755)
    with resolving(hosts, f"{address} node1"):
        result = slurm("sh", "-c", f"PATH={tmp_path}:$PATH srun -N 2 python {MEET}")
    assert result.stdout == "alpha beta\n" * 2, result.stderr
    assert (tmp_path / "asked").exists() == asks


def test_a_node_that_cannot_be_found_is_named_with_the_remedy(slurm):
    program = "import os, pynccl; os.environ['PATH'] = ''; pynccl.init(timeout=0.5)"  # no scontrol
    said = slurm("srun", "-N", 2, "python", "-c", program).stderr
    assert "the first task on node1 did not arrive" in said and "does not resolve" in said
    assert "set PYNCCL_RENDEZVOUS" in said


def test_srun_without_mpi_support_is_not_taken_for_worlds_of_one(slurm):
    python = other_environment(".venv-mpich") / "python"
    result = slurm("srun", "--mpi=none", "-n", 2, python, REPORT, PYNCCL_BACKEND="mpi")
    assert result.returncode != 0
    assert "srun --mpi=list" in result.stderr


def test_a_batch_script_is_one_rank_and_a_launcher_inside_srun_wins(slurm, tmp_path):
    body = f"python {REPORT} >alone; srun -n 1 python -m pynccl run -n 2 {REPORT} >nested"
    assert slurm("sbatch", "--wait", "-n", 4, "--wrap", body, folder=tmp_path).returncode == 0
    assert len(reports(run(["cat", tmp_path / "alone"]))) == 1
    assert len(reports(run(["cat", tmp_path / "nested"]))) == 2


def test_the_shell_of_srun_pty_is_not_taken_for_a_job(slurm, tmp_path):
    def on_a_terminal(command, typed=""):
        (tmp_path / "typed").write_text(typed)
        # The input stays open, since `script` would otherwise hang up on srun.
        keys = "(cat typed; while [ ! -e over ]; do sleep 0.1; done)"
        slurm("sh", "-c", f"{keys} | script -qc '{command}; touch over'; rm over", folder=tmp_path)

    typed = f"python {REPORT} 2>alone; srun --overlap -n 2 python {REPORT} >inner; exit\n"
    on_a_terminal("srun -n 2 --pty bash --norc", typed)
    assert "at the prompt of `srun -n 2 --pty`" in (tmp_path / "alone").read_text()
    assert len(reports(run(["cat", tmp_path / "inner"]))) == 2
    on_a_terminal(f'srun -n 2 --pty bash -c "python {REPORT} >>direct; true"')
    assert len(reports(run(["cat", tmp_path / "direct"]))) == 2


def test_the_example_batch_script(slurm, tmp_path):
    output = tmp_path / "output"
    flags = ["--wait", "--nodes=1", "--gres=none", f"--output={output}"]
    result = slurm("sbatch", *flags, "slurm.sbatch", "--points=16", folder=ROOT / "examples")
    assert result.returncode == 0, result.stderr + output.read_text()
    assert "4 host ranks" in output.read_text()
