"""examples/weight_sync.py, as its docstring says to run it."""

import contextlib
import re
import signal
import sys

import pytest
import standin
from launch.support import PYNCCL, ROOT, finish, free_port, started

EXAMPLE = ROOT / "examples" / "weight_sync.py"


@pytest.mark.parametrize("backend", ["host", "nccl"])
@pytest.mark.slow
def test_all_end_with_the_same_weights_after_a_worker_is_replaced(backend):
    variables = {"PYNCCL_BACKEND": backend} | (standin.environment() if backend == "nccl" else {})
    common = ["--rendezvous", f"tcp://127.0.0.1:{free_port()}", "--timeout", 3]
    with contextlib.ExitStack() as stack:

        def start(*command):
            return stack.enter_context(started([*command, *common], variables))

        def worker(rank, *flags):
            gpu = ["--gpu", 1 + rank] if backend == "nccl" else []
            return start(sys.executable, EXAMPLE, "worker", rank, *gpu, *flags)

        processes = [start(*PYNCCL, "run", "-n", 2, EXAMPLE, "trainer"), worker(1)]
        victim = finish(worker(2, "--die-at", 3))
        assert victim.returncode == -signal.SIGKILL, victim.stderr
        results = [finish(process) for process in [*processes, worker(2)]]
    assert [result.returncode for result in results] == [0] * 3, results
    output = "".join(result.stdout for result in results)
    ends = dict(re.findall(r"(\w+ \d) ends at step 6 with weights (\w+)", output))
    assert sorted(ends) == ["trainer 0", "trainer 1", "worker 1", "worker 2"]
    assert len(set(ends.values())) == 1
    assert "meeting again" in results[0].stdout
