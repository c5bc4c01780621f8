"""How the tests are shared among pytest-xdist's workers, under `--dist loadgroup`."""

import collections

import pytest


def group_of(item):
    """A file stays together, but an MPI pool is slow to start, so one worker has all its tests."""
    place = getattr(getattr(item, "callspec", None), "params", {}).get("comm")
    if getattr(place, "backend", None) == "mpi":
        return f"mpi{place.size}"
    return item.nodeid.partition("::")[0]


def longest_first(items):
    """The groups in an order that leaves no long one to run alone at the end.

    Tests that take long have a deadline of their own. Among the rest, more tests take longer.
    """
    groups = collections.defaultdict(list)
    for item in items:
        groups[group_of(item)].append(item)

    def length(group):
        markers = filter(None, (item.get_closest_marker("deadline") for item in group))
        return max((marker.args[0] for marker in markers), default=0), len(group)

    return [item for group in sorted(groups.values(), key=length, reverse=True) for item in group]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    yield  # to the hooks that deselect tests
    items[:] = longest_first(items)
