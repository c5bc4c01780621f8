"""Every public name is documented, in its docstring and in the manual."""

import inspect
import re
from pathlib import Path

import pytest
from packaging.version import Version

import pynccl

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
            for member, definition in vars(value).items():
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


def test_the_manual_mentions_every_public_name():
    manual = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    words = set(re.findall(r"\w+", manual))
    names = [name for name, _ in public_objects(pynccl)]
    assert [name for name in names if name.rpartition(".")[2] not in words] == []


def test_a_name_that_does_not_exist_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'allreduce'"):
        _ = pynccl.allreduce


def test_the_version_is_above_that_of_the_unrelated_package_on_pypi():
    assert Version(pynccl.__version__) > Version("0.1.2")
