"""Every public name is documented, in its docstring and in the API reference."""

import inspect
import re
from pathlib import Path

import pytest
from packaging.version import Version

import pynccl
from pynccl._cli import COMMANDS

ROOT = Path(__file__).resolve().parents[2]


def public_objects(module):
    for name in getattr(module, "__all__", None) or [n for n in dir(module) if n[0] != "_"]:
        value = getattr(module, name)
        if not (inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)):
            continue
        if not getattr(value, "__module__", value.__name__).startswith("pynccl"):
            continue  # another name for a type of ctypes
        yield f"{module.__name__}.{name}", value
        if inspect.isclass(value):
            # A class may be put together from private ones.
            parts = [value, *(b for b in value.__mro__ if b.__module__.startswith("pynccl._comm"))]
            for member, definition in (item for part in parts for item in vars(part).items()):
                is_code = inspect.isfunction(definition) or isinstance(definition, property)
                if is_code and not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", definition


@pytest.mark.parametrize(
    "module", [pynccl, pynccl.algorithms, pynccl.nccl], ids=lambda m: m.__name__
)
def test_every_public_name_has_a_docstring(module):
    found = dict(public_objects(module))
    assert found
    assert [name for name, value in found.items() if not (value.__doc__ or "").strip()] == []


def reference_entries(section=None):
    """What stands in backquotes in the first column of the reference's tables."""
    sections = (ROOT / "docs/reference.md").read_text().split("\n## ")
    page = "".join(text for text in sections if section is None or text.startswith(section))
    return re.findall(r"`([^`]+)`", "".join(re.findall(r"^\|([^|]*)\|", page, re.M)))


def referenced_names():
    """Each name of the reference, with its parameter list if it has one."""
    entries = (re.fullmatch(r"(?!PYNCCL_)([\w.]+)(\(.*\))?", text) for text in reference_entries())
    return {entry[1]: entry[2] for entry in entries if entry}


def public_names():
    """Each public object under its name in the reference, such as `comm.rank`."""
    found = {}
    for name, value in [*public_objects(pynccl), *public_objects(pynccl.algorithms)]:
        if not inspect.ismodule(value):
            owner, dot, member = name.removeprefix("pynccl.").rpartition(".")
            found[owner.lower().replace("communicator", "comm") + dot + member] = value
    return found


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def test_the_reference_has_every_public_name_and_no_other():
    assert sorted(referenced_names()) == sorted(public_names())


@pytest.mark.parametrize("name", public_names())
def test_the_reference_has_the_real_signature(name):
    value, written = public_names()[name], referenced_names()[name]
    made_by_pynccl = value in (pynccl.Array, pynccl.Communicator, pynccl.Grid, pynccl.Work)
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if isinstance(value, property) or made_by_pynccl or is_exception:
        assert written is None
    else:
        assert written is not None
        assert parameters(eval(f"lambda {written[1:-1]}: None")) == parameters(value)


def test_the_reference_has_every_environment_variable_and_no_other():
    sources = [*ROOT.glob("pynccl/**/*.py"), *ROOT.glob("src/**/*.[ch]")]
    read = {name for path in sources for name in re.findall(r'"(PYNCCL_\w+)"', path.read_text())}
    assert sorted(reference_entries("Environment variables")) == sorted(read)


def test_the_reference_has_every_command_and_no_other():
    assert [entry.split()[1] for entry in reference_entries("Commands")] == list(COMMANDS)


def test_a_name_that_does_not_exist_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'allreduce'"):
        _ = pynccl.allreduce


def test_the_version_is_above_that_of_the_unrelated_package_on_pypi():
    assert Version(pynccl.__version__) > Version("0.1.2")
