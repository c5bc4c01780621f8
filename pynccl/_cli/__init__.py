"""The `pynccl` command. A subcommand is a module with `add_arguments(parser)` and `main(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys

from .. import __version__
from .._errors import Error

COMMANDS = {
    "run": "start the ranks of a script on this machine",
    "doctor": "show what was found and which backend would be chosen, and run a self-test",
    "bench": "time a collective, with nccl-tests' flags and table",
    "explain": "show an algorithm step by step",
    "log": "say why a job failed and what NCCL chose, from its output",
}


def main(argv: list[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="pynccl", description="NVIDIA's NCCL from Python.")
    parser.add_argument("--version", action="version", version=f"pynccl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:  # import only the command that was asked for
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
            command.set_defaults(main=module.main, parser=command)
    args = parser.parse_args(argv)
    try:
        code: int = args.main(args)
        sys.stdout.flush()
    except Error as error:
        print(f"pynccl {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `pynccl log big.log | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code
