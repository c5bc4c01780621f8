"""The real Slurm with a private configuration, on hosts that the tests make."""

import contextlib
import glob
import os
import shutil
import subprocess
import sys

import pytest
from launch.hosts import INTERFACE
from launch.support import (
    REPORT,
    ROOT,
    column,
    other_environment,
    reports,
    run,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow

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
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
TmpFS={folder}/spool-%n
NodeName=alpha,beta CPUs=8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    """Runs a command where Slurm's clients reach our daemons."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Slurm (Debian's slurm-wlm)")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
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


def test_two_nodes_meet_with_no_setting_and_choose_mpi(slurm):
    # Not MPICH with --mpi=pmi2: Slurm 22.05 now and then garbles its long addresses in MPI_Init.
    if not glob.glob("/usr/lib/*/libpmix.so"):
        pytest.skip("needs the library for --mpi=pmix (Debian's libpmix-dev)")
    flags = ["--mpi=pmix", "--nodes=2", "--ntasks-per-node=2", "--distribution=cyclic"]
    network = {"OMPI_MCA_btl": "self,sm,tcp", "OMPI_MCA_btl_tcp_if_include": INTERFACE}
    found = reports(slurm("srun", *flags, "python", REPORT, **network))
    assert column(found, "backend") == ["mpi"] * 4
    assert column(found, "host") == ["alpha", "beta"] * 2
    assert column(found, "local_rank") == [0, 0, 1, 1]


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
