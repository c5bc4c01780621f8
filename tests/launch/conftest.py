import os
import textwrap

import pytest
from launch.hosts import two_hosts

_LAUNCH_VARIABLES = (
    *("SLURM_", "OMPI_COMM_", "PMI_", "PMIX_RANK", "FLUX_", "PALS_", "JSM_", "MV2_", "MVP_"),
    *("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_", "LOCAL_WORLD_", "KUBERNETES_"),
    *("LOCAL_RANK", "NODE_RANK", "GROUP_RANK"),
)
_OPTIONS = "BACKEND TIMEOUT CHECK DETERMINISTIC RENDEZVOUS SHARE_GPU JOB RANK SIZE"


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests may themselves be running under a launcher."""
    options = [f"PYNCCL_{name}" for name in _OPTIONS.split()]
    for name in list(os.environ):
        if name.startswith(_LAUNCH_VARIABLES) or name in options:
            monkeypatch.delenv(name)


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair
