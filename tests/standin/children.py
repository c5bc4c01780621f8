"""Runs the bodies of the stand-in's own tests in fresh processes.

Starting Python costs far more than a test, so one server imports what the tests need, without
loading either library, and forks for each test.
"""

import functools
import importlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import uuid
from pathlib import Path

import pytest

import standin

DEADLINE_SECONDS = 30


def in_children(ranks=1, *, variables=None, **options):
    """Runs `test(gpu, ...)` in `ranks` processes, with `options` for `standin.environment`.

    A parametrized argument named `options` or `variables` adds to those given here.
    """

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**arguments):
            environment = standin.environment(**options | arguments.get("options", {}))
            environment["NCCL_COMM_ID"] = uuid.uuid4().hex  # gives the ranks one unique id
            environment |= (variables or {}) | arguments.get("variables", {})
            module = "standin." + Path(inspect.getfile(test)).stem
            request = (module, test.__name__, arguments, ranks, environment)
            if failures := ask_server(request):
                pytest.fail("\n".join(failures), pytrace=False)

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        on_hardware = "PYNCCL_TEST_GPU" in os.environ
        return pytest.mark.skipif(on_hardware, reason="tests the stand-in GPU")(wrapper)

    return decorate


@functools.cache
def server():
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "CUDA_"))}
    tests = str(Path(__file__).parent.parent)
    own = {"PYTHONPATH": tests}
    return subprocess.Popen(
        [sys.executable, "-m", "standin.children"],
        env=inherited | standin.environment() | own,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def ask_server(request):
    process = server()
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except BaseException:  # its answer would go to the next test
        process.kill()
        server.cache_clear()
        raise


def stop_server():
    if server.cache_info().currsize:
        server().communicate()
        server.cache_clear()


def run_rank(test, arguments, rank, ranks):
    from standin.toolkit import Gpu

    gpu = Gpu(rank, ranks)
    test(gpu, **arguments)
    violations = gpu.take_violations()
    assert not violations, violations


def fork_rank(test, arguments, rank, ranks, environment, output):
    if pid := os.fork():
        return pid
    try:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        os.environ.update(environment)
        signal.alarm(DEADLINE_SECONDS)
        run_rank(test, arguments, rank, ranks)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run_test(module, name, arguments, ranks, environment):
    test = getattr(importlib.import_module(module), name).__wrapped__
    with tempfile.TemporaryFile("w+") as output:
        running = {
            fork_rank(test, arguments, rank, ranks, environment, output): rank
            for rank in range(ranks)
        }
        failures = []
        while running:
            pid, status = os.wait()
            rank = running.pop(pid)
            if status and not failures:
                failures.append(f"rank {rank} ended with {os.waitstatus_to_exitcode(status)}")
                for other in running:
                    os.kill(other, signal.SIGKILL)
        output.seek(0)
        return failures and [*failures, output.read()]


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        pickle.dump(run_test(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
