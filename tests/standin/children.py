"""Runs the bodies of the stand-in's own tests in new processes, which do not use pynccl."""

import functools
import inspect
import os
import uuid

import pytest
from harness import jobs, processes
from harness.bodies import Body
from harness.worlds import LOOPBACK, ON_GPU, Place

import standin


def in_children(ranks=1, *, variables=None, **options):
    """Runs `test(gpu, ...)` in `ranks` processes, with `options` for `standin.environment`.

    A parametrized argument named `options` or `variables` adds to those given here.
    """

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**arguments):
            own = ("NCCL_", "CUDA_")
            environment = {k: v for k, v in os.environ.items() if not k.startswith(own)} | LOOPBACK
            environment |= standin.environment(**options | arguments.get("options", {}))
            environment["NCCL_COMM_ID"] = uuid.uuid4().hex  # gives the ranks one unique id
            environment |= (variables or {}) | arguments.get("variables", {})
            body = Body(inspect.getfile(test), test.__name__, arguments)
            program = functools.partial(_be_rank, ranks, body)
            jobs.finish(processes.start(Place("standin", ranks), program, environment))

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        wrapper.body = test
        return pytest.mark.skipif(ON_GPU, reason="tests the stand-in GPU")(wrapper)

    return decorate


def _be_rank(ranks, body, board, rank):
    from standin.toolkit import Gpu

    gpu = Gpu(rank, ranks)
    body(gpu)
    violations = gpu.take_violations()
    assert not violations, violations
    board.post(f"status-{rank}", 0)
    os._exit(0)
