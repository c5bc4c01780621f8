"""Pickling functions and classes for the rank processes of `spawn`, and their results.

Plain pickle sends a function as its name. A rank then imports the script, and so has everything
that its top level sets up. What has no such name goes whole, through cloudpickle.
"""

from __future__ import annotations

import ast
import contextlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .spawn_messages import MAIN_ALIAS, Script

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_GUARD = "__name__ == '__main__'"


def pack_call(call: object, script: Script | None) -> bytes:
    with contextlib.suppress(Exception):  # whatever is wrong, cloudpickle mends it or raises too
        data, from_main = _pack(pickle.Pickler, call)
        if not from_main or (script is not None and from_main.isdisjoint(_guarded_names(script))):
            return data
    import cloudpickle

    return _pack(cloudpickle.Pickler, call)[0]


def unpack_call(data: bytes, import_main: Callable[[], None]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.import_main = import_main
    call, from_main = unpickler.load(), unpickler.load()
    # Under their old names, so that ranks can pickle them for each other.
    vars(sys.modules["__main__"]).update(from_main)
    return call


def pack_reply(value: object) -> bytes:
    """A result or an exception."""
    with contextlib.suppress(pickle.PicklingError, AttributeError):  # such as a local class
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    import cloudpickle

    data: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return data


def unpack_reply(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _pack(base: Any, call: object) -> tuple[bytes, set[str]]:
    """The call, followed by what it uses of `__main__`. Also returns the names of that."""
    main, names, from_main = vars(sys.modules["__main__"]), set(), {}

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                name = value.__qualname__
                names.add(name.partition(".")[0])
                if main.get(name) is value:
                    from_main[name] = value
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    data = io.BytesIO()
    pickler = Pickler(data, pickle.HIGHEST_PROTOCOL)
    pickler.dump(call)
    pickler.dump(from_main.copy())
    return data.getvalue(), names


def _guarded_names(script: Script) -> set[str]:
    """What the script defines only under `if __name__ == "__main__":`, where no import goes."""
    guarded: set[str] = set()
    imported: set[str] = set()
    for statement in ast.parse(Path(script.path).read_bytes()).body:
        parts = [(imported, statement)]
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == _GUARD:
            parts = [(guarded, each) for each in statement.body]
            parts += [(imported, each) for each in statement.orelse]
        for names, part in parts:
            names.update(node.name for node in ast.walk(part) if isinstance(node, _DEFINITIONS))
    return guarded - imported


class _Unpickler(pickle.Unpickler):
    import_main: Callable[[], None] | None = None

    def find_class(self, module: str, name: str) -> Any:
        if module in ("__main__", MAIN_ALIAS):
            module = "__main__"
            if self.import_main is not None:
                self.import_main()
        return super().find_class(module, name)
