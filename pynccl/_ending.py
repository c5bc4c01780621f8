"""How the program has ended, which Python does not tell its exit handlers."""

from __future__ import annotations

import atexit
import functools
import gc
import opcode
import signal
import sys
from typing import Any

from . import _glue

_exit_status: int | None = None  # of the SystemExit that ended the program


def status() -> int:
    """The status with which Python is about to exit, as a shell would show it."""
    if _exit_status is not None:
        return _exit_status
    error = uncaught_exception()
    if error is None:
        return 0
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def uncaught_exception() -> BaseException | None:
    """The exception that ended the program. Unlike sys.excepthook, this cannot be replaced."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or _exit_status is not None or hasattr(sys, "ps1"):
        return None
    # Prompts, GUIs and test runners store exceptions there too. But theirs were caught below the
    # outermost frame, or that frame went on and returned.
    frame = traceback.tb_frame
    last_instruction = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
    if frame.f_back is not None or last_instruction.startswith("RETURN"):
        return None
    return getattr(sys, "last_value", None)


@functools.cache
def notice_system_exit() -> None:
    """From now on, let `status` know of `sys.exit` too.

    Python keeps no trace of an uncaught SystemExit. All it does is read the exception's `code`,
    when no frame is left, so that attribute is wrapped. Wrapping `sys.exit` would miss
    `raise SystemExit`, and would count exits that the program catches.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]  # the dict behind the read-only view
    slot = attributes["code"]

    def read(error: SystemExit) -> Any:
        global _exit_status
        code = slot.__get__(error)
        if _exit_status is None and sys._getframe().f_back is None:
            _exit_status = code % 256 if isinstance(code, int) else int(code is not None)
        return code

    wrapper = property(read, slot.__set__, slot.__delete__)

    def install(attribute: object) -> None:
        attributes["code"] = attribute
        if sys.version_info >= (3, 13):
            sys._clear_internal_caches()
        else:
            sys._clear_type_cache()

    install(wrapper)
    _glue.instantiate_system_exit()
    atexit.register(install, slot)
