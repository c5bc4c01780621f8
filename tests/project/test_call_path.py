"""What a repeated call costs, counted in Python frames, and the protocol between C and Python."""

import ast
import contextlib
import gc
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from shapes.support import GpuView
from streams.support import held

import pynccl
from pynccl import _glue
from pynccl._comm import hooks
from pynccl._comm.call import call
from pynccl._plans import calls

ROOT = Path(__file__).resolve().parents[2]

# Calls on the CPU that wait, or not at all, with the most frames of pynccl's that each may take.
BUDGETS = {
    "comm.all_reduce(x, out=y)": 2,
    "comm.all_reduce(x)": 3,
    "comm.all_reduce(column, out=column)": 2,
    "comm.all_gather(swapped, out=row)": 2,
    "comm.all_reduce(1.5)": 6,
    "comm.all_reduce(7)": 9,
    "comm.barrier()": 2,
    "prepared()": 1,
    "comm.scatter_v(x, [4], out=y)": 2,
    "comm.all_gather_v(x, recv_counts=counts, out=y)": 3,
    "comm.all_to_all_v(x, counts)": 10,
    "comm.all_gather_object('text')": 6,
    "comm.all_reduce({'a': x, 'b': y}, out=tree)": 10,
    "grid.exchange(u)": 2,
    "with pynccl.group(): comm.all_reduce(x, out=y); comm.broadcast(column, out=column)": 7,
}
ON_GPU = {
    "comm.all_reduce(array, out=array)": 2,
    "comm.all_reduce(array)": 6,
    "comm.all_reduce(view, out=view, stream=comm.stream)": 12,
    "with pynccl.group(wait=False): comm.all_reduce(array, out=array)": 6,
}


def frames_of(statement, names):
    """The fewest in some repeats, since a few also clean up after earlier calls."""
    code, counts = compile(statement, "<statement>", "exec"), []

    def count(frame, event, _):
        counts[-1] += event == "call" and frame.f_code.co_filename.startswith(pynccl.__path__[0])

    gc.collect()
    for _ in range(5):
        counts.append(0)
        sys.setprofile(count)
        try:
            exec(code, names)
        finally:
            sys.setprofile(None)
    return min(counts)


@pytest.mark.worlds("host", sizes=(1,))
def test_frames_on_the_cpu(comm):
    x, y = np.ones(4), np.ones(4)
    names = {"pynccl": pynccl, "comm": comm, "x": x, "y": y, "counts": np.array([4])}
    names.update(column=np.ones((4, 4))[:, 0], swapped=np.ones(4, ">f8"), row=np.ones((1, 4)))
    names.update(tree={"a": x.copy(), "b": y.copy()}, u=np.ones((5, 5), order="F"))
    names.update(prepared=comm.prepare("all_reduce", x, out=y))
    comm.barrier()
    with comm.grid((1, 1), periodic=True) as names["grid"]:
        used = {statement: frames_of(statement, names) for statement in BUDGETS}
    assert {each: count for each, count in used.items() if count > BUDGETS[each]} == {}


@pytest.mark.worlds("standin", sizes=(1,))
def test_frames_on_a_gpu(comm):
    names = {"pynccl": pynccl, "comm": comm, "array": pynccl.ones(4)}
    names["view"] = GpuView(np.ones(64, "u1")[:32].view("f8")[::2])
    comm.barrier()
    used = {statement: frames_of(statement, names) for statement in ON_GPU}
    comm.barrier()
    assert {each: count for each, count in used.items() if count > ON_GPU[each]} == {}


@pytest.mark.worlds("host", sizes=(1,))
def test_a_call_does_not_pay_for_groups_that_are_pending_elsewhere(comm):
    names = {"comm": comm, "x": np.ones(4), "y": np.ones(4)}
    comm.barrier()
    with comm.split(0) as other, held(other.stream):
        for _ in range(200):
            with pynccl.group(wait=False):
                other.all_reduce(np.ones(4))
        assert frames_of("comm.all_reduce(x, out=y); comm.barrier()", names) == 4


@pytest.mark.worlds(sizes=(3,))
def test_the_manuals_new_collective_works(comm):
    page = (ROOT / "docs/architecture.md").read_text().partition("## Adding a collective")[2]
    names = dict(vars(calls))
    exec(page.split("```")[1].removeprefix("text"), names)
    column = np.full((4, 2), comm.rank)[:, 0]
    assert call(comm._state, names["SHIFT"], (1,), column).tolist() == [(comm.rank - 1) % 3] * 4


def test_c_the_protocol_and_the_module_name_the_same_hooks():
    header = (ROOT / "src/glue/core.h").read_text()
    in_c = re.findall(
        r"X\((\w+)\)", header.partition("#define HOOKS(X)")[2].partition("#define")[0]
    )
    stub = ast.parse((ROOT / "pynccl/_glue.pyi").read_text())
    (protocol,) = [node for node in stub.body if getattr(node, "name", "") == "Hooks"]
    assert sorted(in_c) == sorted(node.name for node in protocol.body[1:])
    for missing in in_c:
        rest = {name: getattr(hooks, name) for name in in_c if name != missing}
        with pytest.raises(AttributeError, match=missing):
            _glue.set_hooks(types.SimpleNamespace(**rest))


@contextlib.contextmanager
def hooks_with(**changed):
    _glue.set_hooks(types.SimpleNamespace(**vars(hooks) | changed))
    try:
        yield
    finally:
        _glue.set_hooks(hooks)


@pytest.mark.worlds("host", sizes=(1,))
def test_an_error_in_a_hook_is_raised_and_its_call_is_not_done(comm):
    def interrupt(tasks):
        raise KeyboardInterrupt

    def fail_once(task, error):
        errors.append(error)
        return hooks.break_off(task, error) if errors[1:] else 1 / 0

    second, errors = comm.split(0), []
    second._state.tracer = object()  # so that its launches are guarded
    with hooks_with(run_guarded=interrupt, break_off=fail_once):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError) as caught:
            second.all_reduce(np.ones(4))
    second._state.tracer = None
    assert isinstance(caught.value.__context__, KeyboardInterrupt)
    assert second.history()[-1].state == "failed"
    second.abort()
