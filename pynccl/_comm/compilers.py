"""Keeping torch.compile out of pynccl's own code.

While a compiled function runs, Dynamo tries to compile every Python function that it calls. Nothing
is gained by that here, and it fails on the arrays over shared memory. `torch.compiler.disable`
would do, but it wraps a function, and so slows down every call. This sets the two marks behind
`torch._dynamo.decorators.skip` instead, which cost nothing and do not import Dynamo.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

_marked: set[str] = set()  # names of modules
_modules_seen = 0


def keep_compilers_out() -> None:
    """Mark all of pynccl's functions, if the program has imported PyTorch."""
    global _modules_seen
    if _modules_seen == len(sys.modules):
        return
    _modules_seen = len(sys.modules)
    dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
    frames: Any = getattr(dynamo, "eval_frame", None)
    if not hasattr(frames, "_FrameExecStrategy"):  # as before PyTorch 2.7
        return
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip)  # for the function, and for all that it calls
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "pynccl" and name not in _marked:
            for function in _functions_of(module):
                frames.set_code_exec_strategy(function.__code__, strategy)
                function._torchdynamo_disable = True  # it is not inlined either
            _marked.add(name)


def _functions_of(module: types.ModuleType) -> Iterator[Any]:
    for value in list(vars(module).values()):
        for each in list(vars(value).values()) if isinstance(value, type) else [value]:
            function = each.fget if isinstance(each, property) else each
            if isinstance(function, types.FunctionType) and function.__globals__ is vars(module):
                yield function
