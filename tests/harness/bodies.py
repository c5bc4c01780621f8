"""Sending a test function to another process, with asserts that still show their values."""

import ast
import functools
import marshal
import sys
import types
from pathlib import Path

from _pytest.assertion.rewrite import rewrite_asserts


class Body:
    """A test function and its arguments. Unpickling it runs the test's module, once."""

    def __init__(self, path, name, arguments):
        self.path, self.name, self.arguments = str(path), name, arguments

    def __reduce__(self):
        return _load, (self.path, _compile(self.path), self.name, self.arguments)


@functools.cache
def _compile(path):
    """This takes longer than most tests, so pytest's process does it for all ranks."""
    source = Path(path).read_bytes()
    tree = ast.parse(source)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec"))


@functools.cache
def _module(path, code):
    module = types.ModuleType(".".join(Path(path).with_suffix("").parts[-2:]))
    module.__file__ = path
    sys.modules[module.__name__] = module
    exec(marshal.loads(code), module.__dict__)
    return module


def _load(path, code, name, arguments):
    function = getattr(_module(path, code), name)
    # A decorator that starts ranks, as `in_children` does, keeps what they run in `body`.
    return functools.partial(getattr(function, "body", function), **arguments)
