"""Deadlines for every test, and the `comm` fixture.

A test that takes `comm` has its body run on every rank of a pool of processes, once for each
backend and size. Its other arguments are pickled over. `@pytest.mark.worlds` narrows where:

    @pytest.mark.worlds("host", "nccl", sizes=(2, 3), options={"check": True})

"nccl" is the stand-in GPU, or the real ones under `make test-gpu`. "standin" is never real. Other
keywords go to `standin.environment`, and make "nccl" mean "standin". With `gpus=2`, the test skips
on hardware that has fewer.
"""

import faulthandler
import os
import signal
import sys

import pytest
from harness import worlds

DEADLINE = 60


def pytest_configure(config):
    os.environ.update(worlds.LOOPBACK)
    # The tests start thousands of processes. These two make each start sooner.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Child processes find the package and the tests' helpers, whether or not it is installed.
    paths = [str(worlds.ROOT), str(worlds.ROOT / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    config.real_stderr = os.dup(sys.__stderr__.fileno())


def pytest_sessionstart(session):
    if worlds.ON_GPU:
        if not worlds.gpu_count():
            pytest.exit("PYNCCL_TEST_GPU is set, but no GPU was found", returncode=1)
    elif "nccl" in os.getenv("PYNCCL_TEST_BACKENDS", "nccl"):
        import standin

        standin.build()


def pytest_sessionfinish():
    worlds.stop_all()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not worlds.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: make test-gpu"))


def pytest_generate_tests(metafunc):
    if "comm" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("worlds")
        places = worlds.places(*marker.args, **marker.kwargs) if marker else worlds.places()
        metafunc.parametrize("comm", places, ids=str, indirect=True)


@pytest.fixture
def comm(request):
    if reason := request.param.why_not():
        pytest.skip(reason)
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = pyfuncitem._fixtureinfo.argnames
    if "comm" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    worlds.run(arguments.pop("comm"), pyfuncitem.path, pyfuncitem.originalname, arguments)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("deadline")
    seconds = (marker.args[0] if marker else DEADLINE) * float(os.getenv("PYNCCL_TEST_PATIENCE", 1))

    def expire(number, frame):
        pytest.fail(f"the test passed its deadline of {seconds:g} s")

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # A test that is stuck where Python cannot run the handler ends the whole run.
    faulthandler.dump_traceback_later(seconds + 30, exit=True, file=item.config.real_stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
