"""One rank of a pool: runs the test functions that it is sent, until the connection closes."""

import ast
import faulthandler
import functools
import os
import socket
import sys
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

import pynccl
from harness.holds import kernel_holds
from harness.worlds import ON_GPU
from pynccl.nccl._library import MissingFunctionError


@functools.cache
def load(path):
    """The test module, with asserts that show their values."""
    source = Path(path).read_bytes()
    tree = ast.parse(source)
    rewrite_asserts(tree, source, path)
    parts = Path(path).with_suffix("").parts
    module = types.ModuleType(".".join(parts[-2:]))
    module.__file__ = path
    sys.modules[module.__name__] = module
    exec(compile(tree, path, "exec"), module.__dict__)
    return module


def run(comm, path, name, arguments):
    getattr(load(path), name)(comm, **arguments)
    if comm._member.ready:
        comm.barrier()  # work that the test left behind must succeed too
    if "STANDIN_DEVICES" in os.environ:
        import standin

        assert standin.Controls().take_violations() == []


def main():
    faulthandler.enable()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("\0" + sys.argv[1])
        connection = Connection(client.detach())
    comms = {}
    while True:
        try:
            path, name, arguments, options = connection.recv()
        except (EOFError, ConnectionError):
            break
        rank, key = "?", repr(options)
        try:
            if key not in comms:
                comms[key] = pynccl.init(**options)
            rank = comms[key].rank
            if ON_GPU:
                kernel_holds()
            try:
                run(comms[key], path, name, arguments)
            finally:
                if not comms[key]._member.ready:  # a test may fail or close it, on all ranks
                    comms.pop(key).abort()
            answer = "passed", ""
        except pytest.skip.Exception as skip:
            answer = "skipped", str(skip)
        except BaseException as error:
            answer = "failed", traceback.format_exc()
            if ON_GPU and isinstance(error, MissingFunctionError):  # this machine's NCCL is older
                answer = "skipped", str(error).partition(", but")[0]
        connection.send((rank, *answer))
    for comm in comms.values():
        comm.close()


if __name__ == "__main__":
    main()
