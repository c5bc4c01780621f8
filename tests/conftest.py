"""Deadlines for every test, and the two ways to run a test on several ranks.

A test that takes `comm` has its body run on every rank of a pool of processes, once for each
backend and size. Its other arguments are pickled over. `@pytest.mark.worlds` narrows where:

    @pytest.mark.worlds("host", "nccl", sizes=(2, 3), options={"check": True})

"nccl" is the stand-in GPU, or the real ones under `make test-gpu`. "standin" is never real. Other
keywords go to `standin.environment`, and make "nccl" mean "standin". With `gpus=2`, the test skips
on hardware that has fewer.

A test that takes `job` gets new processes, which it may kill. Its other arguments must be
parameters. `on` and its places are in `faults.support`:

    @on(host(2), gpus(3))
    def test_something(job):  # a faults.support.Rank
        comm = job.init()
"""

import faulthandler
import gc
import os
import secrets
import signal
import sys

import pytest
from harness import jobs, pools, processes, workers, worlds

DEADLINE = 60


def pytest_configure(config):
    os.environ.update(worlds.LOOPBACK)
    os.environ["PYNCCL_SECRET"] = secrets.token_hex()  # so that no test makes a file in the home
    # Child processes find the package and the tests' helpers, whether or not it is installed.
    paths = [str(worlds.ROOT), str(worlds.ROOT / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    config.real_stderr = os.dup(sys.__stderr__.fileno())
    restore_signals()
    if hasattr(config, "workerinput") and config.getoption("loadgroup"):
        config.pluginmanager.register(workers)
    config.option.loadscopereorder = False  # xdist would order the files by their numbers of tests


def restore_signals():
    """Ignored and blocked signals are inherited, and `make test &` ignores SIGINT and SIGQUIT."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Python ignores the first two by itself, and a run under nohup should outlive its terminal.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    if worlds.ON_GPU:
        if not worlds.gpu_count():
            pytest.exit("PYNCCL_TEST_GPU is set, but no GPU was found", returncode=1)
    elif "nccl" in os.getenv("PYNCCL_TEST_BACKENDS", "nccl"):
        import standin

        standin.build()


def pytest_sessionfinish():
    jobs.stop_all()
    pools.stop_all()
    processes.stop_servers()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is collected lives to the end, so the garbage collector need never look through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not worlds.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: make test-gpu"))


def pytest_generate_tests(metafunc):
    if "comm" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("worlds")
        places = worlds.places(*marker.args, **marker.kwargs) if marker else worlds.places()
        cases = [
            pytest.param(place, marks=() if is_quick(place, places) else pytest.mark.thorough)
            for place in places
        ]
        metafunc.parametrize("comm", cases, ids=str, indirect=True)


def is_quick(place, places):
    """Of a test's sizes, `make test` runs 1 and 3, or else the least; on MPI only 2."""
    if place.backend == "mpi":
        return place.size == 2
    sizes = [each.size for each in places if each.backend == place.backend and each.size > 1]
    return place.size == 1 or place.size == (3 if 3 in sizes else min(sizes))


@pytest.fixture
def comm(request):
    if reason := request.param.why_not():
        pytest.skip(reason)
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if jobs.place_of(pyfuncitem):
        jobs.run(pyfuncitem)
    elif "comm" in pyfuncitem._fixtureinfo.argnames:
        pools.run(pyfuncitem)
    else:
        return None
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("deadline")
    seconds = (marker.args[0] if marker else DEADLINE) * worlds.PATIENCE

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
