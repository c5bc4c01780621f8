"""A test that takes `job` has its body run on new rank processes, which it may kill.

    @on(HOST, BLOCKING)
    def test_something(job):      # `job` is a support.Rank
        comm = job.init()

Its other arguments must be parameters. Such tests mostly sleep towards a deadline, so the next few
are started early.
"""

import itertools

import pytest
from faults import jobs
from harness.worlds import ON_GPU

AHEAD = 0 if ON_GPU else 6  # real ranks would take turns on the GPU

_started = {}


def _takes_job(item):
    return "job" in getattr(getattr(item, "callspec", None), "params", {})


def _can_start_early(item):
    marked = any(item.get_closest_marker(name) for name in ("slow", "skip", "skipif"))
    return _takes_job(item) and not marked and not item.callspec.params["job"].why_not()


def _start(item):
    if item not in _started:
        arguments = dict(item.callspec.params)
        _started[item] = jobs.Job(arguments.pop("job"), item.path, item.originalname, arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not _takes_job(pyfuncitem):
        return None
    if reason := pyfuncitem.callspec.params["job"].why_not():
        pytest.skip(reason)
    _start(pyfuncitem)
    items = pyfuncitem.session.items
    for item in itertools.takewhile(
        _can_start_early, items[items.index(pyfuncitem) :][: AHEAD + 1]
    ):
        _start(item)
    _started.pop(pyfuncitem).finish()
    return True


def pytest_sessionfinish():
    while _started:
        _started.popitem()[1].discard()
    jobs.stop_nurseries()
