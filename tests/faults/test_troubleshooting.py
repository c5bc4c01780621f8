"""docs/troubleshooting.md quotes only messages that exist."""

import ast
import functools
import re

import pytest
from harness.worlds import ROOT

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text()
QUOTED = re.findall(r"^\| `([^`]+)` \|", PAGE, re.MULTILINE)


@functools.cache
def strings():
    """The product's string literals, with adjacent ones joined, and without docstrings."""
    found = []
    for path in (ROOT / "pynccl").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        literals = [node for node in nodes if isinstance(node, ast.Constant)]
        found += [str(node.value) for node in literals if node not in docstrings]
    for path in (ROOT / "src").rglob("*.c"):
        code = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        found += re.findall(r'"((?:[^"\\\n]|\\.)*)"', re.sub(r'"\s+"', "", code))
    return "\n".join(found)


def test_every_row_begins_with_a_quotation():
    rows = re.findall(r"^\| (?!Message \|)", PAGE, re.MULTILINE)
    assert len(rows) == len(set(QUOTED)) > 0


@pytest.mark.parametrize("message", QUOTED)
def test_a_quoted_message_is_in_the_source(message):
    found = message in strings()  # apart, or a failure would print all the strings
    assert found
