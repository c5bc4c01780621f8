"""Reading a job from a launcher's variables. The real programs are in the files beside it."""

import sys

import pytest
from launch.support import REPORT, finish, free_port, reports, run, started

import pynccl
from pynccl._launch.launchers import UNKNOWN_SIZE, detect
from pynccl._launch.slurm import first_node


def variables(text):
    return dict(word.split("=") for word in text.split())


OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=job@1"
)
HYDRA = variables("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4")
TORCHRUN = variables(
    "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none "
    "MASTER_ADDR=node1 MASTER_PORT=29500"
)
LIGHTNING = variables("LOCAL_RANK=1 WORLD_SIZE=8 NODE_RANK=0 MASTER_ADDR=node1 MASTER_PORT=29500")
BATCH = variables("SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8")
SRUN = BATCH | variables(
    "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 "
    "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]"
)
PMI = variables("PMI_RANK=5 PMI_SIZE=8 PMI_FD=9")
PMIX = variables("PMIX_RANK=5 PMIX_NAMESPACE=job@1")
FLUX = PMI | variables(
    "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 FLUX_JOB_ID=f3ETxsR9H"
)
PALS = variables("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PALS_APID=a1")
JSRUN = variables(
    "JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_RANK=1 "
    "JSM_NAMESPACE_LOCAL_SIZE=4 LSB_JOBID=77"
)
MVAPICH = variables(
    "MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1 "
    "MV2_COMM_WORLD_LOCAL_SIZE=4 MPIRUN_ID=77 PMI_ID=5 PMI_PORT=node1:4000"
)


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        (OPEN_MPI, "Open MPI"),
        (HYDRA, "Hydra"),
        (TORCHRUN, "torchrun"),
        (SRUN, "srun"),
        (variables("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"), "RANK and WORLD_SIZE"),
        (LIGHTNING | variables("NODE_RANK=1 LOCAL_WORLD_SIZE=4"), "LOCAL_RANK and WORLD_SIZE"),
        pytest.param(SRUN | LIGHTNING, "srun", id="only the local rank was copied"),
        pytest.param(OPEN_MPI | variables("LOCAL_RANK=0 WORLD_SIZE=1"), "Open MPI", id="defaults"),
        (FLUX, "Flux"),
        (PALS | PMI, "Cray PALS"),
        (JSRUN | OPEN_MPI, "jsrun"),
        (MVAPICH, "MVAPICH"),
        ({name.replace("MV2", "MVP"): text for name, text in MVAPICH.items()}, "MVAPICH"),
        pytest.param(OPEN_MPI | PMIX, "Open MPI", id="mpirun speaks PMIx"),
        pytest.param(SRUN | PMIX, "srun", id="srun --mpi=pmix"),
        pytest.param(SRUN | PALS | PMI, "srun", id="srun --mpi=cray_shasta"),
        pytest.param(FLUX | PALS, "Flux", id="flux run -o pmi=cray-pals"),
        pytest.param(SRUN | OPEN_MPI, "Open MPI", id="mpirun's daemons are Slurm tasks"),
        pytest.param(SRUN | HYDRA, "Hydra", id="Hydra's proxies are Slurm tasks"),
        pytest.param(SRUN | TORCHRUN, "torchrun", id="torchrun under srun"),
        pytest.param(SRUN | variables("PMI_RANK=5 PMI_SIZE=8"), "srun", id="srun --mpi=pmi2"),
        pytest.param(SRUN | variables("RANK=5 WORLD_SIZE=8"), "srun", id="copied for PyTorch"),
    ],
)
def test_each_launcher_gives_rank_size_and_local_rank(environment, name):
    job = detect(environment)
    assert (job.launcher, job.rank, job.size, job.local_rank) == (name, 5, 8, 1)
    assert not job.one_machine


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        (PMIX, "PMIx"),
        ({"PMIX_RANK": "5"}, "PMIx"),
        (PALS | PMIX, "Cray PALS"),
        ({"PMI_RANK": "5"}, "PMI"),
        (variables("PMI_ID=5 PMI_PORT=node1:4000 MPI_LOCALRANKID=1"), "Hydra"),
    ],
)
def test_a_rank_without_a_size_is_not_a_job_of_one(environment, name):
    job = detect(environment)
    assert (job.launcher, job.rank, job.size) == (name, 5, UNKNOWN_SIZE)
    assert not job.one_machine


@pytest.mark.parametrize("name", ["PMIX_RANK", "PALS_RANKID"])
def test_a_rank_without_a_size_or_mpi_is_refused_until_it_is_given_one(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(pynccl.Error, match=f"{name}.*rank 0, but not of how many.*rank= and size="):
        pynccl.init()
    with pynccl.init(rank=0, size=1) as comm:
        assert comm.size == 1


@pytest.mark.parametrize(
    ("environment", "arguments", "source"),
    [
        (FLUX | {"FLUX_JOB_NNODES": "1"}, {}, "FLUX_TASK_RANK and FLUX_JOB_SIZE (Flux)"),
        (
            variables("RANK=5 WORLD_SIZE=8 MASTER_ADDR=localhost"),
            {},
            "RANK and WORLD_SIZE; MASTER_ADDR=localhost says that all ranks are on this machine",
        ),
        (
            HYDRA,
            {"rank": 5, "size": 8, "unique_id": pynccl.unique_id("host")},
            "the arguments rank= and size=",
        ),
    ],
)
def test_a_timeout_says_where_rank_and_size_came_from(monkeypatch, environment, arguments, source):
    for name, text in environment.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(pynccl.CommTimeoutError) as caught:
        pynccl.init(timeout=0.01, **arguments)
    assert str(caught.value).endswith(f"This is rank 5 of 8, according to {source}.")


@pytest.mark.parametrize(
    "environment",
    [
        OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
        HYDRA | {"MPI_LOCALNRANKS": "8"},
        TORCHRUN | {"LOCAL_WORLD_SIZE": "8"},
        SRUN | {"SLURM_STEP_NUM_NODES": "1"},
        FLUX | {"FLUX_JOB_NNODES": "1"},
        PALS | PMI | {"PALS_LOCAL_SIZE": "8"},
        JSRUN | {"JSM_NAMESPACE_LOCAL_SIZE": "8"},
        MVAPICH | {"MV2_COMM_WORLD_LOCAL_SIZE": "8"},
        variables("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1234"),
    ],
)
def test_a_job_on_one_machine_is_known_as_such(environment):
    assert detect(environment).one_machine


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"RANK": "3"},
        variables("WORLD_SIZE=1 LOCAL_RANK=0"),
        BATCH,
        pytest.param(SRUN | {"SLURM_STEP_ID": "4294967290"}, id="salloc's interactive step"),
        pytest.param(SRUN | PMIX | {"SLURM_STEP_ID": "4294967290"}, id="the same with PMIx"),
    ],
)
def test_a_lone_process_is_a_job_of_one(environment):
    job = detect(environment)
    assert (job.launcher, job.rank, job.size) == (None, 0, 1)
    assert not job.obstacle


@pytest.mark.parametrize("more", ["", "NODE_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"])
def test_on_the_first_machine_the_local_rank_is_the_rank(more):
    job = detect(variables(f"WORLD_SIZE=2 LOCAL_RANK=1 {more}"))
    assert (job.rank, job.size, job.local_rank, job.one_machine) == (1, 2, 1, True)


@pytest.mark.slow
def test_lightnings_workers_make_one_world():
    job = variables(f"WORLD_SIZE=2 NODE_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}")
    with started([sys.executable, REPORT], job | {"LOCAL_RANK": 1}) as worker:
        first = run([sys.executable, REPORT], job | {"LOCAL_RANK": 0})
        assert len(reports(first, finish(worker))) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("WORLD_SIZE=2", "WORLD_SIZE='2' says that this job has several ranks, but RANK is not"),
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1", "do not say which of the 8 ranks this is"),
        ("OMPI_COMM_WORLD_SIZE=2", "but OMPI_COMM_WORLD_RANK is not set"),
        ("PMI_SIZE=2", "but PMI_RANK is not set"),
        ("PYNCCL_SIZE=2 PYNCCL_RANK=1", "but PYNCCL_JOB is not set"),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", "but SLURM_PROCID is not set"),
    ],
)
def test_a_size_without_a_rank_is_refused_until_it_is_given_one(monkeypatch, text, message):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pynccl.Error, match=message):
        pynccl.init()
    with pynccl.init(rank=0, size=1) as comm:
        assert comm.size == 1


@pytest.mark.parametrize(
    ("environment", "change"),
    [
        (OPEN_MPI, {"PMIX_NAMESPACE": "job@2"}),
        (SRUN, {"SLURM_STEP_ID": "1"}),
        (SRUN, {"SLURM_JOB_ID": "78"}),
        (TORCHRUN, {"TORCHELASTIC_RUN_ID": "other"}),
        (FLUX, {"FLUX_JOB_ID": "f38rBqEWT"}),
        (PALS, {"PALS_APID": "a2"}),
        (JSRUN, {"LSB_JOBID": "78"}),
        (MVAPICH, {"MPIRUN_ID": "78"}),
        (HYDRA, {"PYNCCL_JOB": "mine"}),
    ],
)
def test_another_job_has_another_key(environment, change):
    assert detect(environment).key != detect(environment | change).key


def test_torchrun_agents_that_counted_different_restarts_have_one_key():
    assert detect(TORCHRUN).key == detect(TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "1"}).key


def test_localhost_is_not_taken_at_its_word_where_the_job_has_other_agents_or_nodes():
    localhost = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    assert not detect(TORCHRUN | localhost).one_machine
    by_hand = {"RANK": "0", "WORLD_SIZE": "2"} | localhost
    assert detect(by_hand).one_machine
    assert not detect(by_hand | {"KUBERNETES_SERVICE_HOST": "192.0.2.9"}).one_machine
    assert detect(SRUN | localhost).master[:2] == ("gpu07", 29501)


def test_the_master_port_is_left_to_pytorch():
    assert detect(TORCHRUN).master[:2] == ("node1", 29501)


def test_slurm_steps_meet_on_their_first_node_at_ports_of_their_own():
    first, second = detect(SRUN).master, detect(SRUN | {"SLURM_STEP_ID": "1"}).master
    assert first[0] == second[0] == "gpu07"
    assert first[1] != second[1]


@pytest.mark.parametrize(
    ("text", "host", "is_first_task"),
    [
        ("SLURMD_NODENAME=gpu07 SLURM_LOCALID=0", "gpu07", True),
        ("SLURMD_NODENAME=gpu07 SLURM_LOCALID=1", "gpu07", False),
        ("SLURMD_NODENAME=gpu08 SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NODEID=0", "gpu07", False),
        ("SLURMD_NODENAME=gpu07 SLURM_LOCALID=0 MASTER_ADDR=gpu07 MASTER_PORT=1", "gpu07", True),
        ("SLURMD_NODENAME=gpu07 SLURM_LOCALID=0 MASTER_ADDR=ib08 MASTER_PORT=1", "ib08", None),
    ],
)
def test_under_srun_the_first_task_of_the_first_node_listens(text, host, is_first_task):
    master = detect(SRUN | variables(text)).master
    assert (master.host, master.is_first_task) == (host, is_first_task)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[007-009,12],login", "gpu007"),
        ("gpu[3,5]-ib", "gpu3-ib"),
        ("rack[1-2]n[05-08]", "rack1n05"),
        ("login,gpu[1,2]", "login"),
    ],
)
def test_slurm_host_lists(nodes, first):
    assert first_node(nodes) == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=first WORLD_SIZE=2", "RANK='first' must be a whole number"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1' must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 does not fit WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE=0 leaves room for no rank"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000"),
        ("RANK=0 WORLD_SIZE=1000000000", "WORLD_SIZE=1000000000 is over the limit of 524288"),
        ("LOCAL_RANK=1 WORLD_SIZE=4 NODE_RANK=2 LOCAL_WORLD_SIZE=2", "make this rank 5 of 4"),
        pytest.param(
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=" + "9" * 5000,
            "^SLURM_STEP_ID=.{,40} must be a whole number of at most 10 digits",
            id="5,000 digits",
        ),
    ],
)
def test_nonsense_in_a_variable_is_named(text, message):
    with pytest.raises(pynccl.Error, match=message):
        detect(variables(text))


def test_ranks_with_no_way_to_meet_do_not_run_as_worlds_of_one(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(pynccl.Error, match=r"rank 1 of 2.*PYNCCL_RENDEZVOUS"):
        pynccl.init()
