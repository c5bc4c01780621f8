"""A pytest plugin that keeps the tests whose NCCL PYNCCL_TEST_NCCL chooses, or a sample of them.

`--cases N` keeps N cases of each test function, and `--functions 0.25` a quarter of the functions.
The draw is seeded by PYNCCL_TEST_NCCL, so each transport gets other cases. It goes by each test's
own name, so a new test does not change the draw for the rest.
"""

import collections
import os
import random

import pytest

from harness.parts import function_of, place_of


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="how many cases of each test function to run")
    parser.addoption("--functions", type=float, default=1, help="the share of them to run")


def follows_the_variable(item):
    place = place_of(item)
    on_gpu = getattr(place, "backend", None) in ("nccl", "standin")
    return on_gpu and "library" not in dict(place.gpu)


def draw(name):
    return random.Random(f"{os.getenv('PYNCCL_TEST_NCCL')} {name}").random()


def chosen(items, cases, share):
    functions = collections.defaultdict(list)
    for item in filter(follows_the_variable, items):
        functions[function_of(item.nodeid)].append(item)

    def turn(item):  # a case that would skip is the last choice, and one rank the last but one
        return bool(place_of(item).why_not()), place_of(item).size == 1, draw(item.name)

    drawn = (each for name, each in functions.items() if draw(name) < share)
    return {item for each in drawn for item in sorted(each, key=turn)[:cases]}


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    kept = chosen(items, config.getoption("cases"), config.getoption("functions"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
