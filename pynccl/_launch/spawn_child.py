"""The program of one rank process of `spawn`."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import io
import socket
import sys
import traceback
import types

from .._errors import Error
from .exits import lost_ranks
from .init import init
from .pickling import pack_reply, unpack_call
from .spawn_messages import MAIN_ALIAS, Script, SpawnError, SpawnRequest, frame, unframe

importing_script = False


def main(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as channel:
        channel.set_inheritable(False)
        channel.setblocking(True)  # the parent may have set a default timeout
        received = bytearray()
        while (request := unframe(received)) is None:
            if not (data := channel.recv(1 << 20)):
                return  # the parent is gone
            received += data
        del received
        if isinstance(sys.stdout, io.TextIOWrapper):
            # One write for each line: lines stay whole, and are out if this rank is stopped.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)
        _run(request, channel)


def _run(request: SpawnRequest, channel: socket.socket) -> None:
    sys.argv = request.argv
    with contextlib.ExitStack() as stack:
        try:
            fn, args = unpack_call(request.call, functools.partial(_import_script, request.script))
            comm = init(**request.options)
            stack.callback(comm.abort)  # after the report, so that it precedes the others' errors
            result = _pack_result(fn(comm, *args), comm.rank)
            comm.close()
        except BaseException as error:
            _send_reply(channel, _describe(error))
        else:
            stack.pop_all()
            _send_reply(channel, result)


def _send_reply(channel: socket.socket, reply: bytes | SpawnError) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    channel.sendall(frame(reply))


def _pack_result(result: object, rank: int) -> bytes:
    try:
        return pack_reply(result)
    except Error:
        raise  # reading an array found that the work behind it had failed
    except Exception as error:
        raise TypeError(
            f"spawn: rank {rank} returned a {type(result).__name__} that does not pickle "
            f"({error}). Return plain data such as NumPy arrays, or pass threads=True."
        ) from error


def _describe(error: BaseException) -> SpawnError:
    text = "".join(traceback.format_exception(error))
    if isinstance(error, SystemExit):  # raised in the parent, it would end that without a word
        error = Error(f"spawn: a rank called sys.exit({error.code!r})")
    try:
        pickled = pack_reply(error)
    except Exception:
        pickled = None
    summary = "".join(traceback.format_exception_only(error)).strip()
    return SpawnError(pickled, summary, text, lost_ranks(error))


@functools.cache
def _import_script(script: Script | None) -> None:
    global importing_script
    if script is None:
        return
    module = types.ModuleType(MAIN_ALIAS)
    module.__file__, module.__package__ = script.path, script.package
    sys.modules[MAIN_ALIAS] = sys.modules["__main__"] = module
    loader = importlib.machinery.SourceFileLoader(MAIN_ALIAS, script.path)
    importing_script = True
    try:  # not loader.exec_module, which would leave a __pycache__ beside the script
        exec(loader.source_to_code(loader.get_data(script.path), script.path), module.__dict__)
    finally:
        importing_script = False
